# Prometheus alert rules for nomad-driver-leaf; see docs/monitoring.md.
groups:
  - name: nomad-driver-leaf
    rules:
      # The driver has already waited out an election, or a restart of Consul's agent.
      - alert: LeafNodeNotReady
        expr: nomad_leaf_ready == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "No leaf task can start or renew on {{ $labels.instance }}"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf doctor"

      - alert: LeafNodeImpaired
        expr: nomad_leaf_impaired == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Nomad places leaf tasks on {{ $labels.instance }}, but some cannot start or renew there"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf doctor"

      - alert: LeafCertificateFailing
        expr: nomad_leaf_certificate_failing == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.job_id }}/{{ $labels.task }} cannot be renewed, written or reloaded, or its proxy is failing"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf status {{ $labels.alloc_id }}"

      - alert: LeafRenewalOverdue
        expr: nomad_leaf_certificate_next_renewal_seconds < -300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Nothing is trying to renew the certificate of {{ $labels.job_id }}/{{ $labels.task }}"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf renew {{ $labels.alloc_id }}"

      # Consul's agent may leave a certificate until a tenth of its life remains:
      # 7.2 hours of the default 72. Keep this threshold under a tenth of your LeafCertTTL.
      - alert: LeafCertificateExpiring
        expr: nomad_leaf_certificate_expiry_seconds < 6 * 3600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The certificate of {{ $labels.job_id }}/{{ $labels.task }} expires in {{ $value | humanizeDuration }}"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf status {{ $labels.alloc_id }}"

      # Keep "for" above your jobs' longest splay.
      - alert: LeafTaskNotReloaded
        expr: nomad_leaf_certificate_expiry_seconds - nomad_leaf_certificate_told_expiry_seconds > 1
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_id }}/{{ $labels.task }} has new files, but still uses its old certificate"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf status {{ $labels.alloc_id }}"

      - alert: LeafReloadCheckFailing
        expr: nomad_leaf_reload_check_failing == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_id }}/{{ $labels.task }} does not serve the certificate in its files"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf status {{ $labels.alloc_id }}"

      - alert: LeafSignalKillsTask
        expr: nomad_leaf_signal_kills_total > 0
        labels:
          severity: warning
        annotations:
          summary: "The reload signal has killed the program of {{ $labels.job_id }}/{{ $labels.task }}"
          description: 'Give the task change_mode = "restart", or a change_signal that its program handles.'

      # A plugin that is down renews nothing and fires none of the rules above.
      # Matching on "up" lets a node that was taken out of service go quietly.
      - alert: LeafMetricsVanished
        expr: |
          up
            and on (job, instance) max_over_time(nomad_leaf_build_info[3d])
            unless on (job, instance) nomad_leaf_build_info
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "The plugin on {{ $labels.instance }} no longer answers, so its certificates may not be renewing"
          description: "On {{ $labels.instance }}, run: nomad-driver-leaf doctor"

      - alert: LeafMetricsAbsent
        expr: absent(nomad_leaf_build_info)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No node reports nomad-driver-leaf's metrics"
          description: "Check metrics_address in the plugin block, and the scrape configuration."
