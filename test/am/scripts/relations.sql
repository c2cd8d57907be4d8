-- Partitions, one with its columns in another order.
CREATE TABLE event (day int, id int, body text, PRIMARY KEY (day, id)) PARTITION BY RANGE (day);
CREATE TABLE event_old PARTITION OF event FOR VALUES FROM (0) TO (10);
CREATE TABLE event_new (body text, id int NOT NULL, day int NOT NULL);
ALTER TABLE event ATTACH PARTITION event_new FOR VALUES FROM (10) TO (20);
CREATE TABLE event_rest PARTITION OF event DEFAULT USING heap;
INSERT INTO event SELECT n % 25, n, noise(n, n % 3 * 60) FROM generate_series(1, 300) n;
COPY event FROM STDIN;
1	1001	a
11	1002	b
1	1003	c
\.
UPDATE event SET day = day + 8 WHERE id % 2 = 0;
SELECT tableoid::regclass::text, count(*), md5(string_agg(body, '' ORDER BY id)) FROM event GROUP BY 1 ORDER BY 1;
ALTER TABLE event DETACH PARTITION event_old;
SELECT count(*) FROM event;

CREATE TABLE animal (name text);
CREATE TABLE bird (wings int) INHERITS (animal);
INSERT INTO animal VALUES ('cat');
INSERT INTO bird VALUES ('owl', 2);
UPDATE animal SET name = upper(name);
SELECT animal FROM animal ORDER BY name;

CREATE MATERIALIZED VIEW per_day AS SELECT day, count(*), max(body) FROM event GROUP BY day;
CREATE UNIQUE INDEX ON per_day (day);
DELETE FROM event WHERE day > 14 OR id < 100;
REFRESH MATERIALIZED VIEW CONCURRENTLY per_day;
SELECT day, count, md5(max) FROM per_day ORDER BY day;
DELETE FROM event WHERE day > 11;
REFRESH MATERIALIZED VIEW per_day;
SELECT day, count, md5(max) FROM per_day ORDER BY day;

CREATE TEMPORARY TABLE scratch (id int PRIMARY KEY, body text);
CREATE TEMPORARY TABLE fleeting (id int PRIMARY KEY, body text) ON COMMIT DELETE ROWS;
CREATE UNLOGGED TABLE cache (id int PRIMARY KEY, body text);
BEGIN;
INSERT INTO scratch SELECT n, noise(n, n) FROM generate_series(1, 150) n;
INSERT INTO fleeting TABLE scratch;
INSERT INTO cache TABLE fleeting;
COMMIT;
INSERT INTO fleeting VALUES (1, 'again') RETURNING *;
UPDATE scratch SET id = -id WHERE id % 2 = 0;
VACUUM scratch, cache;
SELECT (SELECT count(*) FROM fleeting), (SELECT md5(string_agg(body, '' ORDER BY id)) FROM scratch),
    (SELECT md5(string_agg(body, '' ORDER BY id)) FROM cache);

-- Parallel workers see this transaction's changes.
CREATE TABLE vote (poll int, choice int);
INSERT INTO vote SELECT n % 300, n % 9 FROM generate_series(1, 20000) n;
CREATE INDEX ON vote (poll);
ANALYZE vote;
SET parallel_setup_cost = 0;
SET parallel_tuple_cost = 0;
SET min_parallel_table_scan_size = 0;
SET min_parallel_index_scan_size = 0;
BEGIN;
DELETE FROM vote WHERE poll = 7;
INSERT INTO vote VALUES (7, 100);
EXPLAIN (COSTS OFF) SELECT sum(choice) FROM vote;
CREATE TABLE tally AS SELECT choice, count(*) FROM vote GROUP BY choice;
SET LOCAL enable_seqscan = off;
SELECT sum(choice) FROM vote WHERE poll < 200;
SET LOCAL enable_indexscan = off;
SELECT sum(choice) FROM vote WHERE poll < 200;
COMMIT;
SELECT * FROM tally ORDER BY choice;
