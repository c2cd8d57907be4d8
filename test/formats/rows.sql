-- Rows of every kind of value: small, compressed in the row, packed by the store, and cut into parts.
WITH new AS (
    INSERT INTO users (name, mood, tags)
    SELECT tippy.next_key(), 'happy', ARRAY['tea', n::text] FROM generate_series(1, 20) n RETURNING id
)
INSERT INTO posts (author, likes, body, raw)
SELECT id, 0, repeat(md5(n::text), size), CASE WHEN n = 1 THEN convert_to(repeat('raw', 30000), 'UTF8') END
FROM (SELECT id, row_number() OVER () AS n FROM new) AS numbered,
     LATERAL (SELECT (ARRAY[1, 100, 1000, 10000])[n % 4 + 1] AS size) AS sizes;

INSERT INTO events SELECT n, jsonb_build_object('n', n) FROM generate_series(1, 20) n;
INSERT INTO documents (doc)
SELECT jsonb_build_object('_id', tippy.next_key(), 'tags', jsonb_build_array('tea', n)) FROM generate_series(1, 20) n;
UPDATE posts SET likes = likes + 1 WHERE id % 3 = 0;
DELETE FROM posts WHERE id % 7 = 0;

BEGIN;
INSERT INTO events VALUES (0, '"never committed"');
ROLLBACK;
