"""What the tests of the store share."""

import contextlib
import functools
import struct
from pathlib import Path

from psycopg import sql

from harness import wait_until, workspace

HERE = Path(__file__).parent

VALUE_MAX = 128 * 1024

PROBES = {
    "probe_put": "(bytea[], bytea[]) RETURNS void",
    "probe_get": "(bytea) RETURNS bytea",
    "probe_get_many": "(bytea[]) RETURNS TABLE (key bytea, data bytea)",
    "probe_scan": "(bytea, bytea, boolean) RETURNS TABLE (key bytea, data bytea)",
    "probe_delete": "(bytea[]) RETURNS void",
    "probe_delete_space": "(bytea) RETURNS void",
    "probe_spaces": "() RETURNS TABLE (key bytea, bytes bigint)",
    "probe_compact": "(oid) RETURNS void",
    "probe_log_future_record": "() RETURNS void",
    "probe_shards": "(oid) RETURNS TABLE (first uuid, number integer, bytes bigint)",
}


@functools.cache
def module(name):
    return workspace().build_module(HERE / f"{name}.c")


def install_probes(database):
    for name, signature in PROBES.items():
        create = sql.SQL(f"CREATE FUNCTION {name}{signature} LANGUAGE c STRICT AS {{}}")
        database.sql(create.format(module("probe")))


def make_key(database=1, storage=1, kind=0, shard_key=bytes(16), serial=0, clock=0, part=0):
    return struct.pack(">IQB16sQQI", database, storage, kind, shard_key, serial, clock, part)


def random_key(rng):
    """Its numbers lie at the edges of their encodings."""

    def edge(bits):
        return (
            rng.choice([0, *(2**n for n in range(7, bits, 8)), *(2**n for n in range(8, bits, 8))]) + near()
        ) % 2**bits

    def near():
        return rng.randint(-2, 2)

    counter = rng.choice([0, 2**50, 2**62 - 1])
    serial = rng.choice([0, edge(64)])
    clock = rng.choice([edge(64), ((serial or counter) + rng.choice([-1, 1]) * edge(64)) % 2**64])
    space = rng.choice([1, 2**32 - 1]), rng.choice([0, 2**64 - 1])
    return make_key(*space, rng.choice([0, 255]), struct.pack(">QQ", 7, 2**63 + counter), serial, clock, edge(32))


def put(session, values):
    session.sql("SELECT probe_put(%b, %b)", [list(values), list(values.values())])


def stat(database, name):
    return database.value(f"SELECT {name} FROM tippy.store_stats()")


def store_files(server, pattern):
    return sorted((server.store / "leveldb").glob(pattern))


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def base_backup(server, *options):
    target = workspace().new_directory("backup")
    server.run("pg_basebackup", "--no-sync", "--checkpoint=fast", f"--pgdata={target}", *options)
    return target


def make_standby(make_server, primary, start=True):
    return make_server(primary.settings, data=base_backup(primary, "--write-recovery-conf"), start=start)


def wait_for_replay(primary, standby):
    """A commit flushes all WAL before it."""
    primary.sql("SELECT pg_logical_emit_message(true, 'test', '')")
    position = primary.value("SELECT pg_current_wal_flush_lsn()")
    wait_until(lambda: standby.value("SELECT pg_last_wal_replay_lsn() >= %s", [position]), "the standby to catch up")


class Faults:
    """The controls of faults.c, for a server that has yet to start."""

    def __init__(self, server):
        self.server = server
        self.directory = workspace().new_directory("faults")
        self.journal = self.directory / "journal"
        preloaded = [*workspace().sanitizer_environment.get("LD_PRELOAD", "").split(), module("faults")]
        server.env |= {"LD_PRELOAD": " ".join(preloaded), "TIPPY_FAULTS": str(self.directory)}
        server.settings["fsync"] = True

    @contextlib.contextmanager
    def disk(self, fault):
        (self.directory / fault).touch()
        try:
            yield
        finally:
            (self.directory / fault).unlink()

    def shift_clock(self, seconds):
        """From the next start on."""
        self.server.env["TIPPY_CLOCK_SHIFT"] = str(seconds)

    def entries(self):
        return [line.split() for line in self.journal.read_text().split("\n")[:-1]]

    def pieces(self, action, name):
        """The sizes in which a file of the store was sent ahead to the disk ("send"), or emptied ("cut")."""
        lines = (line.split() for line in (self.directory / "pieces").read_text().split("\n")[:-1])
        return [int(size) for done, size, file, *_ in lines if (done, file) == (action, name)]

    def synced_paths(self):
        return [path for action, path, *_ in self.entries() if action == "sync"]

    def lose_power(self, rng, machine=None):
        """Kill the server, or only its memory node, and drop or garble what the store has not synced.

        Returns the bytes affected.
        """
        (machine or self.server).kill()
        sizes, names = {}, {}
        for action, path, inode, size, *listing in self.entries():
            sizes[int(inode)] = int(size) if action == "create" else max(int(size), sizes.get(int(inode), 0))
            names[path] = listing

        lost = 0
        for file in sorted(self.server.store.glob("*/*")):
            status = file.stat()
            synced = min(sizes.get(status.st_ino, 0), status.st_size)
            lost += status.st_size - synced
            if file.name not in names[str(file.parent)] and rng.random() < 0.7:
                file.unlink()
                continue
            with file.open("r+b") as contents:
                contents.truncate(synced)
                contents.seek(synced)
                contents.write(rng.choice([bytes, rng.randbytes])(rng.choice([0, status.st_size - synced])))
        return lost
