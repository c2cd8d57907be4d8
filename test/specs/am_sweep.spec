# Sweeps and rewrites keep all that a snapshot can still see.

setup
{
	CREATE TABLE doc (id int PRIMARY KEY, body text) USING tippy WITH (autovacuum_enabled = off);
	ALTER TABLE doc ALTER body SET STORAGE EXTERNAL;
	INSERT INTO doc VALUES (1, repeat('a', 5000)), (2, repeat('b', 6000));
}

teardown { DROP TABLE doc; }

session reader
step snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS started; }
step read { SELECT id, length(body), right(body, 1) FROM doc ORDER BY id; SELECT * FROM tippy.verify('doc'); }
step update_stale { UPDATE doc SET id = 3 WHERE id = 1; }
step finish { COMMIT; }

session writer
step change { UPDATE doc SET body = repeat('c', 7000) WHERE id = 1; DELETE FROM doc WHERE id = 2; }
step vacuum { VACUUM doc; }
step compact { SELECT tippy.compact(); }
step rewrite { VACUUM FULL doc; }

permutation snapshot change vacuum compact read finish read
permutation snapshot change rewrite compact read update_stale finish read
