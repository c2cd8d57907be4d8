"""What clients did and were told, and what is wrong with that."""

import collections
import dataclasses
import enum
import json
import subprocess
from pathlib import Path


class Outcome(enum.Enum):
    DONE = "done"
    FAILED = "failed"  # the client was told that nothing happened
    UNKNOWN = "unknown"


@dataclasses.dataclass
class Operation:
    kind: str
    node: str
    target: object
    value: int  # unique in the history; a write stores it
    start: int
    end: int = 0
    outcome: Outcome = Outcome.UNKNOWN
    result: object = None
    error: str = ""


def of_kinds(history, *kinds):
    return [operation for operation in history if operation.kind in kinds]


def check_registers(history):
    """Each register is linearizable.  A "read" returns its value, and a "swap" the one that it replaced."""
    operations = of_kinds(history, "read", "swap")
    first_seen = {}
    for operation in sorted(operations, key=lambda operation: operation.end):
        if operation.outcome is Outcome.DONE:
            first_seen.setdefault(operation.result, operation.end)

    # A swap with no answer matters only if its value was seen, and had happened by then.
    steps = []
    for operation in operations:
        step = {"Register": str(operation.target), "Start": operation.start, "End": operation.end}
        if operation.kind == "swap":
            step["Stored"] = operation.value
        if operation.outcome is Outcome.DONE:
            steps.append(step | {"Found": operation.result})
        elif operation.outcome is Outcome.UNKNOWN and operation.kind == "swap" and operation.value in first_seen:
            steps.append(step | {"End": max(first_seen[operation.value], operation.start)})

    verdict = subprocess.run(
        ["go", "run", "."],
        cwd=Path(__file__).with_name("checker"),
        input=json.dumps(steps),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return [f"register {name} is not linearizable" for name in verdict.stdout.split()]


def check_writes(writes, final):
    """Of the values that "writes" stored, those in "final" remain."""
    problems = [f"{value} was stored twice" for value, count in collections.Counter(final).items() if count > 1]
    remaining = set(final)
    for write in writes:
        if write.outcome is Outcome.DONE and write.value not in remaining:
            problems.append(f"an acknowledged write was lost: {write}")
        if write.outcome is Outcome.FAILED and write.value in remaining:
            problems.append(f"a write that had failed took effect: {write}")
    return problems + [f"nobody wrote {value}" for value in remaining - {write.value for write in writes}]


def check_set(history, final):
    """An "add" inserts its value, and a "list" returns some of those that are there."""
    problems = check_writes(of_kinds(history, "add"), final)
    for read in of_kinds(history, "list"):
        if read.outcome is Outcome.DONE and (undone := set(read.result) - set(final)):
            problems.append(f"{undone} was read, and later undone: {read}")
        if read.outcome is Outcome.DONE and len(set(read.result)) < len(read.result):
            problems.append(f"a row was read twice: {read}")
    return problems


def check_bank(history, balances, receipts):
    """A "transfer" moves its value between two accounts and leaves a receipt; an "audit" returns all balances."""
    transfers = of_kinds(history, "transfer")
    problems = check_writes(transfers, receipts)

    expected = dict.fromkeys(balances, 0)
    for transfer in transfers:
        if transfer.value in receipts:
            payer, payee = transfer.target
            expected[payer] -= transfer.value
            expected[payee] += transfer.value
    if balances != expected:
        problems.append(f"the balances are {balances}, and by the receipts {expected}")

    for audit in of_kinds(history, "audit"):
        if audit.outcome is Outcome.DONE and (len(audit.result), sum(audit.result)) != (len(balances), 0):
            problems.append(f"the total was not constant: {audit}")
    return problems
