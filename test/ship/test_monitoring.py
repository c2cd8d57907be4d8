"""monitoring/, with the real exporter and promtool."""

import json
import re
import subprocess
import urllib.request

import pytest

from harness import REPOSITORY, free_port, wait_until, workspace
from repl.helpers import unable_to_apply

MONITORING = REPOSITORY / "monitoring"
MANUAL = (REPOSITORY / "docs/monitoring.md").read_text()
SAFE = {"fsync": True, "tippy.failover": True, "tippy.failure_timeout": "4s"}


def scrape(node, user="monitor"):
    """The values, by series, that a new exporter gives."""
    queries = workspace().new_directory("exporter") / "queries.yaml"
    queries.write_text((MONITORING / "queries.yaml").read_text())
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus-postgres-exporter", f"--web.listen-address={address}", f"--extend.query-path={queries}"]
    source = f"postgresql://{user}@{node.host}:{node.port}/{node.dbname}?sslmode=disable"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with workspace().spawn(command, env={"DATA_SOURCE_NAME": source}) as exporter:
        try:
            page = wait_until(lambda: direct.open(f"http://{address}/metrics").read(), "the exporter", ignore=OSError)
        finally:
            exporter.kill()
    lines = re.findall(r"^((?:tippy_|pg_up|pg_exporter_last_scrape_error)\S*) (\S+)$", page.decode(), re.MULTILINE)
    return {
        re.sub(r',?server="[^"]*"', "", series).replace("{,", "{").removesuffix("{}"): float(v) for series, v in lines
    }


@pytest.fixture
def assert_alerts(tmp_path):
    """Check which alerts fire after an hour of the same values, some of which grow by "growth" a minute."""

    def check(values, expected, growth=None):
        series = [
            {"series": name, "values": f"{value}+{(growth or {}).get(name, 0)}x60"}
            for name, value in values.items()
            if str(value) != "nan"
        ]
        firing = {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "1h",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected],
        }
        test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
        (tmp_path / "test").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}))
        subprocess.run(["promtool", "test", "rules", tmp_path / "test"], check=True)

    return check


def test_a_single_server(make_server, assert_alerts):
    server = make_server({"fsync": True})
    server.sql("CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE outsider LOGIN")
    values = scrape(server)
    assert values["pg_exporter_last_scrape_error"] == 0
    assert_alerts(values, [])
    assert_alerts(values, ["TippyWritesStall"], growth={"tippy_leveldb_stalls_total": 1})

    assert_alerts(scrape(server, "outsider"), ["TippyNotMonitored"])
    server.stop()
    assert_alerts(scrape(server), ["TippyNotMonitored"])


def test_a_cluster(make_cluster, assert_alerts):
    cluster = make_cluster({"east": ["a"], "west": ["b"]}, SAFE)
    a, b = cluster
    a.sql("CREATE ROLE monitor LOGIN IN ROLE pg_monitor")
    a.sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    cluster.wait_for_replication()
    wait_until(lambda: a.value("SELECT bool_and(rtt_ms IS NOT NULL) AND bool_or(is_leader) FROM tippy.nodes"))
    values = scrape(a)
    assert values["pg_exporter_last_scrape_error"] == 0
    assert values['tippy_node_up{node="b",region="west"}'] == values['tippy_replication_streaming{target="b"}'] == 1
    assert values["tippy_shards_fewest_copies"] == 2
    names = {series.partition("{")[0] for series in values if series.startswith("tippy_")}
    assert names == set(re.findall(r"`(tippy_\w+)`", MANUAL))

    # etcd has one member, and the rows have two of three copies.
    assert_alerts(values, ["TippyCheckWarning"])

    with unable_to_apply(b):
        a.sql("INSERT INTO t VALUES (2)")
        lag = 'tippy_replication_lag_seconds{target="b"}'
        values = wait_until(lambda: (values := scrape(a))[lag] > 0 and values, "the lag to show")
    assert_alerts(values, ["TippyCheckWarning", "TippyCopyLags"], growth={lag: 60})

    cluster.wait_for_replication()
    cluster.etcd.stop()
    b.stop()
    wait_until(lambda: a.value("SELECT count(rtt_ms) = 1 AND NOT bool_or(is_leader) FROM tippy.nodes"))
    assert_alerts(scrape(a), ["TippyCheckError", "TippyCheckWarning", "TippyNodeSilent", "TippyNoLeader"])
