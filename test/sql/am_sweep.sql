SELECT plan(10);

-- The tables are temporary, so that no other session's snapshot can keep their old versions.
CREATE TEMPORARY TABLE doc (id int PRIMARY KEY, hits int, body text) USING tippy;
ALTER TABLE doc ALTER body SET STORAGE EXTERNAL;
CREATE TEMPORARY TABLE fleeting (LIKE doc INCLUDING STORAGE) USING tippy ON COMMIT DELETE ROWS;
CREATE FUNCTION census(regclass) RETURNS text LANGUAGE sql
    RETURN (SELECT string_agg(count || ' ' || kind, ', ') FROM tippy.stored_values($1) WHERE count > 0);

INSERT INTO doc SELECT n, 0, repeat('x', 100000) FROM generate_series(1, 10) n;
SELECT is(census('doc'), '10 row, 20 large, 10 handle', 'a large column is cut into parts');

UPDATE doc SET hits = 1;
UPDATE doc SET id = -id;
SELECT is(census('doc'), '30 row, 20 large, 10 handle', 'versions share it');
VACUUM doc;
SELECT is(census('doc'), '10 row, 20 large, 10 handle', 'it outlives the version that brought it');

UPDATE doc SET body = 'small' WHERE id = -1;
DELETE FROM doc WHERE id = -2;
VACUUM doc;
SELECT is(census('doc'), '9 row, 16 large, 8 handle', 'it goes with the last version that has it');

BEGIN;
UPDATE doc SET body = body || 'y';
INSERT INTO doc VALUES (1, 0, repeat('z', 5000));
ROLLBACK;
SELECT lives_ok('SELECT tippy.compact()');
SELECT is(census('doc'), '9 row, 16 large, 8 handle', 'compact() removes aborted versions');

DELETE FROM doc WHERE id < -5;
SELECT lives_ok('SELECT tippy.compact()');
SELECT is(census('doc'), '4 row, 6 large, 3 handle', 'and deleted ones, without VACUUM');
SELECT is_empty('SELECT tippy.verify(''doc'')');

INSERT INTO fleeting TABLE doc;
SELECT is(census('fleeting'), NULL, 'ON COMMIT DELETE ROWS removes the values');

SELECT * FROM finish();
