# Heap sees only stubs, so tippy works out which columns an update changes.
# That decides who waits for whom.

setup
{
	CREATE TABLE parent (id int PRIMARY KEY, hits int, body text) USING tippy;
	CREATE TABLE child (parent int REFERENCES parent) USING tippy;
	ALTER TABLE parent ALTER body SET STORAGE EXTERNAL;
	INSERT INTO parent VALUES (1, 0, repeat('a', 5000));
}

teardown { DROP TABLE child, parent; }

session first
setup { BEGIN; }
step refer { INSERT INTO child VALUES (1); }
step rewrite { UPDATE parent SET hits = hits + 10, body = repeat('b', 6000); }
step insert { INSERT INTO parent VALUES (2, 0, repeat('c', 7000)); }
step commit { COMMIT; }
step rollback { ROLLBACK; }

session second
step count { UPDATE parent SET hits = hits + 1, id = id RETURNING id, hits, length(body), right(body, 1); }
step rekey { UPDATE parent SET id = 9; }
step upsert
{
	INSERT INTO parent VALUES (2, 5) ON CONFLICT (id) DO UPDATE SET hits = 1 RETURNING id, hits, length(body);
}

# A foreign key blocks only an update that changes the key.
permutation refer count commit
permutation refer rekey commit

# The waiter takes the large column of whichever version wins.
permutation rewrite count commit
permutation rewrite count rollback
permutation insert upsert commit
permutation insert upsert rollback
