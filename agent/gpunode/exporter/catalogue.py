"""gpunode's own metrics, which every vendor has.

docs/reference/metrics.md is generated from this.
"""

from gpunode.model import Metric, Samples

# The labels that identify a GPU.
GPU = "vendor gpu uuid"
# Every metric, with the names of its labels.
CATALOGUE: dict[Metric, list[str]] = {}


def _metric(name: str, labels: str, text: str, kind: str = "gauge") -> Metric:
    metric = Metric(f"gpunode_{name}", text, "counter" if name.endswith("_total") else kind)
    CATALOGUE[metric] = labels.split()
    return metric


def sample(metric: Metric, value: float | None, *label_values: str) -> Samples:
    """Returns one series. The label values are in the order of the metric's label names."""
    return Samples(dict(zip(CATALOGUE[metric], label_values, strict=True)), [(metric, value)])


# fmt: off
EXPECTED = _metric("gpus_expected", "",
    "GPUs that the host should have, according to its config, the ledger or the PCI bus.")
PRESENT = _metric("gpus_present", "vendor",
    "GPUs that the agent lists, healthy or not. A missing GPU counts until it is released.")
ON_BUS = _metric("gpus_on_bus", "vendor",
    "GPUs on the PCI bus, except those passed through to virtual machines.")
HEALTHY = _metric("gpus_healthy", "vendor", "GPUs that can take new pods.")
ALLOCATABLE = _metric("gpus_allocatable", "vendor",
    "GPUs with at least one device that is advertised to kubelet as Healthy.")
ALLOCATED = _metric("gpus_allocated", "vendor", "GPUs with a device allocated to a pod.")
DEVICES = _metric("resource_devices", "resource",
    "Devices that the resource advertises: GPUs, partitions or replicas.")
HEALTHY_DEVICES = _metric("resource_devices_healthy", "resource",
    "Devices of the resource that can take new pods.")
ALLOCATED_DEVICES = _metric("resource_devices_allocated", "resource",
    "Devices of the resource that are allocated to pods.")

GPU_INFO = _metric("gpu_info", f"{GPU} product serial pci_address",
    "Always 1, with the GPU's identity in the labels.")
GPU_HEALTHY = _metric("gpu_healthy", GPU, "1 if this GPU can take new pods.")
GPU_HEALTH = _metric("gpu_health", f"{GPU} state reason action blame",
    "Always 1, with the most severe verdict. The state is healthy, warning or withdrawn.")
VERDICT = _metric("gpu_verdict", f"{GPU} code blame action withdrawal",
    "1 for each active fault or warning of this GPU.")
EVENTS = _metric("gpu_events_total", f"{GPU} code",
    "Hardware events of this GPU, such as Xids. The count survives restarts and reboots.")
ALLOCATION = _metric("gpu_allocation", f"{GPU} slice resource namespace pod container",
    "Devices of this GPU, or of this partition of it, that are allocated to the container.")
UTILIZATION = _metric("gpu_utilization_ratio", GPU, "Share of time that the GPU was busy.")
MEMORY_USED = _metric("gpu_memory_used_bytes", GPU, "GPU memory in use.")
MEMORY_SIZE = _metric("gpu_memory_size_bytes", GPU, "Total GPU memory.")
POWER = _metric("gpu_power_watts", GPU, "Power drawn by the board.")
TEMPERATURE = _metric("gpu_temperature_celsius", GPU, "Temperature of the GPU die.")

CONNECTED = _metric("kubelet_connected", "resource", "1 if kubelet is watching the resource.")
ALLOCATIONS = _metric("allocations_total", "resource outcome",
    "Allocate calls by outcome: granted, refused as invalid, or failed because of the agent.")
ADMISSION = _metric("admission_duration_seconds", "resource call",
    "Time to answer kubelet's GetPreferredAllocation and Allocate calls.", "histogram")
PROTECTED = _metric("kubelet_hold_available", "",
    "1 if a starting kubelet would be held until it has the device lists.")
HOLDS = _metric("kubelet_holds_total", "outcome",
    "Holds of a starting kubelet by outcome: released, timed_out, interrupted or failed.")
LAST_HOLD = _metric("kubelet_last_hold_seconds", "",
    "How long kubelet was last held. It is absent until this agent has held kubelet.")
PUBLISHED = _metric("node_labels_published", "",
    "1 if the last attempt to label the Node succeeded.")

DRIVER_READY = _metric("driver_ready", "vendor", "1 if the vendor's driver answers.")
SOURCE_UP = _metric("source_up", "source",
    "1 if the source was last read successfully. It is a vendor, kernel-log, pods or checkup.")
SOURCE_AGE = _metric("source_age_seconds", "source", "Time since a polled source last succeeded.")
PROBLEM = _metric("problem", "id severity",
    "1 for each problem id that `gpunode status` shows.")
FINDING = _metric("doctor_finding", "id link severity",
    "1 for each problem id that the last checkup found. The link label is the doctor's stage.")
REBOOT_SAFE = _metric("reboot_safe", "",
    "1 if the last checkup found that the GPUs would work after a reboot.")
LIMIT_USED = _metric("limit_used", "limit",
    "Usage of an inotify or file descriptor limit, by the user or process that is closest to it.")
LIMIT_SIZE = _metric("limit_size", "limit", "Size of an inotify or file descriptor limit.")
MAINTENANCE = _metric("maintenance", "", "1 while the agent is paused.")
MAINTENANCE_END = _metric("maintenance_end_timestamp_seconds", "",
    "When the pause expires, or 0 if there is none.")

BUILD_INFO = _metric("build_info", "version", "Always 1, with the agent's version.")
DRIVER_INFO = _metric("driver_info", "vendor version",
    "Always 1, with the driver's version. An in-tree driver has no version.")
HOST_INFO = _metric("host_info", "hostname kernel", "Always 1, with the Node's name and kernel.")
SIMULATED = _metric("simulated", "", "1 if the GPUs are simulated.")
# fmt: on
