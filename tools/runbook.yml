---
# What each alert in monitoring/alerts.yml means and what to do about it, as Markdown.
# `make docs` copies this text into docs/troubleshooting.md, so links are relative to that page.
GpunodeAgentDown: |
  Prometheus cannot scrape the agent. Running jobs continue, but new GPU pods may be unable to start.

  1. If the host is up, run `systemctl status gpunode`. If the configuration file is invalid, the status line says so.
  2. If the agent is running, run `gpunode status`, which reports a port that is in use or a bad certificate.
  3. Otherwise, check the firewall, and whether Prometheus [may scrape](guides/monitoring.md#who-may-scrape).

GpunodeDriverDown: |
  There are GPUs on the PCI bus, and their driver is missing, failing or hung.

  1. Run `gpunode doctor`, which starts with the first broken stage and its fix.
  2. If the driver is hung, run `gpunode bundle` to save the evidence. Then drain the node and reboot it.

GpunodeAllGpusFailed: |
  The driver answers, but every GPU of that vendor is withdrawn. The usual causes are the fabric, an NVSwitch, or a
  driver library that was upgraded while the old module stayed loaded.

  Run `gpunode status`, and follow the fix that it prints.

GpunodeGpuFailed: |
  One GPU is withdrawn, and the others are in service. Its pod has not been evicted.

  1. Run `gpunode explain UUID`, which shows the cause, the pod and the action.
  2. If the action is `reset`, end the GPU's jobs, which `sudo gpunode who` lists, and
     [reset it](guides/faulty-gpu.md#reset-a-gpu).
  3. If it is `reboot`, drain the node and reboot it.
  4. If it is `replace`, run `gpunode bundle` and send the archive to the vendor.
  5. If it is `none`, follow the advice in the output.

  The output also says [what returns the GPU to service](reference/gpu-health.md#when-a-gpu-returns).

GpunodeGpusMissing: |
  The PCI bus or `health.expected_gpus` counts a GPU that the driver has never listed.

  1. Run `gpunode doctor`.
  2. If the card is on the bus, it has failed to initialise. `journalctl -k` says why.
  3. If it is not on the bus, turn the host's power off and on again, or reseat the card.

GpunodeNotRegistered: |
  Kubelet is not watching one of the agent's resources, so the Node has none of that resource.

  1. Run `systemctl status kubelet`.
  2. If kubelet is running, `gpunode status` shows why it refuses the agent, and `gpunode doctor` names any conflicting
     device plugin.

GpunodeCannotServe: |
  Some healthy GPUs are not advertised. The cause is a pool, a MIG layout, an MPS daemon, a missing library, or a task of
  the agent that has crashed.

  Run `gpunode status`, which shows the [problem](#problems) and its fix.

GpunodeAdmissionFailing: |
  At least five allocations were refused or failed within 15 minutes, and each of them failed a pod.

  1. Run `journalctl -u gpunode --grep allocation`.
  2. A refusal usually means that a container asks for several replicas of a shared GPU. A failure is a bug in gpunode,
     so please report it.

GpunodeGpuDegraded: |
  The GPU is in service, but needs attention. For example, it is too hot, its PCIe link has lost lanes, or it needs a
  reset when it is next idle.

  Run `gpunode explain UUID`.

GpunodeUnsafeToReboot: |
  The GPUs would not work after a reboot, for example because the kernel that boots next has no usable module.

  Run `gpunode doctor`, and fix its [`reboot.*` findings](#the-next-reboot-reboot) before anything reboots the host.

GpunodeRuntimeBroken: |
  The doctor has found a fault in the container runtime. Usually another tool has rewritten containerd's configuration.

  Run `gpunode doctor`, and see [Configuring the container runtime](guides/container-runtime.md).

GpunodeLimitNear: |
  The host is using more than 90% of a limit on open files or inotify. At the limit, pods fail with "too many open files".

  Run `gpunode doctor`, which names the processes that use the most. `site.yml` raises the limits.

GpunodeSourceDown: |
  The GPUs are in service, but the agent cannot read one of its sources of information.

  | Source | What is missing | What to check |
  |---|---|---|
  | `kernel-log` | Faults that only the kernel reports | `gpunode status` |
  | `pods` | The pod labels of the metrics | Kubelet's `pod-resources` socket |
  | `checkup` | The doctor's findings and the limits | `journalctl -u gpunode-checkup` |
