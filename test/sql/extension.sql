SELECT plan(2);

SELECT has_schema('tippy');
SELECT is(pg_typeof('00000000-0000-0000-0000-000000000001'::tippy.key)::text, 'tippy.key');

SELECT * FROM finish();
