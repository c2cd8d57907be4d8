CREATE FUNCTION tippy.pulse() RETURNS bytea
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_pulse';
COMMENT ON FUNCTION tippy.pulse() IS 'internal: tells another node of this one''s clock, readers, log and copies';
