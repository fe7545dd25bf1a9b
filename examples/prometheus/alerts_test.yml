# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
tests:
  - interval: 1m
    input_series:
      - series: 'gpulease_gpu_fault_info{instance="n1",gpu="0",reason="needs a reset"}'
        values: 1x130
      - series: 'gpulease_gpu_fault_info{instance="n1",gpu="1",reason="held by job 7 of bob; drained: fan"}'
        values: 1x130
      - series: 'gpulease_gpu_leftover{instance="n1",gpu="2",job_id="12",user="alice"}'
        values: 1x130
      - series: 'gpulease_gpu_state{instance="n1",gpu="3",state="busy"}'
        values: 1x130
      - series: 'gpulease_gpu_utilization_ratio{instance="n1",gpu="4",user="bob"}'
        values: 0x130
      - series: 'gpulease_gpu_utilization_ratio{instance="n1",gpu="5"}'
        values: 0x130
      - series: 'node_textfile_mtime_seconds{instance="n1",file="/d/gpulease.prom"}'
        values: 0+60x130
      - series: 'node_textfile_mtime_seconds{instance="n2",file="/d/gpulease.prom"}'
        values: 0x130
    promql_expr_test:
      - expr: count by (alertname, instance, gpu) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - {labels: '{alertname="GPUOutOfService",instance="n1",gpu="0"}', value: 1}
          - {labels: '{alertname="GPUKeptByEndedJob",instance="n1",gpu="2"}', value: 1}
          - {labels: '{alertname="GPUUsedFromOutside",instance="n1",gpu="3"}', value: 1}
          - {labels: '{alertname="GPUHeldButIdle",instance="n1",gpu="4"}', value: 1}
          - {labels: '{alertname="GPUMetricsStale",instance="n2"}', value: 1}
