CREATE TABLE stock (sku int PRIMARY KEY, amount int CHECK (amount >= 0), note text);
INSERT INTO stock SELECT n, n * 10 FROM generate_series(1, 5) n;

INSERT INTO stock AS s VALUES (1, 5), (2, 1), (9, 9)
    ON CONFLICT (sku) DO UPDATE SET amount = s.amount + excluded.amount WHERE excluded.amount > 1
    RETURNING *, xmax = 0 AS inserted;
INSERT INTO stock VALUES (9, 0), (10, 1), (10, 2) ON CONFLICT DO NOTHING RETURNING *;
INSERT INTO stock VALUES (11, 1), (11, 2) ON CONFLICT (sku) DO UPDATE SET amount = 0; -- fails
MERGE INTO stock s USING (VALUES (1, 0), (3, 3), (12, 12)) v (sku, amount) ON s.sku = v.sku
    WHEN MATCHED AND v.amount = 0 THEN DELETE
    WHEN MATCHED THEN UPDATE SET amount = v.amount
    WHEN NOT MATCHED THEN INSERT VALUES (v.sku, v.amount);
UPDATE stock SET amount = amount - 15; -- fails
WITH gone AS (DELETE FROM stock WHERE sku > 9 RETURNING *) INSERT INTO stock SELECT sku + 100, amount FROM gone;
SELECT * FROM stock ORDER BY sku;

-- System columns.
BEGIN;
INSERT INTO stock VALUES (20, 1) RETURNING xmin = pg_current_xact_id()::xid, xmax, cmin, tableoid::regclass;
UPDATE stock SET amount = 2 WHERE sku = 20 RETURNING ctid AS place, cmin \gset
SELECT :cmin, sku, amount FROM stock WHERE ctid = :'place';
SELECT count(*) FROM stock WHERE ctid >= :'place' AND ctid < '(1,0)';
SELECT sku FROM stock WHERE sku = 2 FOR UPDATE;
SELECT xmax = pg_current_xact_id()::xid FROM stock WHERE sku = 2;
DELETE FROM stock WHERE sku = 3 RETURNING xmax = pg_current_xact_id()::xid, *;
COMMIT;

-- Triggers see, and may change, whole rows.
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE '% % % -> %', TG_WHEN, TG_OP, OLD, NEW;
    NEW.note := 'seen';
    RETURN CASE WHEN TG_OP = 'DELETE' THEN OLD ELSE NEW END;
END $$;
CREATE FUNCTION total() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE 'moved %', (SELECT sum(amount) FROM after) - (SELECT sum(amount) FROM before);
    RETURN NULL;
END $$;
CREATE TRIGGER early BEFORE INSERT OR UPDATE OR DELETE ON stock FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE TRIGGER late AFTER INSERT OR UPDATE OR DELETE ON stock FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE TRIGGER sums AFTER UPDATE ON stock REFERENCING OLD TABLE before NEW TABLE after EXECUTE FUNCTION total();
INSERT INTO stock VALUES (30, 3) RETURNING *, xmin IS NOT NULL;
UPDATE stock SET amount = amount + 4 WHERE sku = 30 RETURNING *;
DELETE FROM stock WHERE sku = 30;
DROP FUNCTION stamp, total CASCADE;

-- A deferred check follows its row through later updates.
CREATE TABLE line (id int PRIMARY KEY, memo text,
    sku int REFERENCES stock ON UPDATE CASCADE ON DELETE SET NULL DEFERRABLE INITIALLY DEFERRED);
BEGIN;
INSERT INTO line VALUES (1, 'orphan', 777);
UPDATE line SET memo = 'still an orphan';
COMMIT; -- fails
BEGIN;
INSERT INTO line VALUES (2, 'ahead', 40), (3, 'withdrawn', 777), (4, 'fine', 4);
DELETE FROM line WHERE id = 3;
INSERT INTO stock VALUES (40, 0);
COMMIT;
UPDATE stock SET sku = 41 WHERE sku = 40;
DELETE FROM stock WHERE sku = 4;
SELECT * FROM line ORDER BY id;

-- Savepoints, past the 64 that a backend keeps in shared memory.
BEGIN;
SAVEPOINT outside;
SAVEPOINT inside;
DELETE FROM stock;
RELEASE inside;
ROLLBACK TO outside;
DO $$
BEGIN
    FOR step IN 1..200 LOOP
        BEGIN
            UPDATE stock SET amount = amount + step WHERE sku = 2;
            INSERT INTO line VALUES (100 + step, 'loop', 2);
            PERFORM 1 / (step % 4);
        EXCEPTION WHEN division_by_zero THEN NULL;
        END;
    END LOOP;
END $$;
SELECT current_database() AS gid \gset
PREPARE TRANSACTION :'gid';
SELECT amount, (SELECT count(*) FROM line) FROM stock WHERE sku = 2;
COMMIT PREPARED :'gid';
SELECT amount, (SELECT count(*) FROM line) FROM stock WHERE sku = 2;

-- Cursors turn round, across pages, and keep their snapshot.
CREATE TABLE tape AS SELECT n, md5(n::text) AS mark FROM generate_series(1, 1000) n;
BEGIN;
DECLARE head SCROLL CURSOR FOR TABLE tape;
UPDATE tape SET mark = 'overwritten';
MOVE 700 IN head;
MOVE BACKWARD 500 IN head;
FETCH 2 FROM head;
FETCH LAST FROM head;
FETCH BACKWARD 2 FROM head;
DECLARE editor CURSOR FOR SELECT n FROM tape WHERE n = 500 FOR UPDATE;
FETCH editor;
UPDATE tape SET mark = 'current' WHERE CURRENT OF editor RETURNING *;
DELETE FROM tape WHERE CURRENT OF editor RETURNING *;
COMMIT;
SELECT count(*) FROM tape TABLESAMPLE SYSTEM (100);
SELECT count(DISTINCT n) FROM tape TABLESAMPLE BERNOULLI (100);
