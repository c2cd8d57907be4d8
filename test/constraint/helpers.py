"""Run the same statements on a cluster and on one server with heap tables."""

import contextlib
import io
import itertools

import psycopg

from route.helpers import outcome

schema_numbers = itertools.count()


class Twins(contextlib.ExitStack):
    """twins["sg1"] is a session on that node, and twins.heap one on the single server."""

    def __init__(self, cluster, db):
        super().__init__()
        self.cluster = cluster
        self.schema = f"twin{next(schema_numbers)}"
        self.sessions = {node.name: self.connect(node.name) for node in cluster}
        self.heap = self.enter_context(db.connect(options=f"-c search_path={self.schema}"))
        self.same("sg1", f"CREATE SCHEMA {self.schema}")

    def __exit__(self, *details):
        super().__exit__(*details)
        self.cluster["sg1"].sql(f"DROP SCHEMA {self.schema} CASCADE")

    def __getitem__(self, name):
        return self.sessions[name]

    def connect(self, name):
        options = f"-c search_path={self.schema} -c default_table_access_method=tippy"
        session = self.cluster[name].connect(options=options)
        self.callback(session.close)
        return session

    def key(self, name):
        """A new key that names the node, as a literal."""
        return f"'{self[name].value('SELECT tippy.next_key()')}'"

    def define(self, *statements):
        for statement in statements:
            self["sg1"].sql(statement)
            self.heap.sql(statement)

    def same(self, name, *statements):
        """Assert that each statement has the same outcome on both.  Returns the last one's."""
        for statement in statements:
            expected = outcome(self.heap, statement)
            assert outcome(self[name], statement) == expected, f"on {name}: {statement}"
        return expected

    def succeed(self, name, *statements):
        for statement in statements:
            result = self.same(name, statement)
            assert not isinstance(result, str), f"{result}: {statement}"
        return result[1]

    def trips(self, name, run):
        """The round trips that some SQL, or a function of the session, takes with its commit."""
        session = self[name]
        before = session.value("SELECT tippy.round_trips()")
        if callable(run):
            run(session)
        else:
            session.sql(run)
        return session.value("SELECT tippy.round_trips()") - before


def copy_in(session, table, rows):
    """The status of a COPY, or its SQLSTATE."""
    text = io.StringIO()
    for row in rows:
        print(*(r"\N" if value is None else str(value).strip("'") for value in row), sep="\t", file=text)
    try:
        with session.cursor() as cursor:
            with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                copy.write(text.getvalue())
            return f"COPY {cursor.rowcount}"
    except psycopg.Error as error:
        if error.sqlstate is None:
            raise
        return error.sqlstate
