---
# Run these with: promtool test rules alerts.test.yml
# A run of zeros is written `0+0x9`, because `0x9` would be read as a hexadecimal number.
rule_files: [alerts.yml]
tests:
  - name: one lost GPU fires one alert, even if the reason changes and the agent restarts
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0"}'
        values: 0+0x9 stale 0+0x80
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="1", uuid="GPU-1"}'
        values: 1x90
      - series: 'gpunode_gpu_health{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0",
          state="withdrawn", reason="gpu.unreadable", action="reboot", blame="gpu"}'
        values: 1x6 stale
      - series: 'gpunode_gpu_health{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0",
          state="withdrawn", reason="xid.79", action="reboot", blame="gpu"}'
        values: _x7 1x80
      - series: 'gpunode_gpus_expected{instance="gpu-1", job="gpunode"}'
        values: 2x90
      - series: 'gpunode_gpus_present{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}
    alert_rule_test:
      - alertname: GpunodeGpuFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: gpu-1, vendor: nvidia, uuid: GPU-0, severity: critical}
            exp_annotations:
              summary: GPU-0 of gpu-1 is out of service
              verdict: "GPU 0: xid.79, action: reboot"
              next_step: Run `gpunode explain GPU-0` there.
              runbook: docs/troubleshooting.md#gpunodegpufailed

  - name: the GPUs that are withdrawn with a failed one fire nothing
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="1", uuid="GPU-1"}'
        values: 0+0x90
      - series: 'gpunode_gpu_health{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="1", uuid="GPU-1",
          state="withdrawn", reason="gpu.withdrawn_together", action="none", blame="operator"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}

  - name: a dead driver fires one alert, not one for each of its effects
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="1", uuid="GPU-1"}'
        values: 0+0x90
      - series: 'gpunode_gpus_expected{instance="gpu-1", job="gpunode"}'
        values: 8x90
      - series: 'gpunode_gpus_present{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_reboot_safe{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpunodeDriverDown"}', value: 1}

  - name: a fault of the whole fabric fires one alert
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0"}'
        values: 0+0x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="1", uuid="GPU-1"}'
        values: 0+0x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpunodeAllGpusFailed"}', value: 1}

  - name: a pause silences the alerts until it expires
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 1800x29 0+0x60
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpu_healthy{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0"}'
        values: 0+0x90
      - series: 'gpunode_kubelet_connected{instance="gpu-1", job="gpunode", resource="nvidia.com/gpu"}'
        values: 0+0x29 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuFailed"}', value: 1}

  - name: a pause still applies while its host is down, and still expires
    interval: 1m
    input_series:
      - series: 'up{instance="gpu-1", job="gpunode"}'
        values: 1 1 0+0x200
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 7200 7200 stale
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 119m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 126m
        exp_samples:
          - {labels: '{alertname="GpunodeAgentDown"}', value: 1}

  - name: a pause that was ended early silences nothing
    interval: 1m
    input_series:
      - series: 'up{instance="gpu-1", job="gpunode"}'
        values: 1 1 1 0+0x90
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 7200 7200 0 stale
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="GpunodeAgentDown"}', value: 1}

  - name: a host without GPUs fires no alert for a missing driver
    interval: 1m
    input_series:
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 0+0x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: []

  - name: a GPU that the driver has never listed fires an alert
    interval: 1m
    input_series:
      - series: 'gpunode_maintenance_end_timestamp_seconds{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_driver_ready{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 1x90
      - series: 'gpunode_gpus_on_bus{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_healthy{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
      - series: 'gpunode_gpus_expected{instance="gpu-1", job="gpunode"}'
        values: 3x90
      - series: 'gpunode_gpus_present{instance="gpu-1", job="gpunode", vendor="nvidia"}'
        values: 2x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="GpunodeGpusMissing"}', value: 1}

  - name: a stopped kubelet fires one alert for all resources, and none for the pods that it does not list
    interval: 1m
    input_series:
      - series: 'gpunode_kubelet_connected{instance="gpu-1", job="gpunode", resource="nvidia.com/gpu"}'
        values: 0+0x90
      - series: 'gpunode_kubelet_connected{instance="gpu-1", job="gpunode", resource="amd.com/gpu"}'
        values: 0+0x90
      - series: 'gpunode_source_up{instance="gpu-1", job="gpunode", source="pods"}'
        values: 0+0x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpunodeNotRegistered"}', value: 1}

  - name: healthy GPUs that cannot be advertised fire an alert
    interval: 1m
    input_series:
      - series: 'gpunode_problem{instance="gpu-1", job="gpunode", id="mps.failed", severity="fault"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="GpunodeCannotServe"}', value: 1}

  - name: one refused pod fires no alert, but repeated refusals do
    interval: 1m
    input_series:
      - series: 'gpunode_allocations_total{instance="gpu-1", job="gpunode", outcome="refused"}'
        values: 0 1x29 2+1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="GpunodeAdmissionFailing"}', value: 1}

  - name: a GPU warning that lasts fires an alert
    interval: 1m
    input_series:
      - series: 'gpunode_gpu_health{instance="gpu-1", job="gpunode", vendor="nvidia", gpu="0", uuid="GPU-0",
          state="warning", reason="thermal.slowdown", action="none", blame="host"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="GpunodeGpuDegraded"}', value: 1}

  - name: the checkup's findings fire alerts
    interval: 1m
    input_series:
      - series: 'gpunode_reboot_safe{instance="gpu-1", job="gpunode"}'
        values: 0+0x90
      - series: 'gpunode_doctor_finding{instance="gpu-1", job="gpunode", id="runtime.x", link="runtime", severity="fault"}'
        values: 1x90
      - series: 'gpunode_limit_used{instance="gpu-1", job="gpunode", limit="inotify_instances"}'
        values: 120x90
      - series: 'gpunode_limit_size{instance="gpu-1", job="gpunode", limit="inotify_instances"}'
        values: 128x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="GpunodeUnsafeToReboot"}', value: 1}
          - {labels: '{alertname="GpunodeRuntimeBroken"}', value: 1}
          - {labels: '{alertname="GpunodeLimitNear"}', value: 1}

  - name: a source that stays down fires an alert
    interval: 1m
    input_series:
      - series: 'gpunode_source_up{instance="gpu-1", job="gpunode", source="kernel-log"}'
        values: 0+0x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="GpunodeSourceDown"}', value: 1}
