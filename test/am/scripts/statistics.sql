CREATE TABLE visit (id int PRIMARY KEY, city text, extra text) WITH (autovacuum_enabled = off, fillfactor = 40);
INSERT INTO visit SELECT n, 'city' || n % 4, nullif(n % 5, 0) FROM generate_series(1, 2000) n;
UPDATE visit SET extra = 'hot' WHERE id <= 30;
UPDATE visit SET id = -id WHERE id BETWEEN 31 AND 40;
DELETE FROM visit WHERE id > 1900;
BEGIN;
INSERT INTO visit VALUES (5000);
ROLLBACK;
SELECT count(*) FROM visit;
SELECT city FROM visit WHERE id = 77;
SELECT pg_stat_force_next_flush();
SELECT n_tup_ins, n_tup_upd, n_tup_hot_upd, n_tup_del, n_live_tup, n_dead_tup >= 111, n_mod_since_analyze,
    seq_scan > 0, seq_tup_read >= 1900, idx_scan > 0, idx_tup_fetch > 0
    FROM pg_stat_user_tables WHERE relname = 'visit';

-- The table is smaller than ANALYZE's sample, so the figures are exact.
ANALYZE visit;
SELECT reltuples FROM pg_class WHERE relname = 'visit';
SELECT attname, null_frac, avg_width, n_distinct, most_common_freqs FROM pg_stats WHERE tablename = 'visit' ORDER BY 1;
SELECT n_live_tup, n_dead_tup >= 111, analyze_count FROM pg_stat_user_tables WHERE relname = 'visit';
EXPLAIN (COSTS OFF) SELECT * FROM visit WHERE id = 5;
EXPLAIN (COSTS OFF) SELECT * FROM visit WHERE id > 5;

SELECT relfrozenxid AS horizon FROM pg_class WHERE relname = 'visit' \gset
VACUUM (FREEZE) visit;
SELECT age(relfrozenxid) < age(:'horizon'::xid), relallvisible = relpages FROM pg_class WHERE relname = 'visit';
SELECT n_live_tup, n_dead_tup, vacuum_count FROM pg_stat_user_tables WHERE relname = 'visit';
SET enable_seqscan = off;
EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF, SUMMARY OFF) SELECT count(id) FROM visit WHERE id > 0;
