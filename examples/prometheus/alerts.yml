# List this file under rule_files in prometheus.yml. docs/usage.md describes the metrics.
groups:
  - name: gpulease
    rules:
      - alert: GPUOutOfService
        # An administrator knows of a drain, so that raises no alert.
        expr: 'gpulease_gpu_fault_info{reason!~"(.*; )?drained: .*"}'
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }}: {{ $labels.reason }}"

      - alert: GPUKeptByEndedJob
        expr: gpulease_gpu_leftover == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} has ended but keeps GPU {{ $labels.gpu }} of {{ $labels.instance }}"

      - alert: GPUUsedFromOutside
        expr: gpulease_gpu_state{state="busy"} == 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is used without a lease"

      - alert: GPUHeldButIdle
        expr: gpulease_gpu_utilization_ratio{user!=""} < 0.05
        for: 2h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.user }} holds GPU {{ $labels.gpu }} of {{ $labels.instance }} but does not use it"

      - alert: GPUMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*gpulease.*"} > 600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The GPUs of {{ $labels.instance }} are no longer probed; run gpulease doctor there"
