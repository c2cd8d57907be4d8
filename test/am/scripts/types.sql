CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE TYPE pair AS (label text, amounts numeric[]);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TABLE every (
    id int PRIMARY KEY, b bool, s smallint, l bigint, f real, d float8, n numeric, m money, c "char", nm name,
    ch char(5), v varchar(9), t text, by bytea, da date, ti timetz, ts timestamptz, iv interval, u uuid, ip inet,
    mac macaddr, bits varbit, j json, jb jsonb, pt point, pg polygon, tv tsvector, r numrange, mr int4multirange,
    a text[][], e mood, p pair, dom positive, place tid, lsn pg_lsn
);
INSERT INTO every VALUES (
    1, true, -32768, 9223372036854775807, 'NaN', '-0', 1e-40, 12.5, 'x', 'a name', 'ab', 'größe', '', '\x00ff00',
    '0044-03-15 BC', '23:59:60+08', 'infinity', '1 year -3 s', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '::1/64',
    '08:00:2b:01:02:03', '10110', '{"a":  1, "a": 2}', '{"k": [null, 1.0]}', '(1,2)', '((0,0),(1,1),(2,0))',
    'cat:1 dog:2A', '[1.5,)', '{[1,3),[7,9)}', '{{a,NULL},{"",d}}', 'cross', ('big', '{1,2.50}'), 7, '(4,2)', '1/A'
);
INSERT INTO every (id) VALUES (2);
INSERT INTO every (id, t, a, p, jb)
    SELECT 3, noise(1, 500), ARRAY[noise(2, 200), repeat('z', 9000)], (noise(3, 300), '{3}')::pair,
        jsonb_build_object('body', noise(4, 900));
SELECT * FROM every WHERE id < 3 ORDER BY id;
SELECT id, md5(every::text) FROM every ORDER BY id;
UPDATE every SET s = 5, a[1] = 'first', p.amounts = '{9}', jb = jb || '{"more": true}' WHERE id > 1;
SELECT id, md5(every::text) FROM every ORDER BY id;
COPY (SELECT id, b, s, l, f, d, n, by, p FROM every WHERE id < 3 ORDER BY id) TO STDOUT;
VACUUM FULL every;
SELECT id, md5(every::text) FROM every ORDER BY id;

CREATE TABLE nothing ();
INSERT INTO nothing DEFAULT VALUES;
INSERT INTO nothing SELECT FROM generate_series(1, 400);
SELECT count(*), count(nothing.*) FROM nothing;
ALTER TABLE nothing ADD COLUMN late int DEFAULT 3;
SELECT sum(late) FROM nothing;

SELECT format('CREATE TABLE wide (%s)', string_agg('c' || n || ' int', ', ')) AS create_wide
    FROM generate_series(1, 1600) n \gset
:create_wide;
INSERT INTO wide (c1, c800, c1600) VALUES (1, 2, 3);
UPDATE wide SET c799 = c1600;
SELECT c1, c2, c799, c800, c1600 FROM wide;

CREATE TABLE plain (body text);
ALTER TABLE plain ALTER body SET STORAGE PLAIN;
INSERT INTO plain VALUES (noise(1, 250));
INSERT INTO plain VALUES (noise(1, 260)); -- fails
SELECT length(body) FROM plain;
