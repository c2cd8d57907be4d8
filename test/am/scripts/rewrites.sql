CREATE TABLE account (id int PRIMARY KEY, name text, spare text, score int);
INSERT INTO account SELECT n, 'a' || n, noise(n, n % 5 * 30), n * 7 % 100 FROM generate_series(1, 500) n;
CREATE INDEX account_score ON account (score, id);
CREATE VIEW digest AS SELECT count(*), md5(string_agg(to_jsonb(a)::text, '' ORDER BY to_jsonb(a)::text)) FROM account a;

-- Stored defaults are forgotten by a rewrite, so it must put them in the rows.
ALTER TABLE account ADD COLUMN region text NOT NULL DEFAULT 'sg';
ALTER TABLE account ALTER COLUMN region DROP DEFAULT;
TABLE digest;
VACUUM FULL account;
TABLE digest;
DROP VIEW digest;
ALTER TABLE account ADD COLUMN tier int DEFAULT 2, DROP COLUMN spare;
\set digest 'SELECT count(*), md5(string_agg(a::text, '''' ORDER BY a::text)) FROM account a'

SET enable_indexscan = off;
CLUSTER account USING account_score;
SELECT array_agg(id) FROM (SELECT id FROM account LIMIT 12) first;
RESET enable_indexscan;
SET enable_sort = off;
SET enable_seqscan = off;
CLUSTER account USING account_pkey;
RESET ALL;
SELECT array_agg(id) FROM (SELECT id FROM account LIMIT 12) first;
:digest;

-- Versions that this transaction made and replaced.
BEGIN;
UPDATE account SET score = score + 1 WHERE id < 100;
UPDATE account SET name = 'twice' WHERE id < 50;
DELETE FROM account WHERE id > 450;
CLUSTER account USING account_score;
:digest;
ROLLBACK;
:digest;

ALTER TABLE account ADD COLUMN serial_no int GENERATED ALWAYS AS IDENTITY;
ALTER TABLE account ADD COLUMN twice int GENERATED ALWAYS AS (id * 2) STORED, ALTER score TYPE text USING 's' || score;
ALTER TABLE account ALTER name TYPE int USING name::int; -- fails
BEGIN;
SAVEPOINT attempt;
ALTER TABLE account ALTER tier TYPE bigint USING 1 / (id - 300); -- fails
ROLLBACK TO attempt;
:digest;
ALTER TABLE account ALTER tier TYPE bigint;
ALTER TABLE account ALTER tier TYPE numeric;
COMMIT;
:digest;

ALTER TABLE account SET UNLOGGED;
UPDATE account SET name = noise(id, 100) WHERE id % 100 = 0;
ALTER TABLE account SET LOGGED;
:digest;

SELECT current_setting('default_table_access_method') AS method \gset
ALTER TABLE account SET ACCESS METHOD heap;
:digest;
ALTER TABLE account SET ACCESS METHOD :method;
:digest;
SELECT amname = :'method' FROM pg_class c JOIN pg_am a ON a.oid = relam WHERE c.oid = 'account'::regclass;
SELECT md5(name) FROM account WHERE id = 300;

BEGIN;
TRUNCATE account;
INSERT INTO account (id, region) VALUES (1, 'va');
SAVEPOINT second;
TRUNCATE account;
ROLLBACK TO second;
TABLE account;
ROLLBACK;
BEGIN;
DROP TABLE account;
ROLLBACK;
:digest;

-- A table that is new in this transaction is truncated in place.
BEGIN;
CREATE TABLE fresh (id int PRIMARY KEY, body text);
INSERT INTO fresh VALUES (1, noise(1, 200)), (2, 'short');
TRUNCATE fresh;
COPY fresh FROM STDIN WITH (FREEZE);
2	again
3	\N
\.
COMMIT;
SELECT * FROM fresh ORDER BY id;
