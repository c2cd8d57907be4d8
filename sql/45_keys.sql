CREATE DOMAIN tippy.random_uuid AS uuid;
COMMENT ON DOMAIN tippy.random_uuid IS 'a UUID that is trusted to be unique, so that other nodes are not asked about it';
