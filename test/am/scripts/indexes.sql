CREATE EXTENSION amcheck;
CREATE TABLE item (id int PRIMARY KEY, code text, tags int[], spot point, span int4range, born int, note text);
INSERT INTO item
    SELECT n, 'c' || n % 500, ARRAY[n % 7, n % 11], point(n % 60, n / 60), int4range(n, n + 3), n, 'n' || n
    FROM generate_series(1, 3000) n;

-- Indexes are built over chains of updated versions, then kept up through more.
UPDATE item SET code = 'moved', note = 'x' WHERE id % 50 = 0;
CREATE INDEX ON item USING hash (code);
CREATE INDEX ON item USING gin (tags);
CREATE INDEX ON item USING gist (spot);
CREATE INDEX ON item USING spgist (span);
CREATE INDEX item_born ON item USING brin (born) WITH (pages_per_range = 2);
CREATE INDEX item_partial ON item (upper(note)) INCLUDE (born) WHERE id % 2 = 0;
CREATE INDEX CONCURRENTLY item_whole ON item ((item.* IS NOT NULL));
UPDATE item SET code = 'later', tags = '{99}', spot = '(-1,-1)', born = -born, note = 'y' WHERE id % 300 = 0;
DELETE FROM item WHERE id % 13 = 0;
INSERT INTO item SELECT n, 'new', '{98}', NULL, NULL, n FROM generate_series(4001, 5000) n;
SELECT brin_summarize_new_values('item_born') > 0;

SET enable_seqscan = off;
PREPARE look AS SELECT
    (SELECT sum(id) FROM item WHERE code = 'moved') hash,
    (SELECT sum(id) FROM item WHERE tags && '{99,3}') gin,
    (SELECT sum(id) FROM item WHERE spot <@ box '(-2,-2),(9,9)') gist,
    (SELECT sum(id) FROM item WHERE span @> 1500) spgist,
    (SELECT sum(id) FROM item WHERE born < 0 OR born > 4990) brin,
    (SELECT sum(born) FROM item WHERE upper(note) = 'Y' AND id % 2 = 0) partial,
    (SELECT count(*) FROM item WHERE id < 2000) btree;
EXECUTE look;
VACUUM item;
EXECUTE look;
REINDEX TABLE CONCURRENTLY item;
EXECUTE look;
SET max_parallel_maintenance_workers = 2;
ALTER TABLE item SET (parallel_workers = 2);
REINDEX TABLE item;
EXECUTE look;
SELECT bt_index_parent_check('item_pkey', true), bt_index_check('item_partial', true);
SELECT id, spot FROM item ORDER BY spot <-> '(30.2,20.1)' LIMIT 4;

-- Distances that the index only estimates send rows through a reordering queue.
CREATE TABLE shape (id int, outline circle);
INSERT INTO shape SELECT n, circle(point(n % 20 * 3.1, n / 20 * 2.7), 1 + n % 3 * 0.3) FROM generate_series(1, 400) n;
CREATE INDEX ON shape USING gist (outline);
SELECT id FROM shape ORDER BY outline <-> point '(-5,-7)' LIMIT 12;
SELECT id, xmin = (SELECT xmin FROM shape WHERE id = 1) FROM shape ORDER BY outline <-> point '(-5,-7)' LIMIT 12;
EXPLAIN (COSTS OFF) SELECT id, tableoid FROM shape ORDER BY outline <-> point '(-5,-7)' LIMIT 12;
RESET enable_seqscan;

\set VERBOSITY terse
CREATE UNIQUE INDEX CONCURRENTLY item_code ON item (code); -- fails
SELECT indisvalid FROM pg_index WHERE indexrelid = 'item_code'::regclass;
DROP INDEX CONCURRENTLY item_code;
INSERT INTO item (id) VALUES (1); -- fails

CREATE TABLE booking (during int4range, EXCLUDE USING gist (during WITH &&), seat int UNIQUE DEFERRABLE);
INSERT INTO booking VALUES ('[1,5)', 1), ('[5,9)', 2);
INSERT INTO booking VALUES ('[4,6)', 3); -- fails
UPDATE booking SET seat = 3 - seat;
UPDATE booking SET seat = 1; -- fails
SELECT * FROM booking ORDER BY seat;
