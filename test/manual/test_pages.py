"""The manual's SQL runs."""

import re

import pytest

from harness import Cluster
from manual.pages import PAGES, blocks, page

# These have tests of their own.
RUN_ELSEWHERE = {"tutorial", "migrating", "documents", "microblog"}

POSTS = "CREATE TABLE posts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key()) USING tippy"

# What a page takes for granted.
GIVEN = {
    "cluster": "CREATE TABLE payments (n int) USING tippy",
    "keys": "CREATE TABLE events (id uuid PRIMARY KEY) USING tippy",
    "storage": "CREATE TABLE t (n int) USING tippy",
    "transactions": POSTS,
    "views": "CREATE TABLE posts (at timestamptz, tags text[]) USING tippy",
}

# Statements that are meant for another situation, and what a sound node says to them.
REFUSED = {
    "CREATE EXTENSION tippy": 'extension "tippy" already exists',
    "CREATE ROLE tippy_peer": 'role "tippy_peer" already exists',
    "tippy.restore_etcd(": "etcd has not lost",
    "tippy.take_over(": "nodes answer",
    "tippy.resume_from_restore_point(": "restore point",
}

# The page that takes a node away comes last.
WITH_SQL = sorted(
    (path for path in PAGES if blocks(path, "sql") and path.stem not in RUN_ELSEWHERE), key=lambda p: p.stem == "growth"
)


@pytest.fixture(scope="module")
def nodes():
    with Cluster({"singapore": ["sg1", "sg2"], "virginia": ["va1"]}) as cluster:
        cluster["sg2"].create_database("app", extension=False)
        yield cluster


@pytest.mark.parametrize("path", WITH_SQL, ids=lambda path: path.stem)
def test_the_sql_runs_on_a_cluster(nodes, path):
    node, schema = nodes["sg2"], f"page_{path.stem.lower()}".replace("-", "_")
    script = "".join(text for _, text in blocks(path, "sql")).replace("FROM STDIN;", "FROM STDIN;\ntea\n\\.")
    start = f"CREATE SCHEMA {schema}; SET search_path = {schema}; {GIVEN.get(path.stem, '')};\n"
    output = node.run("psql", "--no-psqlrc", stdin=start + script)

    expected = [error for statement, error in REFUSED.items() for _ in range(script.count(statement))]
    errors = re.findall(r"ERROR: .*", output.stderr)
    assert len(errors) == len(expected), output.stderr
    assert all(any(wanted in error for error in errors) for wanted in expected), output.stderr


def test_an_application_moves_in_and_out(make_server, make_cluster):
    advise, convert, _, leave = (text for _, text in blocks(page("migrating"), "sql"))
    dump_in, dump_out = (text for _, text in blocks(page("migrating"), "sh"))
    old = make_server()
    old.sql("CREATE TABLE orders (id serial PRIMARY KEY, item text UNIQUE); INSERT INTO orders (item) VALUES ('tea')")
    old.sql("CREATE MATERIALIZED VIEW ordered AS SELECT count(*) FROM orders")
    assert "orders_item_key" in old.psql(advise)
    old.psql(convert)
    old.sql("ALTER TABLE orders SET ACCESS METHOD heap; DROP EXTENSION tippy")

    a, b = make_cluster({"here": ["a", "b"]})
    stage = old.create_database("stage", extension=False)
    names = {"OLD": old.conninfo, "NEW": a.conninfo, "STAGE": stage.conninfo}
    directory = old.directory.parent / "dumps"
    old.run("bash", "-ec", f"mkdir {directory}; cd {directory}\n{dump_in}", env=names)
    b.sql(f"INSERT INTO orders (item) VALUES ('rice'); {POSTS}; INSERT INTO posts DEFAULT VALUES")
    old.run("bash", "-ec", f"cd {directory}\n{dump_out}", env=names)

    stage.psql(leave)
    assert stage.sql("SELECT item FROM orders ORDER BY 1") == [("rice",), ("tea",)]
    assert stage.sql("TABLE posts") == a.sql("TABLE posts")
    assert "tippy" not in stage.run("pg_dump").stdout
