"""Links from the node "near" to the node "far", driven through links.c."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import psycopg
import pytest

from harness import Cluster, wait_until, workspace

FUNCTIONS = {
    "link_acquire": "(int) RETURNS int8",
    "link_add": "(int8, text, bytea) RETURNS void",
    "link_send": "(int8) RETURNS void",
    "link_next": "(int8, int, int, OUT kind text, OUT data bytea, OUT unsent bool)",
    "link_cancel": "(int8) RETURNS void",
    "link_release": "(int8) RETURNS void",
    "link_calls": "() RETURNS int8",
}
MAX_NODES = 64
END = ("end", b"")
BROKEN = ("broken", b"40001")
CANCELLED = ("error", b"57014")
PID = "SELECT pg_backend_pid()::text"
LINK_SESSIONS = "FROM pg_stat_activity WHERE application_name = 'tippy link from near'"


class Link:
    def __init__(self, session, node):
        self.session = session
        self.node = node
        self.address = session.value("SELECT link_acquire(%s)", [node])
        self.unsent = None

    def add(self, command, argument=None):
        self.session.sql("SELECT link_add(%s, %s, %b)", [self.address, command, argument])

    def send(self, *commands):
        for command in commands:
            self.add(command)
        self.session.sql("SELECT link_send(%s)", [self.address])

    def next(self, timeout_ms=60000, report=False):
        arguments = [self.address, timeout_ms, self.node if report else None]
        cursor = self.session.execute("SELECT * FROM link_next(%s, %s, %s)", arguments, binary=True)
        kind, data, self.unsent = cursor.fetchone()
        return kind and (kind, data)

    def batch(self):
        """The replies up to the end of a batch, or of the link."""
        replies = [self.next()]
        while replies[-1][0] not in ("end", "broken"):
            replies.append(self.next())
        return replies

    def call(self, *commands):
        self.send(*commands)
        return self.batch()

    def value(self, *commands):
        (kind, data), end = self.call(*commands)
        assert (kind, end) == ("row", END)
        return data.decode()

    def cancel(self):
        self.session.sql("SELECT link_cancel(%s)", [self.address])

    def release(self):
        self.session.sql("SELECT link_release(%s)", [self.address])


class Pair:
    def __init__(self, cluster):
        self.near, self.far, self.wan = cluster["near"], cluster["far"], cluster.wan
        self.sessions = []
        library = workspace().build_module(Path(__file__).with_name("links.c"))
        for name, signature in FUNCTIONS.items():
            self.near.sql(f"CREATE FUNCTION {name} {signature} LANGUAGE c AS '{library}'")
        self.far.sql("CREATE TABLE t (id int CONSTRAINT t_id UNIQUE)")
        self.far_id = next(node for node in range(MAX_NODES) if self.answers_as(node, b"far"))

    def answers_as(self, node, name):
        with self.near.connect() as session:
            return Link(session, node).call("SELECT current_setting('tippy.node')") == [("row", name), END]

    def link(self, session=None):
        if not session:
            session = self.near.connect()
            self.sessions.append(session)
        return Link(session, self.far_id)

    def worker(self):
        query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy peer worker'"
        return wait_until(lambda: self.near.column(query), "the peer worker")[0]

    def wait_for_sessions(self, condition, count):
        query = f"SELECT count(*) {LINK_SESSIONS} AND {condition}"
        wait_until(lambda: self.far.value(query) == count, f"{count} sessions with {condition}")

    def wait_until_idle(self):
        self.wait_for_sessions("state <> 'idle'", 0)

    def wait_until_reachable(self):
        wait_until(lambda: self.answers_as(self.far_id, b"far"), "far to answer")

    @contextlib.contextmanager
    def limited_to(self, connections, wait="60s"):
        self.near.reload({"tippy.peer_connections": connections, "tippy.peer_wait_timeout": wait})
        wait_until(lambda: self.far.value(f"SELECT count(*) {LINK_SESSIONS}") <= connections)
        yield
        self.near.reload({"tippy.peer_connections": None, "tippy.peer_wait_timeout": None})


@pytest.fixture(scope="module")
def shared_pair():
    settings = {"tippy.failure_timeout": "3s", "tippy.peer_conninfo": "user=postgres"}
    cluster = Cluster({"here": ["near"], "there": ["far"]}, settings, round_trip_ms=0)
    with contextlib.closing(cluster):
        cluster.start(wait=False).wait_up()
        yield Pair(cluster)


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    while shared_pair.sessions:
        shared_pair.sessions.pop().close()
    shared_pair.wan.round_trip_ms = 0
    shared_pair.wait_until_reachable()
    shared_pair.wait_until_idle()
    shared_pair.far.sql("TRUNCATE t")


def test_batches_are_answered_in_order(pair):
    link = pair.link()
    calls = link.session.value("SELECT link_calls()")
    link.send("SELECT 'a' UNION ALL SELECT 'b'", "SELECT 'none' WHERE false", "SELECT NULL", "SELECT")
    link.send()
    link.send("DO $$BEGIN RAISE NOTICE 'hello'; END$$", "INSERT INTO t VALUES (1)", "SELECT 1 / 0", "SELECT 'skipped'")
    link.send("SELECT count(*)::text FROM t")

    assert link.batch() == [("row", b"a"), ("row", b"b"), ("row", b""), ("row", b""), END]
    assert link.batch() == [END]
    assert link.batch() == [("notice", b"00000"), ("error", b"22012"), END]
    assert link.batch() == [("row", b"0"), END]
    assert link.next(timeout_ms=1) is None
    assert link.session.value("SELECT link_calls()") == calls + 4


@pytest.mark.parametrize("size", [0, 1, 32 * 1024, 64 * 1024 + 1, 20_000_000])
def test_values_of_any_size_come_back(pair, size):
    value = random.Random(size).randbytes(size)
    link = pair.link()
    for _ in range(3):
        link.add("SELECT $1", value)
        link.send()
    assert [link.batch() == [("row", value), END] for _ in range(3)] == [True] * 3


def test_reports_keep_their_fields_and_name_the_node(pair):
    link = pair.link()
    notices = []
    link.session.add_notice_handler(lambda notice: notices.append((notice.severity, notice.message_hint)))
    link.send("DO $$BEGIN RAISE WARNING 'w' USING HINT = '100%s'; INSERT INTO t VALUES (1), (1); END$$")

    link.next(report=True)
    assert notices == [("WARNING", "100%s")]
    with pytest.raises(psycopg.errors.UniqueViolation) as raised:
        link.next(report=True)
    fields = raised.value.diag
    assert (fields.schema_name, fields.table_name, fields.constraint_name) == ("public", "t", "t_id")
    assert fields.message_detail == "Key (id)=(1) already exists."
    assert fields.context.startswith('SQL statement "INSERT')
    assert fields.context.endswith('\non node "far"')


def test_unread_rows_stay_with_the_peer(pair):
    worker = psutil.Process(pair.worker())
    before = worker.memory_info().rss
    link = pair.link()
    link.send("SELECT repeat('x', 10000), generate_series(1, 30000)")
    pair.wait_for_sessions("wait_event = 'ClientWrite'", 1)

    assert pair.link().value("SELECT 'others go on'") == "others go on"
    read = "SELECT count(*) FROM generate_series(1, 30000) WHERE length((link_next(%s, 60000, NULL)).data) = 10000"
    assert link.session.value(read, [link.address]) == 30000
    assert link.next() == END

    # AddressSanitizer holds on to freed memory.
    if not workspace().sanitizer_environment:
        assert worker.memory_info().rss - before < 10_000_000


@pytest.mark.parametrize("last", ["SELECT 1", "SELECT 1 / 0", "SAVEPOINT s"])
def test_release_rolls_back_and_the_connection_outlives_the_session(pair, last):
    with pair.limited_to(1):
        first = pair.link()
        pid = first.value("BEGIN", "INSERT INTO t VALUES (1)", PID)
        first.call(last)
        first.add("COMMIT")
        first.release()
        first.session.close()

        second = pair.link()
        assert second.value(PID) == pid
        assert second.value("SELECT count(*)::text FROM t") == "0"


@pytest.mark.parametrize("running", ["SELECT pg_sleep(600)", "SELECT generate_series(1, 1e12::int8)"])
@pytest.mark.parametrize("ending", ["release", "exit"])
def test_what_nobody_waits_for_is_cancelled(pair, running, ending):
    with pair.limited_to(1):
        first = pair.link()
        pid = first.value("BEGIN", "INSERT INTO t VALUES (1)", PID)
        first.send(running)
        pair.wait_for_sessions("state = 'active'", 1)
        if ending == "release":
            first.release()
        else:
            pair.near.sql("SELECT pg_terminate_backend(%s)", [first.session.info.backend_pid])

        assert pair.link().value("SELECT pg_backend_pid() || ' ' || count(*) FROM t") == f"{pid} 0"


def test_cancel_hits_earlier_batches_and_never_later_ones(pair):
    link = pair.link()
    link.value(PID)
    for _ in range(10):
        link.send("SELECT pg_sleep(600)")
        link.send("SELECT pg_sleep(600)")
        link.cancel()
        link.send("SELECT 'spared' FROM pg_sleep(0.03)")
        assert [link.batch() for _ in range(3)] == [[CANCELLED, END], [CANCELLED, END], [("row", b"spared"), END]]

    # Here the batch ends while the cancel is on its way.
    pair.wan.round_trip_ms = 100
    link.send("SELECT pg_sleep(0.05)")
    link.cancel()
    link.send("SELECT 'spared' FROM pg_sleep(0.3)")
    link.batch()
    assert link.batch() == [("row", b"spared"), END]


def test_a_warm_call_is_one_round_trip_even_behind_a_rollback(pair):
    round_trip = 0.2
    with pair.limited_to(1):
        link = pair.link()
        link.value("BEGIN", PID)
        pair.wan.round_trip_ms = round_trip * 1000
        trips = []
        while 1 not in trips and len(trips) < 20:
            link.release()
            link = pair.link(link.session)
            began = time.monotonic()
            link.value("BEGIN", PID)
            trips.append(round((time.monotonic() - began) / round_trip))
        assert min(trips) == 1
        link.release()


@pytest.mark.parametrize("spares", [2, 5])
def test_spare_connections_are_open_before_they_are_wanted(pair, spares):
    with pair.limited_to(1):
        pair.near.reload({"tippy.peer_spare_connections": spares})
    try:
        for lent in range(1, 4):
            pair.link().value("BEGIN", PID)
            pair.wait_for_sessions("state = 'idle in transaction'", lent)
            wait_until(lambda: pair.far.value(f"SELECT count(*) {LINK_SESSIONS} AND state = 'idle'") >= spares)
    finally:
        pair.near.reload({"tippy.peer_spare_connections": None})


def test_waiting_for_a_connection(pair):
    with pair.limited_to(1):
        holder, cancelled, first, second = (pair.link() for _ in range(4))
        pid = holder.value(PID)
        for waiter in (cancelled, first, second):
            waiter.send(PID)
            assert waiter.next(timeout_ms=100) is None

        cancelled.cancel()
        assert (cancelled.next(), cancelled.unsent) == (BROKEN, True)
        for releasing, waiter in ((holder, first), (first, second)):
            releasing.release()
            assert waiter.batch() == [("row", pid.encode()), END]

        pair.near.reload({"tippy.peer_wait_timeout": "50ms"})
        late = pair.link()
        late.send(PID)
        with pytest.raises(psycopg.errors.SerializationFailure, match=r'(?s)node "far".*raise tippy.peer_connections'):
            late.next(report=True)


def test_many_sessions_share_few_connections(pair):
    def work(seed):
        chance = random.Random(seed)
        committed = []
        with pair.near.connect() as session:
            for number in range(seed * 100, seed * 100 + 40):
                link = pair.link(session)
                assert link.value("BEGIN", f"INSERT INTO t VALUES ({number}) RETURNING id::text") == str(number)
                ending = chance.choice(["commit", "release", "abandon", "cancel"])
                if ending == "commit":
                    assert link.call("COMMIT") == [END]
                    committed.append(number)
                elif ending != "release":
                    link.send(f"SELECT pg_sleep({chance.choice([0, 0.001, 600])})")
                    if ending == "cancel":
                        link.cancel()
                        assert link.batch()[-1] == END
                link.release()
        return committed

    with pair.limited_to(3), ThreadPoolExecutor(8) as threads:
        committed = [number for numbers in threads.map(work, range(8)) for number in numbers]
    assert pair.far.column("SELECT id FROM t ORDER BY id") == committed


def test_connections_that_the_peer_closes(pair):
    lent = pair.link()
    lent.value("BEGIN", PID)
    closed = pair.far.column(f"SELECT pid {LINK_SESSIONS}")
    pair.far.sql("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [closed])

    wait_until(lambda: len(set(pair.far.column(f"SELECT pid {LINK_SESSIONS}")) - set(closed)) >= 2, "two spare ones")
    assert int(pair.link().value(PID)) not in closed
    assert (lent.call("COMMIT"), lent.unsent) == ([BROKEN], False)
    with pytest.raises(psycopg.errors.SerializationFailure, match=r'(?s)connection to node "far".*administrator'):
        lent.next(report=True)
    lent.release()
    assert pair.link(lent.session).value("SELECT 'again'") == "again"


def test_a_node_that_is_down(pair):
    pair.far.stop()
    wait_until(lambda: (link := pair.link()).call(PID) == [BROKEN] and link.unsent, "a link that sent nothing")
    link = pair.link()
    link.send(PID)
    with pytest.raises(psycopg.errors.SerializationFailure, match=r'(?s)could not reach node "far".*is running'):
        link.next(report=True)

    pair.far.start()
    assert pair.link().value("SELECT 'back'") == "back"


def test_a_node_that_is_silent(pair):
    waiting, cancelling = pair.link(), pair.link()
    waiting.value(PID)
    cancelling.value(PID)
    with pair.far.frozen():
        waiting.send(PID)
        cancelling.send(PID)
        cancelling.cancel()
        assert (waiting.next(), waiting.unsent) == (BROKEN, False)
        assert cancelling.next() == BROKEN
        wait_until(lambda: (link := pair.link()).call(PID) == [BROKEN] and link.unsent, "a link that sent nothing")


def test_a_worker_that_exits_breaks_its_links_and_frees_far_locks(pair):
    spare, link = pair.link(), pair.link()
    spare.value(PID)
    spare.release()
    link.send("BEGIN", "LOCK t", "SELECT pg_sleep(600)")
    pair.wait_for_sessions("wait_event = 'PgSleep'", 1)

    pair.near.sql("SELECT pg_terminate_backend(%s)", [pair.worker()])
    assert (link.next(), link.unsent) == (BROKEN, False)
    assert pair.link(spare.session).value("SELECT count(*)::text FROM t") == "0"


def test_shutdown_does_not_wait_for_a_peer(pair):
    link = pair.link()
    link.value(PID)
    with pair.far.frozen():
        link.send(PID)
        link.cancel()
        pair.near.stop()
    assert "database system is shut down" in pair.near.log().splitlines()[-1]
    pair.near.start()
