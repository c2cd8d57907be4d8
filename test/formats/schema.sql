SET default_table_access_method = tippy;

CREATE TYPE mood AS ENUM ('sad', 'happy');
CREATE TABLE users (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), name text UNIQUE, mood mood, gone int, tags text[]);
CREATE TABLE posts (id bigserial PRIMARY KEY, author uuid REFERENCES users, likes int, body text, raw bytea);
CREATE TABLE events (at int, detail jsonb) PARTITION BY RANGE (at);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE late PARTITION OF events DEFAULT;
CREATE INDEX ON posts (author);
ALTER TABLE posts ALTER raw SET STORAGE EXTERNAL;

INSERT INTO users (name) VALUES ('first');
ALTER TABLE users DROP gone, ADD added int DEFAULT 7;

CREATE TABLE documents (id bytea GENERATED ALWAYS AS (tippy.doc_id(doc)) STORED PRIMARY KEY, doc jsonb NOT NULL);
CREATE INDEX ON documents USING gin (tippy.doc_keys(doc, 'tags') tippy.doc_keys_ops);

SELECT tippy.create_view('liked', $$
    SELECT name, sum(likes) AS likes, max(posts.id) AS last FROM users JOIN posts ON author = users.id GROUP BY name
$$);
