"""A cluster with TLS and passwords everywhere, and what other roles may do in it."""

import json

import psycopg
import pytest

from cluster.helpers import TWO, records, refusal, replace_data, self_signed
from failover.helpers import COLUMNS, FAILOVER, add_row, assert_sound, retry, settle, wait_failed_over
from harness import Cluster, free_port, wait_until, workspace
from repl.helpers import assert_copies_match

PEER_PASSWORD, ETCD_PASSWORD = "peers-Secret-1", "etcds-Sécret-2"
HBA = "hostssl all tippy_peer 127.0.0.1/32 {}\nhost all tippy_peer all reject\nhost all all 127.0.0.1/32 trust\n"

# Besides these, only what works on documents and views.
FOR_EVERYONE = {
    *("next_key", "origin", "home_column", "advise", "has_unhomed_ids", "round_trips", "wait_for_replication"),
    *("stored_size", "table_size", "total_size"),
    *("nextval", "currval", "lastval", "setval", "sequence_row", "pg_sequence_last_value", "pg_get_sequence_data"),
}
STATUS_VIEWS = ("nodes", "shards", "replication", "stats", "moves", "policies", "check()")


def private_file(text):
    path = workspace().new_directory("secret") / "file"
    path.write_text(text)
    path.chmod(0o600)
    workspace().give(path.parent)
    return path


def findings(node):
    return "\n".join(node.column("SELECT node || ': ' || problem FROM tippy.check()"))


def enable_authentication(etcd):
    etcd.user = ""
    for command in (
        "user add root:root",
        "role add root",
        "user grant-role root root",
        f"user add tippy:{ETCD_PASSWORD}",
        "role add tippy",
        "role grant-permission tippy --prefix readwrite /tippy/",
        "user grant-role tippy tippy",
        "auth enable",
    ):
        etcd.ctl(*command.split())
    etcd.user = "root:root"


@pytest.fixture(scope="module")
def secured():
    certificate, key = self_signed("servers")
    url = f"https://127.0.0.1:{free_port()}"
    passfile = private_file(f"*:*:*:tippy_peer:{PEER_PASSWORD}\n")
    settings = {
        "ssl": True,
        "ssl_cert_file": certificate,
        "ssl_key_file": key,
        "log_statement": "all",
        "tippy.peer_conninfo": f"user=tippy_peer passfile={passfile} sslmode=verify-full sslrootcert={certificate}",
        "tippy.etcd": url,
        "tippy.etcd_ca_file": certificate,
        "tippy.etcd_user": "tippy",
        "tippy.etcd_password_file": str(private_file(f"\ufeff{ETCD_PASSWORD}\r\n")),
        "tippy.failure_timeout": "1s",
    }
    cluster = Cluster(TWO, settings)
    etcd = cluster.etcd
    etcd.arguments = [f"--listen-client-urls={etcd.url},{url}", f"--cert-file={certificate}", f"--key-file={key}"]
    etcd.arguments += ["--bcrypt-cost=4"]
    for node in cluster:
        (node.directory / "pg_hba.conf").write_text(HBA.format("scram-sha-256"))
    try:
        cluster.start(join=False)
        enable_authentication(etcd)
        for node in cluster:
            node.sql("SET log_statement = none; CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA public TO app")
            with node.connect() as session:
                session.sql("SET log_statement = none")
                session.sql(f"ALTER ROLE tippy_peer PASSWORD '{PEER_PASSWORD}'")
            node.sql("CREATE EXTENSION tippy")
        cluster.wait_ready()
        yield cluster
    finally:
        cluster.close()


def test_an_ordinary_role_works_across_the_nodes(secured):
    a, b = secured
    with a.connect(user="app") as session:
        session.sql("CREATE TABLE t (id serial PRIMARY KEY, author name DEFAULT session_user, n int) USING tippy")
        session.sql("INSERT INTO t (n) VALUES (1)")
        b.sql("INSERT INTO t (n) VALUES (2)", user="app")
        session.sql("CREATE UNIQUE INDEX CONCURRENTLY ON t (n)")
        session.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        session.sql("CREATE POLICY own ON t USING (author = session_user AND author = current_user)")
        session.sql("CREATE POLICY told ON t AS RESTRICTIVE USING (author = current_setting('session_authorization'))")
        assert sorted(session.column("UPDATE t SET n = n + 10 RETURNING n")) == [11, 12]
    a.sql("SELECT tippy.create_restore_point('secured')")
    assert assert_copies_match(secured, "t") == 2

    peers = "SELECT bool_and(ssl AND usename = 'tippy_peer') FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)"
    assert b.value(f"{peers} WHERE application_name LIKE 'tippy %% from a'")
    assert (
        b.value("SELECT rolsuper OR rolreplication OR rolbypassrls FROM pg_roles WHERE rolname = 'tippy_peer'") is False
    )
    refusal(b, "SET ROLE tippy_peer; TABLE t", "42501")


def test_a_failed_statement_leaves_a_link_with_its_own_role(secured):
    a, b = secured
    a.sql("CREATE TABLE twice (id tippy.key DEFAULT tippy.next_key(), n int) USING tippy", user="app")
    b.sql("INSERT INTO twice (n) VALUES (0), (0)")
    for statement, sqlstate in [
        ("CREATE UNIQUE INDEX CONCURRENTLY ON twice (n)", "23505"),
        ("SELECT FROM twice WHERE 1 / n > 0", "22012"),
    ]:
        refusal(a, statement, sqlstate)
        a.sql("DROP INDEX IF EXISTS twice_n_idx")
        a.sql("BEGIN; INSERT INTO twice (n) VALUES (1); UPDATE twice SET n = 0; COMMIT")
    assert b.value("SELECT count(*) FROM twice") == 4
    assert "permission denied to finish" not in b.log()


def test_what_other_roles_may_call(secured):
    node = secured["a"]
    calls = node.sql(
        """SELECT proname, format('%s %s(%s)', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT' END, oid::regproc, (
                      SELECT string_agg(format('(SELECT NULL::%s)', type::regtype), ', ')
                      FROM unnest(proargtypes) AS type))
           FROM pg_proc
           WHERE pronamespace = 'tippy'::regnamespace AND NOT 'internal'::regtype = ANY (proargtypes)
             AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
             AND (obj_description(oid) LIKE 'internal:%' OR proname !~ '^doc_|view')"""
    )
    assert len(calls) > 50
    allowed = set()
    with node.connect(user="app") as session:
        for name, call in calls:
            try:
                session.sql(call)
            except psycopg.errors.InsufficientPrivilege as error:
                if f"function {name}" in str(error) or f"procedure {name}" in str(error):
                    continue
            except psycopg.Error:
                pass
            allowed.add(name)
    assert {name for name in allowed if not name.startswith("doc_")} == FOR_EVERYONE

    for view in STATUS_VIEWS:
        refusal(node, f"SET ROLE app; SELECT * FROM tippy.{view}", "42501")
        node.sql(f"SET ROLE pg_monitor; SELECT * FROM tippy.{view}")
    refusal(node, "SET ROLE pg_monitor; TABLE tippy.lost_writes", "42501")


def test_a_client_cannot_pose_as_a_peer(secured):
    a, b = secured
    with b.connect(user="app", application_name="tippy link from a") as client:
        for statement in ("SELECT tippy.serve('')", "SELECT tippy.receive('')", "SET ROLE tippy_peer"):
            refusal(client, statement, "42501")
        refusal(client, "DO LANGUAGE tippy 'DROP INDEX CONCURRENTLY t_pkey'", "42704")
        refusal(client, "BEGIN; PREPARE TRANSACTION 'tippy:1:3'", "42501")
    for options in ({"password": "guess"}, {"password": PEER_PASSWORD, "sslmode": "disable"}):
        with pytest.raises(psycopg.OperationalError):
            b.connect(user="tippy_peer", **options)

    # Nor does a peer's session lend its rights to the code that it runs for a client.
    with a.connect(user="app") as client:
        client.sql(
            """CREATE FUNCTION pose(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
               BEGIN PERFORM set_config('session_authorization', 'tippy_peer', true); RETURN true; END $$;
               CREATE TABLE bait (id tippy.key DEFAULT tippy.next_key(), n int) USING tippy"""
        )
        key = b.value("INSERT INTO bait (n) VALUES (NULL) RETURNING id")
        client.sql("ALTER TABLE bait ADD CHECK (n IS NULL OR pose(n))")
        refusal(client, f"UPDATE bait SET n = 1 WHERE id = '{key}'", "42501")


def test_far_code_gets_no_more_than_it_would_near(secured):
    a, b = secured
    a.sql(
        """CREATE FUNCTION peek(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
           BEGIN
               PERFORM pg_advisory_lock(7);
               RETURN current_setting('plpgsql.variable_conflict') = 'error' AND current_setting('app.own') = 'set';
           END $$;
           CREATE TABLE peeked (id tippy.key DEFAULT tippy.next_key(), n int CHECK (n IS NULL OR peek(n)))
           USING tippy""",
        user="app",
    )
    key = b.value("INSERT INTO peeked DEFAULT VALUES RETURNING id")
    with a.connect(user="app") as client:
        client.sql("SET plpgsql.variable_conflict = use_column; SET app.own = 'set'")
        assert client.value(f"UPDATE peeked SET n = 1 WHERE id = '{key}' RETURNING n") == 1
    wait_until(lambda: not b.sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 7"), "the lock to go")


def test_a_databases_own_settings_do_not_reach_the_workers(make_cluster, monkeypatch):
    cluster = make_cluster(TWO, FAILOVER | {"tippy.peer_conninfo": "user=tippy_peer options=-cwork_mem=5MB"})
    a, b = cluster
    a.sql(f"CREATE TABLE t {COLUMNS}")
    key = add_row(b, "t")
    for node in cluster:
        node.sql("CREATE ROLE own; GRANT own TO tippy_peer; ALTER DATABASE postgres SET role = own")
        node.sql("SET ROLE NONE; ALTER ROLE tippy_peer SET idle_session_timeout = '100ms'")
    monkeypatch.setenv("PGOPTIONS", "-c role=none")
    a.restart()
    settle(cluster)
    since = a.log_position()

    b.kill()
    wait_failed_over(cluster, "b")
    assert assert_sound(cluster, "t") == 1
    assert retry(b, "UPDATE t SET n = 1 WHERE id = %s RETURNING n", [key]) == [(1,)]
    assert "idle-session timeout" not in a.log(since)


def test_wrong_credentials_are_named_and_no_secret_shows(secured):
    a, b = secured
    good = dict(b.settings)
    b.reload({"tippy.peer_conninfo": f"{good['tippy.peer_conninfo']} password=wrong-Secret"})
    a.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'tippy_peer'")
    wait_until(lambda: 'password authentication failed for user "tippy_peer"' in findings(b), "the cause")
    assert "holds a password" in findings(b)
    settings = b.value("SET ROLE pg_monitor; SELECT json_agg(s)::text FROM pg_settings s")
    assert "password=********" in settings

    b.reload({"tippy.peer_conninfo": "password=two halves-Secret"})
    wait_until(lambda: 'invalid connection option "tippy.peer_conninfo"' in findings(b), "the other cause")

    b.reload({"tippy.peer_conninfo": f"{good['tippy.peer_conninfo']} password={PEER_PASSWORD}"})
    b.reload({"tippy.etcd_password_file": str(private_file("other-Secret"))})
    secured.etcd.stop()
    secured.etcd.start()
    assert "invalid user ID or password" in wait_until(lambda: "log in to etcd" in (found := findings(b)) and found)
    b.reload({"tippy.etcd_password_file": "/nowhere"})
    wait_until(lambda: "could not open tippy.etcd_password_file" in findings(b))

    # The restart has voided the tokens.
    b.reload(good)
    wait_until(lambda: "etcd_" not in findings(a) and "log in" not in findings(a))
    secured.wait_ready()
    wait_until(lambda: a.sql("SELECT tippy.set_policy('copies', '2')"), ignore=psycopg.OperationalError)
    wait_until(lambda: b.sql("SELECT FROM tippy.policies WHERE (name, value) = ('copies', '2')"), "the watch")

    stored = secured.etcd.ctl("get", "--prefix", "/")
    assert "nodes/a" in stored
    for text in (settings, findings(a), stored, a.log(), b.log()):
        assert "Secret" not in text
        assert "Sécret" not in text


def test_a_token_that_a_new_etcd_never_judges_is_given_up(secured):
    a, b = secured
    etcd = secured.etcd

    # A token names a place in etcd's log, and etcd says nothing until its log has got that far.
    for _ in range(30):
        etcd.ctl("put", "filler", "1")
    etcd.stop()
    etcd.start()
    wait_until(lambda: a.sql("SELECT tippy.set_policy('copies', '3')"), ignore=psycopg.OperationalError)
    wait_until(lambda: b.sql("SELECT FROM tippy.policies WHERE (name, value) = ('copies', '3')"), "the watch")

    since = b.log_position()
    replace_data(etcd)
    enable_authentication(etcd)
    wait_until(lambda: "tippy.restore_etcd()" in b.log(since), "the loss to be noticed")
    wait_until(lambda: b.sql("SELECT tippy.restore_etcd()"), ignore=psycopg.Error)
    wait_until(lambda: secured.wait_ready() is None, ignore=psycopg.OperationalError)


def test_a_password_in_etcds_url_is_refused_unseen(make_cluster):
    cluster = make_cluster({"east": ["a"]}, {"tippy.etcd": "https://tippy:a@Secret@127.0.0.1:1"}, join=False)
    message = refusal(cluster["a"], "CREATE EXTENSION tippy", "22023")
    assert "tippy.etcd_password_file" in message
    assert "Secret" not in message + cluster["a"].log() + cluster["a"].value("SHOW tippy.etcd")


def test_peers_with_certificates(make_cluster):
    certificate, key = self_signed("tippy_peer", common_name="tippy_peer")
    files = f"sslcert={certificate} sslkey={key} sslrootcert={certificate}"
    settings = {"ssl": True, "ssl_cert_file": certificate, "ssl_key_file": key, "ssl_ca_file": certificate}
    cluster = make_cluster(
        TWO, settings | {"tippy.peer_conninfo": f"user=tippy_peer sslmode=verify-ca {files}"}, join=False
    )
    for node in cluster:
        (node.directory / "pg_hba.conf").write_text(HBA.format("cert"))
        node.reload()
        node.sql("CREATE EXTENSION tippy")
    cluster.wait_ready()
    cluster["a"].sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    assert cluster["b"].value("TABLE t") == 1
    assert set(cluster["b"].column("SELECT DISTINCT client_dn FROM pg_stat_ssl WHERE client_dn IS NOT NULL")) == {
        "/O=tippy_peer/CN=tippy_peer"
    }


def test_a_node_with_another_protocol_is_kept_out(make_cluster):
    cluster = make_cluster(TWO)
    a, b = cluster
    a.sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    assert "version 99 of tippy's protocol" in refusal(a, r"SELECT tippy.serve('\x0063')", "08P01")

    # As if "a" had been upgraded while both were stopped.
    alive = records(cluster.etcd)["alive/a"]
    for node in cluster:
        node.stop()
    lease = json.loads(cluster.etcd.ctl("lease", "grant", "600", "--write-out=json"))["ID"]
    cluster.etcd.ctl("put", f"--lease={lease:x}", "/tippy/postgres/alive/a", json.dumps(alive | {"protocol": 99}))
    b.start()
    wait_until(lambda: 'node "a" speaks version 99' in findings(b))
    assert "upgrade them together" in refusal(b, "TABLE t", "55000")
    newcomer = cluster.new_node("east", "c").start()
    assert "speaks version 99" in refusal(newcomer, "CREATE EXTENSION tippy", "55000")
    cluster.nodes.pop("c").close()

    cluster.etcd.ctl("lease", "revoke", f"{lease:x}")
    a.start()
    assert wait_until(lambda: b.value("TABLE t"), ignore=psycopg.OperationalError) == 1
