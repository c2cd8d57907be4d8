SELECT plan(16);

CREATE TABLE post (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy;
CREATE TABLE remark (name text, post tippy.key, other tippy.key) USING tippy;
CREATE TABLE plain (n int) USING tippy;
CREATE VIEW remarks AS SELECT r.*, s.key, s.serial, s.clock FROM remark r JOIN tippy.stubs('remark') s ON s.ctid = r.ctid;

INSERT INTO plain SELECT generate_series(1, 100);
SELECT is((SELECT count(DISTINCT key) FROM tippy.stubs('plain') WHERE serial = 0), 100::bigint,
    'a row without a home column gets a key of its own');
SELECT is((SELECT array_agg(DISTINCT left(key::text, 18)) FROM tippy.stubs('plain')),
    ARRAY[left(tippy.next_key()::text, 18)], 'of this node''s origin');

INSERT INTO post (body) VALUES ('first') RETURNING id AS first \gset
INSERT INTO post (body) VALUES ('second') RETURNING id AS second \gset
INSERT INTO remark VALUES ('a', :'first', :'second'), ('b', :'first', NULL), ('null', NULL, :'second'),
    ('foreign', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', NULL);
SELECT results_eq('SELECT key FROM tippy.stubs(''post'') ORDER BY 1', 'SELECT id::uuid FROM post ORDER BY 1',
    'a row''s key is its home column');
SELECT results_eq('SELECT name FROM remarks WHERE key = post ORDER BY 1', ARRAY['a', 'b'],
    'unless that is NULL or of an unknown origin');
SELECT is((SELECT count(*) FROM remarks WHERE key = other), 0::bigint, 'only the first key column is the home');
SELECT is((SELECT count(DISTINCT serial) FROM remarks WHERE key = :'first' AND serial <> 0), 2::bigint,
    'serials tell the rows of one home apart');

CREATE TABLE before USING heap AS TABLE remarks;
UPDATE remark SET other = tippy.next_key();
SELECT set_eq('SELECT name, key, serial FROM remarks', 'SELECT name, key, serial FROM before',
    'an update keeps the identity');
SELECT ok((SELECT bool_and(r.clock > b.clock) FROM remarks r JOIN before b USING (name)), 'and advances the clock');

UPDATE remark SET post = :'second' WHERE name IN ('a', 'null');
UPDATE remark SET post = NULL WHERE name = 'b';
SELECT results_eq(format('SELECT name FROM remarks WHERE key = %L ORDER BY 1', :'second'), ARRAY['a', 'null'],
    'a row follows its home column');
SELECT ok((SELECT key <> :'first' AND serial = 0 FROM remarks WHERE name = 'b'), 'and leaves a home that it loses');

CREATE TABLE plain_before USING heap AS SELECT key FROM tippy.stubs('plain');
ALTER TABLE plain ALTER n TYPE bigint;
VACUUM FULL plain;
SELECT set_eq('SELECT key FROM tippy.stubs(''plain'')', 'TABLE plain_before', 'rewrites keep identities');
ALTER TABLE plain ADD COLUMN id tippy.key DEFAULT tippy.next_key();
SELECT set_eq('SELECT key FROM tippy.stubs(''plain'')', 'SELECT id::uuid FROM plain',
    'unless they give the rows a home');

SELECT throws_ok('SELECT tippy.verify(''before'')', '42809', '"before" is not a tippy table');
SELECT throws_ok('SELECT tippy.stubs(''post_pkey'')', '42809');
SELECT ok(NOT has_function_privilege('public', 'tippy.compact()', 'EXECUTE')
    AND NOT has_function_privilege('public', 'tippy.stubs(regclass)', 'EXECUTE'), 'administration is not public');
SELECT ok(has_function_privilege('public', 'tippy.total_size(regclass)', 'EXECUTE'), 'sizes are');

SELECT * FROM finish();
