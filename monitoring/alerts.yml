---
# One cause fires one alert. A rule is suppressed by the rules above it that share its cause, and
# every rule is suppressed by a pause.
# An alert's labels never change while it fires, since that would start a new alert. A value that
# may change, such as the fault code, is queried in an annotation instead.
groups:
  - name: gpunode
    rules:
      # This rule repeats its own last value, so that a pause still applies while the host is down.
      - record: instance:gpunode_maintenance_end:seconds
        expr: |
          max by (instance) (gpunode_maintenance_end_timestamp_seconds)
          or max by (instance) (last_over_time(instance:gpunode_maintenance_end:seconds[1h]) > time())

      - record: instance:gpunode_paused:seconds
        expr: instance:gpunode_maintenance_end:seconds - time() > 0

      # The next rules use the last 3 minutes, so that a restart of the agent does not end an alert
      # and fire it again.
      - record: vendor:gpunode_driver_down:count
        expr: |
          count by (instance, vendor) (
            last_over_time(gpunode_driver_ready[3m]) == 0 and last_over_time(gpunode_gpus_on_bus[3m]) > 0
          )

      - record: gpu:gpunode_failed:count
        expr: |
          count by (instance, vendor, uuid) (
            last_over_time(gpunode_gpu_healthy[3m]) == 0
            unless on (instance, uuid) last_over_time(gpunode_gpu_health{blame="operator"}[3m])
          )

      - record: vendor:gpunode_all_failed:count
        expr: |
          count by (instance, vendor) (gpu:gpunode_failed:count) > 1
          and on (instance, vendor) last_over_time(gpunode_gpus_healthy[3m]) == 0

      - alert: GpunodeAgentDown
        expr: up{job="gpunode"} == 0 unless on (instance) instance:gpunode_paused:seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, and may be unable to start GPU pods"
          next_step: Check that the host is up, and then run `systemctl status gpunode` there.
          runbook: docs/troubleshooting.md#gpunodeagentdown

      - alert: GpunodeDriverDown
        expr: vendor:gpunode_driver_down:count unless on (instance) instance:gpunode_paused:seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.vendor }} driver does not work on {{ $labels.instance }}"
          next_step: Run `gpunode doctor` there.
          runbook: docs/troubleshooting.md#gpunodedriverdown

      - alert: GpunodeAllGpusFailed
        expr: |
          vendor:gpunode_all_failed:count
          unless on (instance, vendor) vendor:gpunode_driver_down:count
          unless on (instance) instance:gpunode_paused:seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.vendor }} GPU of {{ $labels.instance }} is in service"
          next_step: Run `gpunode status` there. The cause is probably something that the GPUs share.
          runbook: docs/troubleshooting.md#gpunodeallgpusfailed

      - alert: GpunodeGpuFailed
        expr: |
          gpu:gpunode_failed:count
          unless on (instance, vendor) (vendor:gpunode_driver_down:count or vendor:gpunode_all_failed:count)
          unless on (instance) instance:gpunode_paused:seconds
        for: 4m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.uuid }} of {{ $labels.instance }} is out of service"
          verdict: &verdict >-
            {{ range printf "gpunode_gpu_health{instance=%q, uuid=%q}" $labels.instance $labels.uuid | query -}}
            GPU {{ .Labels.gpu }}: {{ .Labels.reason }}, action: {{ .Labels.action }}{{ end }}
          next_step: &explain "Run `gpunode explain {{ $labels.uuid }}` there."
          runbook: docs/troubleshooting.md#gpunodegpufailed

      - alert: GpunodeGpusMissing
        expr: |
          max by (instance) (gpunode_gpus_expected) - sum by (instance) (gpunode_gpus_present) > 0
          unless on (instance) (vendor:gpunode_driver_down:count or instance:gpunode_paused:seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} fewer GPUs than expected"
          next_step: Run `gpunode doctor` there.
          runbook: docs/troubleshooting.md#gpunodegpusmissing

      - alert: GpunodeNotRegistered
        expr: |
          count by (instance) (gpunode_kubelet_connected == 0)
          unless on (instance) instance:gpunode_paused:seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kubelet on {{ $labels.instance }} is not watching the GPU device plugin"
          next_step: Run `gpunode status` and `systemctl status kubelet` there.
          runbook: docs/troubleshooting.md#gpunodenotregistered

      - alert: GpunodeCannotServe
        expr: |
          count by (instance) (
            gpunode_problem{severity="fault", id=~"(injection|mps|mig|pool)[.].+|agent[.]part_failed"}
          )
          unless on (instance) (vendor:gpunode_driver_down:count or instance:gpunode_paused:seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has healthy GPUs that it cannot give to pods"
          next_step: Run `gpunode status` there.
          runbook: docs/troubleshooting.md#gpunodecannotserve

      - alert: GpunodeAdmissionFailing
        expr: |
          sum by (instance) (increase(gpunode_allocations_total{outcome!="granted"}[15m])) >= 5
          unless on (instance) (gpu:gpunode_failed:count or instance:gpunode_paused:seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pods keep failing admission on {{ $labels.instance }}"
          next_step: Run `journalctl -u gpunode --grep allocation` there.
          runbook: docs/troubleshooting.md#gpunodeadmissionfailing

      - alert: GpunodeGpuDegraded
        expr: |
          count by (instance, vendor, uuid) (gpunode_gpu_health{state="warning"})
          unless on (instance) instance:gpunode_paused:seconds
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} of {{ $labels.instance }} works, but needs attention"
          verdict: *verdict
          next_step: *explain
          runbook: docs/troubleshooting.md#gpunodegpudegraded

      - alert: GpunodeUnsafeToReboot
        expr: |
          count by (instance) (gpunode_reboot_safe == 0)
          unless on (instance) (vendor:gpunode_driver_down:count or instance:gpunode_paused:seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} would lose its GPUs at the next reboot"
          next_step: Run `gpunode doctor` there, before anything reboots it.
          runbook: docs/troubleshooting.md#gpunodeunsafetoreboot

      - alert: GpunodeRuntimeBroken
        expr: |
          count by (instance) (gpunode_doctor_finding{link="runtime", severity="fault"})
          unless on (instance) (gpunode_kubelet_connected == 0 or instance:gpunode_paused:seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The container runtime of {{ $labels.instance }} may not give pods their GPUs"
          next_step: Run `gpunode doctor` there.
          runbook: docs/troubleshooting.md#gpunoderuntimebroken

      - alert: GpunodeLimitNear
        expr: |
          max by (instance, limit) (gpunode_limit_used / gpunode_limit_size) > 0.9
          unless on (instance) instance:gpunode_paused:seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used {{ $value | humanizePercentage }} of {{ $labels.limit }}"
          next_step: Run `gpunode doctor` there, which names the processes that use the most.
          runbook: docs/troubleshooting.md#gpunodelimitnear

      - alert: GpunodeSourceDown
        expr: |
          count by (instance, source) (gpunode_source_up{source=~"kernel-log|pods|checkup"} == 0)
          unless on (instance) (gpunode_kubelet_connected == 0 or instance:gpunode_paused:seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot read its source {{ $labels.source }}"
          next_step: Run `gpunode status` there.
          runbook: docs/troubleshooting.md#gpunodesourcedown
