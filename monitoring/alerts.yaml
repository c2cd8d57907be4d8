# Prometheus rules on the metrics of queries.yaml.
groups:
  - name: tippy
    rules:
      - alert: TippyNotMonitored
        expr: pg_up unless on (job, instance) tippy_check_findings
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot run tippy.check()"
          description: The server is down, or the exporter lacks its queries or its rights. See the exporter's log.

      - alert: TippyCheckError
        expr: max by (job) (tippy_check_findings{severity="error"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "tippy.check() finds {{ $value }} errors"
          description: SELECT * FROM tippy.check() gives the cure for each.

      - alert: TippyCheckWarning
        expr: max by (job) (tippy_check_findings{severity="warning"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "tippy.check() finds {{ $value }} risks"
          description: SELECT * FROM tippy.check() gives the cure for each.

      - alert: TippyNodeSilent
        expr: count by (job, node, region) (tippy_node_answers == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.node }} does not answer {{ $value }} of the others"
          description: Start it or mend the network. If it is lost, call tippy.remove_node().

      - alert: TippyNoLeader
        expr: max by (job, instance) (tippy_node_leads) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} knows of no leader"
          description: etcd is out of reach or has no quorum. Until that ends, nothing fails over.

      - alert: TippyCopyLags
        expr: tippy_replication_lag_seconds > 30 unless tippy_replication_building == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The copy of {{ $labels.instance }} on {{ $labels.target }} lags by {{ $value | humanizeDuration }}"
          description: Look there for a lock that "tippy apply" waits for, a full disk or a slow link.

      - alert: TippyWritesStall
        expr: rate(tippy_leveldb_stalls_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "LevelDB keeps stopping writes on {{ $labels.instance }}"
          description: The disk cannot keep up with compaction. Write less, or add a node to the region.
