"""Any node gives the answers of one server with heap tables."""

import random

import pytest

from route.helpers import outcome

SCHEMA = """
CREATE TYPE route_mood AS ENUM ('low', 'fine', 'high');
CREATE TYPE route_place AS (city text, since date);
CREATE TABLE posts (
    id tippy.key PRIMARY KEY, gone int, author text NOT NULL, n int CHECK (n < 10000), score numeric, tags text[],
    doc jsonb, at timestamptz, mood route_mood, place route_place, twice int GENERATED ALWAYS AS (n * 2) STORED
) USING {am};
ALTER TABLE posts DROP COLUMN gone;
CREATE INDEX ON posts (author, at);
CREATE TABLE likes (post tippy.key, who text, stars float8, PRIMARY KEY (post, who)) USING {am};
CREATE TABLE people (name text UNIQUE, karma bigint) USING {am};
"""

PER_NODE = """
CREATE TEMP TABLE wanted (name text, weight int) USING heap;
INSERT INTO wanted VALUES ('a1', 1), ('a3', 3), ('nobody', 0);
CREATE FUNCTION pg_temp.odd(int) RETURNS bool LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN $1 % 2 = 1; END';
CREATE FUNCTION pg_temp.fans(uuid) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM likes WHERE post = $1';
CREATE FUNCTION pg_temp.total() RETURNS float8 LANGUAGE sql STABLE AS 'SELECT sum(stars) FROM likes';
CREATE FUNCTION pg_temp.total_now() RETURNS float8 LANGUAGE sql VOLATILE AS 'SELECT sum(stars) FROM likes';
CREATE TEMP VIEW some_posts AS SELECT * FROM posts WHERE author < 'a3' WITH CHECK OPTION;
CREATE TEMP VIEW busy AS SELECT author, count(*) AS posts FROM posts GROUP BY author;
"""

NEW_POST = """
INSERT INTO posts (id, author, n, score, tags, doc, at, mood, place)
SELECT %s, 'a' || i %% 5, nullif(i %% 17, 0), i / 7.0, ARRAY['t' || i %% 3, 'ü"'], jsonb_build_object('k', i %% 4),
       timestamptz '2026-01-01 00:00Z' + i * interval '7 hours', (enum_range(NULL::route_mood))[i %% 3 + 1],
       ROW('c,' || i %% 2, date '2020-02-01' + i)::route_place
FROM (SELECT %s::int) AS numbers (i)
"""

QUERIES = [
    "SELECT * FROM posts",
    "SELECT posts FROM posts",
    "SELECT FROM posts",
    "SELECT tableoid::regclass::text, n FROM posts",
    "SELECT * FROM posts WHERE id = {far}",
    "SELECT * FROM posts WHERE {near} = id",
    "SELECT * FROM posts WHERE id = {stranger}",
    "SELECT * FROM posts WHERE id IN ({far}, {near}, {stranger}, NULL)",
    "SELECT * FROM posts WHERE id = ANY ('{{}}'::uuid[])",
    "SELECT count(*) FROM posts WHERE id = NULL",
    "SELECT n FROM posts WHERE id = {far} OR n = 3",
    "SELECT n FROM posts WHERE id <> {far}",
    "SELECT n FROM posts WHERE id = (SELECT id FROM posts ORDER BY at DESC LIMIT 1)",
    "SELECT n FROM posts WHERE id = {far} AND pg_temp.odd(n + twice + 1) IS NOT NULL",
    "SELECT id FROM posts WHERE false",
    "SELECT id FROM posts WHERE pg_temp.odd(n)",
    "SELECT id FROM posts WHERE pg_temp.odd(n) ORDER BY at LIMIT 3",
    "SELECT id FROM posts WHERE at > now() - interval '100 years' AND at::date < '2026-01-09'",
    "SELECT id FROM posts WHERE doc @> '{{\"k\": 1}}' AND 't1' = ANY (tags)",
    "SELECT id FROM posts WHERE mood > 'low' AND (place).city = 'c,1'",
    "SELECT id FROM posts WHERE place::text LIKE '%2020%' AND at::text LIKE '%02%'",
    "SELECT id FROM posts WHERE CASE n WHEN 1 THEN true WHEN 2 THEN author = 'a2' END",
    "SELECT id FROM posts WHERE author COLLATE \"und-x-icu\" < 'A3'",
    "SELECT id FROM posts WHERE 100 / (n - 3) > 0",
    "SELECT id FROM posts WHERE current_setting('TimeZone') = 'Asia/Tokyo' AND n = 2",
    "SELECT count(*) FROM posts WHERE current_setting('TimeZone') = 'UTC'",
    "SELECT count(*) FROM posts",
    "SELECT count(id), min(at), max(at), sum(score), avg(n), sum(n::bigint), bool_or(n > 3) FROM posts",
    "SELECT min(author) FROM posts",
    "SELECT max(mood), count(*) FILTER (WHERE n > 5), round(stddev(score), 6) FROM posts",
    "SELECT count(*), sum(n) FROM posts WHERE n > 9999",
    "SELECT count(DISTINCT author), string_agg(n::text, ',' ORDER BY at) FROM posts",
    "SELECT author, count(*) + 1, avg(score) FROM posts GROUP BY author HAVING sum(n) > 40",
    "SELECT date_trunc('day', at), mood, count(*) FROM posts GROUP BY 1, 2",
    "SELECT upper(author) || '!', n % 2 FROM posts GROUP BY upper(author), n % 2",
    "SELECT author, count(*) FROM posts WHERE author = 'a1' GROUP BY author",
    "SELECT id, author, count(*) FROM posts GROUP BY id",
    "SELECT author, mood, sum(n) FROM posts GROUP BY ROLLUP (author, mood)",
    "SELECT DISTINCT author FROM posts",
    "SELECT DISTINCT ON (author) author, n FROM posts ORDER BY author, at DESC LIMIT 3",
    "SELECT n FROM posts ORDER BY at DESC LIMIT 5",
    "SELECT n FROM posts ORDER BY id LIMIT 7 OFFSET 11",
    "SELECT n FROM posts ORDER BY id LIMIT 9223372036854775807 OFFSET 11",
    "SELECT n FROM posts ORDER BY id LIMIT ALL OFFSET 11",
    "SELECT n FROM posts ORDER BY id LIMIT 0",
    "SELECT n FROM posts ORDER BY id LIMIT (SELECT 4) OFFSET (SELECT NULL::int)",
    "SELECT weight, n FROM wanted, LATERAL (SELECT n FROM posts ORDER BY id LIMIT weight OFFSET weight) p",
    "SELECT name, karma FROM people WHERE name = 'a1'",
    "SELECT name, karma FROM people WHERE 'a2'::name = name",
    "SELECT count(*) FROM people WHERE name = 'nobody'",
    "SELECT a.karma, b.karma FROM people a, people b WHERE a.name = 'a0' AND b.name = 'a3'",
    "SELECT n, karma FROM posts LEFT JOIN people ON name = author WHERE id IN ({near}, {far})",
    "SELECT w.name, (SELECT karma FROM people WHERE name = w.name) FROM wanted w",
    "SELECT who, n, karma FROM likes JOIN posts ON id = post JOIN people ON name = author WHERE who = 'w5'",
    "SELECT at FROM posts WHERE author = 'a2' ORDER BY at LIMIT 4",
    "SELECT score FROM posts ORDER BY -score, n NULLS FIRST LIMIT 3",
    "SELECT n FROM posts ORDER BY n DESC FETCH FIRST 1 ROW WITH TIES",
    "SELECT count(*) FROM (SELECT FROM posts LIMIT 9) AS few",
    "SELECT n, rank() OVER (PARTITION BY author ORDER BY at) FROM posts",
    "SELECT unnest(tags) AS tag FROM posts ORDER BY at, tag LIMIT 5",
    "SELECT p.n, l.who FROM posts p JOIN likes l ON l.post = p.id",
    "SELECT p.n, l.who, 1 FROM posts p LEFT JOIN likes l ON l.post = p.id AND l.stars > 1 WHERE p.id = {far}",
    "SELECT p.n, l.mark FROM posts p LEFT JOIN (SELECT post, who || '!' AS mark FROM likes) l ON l.post = p.id",
    "SELECT count(*), avg(stars), row(min(who), 1) FROM likes WHERE post = {far}",
    "SELECT count(*), array_agg(who ORDER BY who) FROM likes WHERE post = {far}",
    "SELECT a.n, b.n FROM posts a, posts b WHERE a.id = {far} AND b.id = {near}",
    "SELECT name, n FROM wanted LEFT JOIN posts ON author = name AND n > weight",
    "SELECT name, (SELECT max(n) FROM posts WHERE author = name) FROM wanted",
    "SELECT name, t.n FROM wanted, LATERAL (SELECT n FROM posts WHERE author = name ORDER BY at LIMIT 2) t",
    "SELECT name, t.* FROM wanted LEFT JOIN LATERAL (SELECT n, weight AS w FROM posts WHERE n < weight) t ON true",
    "SELECT n, (SELECT count(*) FROM likes WHERE post = id) FROM posts WHERE n < 4",
    "SELECT n, pg_temp.fans(id) FROM posts WHERE n < 4",
    "SELECT n FROM posts WHERE EXISTS (SELECT FROM likes WHERE post = id AND stars > 1)",
    "SELECT n FROM posts WHERE author NOT IN (SELECT name FROM people WHERE karma > 2)",
    "SELECT author FROM posts UNION ALL SELECT name FROM people",
    "SELECT author FROM posts EXCEPT SELECT name FROM wanted",
    "WITH p AS MATERIALIZED (SELECT * FROM posts WHERE id = {far}) SELECT a.n FROM p a, p b",
    "WITH RECURSIVE r (i) AS (SELECT 1 UNION SELECT n FROM r, posts WHERE n = i + 1) SELECT * FROM r",
    "SELECT * FROM busy WHERE posts > 1",
    "SELECT -stars AS stars FROM likes WHERE post = {far} ORDER BY likes.stars LIMIT 1",
    "SELECT DISTINCT ON (likes.who) 1 AS who FROM likes WHERE post = {far}",
    "SELECT stars, -stars AS stars FROM likes WHERE post = {far} ORDER BY 1",
    "SELECT -stars AS stars FROM (SELECT * FROM likes WHERE post = {far}) a"
    " FULL JOIN (SELECT * FROM likes WHERE post = {far}) b USING (stars) ORDER BY stars + 0 LIMIT 1",
    "SELECT n FROM posts WHERE id = {far} FOR UPDATE",
    "SELECT n FROM posts WHERE n > 10 FOR SHARE",
    "SELECT xmin::text <> '0' FROM posts WHERE id = {far}",
    "SELECT count(DISTINCT ctid), bool_and(xmin::text <> '0') FROM posts",
    "SELECT a.n, b.xmax IS NULL, b FROM posts a JOIN posts b ON a.ctid = b.ctid",
    "SELECT n FROM posts WHERE ctid = ANY (ARRAY(SELECT ctid FROM posts WHERE author = 'a2'))",
    "SELECT count(*) FROM posts TABLESAMPLE SYSTEM (100)",
    "SELECT count(*) FROM wanted, LATERAL (SELECT FROM posts TABLESAMPLE BERNOULLI (100 * sign(weight))) s",
    "SELECT n FROM posts ORDER BY at LIMIT 5 FOR UPDATE SKIP LOCKED",
    "SELECT n, who FROM posts JOIN likes ON post = id WHERE pg_temp.odd(n) FOR NO KEY UPDATE OF likes",
]

# Each is run here for rows that are elsewhere, and rolled back.
WRITES = [
    "UPDATE posts SET n = weight FROM wanted WHERE author = name RETURNING posts.*, weight",
    "UPDATE posts SET score = score + 1 FROM likes WHERE post = id",
    "UPDATE posts SET n = 10000 FROM wanted WHERE author = name",
    "UPDATE posts SET (n, score) = (SELECT count(*), sum(stars) FROM likes WHERE post = id)",
    "UPDATE posts SET n = 1 WHERE pg_temp.odd(n)",
    "UPDATE posts SET tags[1] = 'x', tags[2] = 'y' WHERE id = {far}",
    "UPDATE some_posts SET n = n + 1 RETURNING n",
    "UPDATE some_posts SET author = 'out of the view'",
    "UPDATE likes SET post = {far}, who = 'moved' || who WHERE post = {near} RETURNING *",
    "UPDATE likes SET post = {near}, who = who || post",
    "UPDATE likes SET post = {stranger}, who = who || post",
    "UPDATE likes SET post = {far}",
    "UPDATE posts SET id = {far} WHERE id = {near}",
    "UPDATE people SET name = 'a0' FROM wanted WHERE people.name = wanted.name AND weight = 3",
    "DELETE FROM posts WHERE id IN (SELECT post FROM likes) RETURNING n, place",
    "DELETE FROM likes WHERE ctid IN (SELECT ctid FROM likes ORDER BY post, who LIMIT 40)",
    "DELETE FROM likes USING posts, wanted WHERE post = id AND n > weight",
    "WITH gone AS (DELETE FROM posts RETURNING n) SELECT sum(n), (SELECT count(*) FROM posts) FROM gone",
    "WITH new AS (INSERT INTO likes VALUES ({far}, 'cte') RETURNING who) TABLE new",
    "WITH unread AS (INSERT INTO likes SELECT id, 'cte' FROM posts) SELECT 1",
    "WITH unread AS (INSERT INTO likes SELECT id, 'w1' FROM posts) SELECT 1",
    "WITH a AS (DELETE FROM likes RETURNING *) INSERT INTO likes SELECT post, who, -stars FROM a",
    "WITH a AS (UPDATE people SET karma = 7) UPDATE people SET karma = 7 RETURNING name",
    "WITH a AS (INSERT INTO likes SELECT id, 'x' FROM posts RETURNING xmax, ctid) SELECT count(DISTINCT ctid) FROM a",
    "MERGE INTO people USING wanted ON wanted.name = people.name WHEN MATCHED THEN DELETE",
    "MERGE INTO people USING posts ON author = name WHEN MATCHED THEN UPDATE SET karma = 0",
    "MERGE INTO likes USING posts ON post = id AND who = 'w2' WHEN MATCHED AND n > 8 THEN DELETE"
    " WHEN MATCHED THEN UPDATE SET stars = n WHEN NOT MATCHED THEN INSERT VALUES (id, 'w2', -1)",
]


class World:
    """The same rows in the cluster and in a heap database, with a session on each node."""

    def __init__(self, cluster, heap):
        self.sessions = {node.name: node.connect() for node in cluster}
        self.heap = heap.connect()
        self.heap.sql(SCHEMA.format(am="heap"))
        self.sessions["va2"].sql(SCHEMA.format(am="tippy"))
        for session in [self.heap, *self.sessions.values()]:
            session.sql(PER_NODE)
            session.sql("SET TimeZone = 'Asia/Tokyo'; SET extra_float_digits = 0")

        self.keys = []
        for number in range(48):
            self.add_post(list(self.sessions)[number % 4], number)
        self.names = {"near": self.keys[4], "far": self.keys[2], "stranger": "00000000-0000-4000-8000-000000000001"}
        self.keys.append(self.names["stranger"])
        self.both("va1", NEW_POST, [self.names["stranger"], 99])
        self.both("sg2", "INSERT INTO likes SELECT id, 'w' || g, g / 2.0 FROM posts, generate_series(1, n % 6) g")
        for number, name in enumerate(self.sessions):
            self.both(name, "INSERT INTO people VALUES (%s, %s)", [f"a{number}", number + 1])

    def add_post(self, name, number):
        self.keys.append(self.sessions[name].value("SELECT tippy.next_key()"))
        self.both(name, NEW_POST, [self.keys[-1], number])

    def fill(self, query):
        return query.format(**{name: f"'{key}'" for name, key in self.names.items()})

    def both(self, name, query, params=None):
        expected = outcome(self.heap, query, params)
        assert outcome(self.sessions[name], query, params) == expected, f"on {name}: {query} {params}"
        return expected

    def compare_tables(self, name="sg1"):
        for table in ("posts", "likes", "people"):
            self.both(name, f"TABLE {table}")


@pytest.fixture(scope="module")
def world(nodes, shared_server):
    world = World(nodes, shared_server.create_database("route_heap"))
    nodes.wait_for_replication()
    yield world
    for session in [world.heap, *world.sessions.values()]:
        session.close()
    shared_server.drop_database("route_heap")


@pytest.mark.parametrize("query", QUERIES)
def test_query(world, query):
    if "-x-icu" in query and not world.sessions["sg1"].value("SELECT to_regcollation('\"und-x-icu\"')"):
        pytest.skip("the server was built without ICU")
    for name in world.sessions:
        result = world.both(name, world.fill(query))
    assert not isinstance(result, str) or "100 /" in query


@pytest.mark.parametrize("setting", ["enable_hashagg", "enable_seqscan", "enable_hashjoin", "enable_material"])
def test_queries_under_other_plans(world, nodes, setting):
    for node in nodes:
        node.sql("VACUUM ANALYZE posts, likes, people")
    session = world.sessions["sg1"]
    session.sql(f"SET {setting} = off; SET enable_mergejoin = off")
    try:
        for query in QUERIES:
            world.both("sg1", world.fill(query))
    finally:
        session.sql(f"RESET {setting}; RESET enable_mergejoin")


def test_copies_stay_hidden_from_parallel_and_index_only_scans(world, nodes):
    nodes["sg1"].sql("VACUUM posts")
    with nodes["sg1"].connect() as session:
        assert session.value("SELECT count(*) FROM tippy.held_counts('posts')") > 1
        session.sql("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0")
        for setting in ("on", "off"):
            session.sql(f"SET enable_seqscan = {setting}")
            query = "SELECT author FROM posts WHERE author > 'a'"
            assert outcome(session, query) == outcome(world.heap, query)


def test_generic_plans_follow_their_parameters(world):
    for session in (world.heap, world.sessions["sg1"]):
        session.sql("SET plan_cache_mode = force_generic_plan")
        session.sql("PREPARE one (uuid, int) AS SELECT n + $2, count(*) FROM posts WHERE id = $1 GROUP BY n + $2")
        session.sql("PREPARE top (int) AS SELECT n FROM posts ORDER BY at LIMIT $1")
        session.sql("PREPARE bump (uuid) AS UPDATE posts SET score = score + 1 WHERE id = $1 RETURNING score")
    for number, key in enumerate(world.keys[:6]):
        world.both("sg1", f"EXECUTE one ('{key}', {number})")
        world.both("sg1", f"EXECUTE top ({number})")
        world.both("sg1", f"EXECUTE bump ('{key}')")
    world.sessions["sg1"].sql("RESET plan_cache_mode")


def test_cursors(world):
    script = [
        "BEGIN",
        "DECLARE both_ways SCROLL CURSOR FOR SELECT who FROM likes WHERE post = {far} ORDER BY who",
        "DECLARE held CURSOR WITH HOLD FOR SELECT n FROM posts ORDER BY at",
        "DECLARE unread CURSOR FOR SELECT who FROM likes WHERE post = {far}",
        "INSERT INTO likes VALUES ({far}, 'after the cursors')",
        "FETCH ALL unread",
        "FETCH LAST both_ways",
        "FETCH PRIOR both_ways",
        "SAVEPOINT s",
        "FETCH 3 held",
        "ROLLBACK TO s",
        "COMMIT",
        "FETCH ALL held",
        "CLOSE held",
    ]
    for query in script:
        assert not isinstance(world.both("sg1", world.fill(query)), str)


@pytest.mark.parametrize(
    "script",
    [
        ["UPDATE likes SET stars = pg_temp.total()"],
        ["UPDATE likes SET stars = 1 RETURNING pg_temp.total()"],
        ["DECLARE c CURSOR FOR SELECT pg_temp.total()", "DELETE FROM likes", "FETCH c"],
        ["INSERT INTO likes SELECT {far}, 'n' || g, pg_temp.total_now() FROM generate_series(1, 3) g"],
        ["DO $$ DECLARE x int; BEGIN UPDATE likes SET stars = 0 RETURNING stars INTO x; END $$"],
        [
            "DECLARE c CURSOR FOR SELECT who FROM likes FOR UPDATE",
            "UPDATE likes SET stars = 0 WHERE false",
            "FETCH ALL c",
        ],
    ],
)
def test_what_a_statement_sees_of_its_own_transaction(world, script):
    for query in ["BEGIN", "UPDATE likes SET stars = stars + 1", *script, "TABLE likes", "ROLLBACK"]:
        world.both("sg1", world.fill(query))


def test_a_locking_cursor_outlives_an_update_of_its_far_rows(world):
    session = world.sessions["sg1"]
    with session.transaction(force_rollback=True):
        session.sql("DECLARE c CURSOR FOR SELECT karma FROM people FOR UPDATE")
        session.sql("UPDATE people SET karma = -5")
        assert -5 not in session.column("FETCH ALL c")


def test_copy_to(world, nodes, shared_server):
    script = "COPY posts TO STDOUT; COPY likes (who, post) TO STDOUT (FORMAT csv, FORCE_QUOTE (who));"
    expected = sorted(shared_server.database("route_heap").psql(script).splitlines())
    assert len(expected) > 100
    assert sorted(nodes["sg2"].psql(script).splitlines()) == expected


def test_copy_from_sends_rows_home(world):
    lines = "".join(f"{key}\tcopied {number % 2}\n" for number, key in enumerate(world.keys))
    for session in (world.heap, world.sessions["sg2"]):
        with session.cursor() as cursor:
            with cursor.copy("COPY likes (post, who) FROM STDIN WHERE who = 'copied 0'") as copy:
                copy.write(lines)
            assert cursor.rowcount == 25
    for key in world.keys[:8]:
        world.both("va1", "SELECT who FROM likes WHERE post = %s", [key])


def test_inserted_rows_return_in_order(world):
    values = ", ".join(f"('{key}', 'ordered')" for key in world.keys[:12])
    assert world.sessions["sg1"].column(f"INSERT INTO likes VALUES {values} RETURNING post") == world.keys[:12]
    world.heap.sql(f"INSERT INTO likes VALUES {values}")


@pytest.mark.parametrize("query", WRITES)
@pytest.mark.parametrize("name", ["sg1", "va2"])
def test_write(world, name, query):
    world.both(name, "BEGIN")
    try:
        result = world.both(name, world.fill(query))
        assert not isinstance(result, str) or result[:2] in ("21", "23", "44")
        world.compare_tables(name)
    finally:
        world.both(name, "ROLLBACK")


@pytest.mark.parametrize("locking", ["", "FOR UPDATE"])
def test_where_current_of(world, locking):
    session = world.sessions["sg1"]
    before = dict(session.sql("SELECT name, karma FROM people"))
    with session.transaction(force_rollback=True):
        session.sql(f"DECLARE c CURSOR FOR SELECT name FROM people {locking}")
        while (name := session.column("FETCH c")) != []:
            for _ in range(2):
                assert session.column("UPDATE people SET karma = karma + 1 WHERE CURRENT OF c RETURNING name") == name
            if name == ["a3"]:
                assert session.column("DELETE FROM people WHERE CURRENT OF c RETURNING name") == name
        after = dict(session.sql("SELECT name, karma - 2 FROM people"))
    assert after == {name: karma for name, karma in before.items() if name != "a3"}


def random_write(world, rng):
    key, other = rng.sample(world.keys, 2)
    number = rng.randrange(20)
    return rng.choice(
        [
            f"UPDATE posts SET n = n + {number}, at = at + interval '1 day' WHERE id = '{key}' RETURNING *",
            f"UPDATE posts SET n = n * 1000 WHERE id IN ('{key}', '{other}') AND n > 9",
            f"UPDATE posts SET tags[2] = author, place.city = 'x{number}' WHERE n = {number} RETURNING tags, place",
            f"UPDATE posts SET doc = doc || jsonb_build_object('at', at), mood = DEFAULT WHERE n = {number}",
            f"UPDATE likes SET stars = n FROM posts WHERE id = post AND id = '{key}' RETURNING who, stars",
            f"UPDATE people SET name = 'a{number}' WHERE karma = {number % 5}",
            f"DELETE FROM likes WHERE post = '{key}' AND stars < {number} RETURNING who",
            f"DELETE FROM likes WHERE who = 'w{number}'",
            f"DELETE FROM people WHERE name = 'a{number}' RETURNING karma",
            f"INSERT INTO people VALUES ('a{number}', {number + 5}), (NULL, -1)",
            f"INSERT INTO posts (id, author) VALUES ('{key}', 'twin')",
            f"INSERT INTO likes VALUES ('{key}', 'w{number}', 1), ('{other}', 'w{number}', 2) RETURNING *",
            f"INSERT INTO likes SELECT post, who || '+', 0 FROM likes WHERE who = 'w{number}'",
            f"INSERT INTO likes SELECT '{world.keys[number]}', 'w' || g % {number + 1}, g FROM generate_series(1, 4) g"
            " ON CONFLICT (post, who) DO UPDATE SET stars = likes.stars + excluded.stars RETURNING who, stars",
            f"INSERT INTO likes VALUES ('{world.keys[number]}', 'w{number % 3}') ON CONFLICT DO NOTHING",
            "SELECT count(*), sum(stars), (SELECT sum(n) FROM posts) FROM likes",
        ]
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_random_transactions(world, seed):
    rng = random.Random(seed)
    for _ in range(120):
        name = rng.choice(list(world.sessions))
        if rng.random() < 0.5:
            world.both(name, random_write(world, rng))
            continue

        world.both(name, f"BEGIN ISOLATION LEVEL {rng.choice(['READ COMMITTED', 'REPEATABLE READ'])}")
        for _ in range(rng.randrange(1, 8)):
            control = rng.choice(["SAVEPOINT s", "SAVEPOINT s", "RELEASE s", "ROLLBACK TO s"])
            result = world.both(name, control if rng.random() < 0.4 else random_write(world, rng))
            if isinstance(result, str):
                world.both(name, "ROLLBACK TO s")
        world.both(name, rng.choice(["COMMIT", "COMMIT", "ROLLBACK"]))
    for name in world.sessions:
        world.compare_tables(name)


def test_a_dump_from_one_node_restores_through_another(world, nodes):
    dump = nodes["va1"].run("pg_dump", "--data-only", "--table=posts", "--table=likes", "--table=people").stdout
    nodes["sg1"].sql("TRUNCATE posts, likes, people")
    nodes["sg1"].psql(dump)
    world.compare_tables("va2")
    assert world.sessions["va1"].value("SELECT count(*) FROM posts WHERE id = %s", [world.names["far"]]) == 1
