"""What the tests of memory nodes share."""

import contextlib

from harness import wait_until, workspace

MB = 2**20

# 448 bytes that are cheap to make, and do not compress beside those of the neighbouring rows.
NOISE = "(SELECT string_agg(sha512(int4send(n)), '') FROM generate_series(1, 256) n)"
BODY = f"substr({NOISE}, 1 + mod(449 * id, 15919), 448)"

SECRET = "correct horse battery staple"


def on(node, settings=None):
    """The settings of a server on a node.  Little fits in its cache, and nothing reads or writes unasked."""
    usual = {"tippy.memory_node": node.address, "tippy.cache_size": "1MB", "autovacuum": False}
    return usual | {"tippy.sweep_interval": "1h", "tippy.memory_node_timeout": "60s"} | (settings or {})


def impatient(node, settings=None):
    return on(node, {"tippy.memory_node_timeout": "3s"} | (settings or {}))


def create(database, rows=0, table="t"):
    database.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, body bytea) USING tippy")
    insert(database, 1, rows, table)


def insert(database, first, last, table="t"):
    database.sql(f"INSERT INTO {table} SELECT id, {BODY} FROM generate_series({first}, {last}) id")


def right_rows(database, table="t"):
    return database.value(f"SELECT count(*) FROM {table} WHERE body = {BODY}")


def stats(database):
    return database.value("SELECT to_jsonb(s) FROM tippy.memory_node_stats() s")


@contextlib.contextmanager
def counting(database):
    """Gives a dictionary that has, after the block, how much each counter has grown."""
    before, grown = stats(database), {}
    yield grown
    grown.update({name: value - before[name] for name, value in stats(database).items()})


def await_tables(server, node):
    """Wait until the node has exactly the tables of its directory in memory, and the server knows."""

    def in_memory():
        on_disk = sum(file.stat().st_size for file in node.store_of(server).glob("leveldb/*.ldb"))
        return stats(server)["resident_bytes"] == on_disk

    wait_until(in_memory, "the tables to be in memory", ignore=FileNotFoundError)


def secret_file(text=SECRET):
    path = workspace().new_directory("secret") / "secret"
    path.write_bytes(text.encode())
    path.chmod(0o600)
    workspace().give(path)
    return path
