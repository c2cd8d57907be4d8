"""Run pgbench, and check its books."""

import re
from concurrent.futures import ThreadPoolExecutor

BOOKS = """
    SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
           (SELECT sum(bbalance) FROM pgbench_branches), sum(delta), count(*)
    FROM pgbench_history
"""

# Each balance, not only their sum, is what the history makes it.
WRONG_TELLERS = """
    SELECT tid FROM pgbench_tellers t
    WHERE tbalance <> (SELECT coalesce(sum(delta), 0) FROM pgbench_history h WHERE h.tid = t.tid)
"""


def run_tpcb(databases, *options, clients=2, transactions=25):
    """Run the TPC-B script against all the databases at once, and return the number of transactions."""

    def run(seed, database):
        arguments = ["--no-vacuum", f"--client={clients}", f"--transactions={transactions}", f"--random-seed={seed}"]
        output = database.run("pgbench", *arguments, *options).stdout
        return int(re.search(r"actually processed: (\d+)", output).group(1))

    with ThreadPoolExecutor() as pool:
        counts = list(pool.map(run, range(1, len(databases) + 1), databases))
    assert counts == [clients * transactions] * len(databases)
    return sum(counts)


def assert_balanced(nodes, transactions):
    (books,) = {node.sql(BOOKS)[0] for node in nodes}
    assert books == (books[0],) * 4 + (transactions,)
    assert books[0] != 0
    assert next(iter(nodes)).column(WRONG_TELLERS) == []
