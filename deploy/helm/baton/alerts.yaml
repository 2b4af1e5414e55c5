# Prometheus rules for Baton. docs/guide/monitoring.md says what each alert means and what to do.
#
# The latency targets are not here: they are the routers' --ttft-target and --itl-target.
# A cluster is one `namespace` and `job`. To watch only one, narrow the matcher of `namespace`,
# which every selector has. Every router reports the same workers, so the rules take the `max`.
groups:
  - name: baton-targets
    rules:
      - alert: BatonFirstTokenSlow
        expr: |
          sum by (namespace, job) (rate(baton_target_misses_total{namespace=~".*", latency="ttft"}[5m]))
            / sum by (namespace, job) (rate(baton_time_to_first_token_seconds_count{namespace=~".*"}[5m]))
            > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of first tokens take longer than --ttft-target."
      - alert: BatonTokensSlow
        expr: |
          sum by (namespace, job) (rate(baton_target_misses_total{namespace=~".*", latency="itl"}[5m]))
            / sum by (namespace, job) (rate(baton_inter_token_latency_seconds_count{namespace=~".*"}[5m]))
            > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gaps between tokens are longer than --itl-target."
      - alert: BatonGoodputLow
        # Unlike the two above, this rule sees rare long stalls, and clients that gave up waiting.
        expr: |
          sum by (namespace, job) (rate(baton_target_requests_total{namespace=~".*", result="met"}[5m]))
            / sum by (namespace, job) (rate(baton_target_requests_total{namespace=~".*"}[5m]))
            < 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests meet both latency targets."
      - alert: BatonTargetsDiffer
        # The wait allows for a rolling restart that changes the targets.
        expr: |
          max by (namespace, job) (baton_workers_with_other_targets{namespace=~".*"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Workers schedule for other latency targets than their router has."
      - alert: BatonOverloaded
        expr: |
          sum by (namespace, job) (rate(baton_request_errors_total{namespace=~".*", code="overloaded"}[2m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The queues are full, and {{ $value | humanize }} requests a second get 429."
      - alert: BatonRequestsFailing
        expr: |
          sum by (namespace, job) (rate(baton_request_errors_total{namespace=~".*", status=~"5.."}[5m]))
            > 0.01 * sum by (namespace, job) (rate(baton_requests_total{namespace=~".*"}[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanize }} requests a second get a 5xx."

  - name: baton-transfers
    rules:
      - alert: BatonFellFromRdma
        expr: |
          sum by (namespace, job) (rate(baton_kv_lane_bytes_total{namespace=~".*", kind="tcp"}[5m])) > 0
            and max by (namespace, job) (max_over_time(baton_kv_lane_bytes_total{namespace=~".*", kind="rdma"}[1d])) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "KV moves over TCP, at {{ $value | humanize }}B/s, in a cluster that has used RDMA."
      - alert: BatonHandoffsFailing
        # Routers and workers both count these tokens, so the rule takes only the routers' count.
        expr: |
          sum by (namespace, job) (
            rate(baton_kv_recomputed_tokens_total{namespace=~".*"}[5m])
              and on (namespace, job, instance) baton_router_info{namespace=~".*"}
          ) > 0.01 * sum by (namespace, job) (rate(baton_prompt_tokens_total{namespace=~".*"}[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Decode workers recompute {{ $value | humanize }} tokens a second whose KV did not arrive."
      - alert: BatonKvDamaged
        expr: |
          increase(baton_kv_checksum_failures_total{namespace=~".*"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "KV reached {{ $labels.instance }} with a wrong checksum."
      - alert: BatonStorageFailing
        expr: |
          sum by (namespace, job) (rate(baton_storage_faults_total{namespace=~".*", kind=~"errors|damaged"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The storage tier is failing, so its prefixes are computed again."

  - name: baton-processes
    rules:
      - alert: BatonKernelDropped
        expr: |
          max by (namespace, job, operation, kernel) (baton_kernel_trials{namespace=~".*", outcome=~"failed|wrong|flaky|crashed"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "The GPU kernel {{ $labels.kernel }} did not pass its trial for {{ $labels.operation }}, so a slower one may be in use."
      - alert: BatonRoleLost
        # A role is expected if it had a worker within the hour, or if the other role has one now.
        expr: |
          max by (namespace, job, role) (baton_workers{namespace=~".*", state="ready"}) == 0
            and on (namespace, job, role) (
              max_over_time(baton_workers{namespace=~".*", state="ready"}[1h]) > 0
                or label_replace(baton_workers{namespace=~".*", state="ready", role="prefill"} > 0, "role", "decode", "", "")
                or label_replace(baton_workers{namespace=~".*", state="ready", role="decode"} > 0, "role", "prefill", "", "")
            )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No {{ $labels.role }} worker is ready."
      - alert: BatonCannotServe
        expr: |
          baton_can_serve{namespace=~".*"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The router {{ $labels.instance }} has no usable worker."
      - alert: BatonWorkerMismatched
        expr: |
          max by (namespace, job, role) (baton_workers{namespace=~".*", state="mismatched"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A {{ $labels.role }} worker has a different model from its router, and is not used."
      - alert: BatonRoutersLost
        expr: |
          max by (namespace, job) (max_over_time(baton_router_info{namespace=~".*"}[1h]))
            unless max by (namespace, job) (baton_router_info{namespace=~".*"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No router can be scraped."
      - alert: BatonWorkersDying
        expr: |
          max by (namespace, job, role) (increase(baton_workers_lost_total{namespace=~".*"}[30m])) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "Three or more {{ $labels.role }} workers left without draining in half an hour."
