"""The messages between the agent and the NVML worker.

Values are in NVML's own units, and None means that the driver does not report the value. These
dataclasses are also the format of simulator profiles and of nvml.json in the support bundle, so
renaming a field changes those files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The nvmlReturn_t values that the agent distinguishes. They are repeated here because only the
# worker imports pynvml.
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
LIBRARY_NOT_FOUND = 12
RESET_REQUIRED = 16
LIB_RM_VERSION_MISMATCH = 18
UNKNOWN = 999
# Values of nvmlGpuFabricState_t. Zero means that the GPU has no fabric.
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3
FABRIC_HEALTHY = 1
# NVML gives this in place of a GPU instance ID when it means the whole GPU.
WHOLE_GPU = 0xFFFFFFFF


def awaits_fabric(state: int | None, status: int | None) -> bool:
    """Returns whether a GPU has an NVSwitch fabric that it has not joined."""
    return bool(state) and (state != FABRIC_COMPLETED or bool(status))


def is_fabric_blocked_by_mig(state: int | None, has_instances: bool) -> bool:
    """Returns whether GPU instances have suspended a GPU's unfinished fabric registration."""
    return has_instances and state in (FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS)


@dataclass(frozen=True)
class NvmlRequest:
    """A request for the worker to read the GPUs."""

    # Whether the worker also sends NVML's events from then on.
    listen: bool = False
    # The indexes of the GPUs that the worker must not call, in a list of `count` GPUs.
    skip: Sequence[int] = ()
    count: int = 0
    # The meters to read, in addition to the values that health checks need.
    meters: Sequence[str] = ()
    list_processes: bool = False

    def skipped_indexes(self, count: int) -> Sequence[int]:
        """Returns the indexes to skip, or none if the GPU count and so the indexes have changed."""
        return self.skip if count == self.count else ()


@dataclass(frozen=True)
class Failure:
    """An NVML error, as its nvmlReturn_t code and its text."""

    code: int
    message: str


STALLED = Failure(TIMEOUT, "it does not answer")


@dataclass(frozen=True)
class Identity:
    """The values that identify a GPU. `minor` is the minor number of its device node."""

    uuid: str
    pci_address: str | None = None
    name: str | None = None
    serial: str | None = None
    minor: int | None = None


@dataclass(frozen=True)
class Telemetry:
    """The readings that every poll takes from a GPU, whichever metrics are enabled."""

    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    memory_free_bytes: int | None = None
    temperature_celsius: int | None = None
    power_milliwatts: int | None = None
    gpu_utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    persistence_mode: bool | None = None
    fabric_state: int | None = None
    fabric_status: int | None = None
    fabric_health: int | None = None
    fabric_health_mask: int | None = None
    uncorrected_ecc_errors: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    sram_threshold_exceeded: bool | None = None
    unrepairable_memory: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    recovery_action: int | None = None
    nvlinks_up: int | None = None
    nvlink_count: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_generation: int | None = None
    clock_event_reasons: int | None = None


@dataclass(frozen=True)
class MigDevice:
    """A compute instance within a GPU instance. Its sizes are in NVIDIA's slices of a GPU."""

    uuid: str
    index: int
    gpu_instance: int
    gpu_slices: int
    compute_slices: int
    memory_mib: int
    compute_instance: int = 0
    # The end of the MIG profile's name, such as "+me".
    suffix: str = ""
    name: str | None = None
    multiprocessors: int = 0
    copy_engines: int = 0
    decoders: int = 0
    encoders: int = 0
    jpeg_engines: int = 0
    ofa_engines: int = 0


@dataclass(frozen=True)
class Structure:
    """A GPU's compute capability, NVLink connections and MIG configuration."""

    compute_capability: str | None = None
    clique: str | None = None
    # The PCI address at the far end of each NVLink that is up.
    nvlink_peers: tuple[str, ...] = ()
    # None if the GPU does not support MIG.
    mig_mode: bool | None = None
    mig_devices: tuple[MigDevice, ...] = ()


@dataclass(frozen=True)
class Meters:
    """The readings that only metrics need, by the meter names in fields.py."""

    numbers: Mapping[str, float] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    # The numbers of each GPU instance, by its ID. The ID is text because it is a JSON key.
    instances: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class NvmlProcess:
    """A process that has a context on a GPU, or on one of its GPU instances."""

    pid: int
    memory_bytes: int | None = None
    instance: int | None = None


@dataclass(frozen=True)
class GpuReport:
    """Everything that the worker read from one GPU, or the failure that prevented it."""

    index: int
    identity: Identity | None = None
    telemetry: Telemetry = Telemetry()
    failure: Failure | None = None
    # The calls that returned an error although the GPU is readable.
    failed_calls: tuple[str, ...] = ()
    structure: Structure = Structure()
    meters: Meters = Meters()
    processes: tuple[NvmlProcess, ...] = ()


@dataclass(frozen=True)
class NvmlReport:
    """The worker's response to an NvmlRequest. `failure` is set if NVML failed as a whole."""

    driver_version: str | None = None
    cuda_version: int | None = None
    gpus: tuple[GpuReport, ...] = ()
    failure: Failure | None = None
    # Why NVML's events are unavailable, if the request asked for them.
    event_error: str | None = None

    @property
    def readable_count(self) -> int:
        return sum(gpu.failure is None for gpu in self.gpus)

    @property
    def minors(self) -> list[int]:
        """The minor numbers of the GPUs' device nodes, where they are known."""
        identities = [gpu.identity for gpu in self.gpus if gpu.identity]
        return [identity.minor for identity in identities if identity.minor is not None]


@dataclass(frozen=True)
class Xid:
    """An Xid error that NVML reported `count` times. `gpu` is a PCI address, or else a UUID."""

    gpu: str
    number: int
    instance: int | None
    count: int


@dataclass(frozen=True)
class EventBatch:
    """A notification of NVML events, which the worker sends as soon as they occur."""

    # Identifies the NVML event set that received them.
    channel: str
    xids: tuple[Xid, ...]
    # Whether there was also an event whose details only a poll can read.
    needs_poll: bool


@dataclass(frozen=True)
class Progress:
    """A notification of the GPU that the worker is about to call.

    It lets the agent trace a hang or a crash to that GPU.
    """

    # None before calls that concern no single GPU.
    index: int | None = None
    # Zero until NVML has counted the GPUs.
    count: int = 0
    # Set in an extra notification, which the worker sends as soon as it has identified the GPU.
    identity: Identity | None = None


def parse_notification(data: dict[str, Any]) -> EventBatch | Progress:
    """Parses a message that the worker sent without a request."""
    if "index" in data:
        identity = data["identity"] and Identity(**data["identity"])
        return Progress(data["index"], data["count"], identity)
    return EventBatch(
        data["channel"], tuple(Xid(**xid) for xid in data["xids"]), data["needs_poll"]
    )


def parse_structure(data: dict[str, Any]) -> Structure:
    """Parses a Structure. Keys may be missing, as they are in simulator profiles."""
    return Structure(
        data.get("compute_capability"),
        data.get("clique"),
        tuple(data.get("nvlink_peers", ())),
        data.get("mig_mode"),
        tuple(MigDevice(**device) for device in data.get("mig_devices", ())),
    )


def parse_report(data: dict[str, Any]) -> NvmlReport:
    """Parses a report that `dataclasses.asdict` produced."""
    gpus = tuple(
        GpuReport(
            gpu["index"],
            gpu["identity"] and Identity(**gpu["identity"]),
            Telemetry(**gpu["telemetry"]),
            gpu["failure"] and Failure(**gpu["failure"]),
            tuple(gpu["failed_calls"]),
            parse_structure(gpu["structure"]),
            Meters(**gpu["meters"]),
            tuple(NvmlProcess(**process) for process in gpu["processes"]),
        )
        for gpu in data["gpus"]
    )
    failure = data["failure"] and Failure(**data["failure"])
    return NvmlReport(
        data["driver_version"], data["cuda_version"], gpus, failure, data["event_error"]
    )
