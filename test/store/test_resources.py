"""Memory is bounded by settings, and disk space comes back."""

import contextlib
import os
import random
import statistics
import threading
from pathlib import Path

import psutil
import pytest

from harness import ServerError, wait_until
from store.helpers import Faults, stat, store_files

MB = 2**20

# 400 bytes, of which half do not compress.
BODY = """
    substr(sha512(int8send(4 * id)) || sha512(int8send(4 * id + 1)) || sha512(int8send(4 * id + 2))
           || sha256(int8send(4 * id + 3)), 1, 200) || repeat('x', 200)::bytea
"""


class MemoryWatch(threading.Thread):
    """The most private memory that any one of the server's processes has had."""

    def __init__(self, server):
        super().__init__(daemon=True)
        self.server = server
        self.done = threading.Event()
        self.peaks = {}

    def run(self):
        while not self.done.wait(0.1):
            for process in self.server.processes():
                with contextlib.suppress(psutil.Error, OSError):
                    status = dict(
                        line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    )
                    private = sum(int(status.get(field, "0").split()[0]) for field in ("RssAnon", "RssFile")) * 1024
                    name = "storage worker" if "storage worker" in " ".join(process.cmdline()) else "others"
                    self.peaks[name] = max(self.peaks.get(name, 0), private)


def copy_and_scan(server, rows, width):
    server.sql("CREATE TABLE t (id bigint, body text) USING tippy")
    watch = MemoryWatch(server)
    watch.start()
    rng = random.Random(1)
    with server.connect() as session:
        with session.cursor().copy("COPY t FROM STDIN") as copy:
            for first in range(0, rows, 10000):
                text = rng.randbytes(10000 * width // 2).hex()
                copy.write("".join(f"{first + i}\t{text[i * width : (i + 1) * width]}\n" for i in range(10000)))
        totals = session.sql("SELECT count(*), sum(id), sum(octet_length(body)) FROM t")
        session.sql("VACUUM t")
    watch.done.set()
    watch.join()
    assert totals == [(rows, rows * (rows - 1) // 2, rows * width)]
    print({name: peak // MB for name, peak in watch.peaks.items()}, stat(server, "disk_bytes") // MB)
    return watch.peaks


unsanitized = pytest.mark.skipif("SANITIZE" in os.environ, reason="sanitizers take memory of their own")


@unsanitized
def test_no_process_grows_with_the_table(make_server):
    peaks = copy_and_scan(make_server({"tippy.cache_size": "16MB", "maintenance_work_mem": "4MB"}), 500_000, 400)
    assert peaks["storage worker"] < 60 * MB
    assert peaks["others"] < 40 * MB


@unsanitized
@pytest.mark.slow
def test_ten_million_rows_with_the_default_cache(make_server):
    peaks = copy_and_scan(make_server({"shared_buffers": None}), 10_000_000, 400)
    assert peaks["storage worker"] < 200 * MB
    assert peaks["others"] < 100 * MB


def directory_size(server):
    """Files come and go while we count."""
    return wait_until(lambda: sum(file.stat().st_size for file in server.store.glob("*/*")), ignore=FileNotFoundError)


def test_rows_take_less_disk_than_on_heap(make_server):
    server = make_server()
    for method in ("tippy", "heap"):
        server.sql(f"CREATE TABLE {method} USING {method} AS SELECT id, {BODY} FROM generate_series(1, 50000::int8) id")
    server.sql("SELECT tippy.compact()")
    size = directory_size(server) + server.value("SELECT pg_relation_size('tippy')")
    print(size / server.value("SELECT pg_relation_size('heap')"))
    assert size <= 0.7 * server.value("SELECT pg_relation_size('heap')")


@pytest.mark.local_disk
def test_the_disk_gets_its_work_in_small_pieces(make_server):
    """A commit's flush waits for whatever the disk is doing."""
    server = make_server(start=False)
    faults = Faults(server)
    server.start().sql("CREATE EXTENSION tippy")
    server.sql(f"CREATE TABLE t USING tippy AS SELECT id, {BODY} FROM generate_series(1, 20000::int8) id")
    server.sql("SELECT tippy.compact()")
    table = max(store_files(server, "*.ldb"), key=lambda file: file.stat().st_size)
    size = table.stat().st_size
    sent = faults.pieces("send", table.name)
    assert size > 4 * MB and size - sum(sent) < MB / 2 and max(sent) <= MB / 4

    server.sql("DROP TABLE t")
    server.sql("SELECT tippy.compact()")
    wait_until(lambda: sum(faults.pieces("cut", table.name)) == size, "the table to be emptied")
    assert max(faults.pieces("cut", table.name)) <= MB / 2


AUTOMATIC = {"tippy.cache_size": "8MB", "autovacuum_naptime": 1, "tippy.sweep_interval": "200ms"}
FILL = f"INSERT INTO t SELECT id, {BODY} FROM generate_series(1, 20000::int8) id"

# A new version that resembled the old one would compress to nothing beside it.
UPDATE = f"UPDATE t SET body = (SELECT {BODY} FROM (SELECT id + 20000::int8 * hashtext(body::text)) v(id))"


def test_space_comes_back_by_itself(make_server):
    """Each of these would leave 4 MB."""
    server = make_server(AUTOMATIC)
    for number, removal in enumerate(
        ["COMMIT; DELETE FROM t", "ROLLBACK", "COMMIT; TRUNCATE t", "COMMIT; DROP TABLE t"]
    ):
        with server.connect() as session:
            session.sql(f"CREATE SCHEMA s{number}; SET search_path = s{number}")
            session.sql("CREATE TABLE t (id bigint, body bytea) USING tippy")
            session.sql(f"BEGIN; {FILL}; SELECT tippy.flush()")
            assert directory_size(server) > 4 * MB
            session.sql(removal)
    wait_until(lambda: directory_size(server) < MB, "the space to come back")


def test_many_small_dropped_tables_give_back_their_space(make_server):
    server = make_server(AUTOMATIC)
    rows = f"SELECT id, {BODY} FROM generate_series({{0}} * 200::int8, {{0}} * 200 + 199) id"
    server.sql(";".join(f"CREATE TABLE t{n} USING tippy AS {rows.format(n)}" for n in range(50)))
    server.sql("SELECT tippy.compact()")
    assert directory_size(server) > 2 * MB
    server.sql("DROP TABLE " + ", ".join(f"t{n}" for n in range(50)))
    wait_until(lambda: directory_size(server) < 0.3 * MB, "the space to come back")


def test_autovacuum_alone_gives_back_the_space_of_updates(make_server):
    server = make_server(AUTOMATIC)
    server.sql("CREATE TABLE t (id bigint PRIMARY KEY, body bytea) USING tippy")
    server.sql(FILL)
    server.sql("SELECT tippy.compact()")
    live = directory_size(server)

    # Each round leaves as much garbage as there are rows, twice over.
    for _ in range(3):
        with server.connect() as session:
            session.sql(f"BEGIN; {UPDATE}; {UPDATE}; SELECT tippy.flush()")
            assert directory_size(server) > 2.5 * live
            session.sql("COMMIT")
        wait_until(lambda: directory_size(server) < 1.5 * live, "the garbage to go")
    assert server.value("SELECT count(DISTINCT body) FROM t") == 20000


@pytest.mark.slow
def test_disk_use_levels_off_under_updates_that_never_pause(make_server):
    """Sizes are in multiples of the live rows', which the updates rewrite 18 times."""
    server = make_server(AUTOMATIC)
    server.sql("CREATE TABLE t (id bigint PRIMARY KEY, body bytea) USING tippy")
    server.sql(FILL)
    server.sql("SELECT tippy.compact()")
    live = directory_size(server)
    sizes = []
    with server.connect() as session:
        for step in range(180):
            session.sql(f"{UPDATE} WHERE id % 10 = {step % 10}")
            sizes.append(directory_size(server) / live)
    thirds = [statistics.mean(sizes[start : start + 60]) for start in (0, 60, 120)]
    print(thirds, max(sizes))
    assert thirds[2] < 1.5 * thirds[1]
    assert max(sizes) < 14


def test_a_bad_setting_names_its_cure(make_server):
    with pytest.raises(ServerError, match="Set max_worker_processes to at least 3"):
        make_server({"max_worker_processes": 2})
    server = make_server({"tippy.cache_size": "8kB"})
    assert 'outside the valid range for parameter "tippy.cache_size" (1024' in server.log()
