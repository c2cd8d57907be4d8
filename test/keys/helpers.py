"""What the tests of keys share."""

import json

from route.helpers import explain


def trips(node, query):
    return explain(node, query).get("Round Trips", 0)


def remote_calls(session, *statements):
    """How often the session waits for peers while it runs the statements; workers' calls do not count."""
    before = session.value("SELECT tippy.round_trips()")
    for statement in statements:
        session.sql(statement)
    return session.value("SELECT tippy.round_trips()") - before


def primaries(cluster, table):
    """How many rows each node holds as their primary; nodes with none are left out."""
    counts = {
        node.name: node.value("SELECT count(*) FROM tippy.stubs(%s) WHERE is_primary", [table]) for node in cluster
    }
    return {name: count for name, count in counts.items() if count}


def copy_in(session, statement, lines):
    with session.cursor() as cursor:
        with cursor.copy(statement) as stream:
            stream.write("".join(f"{line}\n" for line in lines))
        return cursor.rowcount


def record_of(node, sequence):
    query = "SELECT record FROM tippy.sequence_blocks JOIN tippy.key_sources USING (token) WHERE relid = %s::regclass"
    return json.loads(node.value(query, [sequence]))


def insert_on_each(cluster, table, rows=1):
    """The new ids, by node."""
    query = f"INSERT INTO {table} (v) SELECT 'new' FROM generate_series(1, {rows}) RETURNING id"
    return {node.name: node.column(query) for node in cluster}
