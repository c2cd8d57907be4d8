"""Foreign keys hold between rows of any nodes."""

import random

import psycopg
import pytest

from constraint.helpers import copy_in
from route.helpers import fails_with, in_background, outcome, wait_for_lock_waiters

ACTIONS = ["NO ACTION", "RESTRICT", "CASCADE", "SET NULL", "SET DEFAULT"]
LEVELS = ["READ COMMITTED", "REPEATABLE READ"]
PARENTS = "CREATE TABLE parents (k int PRIMARY KEY, n int)"


def create_roles(servers, *roles):
    for server in servers:
        for role in roles:
            server.sql(f"DO $$ BEGIN CREATE ROLE {role}; EXCEPTION WHEN duplicate_object THEN END $$")


@pytest.mark.parametrize("level", LEVELS)
def test_every_action(twins, level):
    for number, action in enumerate(ACTIONS):
        twins.define(
            f"CREATE TABLE p{number} (k int PRIMARY KEY)",
            f"CREATE TABLE c{number} (k int DEFAULT 0 REFERENCES p{number} ON DELETE {action} ON UPDATE {action})",
        )
        for k, name in enumerate(twins.sessions):
            twins.succeed(name, f"INSERT INTO p{number} VALUES ({k}), ({k + 10})")
        for name in twins.sessions:
            twins.succeed(name, f"INSERT INTO c{number} VALUES (0), (1), (2), (3), (NULL)")
        assert twins.same("sg1", f"INSERT INTO c{number} VALUES (1), (4)") == "23503"
        assert twins.same("sg1", f"UPDATE c{number} SET k = 4 WHERE k = 3") == "23503"
        for statement in (
            "UPDATE {} SET k = k + 100 WHERE k IN (1, 12)",
            "DELETE FROM {} WHERE k > 9 AND k < 100",
            "DELETE FROM {} WHERE k = 2",
            "DELETE FROM {} WHERE k = 0",
        ):
            twins.same("sg1", f"BEGIN ISOLATION LEVEL {level}", statement.format(f"p{number}"), "COMMIT")
            twins.succeed("va2", f"TABLE p{number}", f"TABLE c{number}")


def test_deferred_composite_and_circular_keys(twins):
    twins.define(
        "CREATE TABLE t (id tippy.key, a text, b bigint, up_a varchar, up_b int, UNIQUE (b, a),"
        " FOREIGN KEY (up_a, up_b) REFERENCES t (a, b) MATCH FULL ON DELETE CASCADE INITIALLY DEFERRED)"
    )

    def row(name, b, up):
        return f"INSERT INTO t VALUES ({twins.key(name)}, 'x', {b}, 'x', {up})"

    twins.succeed("sg1", "BEGIN", row("va1", 1, 2), row("va2", 2, 3), row("sg1", 3, 1), row("sg2", 4, 4), "COMMIT")
    assert twins.same("sg1", row("va1", 5, "NULL")) == "23503"
    for mend, error in [
        ("SELECT 1", "23503"),
        ("UPDATE t SET id = id WHERE b = 5", "23503"),
        (f"UPDATE t SET id = {twins.key('va2')} WHERE b = 5", "23503"),
        ("DELETE FROM t WHERE b = 5", None),
        ("UPDATE t SET up_b = 1 WHERE b = 5", None),
    ]:
        twins.succeed("sg1", "BEGIN", row("va1", 5, 9), mend)
        assert twins.same("sg1", "COMMIT") == (error or ("COMMIT", []))
    twins.succeed("sg2", "DELETE FROM t WHERE b = 2")
    assert twins.succeed("sg1", "SELECT b FROM t") == [(4,)]


def test_a_parent_that_was_locked_and_then_deleted(twins):
    twins.define(PARENTS, "CREATE TABLE children (k int REFERENCES parents)")
    twins.succeed("va1", "INSERT INTO parents VALUES (1), (2)")
    begin = ["BEGIN", "INSERT INTO children VALUES (1), (2)"]
    twins.succeed("sg1", *begin)
    assert twins.same("sg1", "DELETE FROM parents WHERE k = 1") == "23503"
    twins.succeed("sg1", "ROLLBACK", *begin, "DELETE FROM children", "DELETE FROM parents")
    assert twins.same("sg1", "INSERT INTO children VALUES (1)") == "23503"


def test_partitioned_tables_at_both_ends(twins):
    twins.define(
        f"{PARENTS} PARTITION BY RANGE (k)",
        "CREATE TABLE p1 PARTITION OF parents FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE p2 PARTITION OF parents FOR VALUES FROM (10) TO (20)",
        "CREATE TABLE children (n int, k int REFERENCES parents ON UPDATE CASCADE) PARTITION BY LIST (n)",
        "CREATE TABLE c1 PARTITION OF children FOR VALUES IN (1)",
        "CREATE TABLE c2 (n int, k int)",
    )
    twins.succeed("va1", "INSERT INTO parents VALUES (1), (11)")
    twins.succeed("va2", "INSERT INTO children VALUES (1, 1), (1, 11)", "INSERT INTO c2 VALUES (2, 5)")
    attach = "ALTER TABLE children ATTACH PARTITION c2 DEFAULT"
    assert twins.same("sg1", attach) == "23503"
    twins.succeed("sg1", "UPDATE c2 SET k = 1", attach, "UPDATE parents SET k = 12 WHERE k = 1", "TABLE children")
    assert twins.same("sg1", "INSERT INTO children VALUES (3, 1)") == "23503"
    assert twins.same("sg1", "DELETE FROM parents WHERE k = 12") == "23503"
    assert twins.same("sg1", "ALTER TABLE parents DETACH PARTITION p2") == "23503"
    twins.succeed("sg1", "ALTER TABLE parents DETACH PARTITION p1")


@pytest.mark.parametrize("level", LEVELS)
def test_a_new_key_is_validated_against_all_nodes(twins, level):
    twins.define(PARENTS, "CREATE TABLE children (k int)")
    twins.succeed("va1", "INSERT INTO parents VALUES (1)")
    twins.succeed("va2", "INSERT INTO children VALUES (1), (2)")
    add = "ALTER TABLE children ADD CONSTRAINT fk FOREIGN KEY (k) REFERENCES parents"
    validate = "ALTER TABLE children VALIDATE CONSTRAINT fk"
    twins.succeed("sg1", f"SET default_transaction_isolation = '{level}'")
    assert twins.same("sg1", add) == "23503"
    assert twins.same("sg1", "ALTER TABLE children ADD other int DEFAULT 3 REFERENCES parents") == "23503"
    twins.succeed("sg1", "ALTER TABLE children ADD other int DEFAULT 1 REFERENCES parents", f"{add} NOT VALID")
    assert twins.same("sg1", validate) == "23503"
    twins.succeed("sg2", "INSERT INTO parents VALUES (2)")
    twins.succeed("sg1", validate)
    twins.succeed("va2", "SELECT conname, convalidated FROM pg_constraint WHERE conrelid = 'children'::regclass")


@pytest.mark.parametrize(("parent", "child"), [("heap", "tippy"), ("tippy", "heap")])
def test_a_key_between_a_heap_and_a_shared_table_is_refused(twins, parent, child):
    session = twins["sg1"]
    session.sql(f"{PARENTS} USING {parent}")
    with fails_with("0A000", "foreign key"):
        session.sql(f"CREATE TABLE children (k int REFERENCES parents) USING {child}")
    session.sql(f"CREATE TABLE children (k int) USING {child}")
    with fails_with("0A000", "foreign key"):
        session.sql("ALTER TABLE children ADD FOREIGN KEY (k) REFERENCES parents")


def test_checks_and_cascades_pass_row_security_and_privileges(twins, server):
    create_roles([*twins.cluster, server], "fk_owner", "fk_user")
    twins.define(
        PARENTS,
        "CREATE TABLE children (k int REFERENCES parents ON DELETE CASCADE)",
        f"GRANT USAGE ON SCHEMA {twins.schema} TO PUBLIC",
        "GRANT INSERT ON children TO fk_user",
        "GRANT DELETE ON parents TO fk_user",
        "CREATE POLICY may_add ON children FOR INSERT WITH CHECK (true)",
        "CREATE POLICY may_remove ON parents FOR DELETE USING (true)",
        *(
            f"ALTER TABLE {table} OWNER TO fk_owner, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
            for table in ("parents", "children")
        ),
    )
    twins.succeed("va1", "INSERT INTO parents VALUES (1)")
    twins.succeed("va2", "SET ROLE fk_user", "INSERT INTO children VALUES (1)", "RESET ROLE")
    twins.succeed("sg1", "SET ROLE fk_user", "DELETE FROM parents", "RESET ROLE")
    assert twins.succeed("sg1", "TABLE children") == []


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("action", ["NO ACTION", "CASCADE"])
def test_a_delete_meets_a_child_that_it_had_to_wait_for(twins, level, action):
    twins.define(PARENTS, f"CREATE TABLE children (k int REFERENCES parents ON DELETE {action})")
    twins["va1"].sql("INSERT INTO parents VALUES (1)")
    twins["va2"].sql("BEGIN; INSERT INTO children VALUES (1)")
    twins["sg1"].sql(f"BEGIN ISOLATION LEVEL {level}; TABLE children")
    delete = in_background(outcome, twins["sg1"], "DELETE FROM parents")
    wait_for_lock_waiters(twins.cluster["va1"])
    twins["va2"].sql("COMMIT")

    cascaded = ("DELETE 1", []) if level == "READ COMMITTED" else "40001"
    assert delete.result() == (cascaded if action == "CASCADE" else "23503")
    twins["sg1"].sql("COMMIT")
    assert twins["sg2"].column("TABLE children") == twins["sg2"].column("SELECT k FROM parents")


@pytest.mark.parametrize(("level", "error"), list(zip(LEVELS, ["23503", "40001"], strict=True)))
def test_a_child_meets_a_delete_that_it_had_to_wait_for(twins, level, error):
    twins.define(PARENTS, "CREATE TABLE children (k int REFERENCES parents)")
    twins["va1"].sql("INSERT INTO parents VALUES (1)")
    twins["va2"].sql("BEGIN; DELETE FROM parents")
    twins["sg1"].sql(f"BEGIN ISOLATION LEVEL {level}")
    insert = in_background(outcome, twins["sg1"], "INSERT INTO children VALUES (1)")
    wait_for_lock_waiters(twins.cluster["va1"])
    twins["va2"].sql("COMMIT")
    assert insert.result() == error


def test_races_leave_no_orphan(twins):
    twins.define(PARENTS, "CREATE TABLE children (id tippy.key, k int REFERENCES parents ON DELETE CASCADE)")
    rounds = 30
    homes = [twins.key(name) for name in twins.sessions]
    for number, session in enumerate(twins.sessions.values()):
        session.sql(f"INSERT INTO parents SELECT generate_series({number}, {rounds - 1}, 4)")

    def add_children(session, seed):
        rng = random.Random(seed)
        while (k := session.value("SELECT min(k) FROM parents")) is not None:
            result = outcome(session, f"INSERT INTO children VALUES ({rng.choice(homes)}, {k})")
            assert result in [("INSERT 0 1", []), "23503"]

    adders = [in_background(add_children, twins.connect(name), name) for name in ("sg2", "va1", "va2")]
    for k in range(rounds):
        twins["sg1"].sql("DELETE FROM parents WHERE k = %s", [k])
    for adder in adders:
        adder.result()
    assert twins["sg1"].sql("TABLE children") == []


def test_round_trips(twins):
    twins.define(
        "CREATE TABLE users (name text PRIMARY KEY)",
        "CREATE TABLE posts (id tippy.key PRIMARY KEY, author text REFERENCES users, n int)",
        "CREATE TABLE likes (post tippy.key REFERENCES posts ON DELETE CASCADE)",
        "CREATE TABLE later (author text REFERENCES users INITIALLY DEFERRED)",
    )
    near, far = twins.key("sg1"), twins.key("va1")
    for name in twins.sessions:
        twins[name].sql(f"INSERT INTO users SELECT '{name}' || g FROM generate_series(1, 500) g")
    twins["va1"].sql(f"INSERT INTO posts VALUES ({far}, 'va11', 0)")

    assert twins.trips("sg1", f"INSERT INTO posts VALUES ({near}, 'sg11', 0)") == 0
    assert twins.trips("sg1", f"INSERT INTO likes VALUES ({near})") == 0
    assert twins.trips("sg1", f"DELETE FROM posts WHERE id = {near}") == 0
    assert twins.trips("sg1", f"INSERT INTO likes VALUES ({far})") == 1
    assert twins.trips("sg1", f"UPDATE posts SET n = 1 WHERE id = {far}") == 1
    assert twins.trips("sg1", f"DELETE FROM posts WHERE id = {far}") == 1
    assert twins["sg2"].sql("TABLE likes") == []

    authors = twins["sg1"].sql("TABLE users")
    assert twins.trips("sg1", lambda session: copy_in(session, "later", authors)) == 1 + 2
    assert twins.trips("sg1", "INSERT INTO posts SELECT tippy.next_key(), author FROM later") == 2 + 2
    liked = [(key,) for key in twins["va1"].column("INSERT INTO posts SELECT tippy.next_key() FROM later RETURNING id")]
    assert twins.trips("sg1", lambda session: copy_in(session, "likes", liked)) <= 2 + 2
    assert twins["sg1"].sql("SELECT (SELECT count(*) FROM posts), count(*) FROM likes") == [(4000, 2000)]
    with pytest.raises(psycopg.errors.ForeignKeyViolation):
        twins["sg1"].sql("INSERT INTO later TABLE users UNION ALL SELECT 'nobody'")


def test_validation_needs_to_read_the_parents(twins):
    create_roles(twins.cluster, "fk_owner")
    session = twins["sg1"]
    session.sql(f"{PARENTS}; CREATE TABLE children (k int); ALTER TABLE children OWNER TO fk_owner")
    session.sql(f"GRANT USAGE ON SCHEMA {twins.schema} TO fk_owner; GRANT REFERENCES ON parents TO fk_owner")
    twins["va1"].sql("INSERT INTO children VALUES (1)")
    add = "ALTER TABLE children ADD CONSTRAINT fk FOREIGN KEY (k) REFERENCES parents"
    session.sql("SET ROLE fk_owner")
    with fails_with("42501", "cannot validate"):
        session.sql(add)
    session.sql(f"{add} NOT VALID; RESET ROLE")
    assert outcome(session, "ALTER TABLE children VALIDATE CONSTRAINT fk") == "23503"
