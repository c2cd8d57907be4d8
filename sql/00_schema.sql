\echo Use "CREATE EXTENSION tippy" to load this file. \quit

CREATE SCHEMA tippy;
GRANT USAGE ON SCHEMA tippy TO PUBLIC;

CREATE DOMAIN tippy.key AS uuid;
COMMENT ON DOMAIN tippy.key IS 'a key that names the region and node that issued it';

