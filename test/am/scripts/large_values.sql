CREATE TABLE doc (id int PRIMARY KEY, hits int DEFAULT 0, body text, raw bytea, main text);
ALTER TABLE doc ALTER raw SET STORAGE EXTERNAL, ALTER main SET STORAGE MAIN;

-- Sizes on both sides of the row's limit and of a part's.
INSERT INTO doc (id, body, raw, main)
    SELECT n, left(noise(n, 5000), n), convert_to(left(noise(-n, 5000), n), 'UTF8'), left(noise(n + 1, 5000), n)
    FROM unnest('{0,1,126,127,500,700,2000,2040,8000,8200,65535,65536,65537,131072,131073}'::int[]) n;
INSERT INTO doc (id, body, raw) VALUES (2, repeat('la', 3000000), convert_to(repeat('la', 1000000), 'UTF8'));
CREATE VIEW digest AS SELECT id, hits, length(body), md5(body) b, md5(raw) r, md5(main) m FROM doc ORDER BY id;
TABLE digest;
SELECT id, start, substr(body, start, 6), substr(raw, start, 6)
    FROM doc, unnest('{1,65533,65536,65537,131070,1999998}'::int[]) start WHERE id IN (2, 65536, 131073) ORDER BY 1, 2;

UPDATE doc SET hits = hits + 1;
UPDATE doc SET body = main, main = body WHERE id % 2 = 0;
UPDATE doc SET raw = NULL WHERE id = 65537;
BEGIN;
UPDATE doc SET body = body || 'gone';
ROLLBACK;
VACUUM doc;
TABLE digest;

-- A row owns the values that it took from another row or table.
CREATE TABLE other USING heap AS SELECT id + 1000000 AS id, body FROM doc;
INSERT INTO doc (id, body) SELECT * FROM other;
INSERT INTO doc (id, body) SELECT id + 2000000, body FROM doc WHERE id < 1000000;
UPDATE doc SET main = (SELECT body FROM doc WHERE id = 131073) WHERE id = 1;
CREATE TABLE back USING heap AS TABLE doc;
DELETE FROM doc WHERE id = 131073;
DROP TABLE other;
VACUUM doc;
TABLE digest;
CLUSTER doc USING doc_pkey;
TABLE digest;
TRUNCATE doc;
SELECT id, md5(body), md5(raw) FROM back ORDER BY id;

-- More pointers than a backend remembers go through a sort, and others come from parallel workers.
INSERT INTO doc (id, body) SELECT n, n || fill FROM generate_series(1, 6000) n, noise(1, 70) fill;
SELECT md5(string_agg(md5(body), '')) FROM (SELECT body FROM doc ORDER BY -id OFFSET 0) sorted;
SET parallel_setup_cost = 0;
SET parallel_tuple_cost = 0;
SET min_parallel_table_scan_size = 0;
SET parallel_leader_participation = off;
SELECT sum(hashtext(body || left(random()::text, 0))) FROM (SELECT body FROM doc WHERE id % 100 = 0 OFFSET 0) gathered;
RESET ALL;

-- Values outlive their rows in a held cursor and in a procedure's variables.
DECLARE held CURSOR WITH HOLD FOR SELECT body FROM doc WHERE id = 7;
DO $$
DECLARE
    kept text := (SELECT body FROM doc WHERE id = 8);
BEGIN
    TRUNCATE doc;
    COMMIT;
    RAISE NOTICE '%', md5(kept);
END $$;
FETCH held \gset
SELECT md5(:'body');

SELECT 'lz4' = ANY (enumvals) AS has_lz4 FROM pg_settings WHERE name = 'default_toast_compression' \gset
\if :has_lz4
CREATE TABLE methods (pglz text COMPRESSION pglz, lz4 text COMPRESSION lz4);
INSERT INTO methods SELECT v, v FROM repeat(noise(1, 20), 400) v;
SELECT pg_column_compression(pglz), pg_column_compression(lz4), pg_column_size(lz4) < 2000, pglz = lz4 FROM methods;
\endif

-- These words compress better with pglz than with LZ4.  What an index took on insert, it takes again.
CREATE TABLE phrase (id int PRIMARY KEY, body text UNIQUE);
DO $$
DECLARE
    words text[] := '{the,quick,brown,fox,jumps,over,lazy,dog,and,cat}';
BEGIN
    FOR size IN 100..6000 BY 100 LOOP
        BEGIN
            INSERT INTO phrase SELECT size, string_agg(words[1 + abs(hashint4(n)) % 10], ' ' ORDER BY n)
                FROM generate_series(1, size) n;
        EXCEPTION WHEN program_limit_exceeded THEN NULL;
        END;
    END LOOP;
END $$;
UPDATE phrase SET id = -id;
REINDEX TABLE phrase;
VACUUM FULL phrase;
SELECT count(*), max(pg_column_size(body)) BETWEEN 2500 AND 2704 AS near_limit FROM phrase;

-- It still fits when the column is no longer compressed, in a B-tree and in an index with larger entries.
CREATE TABLE roomy (id int PRIMARY KEY, place point, body text);
CREATE INDEX ON roomy USING gist (place) INCLUDE (body);
INSERT INTO roomy SELECT 1, '(0,0)', string_agg(repeat(noise(n, 1), 3), '' ORDER BY n) FROM generate_series(1, 160) n;
ALTER TABLE roomy ALTER body SET STORAGE EXTERNAL;
ALTER TABLE phrase ALTER body SET STORAGE EXTERNAL;
UPDATE roomy SET id = -id;
UPDATE phrase SET id = -id;
REINDEX TABLE roomy;
REINDEX TABLE phrase;
SELECT id, pg_column_size(body) BETWEEN 5500 AND 8000 AS too_large_for_btrees FROM roomy;

-- Columns that are packed: in one part and in two, of which one does not compress.
CREATE TABLE packed AS
    SELECT n AS id, repeat(noise(n, 200), n) || noise(n, tail) AS body FROM (VALUES (3, 1), (11, 1500), (20, 1)) v(n, tail);
UPDATE packed SET id = -id;
SELECT id, md5(body), md5(substr(body, 2000, 100)), md5(substr(body, 65000, 2000)), md5(right(body, 9))
    FROM packed ORDER BY id;
VACUUM FULL packed;
SELECT id, md5(body) FROM packed ORDER BY id;
