# promtool test rules example/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a renewal with a short splay, and a client restart, fire nothing
    interval: 1m
    input_series:
      - { series: 'up{job="leaf",instance="a"}', values: "1x20 0x2 1x60" }
      - { series: 'nomad_leaf_build_info{job="leaf",instance="a"}', values: "1x20 stale _x2 1x60" }
      - { series: 'nomad_leaf_ready{job="leaf",instance="a"}', values: "1x20 stale _x2 0 1x59" }
      - { series: 'nomad_leaf_signal_kills_total{task="web"}', values: "0x90" }
      - { series: 'nomad_leaf_reload_check_failing{task="web"}', values: "0x10 1x2 0x76" }
      - { series: 'nomad_leaf_certificate_failing{task="web"}', values: "0x90" }
      - { series: 'nomad_leaf_certificate_next_renewal_seconds{task="web"}', values: "600-60x10 150000-60x80" }
      - { series: 'nomad_leaf_certificate_expiry_seconds{task="web"}', values: "26520-60x10 259140-60x80" }
      - { series: 'nomad_leaf_certificate_told_expiry_seconds{task="web"}', values: "26520-60x15 258840-60x75" }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: each trouble of a task fires its own alert
    interval: 1m
    input_series:
      - { series: 'nomad_leaf_build_info{job="leaf",instance="a"}', values: "1x60" }
      - { series: 'nomad_leaf_signal_kills_total{task="killed"}', values: "0x10 1x50" }
      - { series: 'nomad_leaf_reload_check_failing{task="behind"}', values: "0x10 1x50" }
      - { series: 'nomad_leaf_certificate_failing{task="denied"}', values: "1x60" }
      - { series: 'nomad_leaf_certificate_next_renewal_seconds{task="stuck"}', values: "0-60x60" }
      - { series: 'nomad_leaf_certificate_expiry_seconds{task="late"}', values: "22000-60x60" }
      - { series: 'nomad_leaf_certificate_told_expiry_seconds{task="late"}', values: "22000-60x60" }
      - { series: 'nomad_leaf_certificate_expiry_seconds{task="deaf"}', values: "259140-60x60" }
      - { series: 'nomad_leaf_certificate_told_expiry_seconds{task="deaf"}', values: "100000-60x60" }
    promql_expr_test:
      - expr: count by (alertname, task) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="LeafCertificateFailing",task="denied"}', value: 1 }
          - { labels: '{alertname="LeafRenewalOverdue",task="stuck"}', value: 1 }
          - { labels: '{alertname="LeafCertificateExpiring",task="late"}', value: 1 }
          - { labels: '{alertname="LeafTaskNotReloaded",task="deaf"}', value: 1 }
          - { labels: '{alertname="LeafReloadCheckFailing",task="behind"}', value: 1 }
          - { labels: '{alertname="LeafSignalKillsTask",task="killed"}', value: 1 }

  - name: a node that is not ready fires until it is ready again
    interval: 1m
    input_series:
      - { series: 'nomad_leaf_build_info{job="leaf",instance="a"}', values: "1x30" }
      - { series: 'nomad_leaf_ready{job="leaf",instance="a"}', values: "1x9 0x4 1x15" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="LeafNodeNotReady",instance="a"}', value: 1 }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 16m
        exp_samples: []

  - name: a healthy node that fails some tasks fires
    interval: 1m
    input_series:
      - { series: 'nomad_leaf_build_info{job="leaf",instance="a"}', values: "1x30" }
      - { series: 'nomad_leaf_impaired{job="leaf",instance="a"}', values: "0x9 1x20" }
      - { series: 'nomad_leaf_impaired{job="leaf",instance="b"}', values: "0x30" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="LeafNodeImpaired",instance="a"}', value: 1 }

  - name: a plugin that went down fires, an upgraded or retired node does not
    interval: 1m
    input_series:
      - { series: 'up{job="leaf",instance="down"}', values: "1x10 0x50" }
      - { series: 'nomad_leaf_build_info{job="leaf",instance="down"}', values: "1x10 stale" }
      - { series: 'up{job="leaf",instance="retired"}', values: "1x10 stale" }
      - { series: 'nomad_leaf_build_info{job="leaf",instance="retired"}', values: "1x10 stale" }
      - { series: 'up{job="leaf",instance="upgraded"}', values: "1x60" }
      - { series: 'nomad_leaf_build_info{job="leaf",instance="upgraded",version="1"}', values: "1x10 stale" }
      - { series: 'nomad_leaf_build_info{job="leaf",instance="upgraded",version="2"}', values: "_x11 1x50" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="LeafMetricsVanished",instance="down"}', value: 1 }

  - name: no metrics at all
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="LeafMetricsAbsent"}', value: 1 }
