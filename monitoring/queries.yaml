# Queries for postgres_exporter; docs/monitoring.md describes the metrics.

# This one and the next ask the other nodes, so their answers are kept for a minute.
tippy_check:
  master: true
  cache_seconds: 60
  query: |
    SELECT severity, count(problem) AS findings
    FROM unnest('{error, warning}'::text[]) AS severity LEFT JOIN tippy.check() USING (severity)
    GROUP BY severity
  metrics:
    - severity: {usage: LABEL, description: error or warning}
    - findings: {usage: GAUGE, description: "Rows of tippy.check(), for the whole cluster"}

tippy_shards:
  master: true
  cache_seconds: 60
  query: |
    SELECT count(*) AS held, coalesce(sum(bytes), 0)::bigint AS bytes,
           min(1 + coalesce(cardinality(secondaries), 0)) AS fewest_copies
    FROM tippy.shards WHERE primary_node = current_setting('tippy.node')
  metrics:
    - held: {usage: GAUGE, description: Shards whose primary is this node}
    - bytes: {usage: GAUGE, description: Their size}
    - fewest_copies: {usage: GAUGE, description: "Whole copies of the one that has the fewest, this node's included"}

tippy_node:
  master: true
  query: |
    SELECT node, region, state = 'up' AS up, rtt_ms IS NOT NULL AS answers, is_leader AS leads,
           rtt_ms / 1000 AS round_trip_seconds
    FROM tippy.nodes
  metrics:
    - node: {usage: LABEL, description: A member of the cluster}
    - region: {usage: LABEL, description: Its region}
    - up: {usage: GAUGE, description: "1 unless it is joining, draining or down"}
    - answers: {usage: GAUGE, description: 1 if it answers this node}
    - leads: {usage: GAUGE, description: 1 if this node knows it as the leader}
    - round_trip_seconds: {usage: GAUGE, description: Round trip from this node}

tippy_replication:
  master: true
  query: |
    SELECT target, state = 'streaming' AS streaming, state = 'building' AS building, synchronous, lag_bytes,
           extract(epoch FROM lag_time)::float8 AS lag_seconds, sent_bytes AS sent_bytes_total, builds AS builds_total
    FROM tippy.replication
  metrics:
    - target: {usage: LABEL, description: A follower of this node}
    - streaming: {usage: GAUGE, description: 1 if it has a whole copy and is connected}
    - building: {usage: GAUGE, description: 1 if it has no whole copy yet}
    - synchronous: {usage: GAUGE, description: 1 if commits wait for it}
    - lag_bytes: {usage: GAUGE, description: Log that it has not applied}
    - lag_seconds: {usage: GAUGE, description: Age of the oldest commit that it has not applied}
    - sent_bytes_total: {usage: COUNTER, description: Log sent to it}
    - builds_total: {usage: COUNTER, description: New copies begun on it}

tippy_moves:
  master: true
  query: |
    SELECT count(*) AS under_way, count(waiting_for) AS waiting
    FROM tippy.moves WHERE source = current_setting('tippy.node')
  metrics:
    - under_way: {usage: GAUGE, description: Moves of shards away from this node}
    - waiting: {usage: GAUGE, description: Those that something holds up}

tippy:
  master: true
  query: |
    SELECT cache_hits AS cache_hits_total, cache_misses AS cache_misses_total,
           buffer_stalls AS buffer_stalls_total, leveldb_stalls AS leveldb_stalls_total,
           remote_calls AS remote_calls_total, buffered_bytes, disk_bytes, level_files[1] AS level0_files
    FROM tippy.stats
  metrics:
    - cache_hits_total: {usage: COUNTER, description: Values found in the shared cache}
    - cache_misses_total: {usage: COUNTER, description: Values not found there}
    - buffer_stalls_total: {usage: COUNTER, description: Writes that found the write buffer full}
    - leveldb_stalls_total: {usage: COUNTER, description: Times that LevelDB stopped writes to compact}
    - remote_calls_total: {usage: COUNTER, description: Batches sent to other nodes}
    - buffered_bytes: {usage: GAUGE, description: In the write buffer}
    - disk_bytes: {usage: GAUGE, description: Size of LevelDB's files}
    - level0_files: {usage: GAUGE, description: Files in LevelDB's level 0}
