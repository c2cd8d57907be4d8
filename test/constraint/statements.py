"""A schema with every kind of constraint, and random statements for it.

No statement's success depends on the order in which it meets rows, and none shows a serial value.
"""

SCHEMA = [
    "CREATE TABLE users (id tippy.key PRIMARY KEY, email text UNIQUE, rank int UNIQUE DEFERRABLE,"
    " n int CHECK (n < 60))",
    "CREATE TABLE posts (id tippy.key PRIMARY KEY, author tippy.key REFERENCES users"
    " ON DELETE CASCADE ON UPDATE CASCADE,"
    " parent tippy.key REFERENCES posts ON DELETE SET NULL, n int,"
    " body text, twice int GENERATED ALWAYS AS (n * 2) STORED)",
    "CREATE TABLE likes (post tippy.key REFERENCES posts ON DELETE CASCADE ON UPDATE CASCADE, who text, n int,"
    " PRIMARY KEY (post, who))",
    "CREATE TABLE tags (id serial PRIMARY KEY, name text NOT NULL UNIQUE, n int)",
    "CREATE TABLE tagged (tag int REFERENCES tags INITIALLY DEFERRED, n int)",
    "CREATE TABLE slots (span int4range, n int, EXCLUDE USING gist (span WITH &&))",
    "CREATE TABLE events (k int PRIMARY KEY, email text REFERENCES users (email) ON UPDATE CASCADE ON DELETE SET NULL,"
    " n int) PARTITION BY RANGE (k)",
    "CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10)",
    "CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20)",
    "CREATE TABLE audit (what text, n int)",
    "CREATE VIEW quiet AS SELECT id, email, n FROM users WHERE n < 10 WITH CHECK OPTION",
    "CREATE FUNCTION likes_of(uuid) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM likes WHERE post = $1'",
    "CREATE FUNCTION try_like(p uuid, w text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN"
    " INSERT INTO likes VALUES (p, w, 1); RETURN 'new';"
    " EXCEPTION WHEN unique_violation THEN UPDATE likes SET n = n + 1 WHERE (post, who) = (p, w); RETURN 'again';"
    " WHEN foreign_key_violation THEN RETURN 'missing'; END $$",
    "CREATE FUNCTION audit_row() RETURNS trigger LANGUAGE plpgsql AS"
    " 'BEGIN INSERT INTO audit VALUES (TG_OP, coalesce(NEW.n, OLD.n)); RETURN NULL; END'",
    "CREATE FUNCTION audit_rows() RETURNS trigger LANGUAGE plpgsql AS"
    " 'BEGIN INSERT INTO audit SELECT count(*), sum(n) FROM changed; RETURN NULL; END'",
    "CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON events FOR EACH ROW EXECUTE FUNCTION audit_row()",
    "CREATE TRIGGER audit AFTER UPDATE ON slots REFERENCING NEW TABLE changed EXECUTE FUNCTION audit_rows()",
]

STORED_TABLES = ["users", "posts", "likes", "tags", "tagged", "slots", "early", "late", "audit"]

# What may be shown of each table.
COLUMNS = {
    "users": "id, email, rank, n",
    "posts": "id, author, parent, n, md5(body), twice",
    "likes": "post, who, n",
    "tags": "name, n",
    "tagged": "(SELECT name FROM tags WHERE id = tag), n",
    "slots": "span, n",
    "events": "k, email, n",
    "audit": "what, n",
}

EVERYTHING = " UNION ALL ".join(
    f"SELECT '{table}', ROW({shown})::text FROM {table}" for table, shown in COLUMNS.items()
)

# Each finds the rows that break a constraint.
VIOLATIONS = [
    *(
        f"SELECT {key} FROM {table} WHERE ({key}) IS NOT NULL GROUP BY {key} HAVING count(*) > 1"
        for table, keys in {
            "users": ["id", "email", "rank"],
            "posts": ["id"],
            "likes": ["post, who"],
            "tags": ["id", "name"],
            "events": ["k"],
        }.items()
        for key in keys
    ),
    *(
        f"SELECT {column} FROM {child} WHERE {column} IS NOT NULL EXCEPT SELECT {key} FROM {parent}"
        for child, column, parent, key in [
            ("posts", "author", "users", "id"),
            ("posts", "parent", "posts", "id"),
            ("likes", "post", "posts", "id"),
            ("tagged", "tag", "tags", "id"),
            ("events", "email", "users", "email"),
        ]
    ),
    "SELECT span FROM slots a WHERE (SELECT count(*) FROM slots b WHERE a.span && b.span) > 1",
]

# In these, each {name} is a fresh random value of that kind; but {t} and {u} are two tables, {shown} is {t}'s
# columns, and {same} is one post.
INSERTS = [
    "INSERT INTO users VALUES ({user}, {email}, {rank}, {n})",
    "INSERT INTO users VALUES ({user}, {email}, {rank}, {n}), ({user}, {email}, NULL, {n}) RETURNING id, n",
    "INSERT INTO users VALUES ({user}, {email}, NULL, {n})"
    " ON CONFLICT (email) DO UPDATE SET n = users.n + 1 RETURNING id",
    "INSERT INTO users VALUES ({user}, {email}), ({user}, {email}), ({user}, {email}) ON CONFLICT (email) DO NOTHING",
    "INSERT INTO users VALUES ({user}, {email}) ON CONFLICT (id) DO UPDATE SET email = excluded.email",
    "INSERT INTO users VALUES ({user}, {email}) ON CONFLICT (email) DO UPDATE SET id = excluded.id",
    "INSERT INTO posts VALUES ({post}, {user}, NULL, {n})",
    "INSERT INTO posts SELECT {post}, id, NULL, {n} FROM users WHERE email >= {email} ORDER BY email LIMIT 1",
    "INSERT INTO posts SELECT {post}, author, id, n + 1 FROM posts WHERE id >= {post} ORDER BY id LIMIT 1",
    "INSERT INTO posts VALUES ({post}, NULL, NULL, {n}), ({post}, NULL, NULL, {n}) ON CONFLICT DO NOTHING RETURNING id",
    "INSERT INTO likes VALUES ({post}, {word}, {n})",
    "WITH p AS (INSERT INTO posts VALUES ({same}) ON CONFLICT DO NOTHING) INSERT INTO likes VALUES ({same}, {word})",
    "INSERT INTO likes VALUES ({post}, {word}, 1) ON CONFLICT (post, who) DO UPDATE SET n = likes.n + 1 RETURNING n",
    "INSERT INTO likes SELECT id, {word}, n FROM posts WHERE {filter} ON CONFLICT (post, who) DO UPDATE SET n = {n}",
    "SELECT try_like({post}, {word}), try_like({same}, 'w0'), try_like({same}, 'w0')",
    "INSERT INTO audit SELECT try_like(id, {word}), n FROM posts WHERE {filter}",
    "INSERT INTO quiet VALUES ({user}, {email}, {n}) ON CONFLICT (email) DO UPDATE SET n = excluded.n",
    "INSERT INTO tags (name, n) VALUES ({word}, {n})",
    "INSERT INTO tags (name, n) VALUES ({word}, 1), ({word}, 2)"
    " ON CONFLICT (name) DO UPDATE SET n = tags.n + excluded.n",
    "INSERT INTO tags (name, n) SELECT who, count(*) FROM likes GROUP BY who ON CONFLICT DO NOTHING RETURNING name",
    "INSERT INTO tagged SELECT id, {n} FROM tags WHERE name = {word}",
    "WITH tag AS (INSERT INTO tags (name) VALUES ({word}) RETURNING id) INSERT INTO tagged SELECT id, {n} FROM tag",
    "INSERT INTO slots VALUES ({span}, {n})",
    "INSERT INTO slots VALUES ({span}, {n}), ({span}, {n}), ({span}, {n}) ON CONFLICT DO NOTHING RETURNING span",
    "INSERT INTO events VALUES ({k}, {email}, {n})",
    "INSERT INTO events VALUES ({k}, NULL, 1), ({k}, NULL, 2) ON CONFLICT (k) DO UPDATE SET n = events.n + excluded.n",
    "INSERT INTO events SELECT {k}, max(email), count(*) FROM users WHERE {filter}",
]

CHANGES = [
    "UPDATE {t} SET n = (n + {n}) % 20 WHERE {filter} RETURNING {shown}",
    "UPDATE {t} SET n = {n} WHERE n IN (SELECT n FROM {u} WHERE {filter})",
    "UPDATE {t} AS t SET n = c.count % 20 FROM (SELECT n, count(*) FROM {u} GROUP BY n) c WHERE c.n = t.n",
    "DELETE FROM {t} WHERE n = {n} RETURNING n",
    "DELETE FROM {t} AS t USING {u} AS u WHERE t.n = u.n AND u.n = {n}",
    "DELETE FROM audit WHERE {filter}",
    "WITH gone AS (DELETE FROM likes WHERE who = {word} RETURNING n) INSERT INTO audit SELECT 'gone', n FROM gone",
    "WITH up AS (UPDATE {t} SET n = {n} WHERE {filter} RETURNING n) SELECT count(*), sum(n) FROM up",
    "UPDATE users SET n = n * 5 WHERE id = {user} RETURNING n",
    "UPDATE users SET id = {user} WHERE email = {email}",
    "UPDATE users SET email = {email} WHERE id = {user}",
    "UPDATE users SET rank = 11 - rank",
    "UPDATE users SET rank = {rank} WHERE email = {email}",
    "DELETE FROM users WHERE id = {user} RETURNING email",
    "UPDATE posts SET id = {post} WHERE id = {post}",
    "UPDATE posts SET author = {user} WHERE {filter}",
    "UPDATE posts SET parent = {post} WHERE id = {post}",
    "UPDATE posts SET n = (SELECT count(*) FROM likes WHERE post = posts.id) WHERE {filter}",
    "UPDATE posts SET n = {n} WHERE id = {post} RETURNING twice",
    "UPDATE posts SET n = likes_of(id) WHERE likes_of(id) < {n}",
    "UPDATE posts SET body = (SELECT string_agg(md5(g || {word}), '') FROM generate_series(1, 400) g) WHERE {filter}",
    "UPDATE quiet SET n = n + {n} / 4 WHERE email > {email} RETURNING *",
    "WITH a AS (UPDATE posts SET n = {n} WHERE {filter}), b AS (DELETE FROM likes WHERE who = {word})"
    " SELECT sum(n), sum(likes_of(id)) FROM posts",
    "DELETE FROM posts WHERE id = {post}",
    "DELETE FROM posts WHERE id IN (SELECT id FROM posts WHERE {filter} ORDER BY id LIMIT 1 FOR UPDATE) RETURNING id",
    "UPDATE likes SET post = {post} WHERE (post, who) = ({post}, {word})",
    "UPDATE tags SET name = {word} WHERE name = {word}",
    "DELETE FROM tags WHERE name = {word}",
    "DELETE FROM tagged WHERE NOT EXISTS (SELECT FROM tags WHERE id = tag AND name <> {word})",
    "UPDATE slots SET span = {span} WHERE span @> {k}",
    "UPDATE events SET k = {k} WHERE k = {k} RETURNING k, tableoid::regclass::text",
    "UPDATE events SET email = (SELECT min(email) FROM users WHERE {filter}) WHERE k < {k}",
    "MERGE INTO tags t USING (SELECT who, count(*) FROM likes GROUP BY who) s ON s.who = t.name"
    " WHEN MATCHED AND t.n = {n} THEN DELETE WHEN MATCHED THEN UPDATE SET n = s.count"
    " WHEN NOT MATCHED THEN INSERT (name, n) VALUES (s.who, {n})",
    "MERGE INTO likes l USING (SELECT id, n FROM posts WHERE {filter}) p ON l.post = p.id AND l.who = {word}"
    " WHEN MATCHED THEN UPDATE SET n = p.n WHEN NOT MATCHED THEN INSERT VALUES (p.id, {word}, {n})",
    "MERGE INTO events e USING (VALUES ({k}, {k})) s (k, next) ON e.k = s.k"
    " WHEN MATCHED THEN UPDATE SET k = s.next WHEN NOT MATCHED THEN INSERT VALUES (s.k, NULL, {n})",
]

QUERIES = [
    "SELECT {shown} FROM {t} WHERE {filter}",
    "SELECT n FROM {t} WHERE {filter} FOR UPDATE",
    "SELECT n FROM {t} ORDER BY n DESC LIMIT {n}",
    "SELECT n % 3, count(*), avg(n), max(n) FROM {t} WHERE {filter} GROUP BY 1",
    "SELECT t.n, count(u.n) FROM {t} t LEFT JOIN {u} u ON u.n = t.n + 1 GROUP BY t.n",
    "SELECT n, rank() OVER (ORDER BY n) FROM {t} WHERE n NOT IN (SELECT n FROM {u} WHERE n < {n})",
    "SELECT n FROM {t} EXCEPT ALL SELECT n FROM {u}",
    "SELECT n FROM users WHERE email = {email}",
    "SELECT email, p.n, who FROM posts p JOIN users u ON u.id = author"
    " LEFT JOIN likes ON post = p.id WHERE p.id = {post}",
    "SELECT email, p.id FROM users u JOIN posts p ON author = u.id WHERE u.n < {n} FOR SHARE",
    "SELECT email, top.n FROM users u, LATERAL (SELECT n FROM posts WHERE author = u.id ORDER BY n LIMIT 2) top",
    "WITH RECURSIVE thread AS (SELECT id FROM posts WHERE id = {post}"
    " UNION SELECT p.id FROM posts p JOIN thread ON p.parent = thread.id) TABLE thread",
]

# Each runs as one transaction, and leaves the schema as it was.
SCHEMA_CHANGES = [
    [
        "ALTER TABLE {t} ADD extra int DEFAULT {n}",
        "UPDATE {t} SET extra = n WHERE {filter}",
        "SELECT n, extra FROM {t}",
        "ALTER TABLE {t} DROP extra",
    ],
    ["CREATE INDEX extra ON {t} (n)", "SELECT {shown} FROM {t} WHERE n = {n}", "DROP INDEX extra"],
    ["ALTER TABLE {t} ADD CONSTRAINT extra UNIQUE (n)", "ALTER TABLE {t} DROP CONSTRAINT extra"],
    ["ALTER TABLE {t} ADD CONSTRAINT extra CHECK (n <> {n})", "ALTER TABLE {t} DROP CONSTRAINT extra"],
    [
        "ALTER TABLE likes ADD CONSTRAINT extra FOREIGN KEY (who) REFERENCES tags (name)",
        "ALTER TABLE likes DROP CONSTRAINT extra",
    ],
    [
        "ALTER TABLE likes ALTER n TYPE bigint",
        "UPDATE likes SET n = {n} WHERE {filter}",
        "ALTER TABLE likes ALTER n TYPE int",
    ],
    ["TRUNCATE audit, slots"],
]


class Statements:
    """Draws from few values of each kind, so that statements meet each other's rows."""

    def __init__(self, rng, keys):
        """Of the keys, which are literals, ten are for users and the rest for posts."""
        self.rng = rng
        users, posts = keys[:10], keys[10:]
        self.kinds = {
            "user": lambda: rng.choice(users),
            "post": lambda: rng.choice(posts),
            "email": lambda: f"'e{rng.randrange(12)}'",
            "word": lambda: f"'w{rng.randrange(8)}'",
            "rank": lambda: rng.randrange(12),
            "n": lambda: rng.randrange(20),
            "k": lambda: rng.randrange(21),
            "span": lambda: f"int4range({(low := rng.randrange(30))}, {low + rng.randrange(4)})",
            "filter": lambda: rng.choice(["n < {n}", "n % 4 = {n} % 4", "n IS NULL OR n > {n}"]).format_map(self),
        }
        self.tables = {}

    def __getitem__(self, kind):
        return self.tables.get(kind) or self.kinds[kind]()

    def fill(self, templates):
        table, other = self.rng.choices(list(COLUMNS), k=2)
        self.tables = {"t": table, "u": other, "shown": COLUMNS[table], "same": self.kinds["post"]()}
        return [template.format_map(self) for template in templates]

    def statement(self):
        [templates] = self.rng.choices([INSERTS, CHANGES, QUERIES], [4, 4, 2])
        return self.fill([self.rng.choice(templates)])

    def cursor(self):
        opening = self.fill(["DECLARE c SCROLL CURSOR FOR SELECT n FROM {t} ORDER BY n", "FETCH 2 c"])
        return [*opening, *self.statement(), "FETCH PRIOR c", "FETCH ALL c", "CLOSE c"]

    def positioned_write(self):
        write = self.rng.choice(["UPDATE posts SET n = {n}", "UPDATE posts SET id = {post}", "DELETE FROM posts"])
        declare = "DECLARE c CURSOR FOR SELECT id FROM posts WHERE id > {post} ORDER BY id FOR UPDATE"
        return self.fill([declare, "FETCH c", f"{write} WHERE CURRENT OF c", "CLOSE c"])

    def savepoint(self):
        return ["SAVEPOINT s", *self.steps(2), self.rng.choice(["ROLLBACK TO s", "RELEASE s"])]

    def set_constraints(self):
        return [
            f"SET CONSTRAINTS {self.rng.choice(['ALL', 'users_rank_key'])} {self.rng.choice(['DEFERRED', 'IMMEDIATE'])}"
        ]

    def steps(self, most):
        kinds = [self.statement, self.savepoint, self.cursor, self.positioned_write, self.set_constraints]
        chosen = self.rng.choices(kinds, [12, 4, 1, 1, 2], k=self.rng.randint(1, most))
        return [step for kind in chosen for step in kind()]

    def transaction(self):
        """The statements of one transaction."""
        chance = self.rng.random()
        if chance < 0.65:
            return self.statement()
        if chance < 0.67:
            return ["BEGIN", *self.fill(self.rng.choice(SCHEMA_CHANGES)), "COMMIT"]
        level = self.rng.choice(["READ COMMITTED", "REPEATABLE READ"])
        return [f"BEGIN ISOLATION LEVEL {level}", *self.steps(4), self.rng.choice(["COMMIT"] * 4 + ["ROLLBACK"])]
