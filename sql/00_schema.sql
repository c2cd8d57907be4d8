\echo Use "CREATE EXTENSION tippy" to load this file. \quit

CREATE SCHEMA tippy;

CREATE DOMAIN tippy.key AS uuid;
COMMENT ON DOMAIN tippy.key IS 'a key that names the region and node that issued it';

-- tippy's own relations are materialized views; src/common/bookkeeping.c says why.
CREATE FUNCTION tippy.starts_with_row(boolean) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_starts_with_row';
COMMENT ON FUNCTION tippy.starts_with_row IS 'internal: its argument while tippy is installed, and an error afterwards';
