"""pgbench, unchanged: directly, and through PgBouncer."""

import pytest

from clients.helpers import assert_balanced, run_tpcb
from harness import wait_until
from harness.daemon import Daemon
from harness.database import Database
from harness.workspace import free_port, workspace

SHARED_TABLES = """
    SELECT count(*) FROM pg_class c JOIN pg_am a ON a.oid = relam WHERE relname ~ '^pgbench' AND amname = 'tippy'
"""


class PgBouncer(Daemon, Database):
    """Pools the sessions of one node by transaction, over two connections."""

    def __init__(self, node):
        Daemon.__init__(self, f"pgbouncer-{node.name}")
        Database.__init__(self, free_port(), node.dbname)
        self.node = node

    def start(self):
        config = self.directory / "pgbouncer.ini"
        config.write_text(f"""
[databases]
{self.dbname} = host={self.node.host} port={self.node.port} user=postgres
[pgbouncer]
listen_addr = {self.host}
listen_port = {self.port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
""")
        workspace().give(config)
        self._launch(["/usr/sbin/pgbouncer", config], {})
        wait_until(lambda: self.run("pg_isready", check=False).returncode == 0, "PgBouncer to listen")
        return self


def test_tpcb_from_two_nodes_at_once(site, cleanup):
    sg1, sg2, va1 = site
    sg2.run("pgbench", "--initialize", "--foreign-keys")
    assert [node.value(SHARED_TABLES) for node in site] == [4] * 3
    assert va1.value("SELECT count(*) FROM pgbench_accounts") == 100000

    # The rows are sg2's: first they are near for one of the two, then for neither.
    done = run_tpcb([sg2, va1])
    done += run_tpcb([sg1, va1], "--protocol=prepared")
    assert_balanced(site, done)

    # PgBouncer 1.18 has no prepared statements that outlast a transaction.
    pools = [cleanup.enter_context(PgBouncer(node)) for node in (sg1, va1)]
    done += run_tpcb(pools, clients=5, transactions=10)
    done += run_tpcb(pools, "--protocol=extended", clients=5, transactions=5)
    assert_balanced(site, done)


def test_a_pooled_session_keeps_nothing_of_another_clients_transaction(site, cleanup):
    sg1, _, va1 = site
    pool = cleanup.enter_context(PgBouncer(va1))
    with pool.connect() as session:
        session.sql("CREATE TABLE notes (tenant text)")
        session.sql("CREATE VIEW mine AS SELECT * FROM notes WHERE tenant = current_setting('app.tenant', true)")
    sg1.sql("INSERT INTO notes VALUES ('a'), ('b')")

    with pool.connect() as first, pool.connect() as second, pool.connect() as third:
        for session, tenant in [(first, "a"), (second, "b")]:
            session.sql(f"BEGIN; SET LOCAL app.tenant = '{tenant}'")
        for session in (first, second):
            assert session.execute("DELETE FROM mine").rowcount == 1
        first.sql("ROLLBACK")
        second.sql("COMMIT")
        assert third.sql("TABLE mine") == []
        assert third.column("TABLE notes") == ["a"]


@pytest.mark.parametrize("method", ["range", pytest.param("hash", marks=pytest.mark.slow)])
def test_partitioned_accounts(site, method):
    sg1, sg2, va1 = site
    va1.run("pgbench", "--initialize", "--init-steps=dtGpf", "--partitions=3", f"--partition-method={method}")
    assert [node.value(SHARED_TABLES) for node in site] == [6] * 3
    assert_balanced(site, run_tpcb([sg1, va1]) + run_tpcb([sg1, sg2], "--protocol=prepared"))
