"""Ways to run SQL in one database."""

import subprocess
from pathlib import Path
from typing import Any

import psycopg

from .workspace import workspace

Row = tuple[Any, ...]


class Connection(psycopg.Connection[Row]):
    def sql(self, query: Any, params: Any = None) -> list[Row]:
        """Run one or more statements, and return the rows of the last."""
        with self.execute(query, params) as cursor:
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: Any, params: Any = None) -> Any:
        """The value of a query that returns one row of one column."""
        [(value,)] = self.sql(query, params)
        return value

    def column(self, query: Any, params: Any = None) -> list[Any]:
        return [value for (value,) in self.sql(query, params)]


class Database:
    """sql(), value() and column() each use a session of their own; connect() gives one that lasts."""

    host = "127.0.0.1"

    def __init__(self, port: int, dbname: str) -> None:
        self.port = port
        self.dbname = dbname

    @property
    def conninfo(self) -> str:
        return psycopg.conninfo.make_conninfo(host=self.host, port=self.port, dbname=self.dbname, user="postgres")

    def connect(self, **options: Any) -> Connection:
        """A session in autocommit mode.  The options are psycopg's and libpq's, such as user and dbname."""
        defaults: dict[str, Any] = {"autocommit": True, "prepare_threshold": None, "connect_timeout": 60}
        connection = Connection.connect(self.conninfo, **(defaults | options))
        assert isinstance(connection, Connection)
        return connection

    def sql(self, query: Any, params: Any = None, **options: Any) -> list[Row]:
        with self.connect(**options) as connection:
            return connection.sql(query, params)

    def value(self, query: Any, params: Any = None, **options: Any) -> Any:
        with self.connect(**options) as connection:
            return connection.value(query, params)

    def column(self, query: Any, params: Any = None, **options: Any) -> list[Any]:
        with self.connect(**options) as connection:
            return connection.column(query, params)

    def client_environment(self) -> dict[str, str]:
        return {"PGHOST": self.host, "PGPORT": str(self.port), "PGDATABASE": self.dbname, "PGUSER": "postgres"}

    def run(self, *command: str | Path, **options: Any) -> "subprocess.CompletedProcess[str]":
        """Run a client such as pg_dump or pgbench against this database; see Workspace.run()."""
        options["env"] = self.client_environment() | options.get("env", {})
        return workspace().run(*command, **options)

    def psql(self, script: str, *arguments: str, stop_on_error: bool = True) -> str:
        """What psql prints for a script, errors and notices included."""
        stop = f"--set=ON_ERROR_STOP={int(stop_on_error)}"
        return self.run("psql", "-Xq", stop, *arguments, stdin=script, stderr=subprocess.STDOUT).stdout
