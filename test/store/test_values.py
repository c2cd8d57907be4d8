"""The store's own interface, against a dictionary."""

import random
import struct

import psycopg
import pytest

from harness import wait_until
from harness.processes import stopped_process
from store.helpers import VALUE_MAX, install_probes, make_key, put, random_key, stat

FIRST = struct.pack(">I", 1) + bytes(45)
LAST = b"\xff" * 49

# Nothing but the test removes values, and few of them fit in the cache.
SETTINGS = {"autovacuum": False, "tippy.cache_size": "1MB"}


def scan(session, first=FIRST, last=LAST, with_data=True):
    return session.sql("SELECT * FROM probe_scan(%s, %s, %s)", [first, last, with_data])


@pytest.fixture
def store(make_server):
    server = make_server(SETTINGS)
    install_probes(server)
    return server


def test_random_operations_across_restarts_and_crashes(store):
    rng = random.Random(1)
    model, used = {}, set()
    for end in ("fast", "kill", "immediate", "checkpoint and kill"):
        with store.connect() as session:
            for _ in range(6):
                keys = sorted({random_key(rng) for _ in range(400)} - used)
                sizes = rng.choices([0, 1, 400, 9000, VALUE_MAX], [5, 5, 200, 10, 1], k=len(keys))
                values = {key: rng.randbytes(size) for key, size in zip(keys, sizes, strict=True)}
                used.update(keys)
                put(session, values)
                model |= values

                wanted = [*rng.sample(sorted(model), 300), make_key(storage=5)]
                assert session.sql("SELECT * FROM probe_get_many(%b)", [wanted]) == [(k, model.get(k)) for k in wanted]
                for key in wanted[-20:]:
                    assert session.value("SELECT probe_get(%s)", [key]) == model.get(key)

                session.sql("SELECT probe_delete(%b)", [wanted[:100]])
                for key in wanted[:100]:
                    del model[key]

                first, last = sorted(rng.sample(sorted(used), 2))
                assert scan(session, first, last, False) == [(k, None) for k in sorted(model) if first <= k <= last]

            bound = random_key(rng)
            session.sql("SELECT probe_delete_space(%s)", [bound])
            model = {k: v for k, v in model.items() if k[:12] != bound[:12] or k[37:45] >= bound[37:45]}
            if "checkpoint" in end:
                session.sql("CHECKPOINT")

        if "kill" in end:
            store.kill()
            store.start()
        else:
            store.restart(mode=end)
        assert scan(store) == sorted(model.items())
        assert [key[:12] for key in store.column("SELECT key FROM probe_spaces()")] == sorted({k[:12] for k in model})


def test_the_cache_answers_what_was_just_written_or_read(store):
    key = make_key()
    put(store, {key: b"x"})
    assert store.value("SELECT probe_get(%s)", [key]) == b"x"
    assert (stat(store, "cache_hits"), stat(store, "cache_misses")) == (1, 0)

    store.restart()
    assert store.column("SELECT probe_get(%s) FROM generate_series(1, 3)", [key]) == [b"x"] * 3
    assert (stat(store, "cache_hits"), stat(store, "cache_misses")) == (2, 1)


@pytest.mark.parametrize("cache_size", ["1MB", "128MB"])
def test_deleted_values_give_back_their_space_unasked(store, cache_size):
    """With the larger cache, the values and their deletions reach one table file together."""
    store.restart({"tippy.cache_size": cache_size})
    rng = random.Random(2)
    for storage in (1, 2):
        put(store, {make_key(storage=storage, clock=i): rng.randbytes(1000) for i in range(5000)})
    store.sql("SELECT probe_delete_space(%s)", [make_key(storage=1, clock=2**63)])
    wait_until(lambda: stat(store, "disk_bytes") < 5.5e6, "the first space to go")
    assert store.column("SELECT bytes FROM probe_spaces()") == [pytest.approx(5e6, rel=0.05)]

    store.sql("SELECT probe_delete(%b)", [[make_key(storage=2, clock=i) for i in range(5000) if i % 10]])
    wait_until(lambda: stat(store, "disk_bytes") < 0.6e6, "most of the second to go")
    assert sum(file.stat().st_size for file in store.store.glob("leveldb/*")) < 0.6e6
    assert len(scan(store)) == 500


def test_a_bulk_writer_that_fills_the_write_buffer_holds_up_no_other(store):
    put(store, {make_key(storage=3): b""})
    with store.connect() as session, stopped_process(stat(store, "worker_pid")):
        session.sql("SET tippy.store_timeout = 100")
        with pytest.raises(psycopg.errors.IoError, match="did not answer"):
            put(session, {make_key(clock=i): bytes(40000) for i in range(20)})
        for i in range(100):
            put(session, {make_key(storage=2, clock=i): bytes(1000)})
