"""Clients on every node that use registers, a set and a bank, and write down what happens."""

import contextlib
import itertools
import random
import threading
import time

import psycopg

from failover.helpers import retry
from faults.history import Operation, Outcome, check_bank, check_registers, check_set

SCHEMA = """
CREATE TABLE registers (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), value bigint DEFAULT 0, previous bigint);
CREATE TABLE elements (value bigint);
CREATE INDEX ON elements (value);
CREATE TABLE accounts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), balance bigint DEFAULT 0);
CREATE TABLE receipts (value bigint);
"""

NOTHING_HAPPENED = {"40001", "40P01", "57014"}
OUTCOME_UNKNOWN = {None, "08007", "57P01", "57P02"}

PAUSE = 0.1


def expect_one(cursor):
    if cursor.rowcount != 1:
        raise LookupError(f"a statement found {cursor.rowcount} rows for one key")
    return cursor


def read(session, register, _):
    return expect_one(session.execute("SELECT value FROM registers WHERE id = %s", [register])).fetchone()[0]


def swap(session, register, value):
    query = "UPDATE registers SET previous = value, value = %s WHERE id = %s RETURNING previous"
    return expect_one(session.execute(query, [value, register])).fetchone()[0]


def add(session, _, value):
    session.sql("INSERT INTO elements VALUES (%s)", [value])


def list_recent(session, _, value):
    return session.column("SELECT value FROM elements WHERE value > %s", [value - 200])


def transfer(session, accounts, value):
    session.sql("BEGIN")
    for account, amount in sorted(zip(accounts, (-value, value), strict=True)):
        expect_one(session.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", [amount, account]))
    session.sql("INSERT INTO receipts VALUES (%s)", [value])
    session.sql("COMMIT")


def audit(session, accounts, value):
    if value % 2:
        return session.column("SELECT balance FROM accounts")
    session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
    found = [b for key in accounts for b in session.column("SELECT balance FROM accounts WHERE id = %s", [key])]
    session.sql("COMMIT")
    return found


ACTIONS = {"read": read, "swap": swap, "add": add, "list": list_recent, "transfer": transfer, "audit": audit}


class Workload:
    """Each node has a client that keeps to the node's own rows, and so goes on in a partition, and one that roams."""

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.history = []
        self.surprises = []
        self._values = itertools.count(1)
        self._stopping = threading.Event()

        retry(cluster["sg1"], f"SET default_table_access_method = tippy; {SCHEMA}")
        new_row = "INSERT INTO {} DEFAULT VALUES RETURNING id"
        self.registers = {node.name: retry(node, new_row.format("registers"))[0][0] for node in cluster}
        self.accounts = [retry(node, new_row.format("accounts"))[0][0] for node in cluster]
        self._clients = [
            threading.Thread(target=self._serve, args=(node, roams, f"{seed} {node.name} {roams}"), daemon=True)
            for node in cluster
            for roams in (False, True)
        ]

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        deadline = time.monotonic() + 60
        for client in self._clients:
            client.join(max(deadline - time.monotonic(), 0))
        self.surprises += [f"a statement hangs: {operation}" for operation in self.history if operation.end == 0]

    def _choose(self, node, roams, rng):
        kind = rng.choice(
            ["read", "swap", "swap", "list", "transfer", "transfer", "audit"]
            if roams
            else ["read", "read", "swap", "add"]
        )
        if kind in ("read", "swap"):
            return kind, self.registers[rng.choice(list(self.registers)) if roams else node.name]
        return kind, {"transfer": tuple(rng.sample(self.accounts, 2)), "audit": self.accounts}.get(kind)

    def _serve(self, node, roams, seed):
        rng = random.Random(seed)
        while not self._stopping.wait(PAUSE):
            with (
                contextlib.suppress(psycopg.OperationalError),
                contextlib.closing(node.connect(application_name="workload")) as session,
            ):
                while not self._stopping.wait(rng.uniform(0, 2 * PAUSE)):
                    if self._perform(session, node, *self._choose(node, roams, rng)) is Outcome.UNKNOWN:
                        break
                    if session.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                        break

    def _perform(self, session, node, kind, target):
        operation = Operation(kind, node.name, target, next(self._values), time.monotonic_ns())
        self.history.append(operation)
        try:
            operation.result = ACTIONS[kind](session, target, operation.value)
            operation.outcome = Outcome.DONE
        except (psycopg.Error, LookupError) as error:
            sqlstate = getattr(error, "sqlstate", "")
            operation.error = f"{sqlstate} {error}"
            if sqlstate in NOTHING_HAPPENED:
                operation.outcome = Outcome.FAILED
            elif sqlstate not in OUTCOME_UNKNOWN:
                self.surprises.append(f"an error that tells the client nothing: {operation}")
        operation.end = time.monotonic_ns()
        return operation.outcome

    def cancel_on(self, nodes):
        for node in nodes:
            with contextlib.suppress(psycopg.OperationalError):
                query = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE application_name = 'workload'"
                node.sql(query)

    def has_succeeded_everywhere(self, since):
        """Has every node, since that reading of the clock, written a register and seen all accounts?"""
        done = {(op.node, op.kind) for op in self.history[:] if op.start > since and op.outcome is Outcome.DONE}
        return all((node.name, kind) in done for node in self.cluster for kind in ("swap", "audit"))

    def problems(self):
        """Call once the clients have stopped and the cluster has settled."""
        node = self.cluster["sg1"]
        for register in self.registers.values():
            last = Operation("read", node.name, register, 0, time.monotonic_ns(), outcome=Outcome.DONE)
            [(last.result,)] = retry(node, "SELECT value FROM registers WHERE id = %s", [register])
            last.end = time.monotonic_ns()
            self.history.append(last)

        elements, receipts = ([n for (n,) in retry(node, f"TABLE {table}")] for table in ("elements", "receipts"))
        balances = dict(retry(node, "TABLE accounts"))
        return [
            *self.surprises,
            *check_registers(self.history),
            *check_set(self.history, elements),
            *check_bank(self.history, balances, receipts),
        ]
