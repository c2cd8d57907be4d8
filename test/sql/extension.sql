SELECT plan(2);

SELECT has_schema('tippy');
SELECT domain_type_is('tippy.key', 'uuid');

SELECT * FROM finish();
