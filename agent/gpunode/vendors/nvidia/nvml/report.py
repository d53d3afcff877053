"""What the NVML worker tells the agent, in NVML's own units. None: the driver does not say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# nvmlReturn_t values that the agent tells apart. It does not import pynvml itself.
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
LIBRARY_NOT_FOUND = 12
RESET_REQUIRED = 16
LIB_RM_VERSION_MISMATCH = 18
UNKNOWN = 999
# nvmlGpuFabricState_t. Zero is a GPU without a fabric.
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3
FABRIC_HEALTHY = 1
# Where an instance's ID would be.
WHOLE_GPU = 0xFFFFFFFF


def awaits_fabric(state: int | None, status: int | None) -> bool:
    """Whether a GPU has a fabric, and has not joined it."""
    return bool(state) and (state != FABRIC_COMPLETED or bool(status))


def is_cut_off_by_mig(state: int | None, has_instances: bool) -> bool:
    """Whether MIG instances have suspended a GPU's registration before the fabric answered."""
    return has_instances and state in (FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS)


@dataclass(frozen=True)
class NvmlRequest:
    listen: bool = False
    # The indexes of GPUs that must not be touched, when NVML listed `count` of them.
    leave_out: Sequence[int] = ()
    count: int = 0
    # What to read besides all that health needs.
    meters: Sequence[str] = ()
    list_processes: bool = False

    def left_out_of(self, count: int) -> Sequence[int]:
        """With another count, the indexes have shifted."""
        return self.leave_out if count == self.count else ()


@dataclass(frozen=True)
class Failure:
    code: int
    message: str


STALLED = Failure(TIMEOUT, "it does not answer")


@dataclass(frozen=True)
class Identity:
    uuid: str
    pci_address: str | None = None
    name: str | None = None
    serial: str | None = None
    minor: int | None = None


@dataclass(frozen=True)
class Telemetry:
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
    uuid: str
    index: int
    gpu_instance: int
    gpu_slices: int
    compute_slices: int
    memory_mib: int
    compute_instance: int = 0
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
    compute_capability: str | None = None
    clique: str | None = None
    # The PCI address at the far end of each link that is up.
    nvlink_peers: tuple[str, ...] = ()
    mig_mode: bool | None = None
    mig_devices: tuple[MigDevice, ...] = ()


@dataclass(frozen=True)
class Meters:
    """What only metrics need. fields.py names each value."""

    numbers: Mapping[str, float] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    # By a GPU instance's ID, as text.
    instances: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class NvmlProcess:
    pid: int
    memory_bytes: int | None = None
    instance: int | None = None


@dataclass(frozen=True)
class GpuReport:
    index: int
    identity: Identity | None = None
    telemetry: Telemetry = Telemetry()
    failure: Failure | None = None
    # The calls that returned an error, though the GPU answers.
    failed_calls: tuple[str, ...] = ()
    structure: Structure = Structure()
    meters: Meters = Meters()
    processes: tuple[NvmlProcess, ...] = ()


@dataclass(frozen=True)
class Report:
    driver_version: str | None = None
    cuda_version: int | None = None
    gpus: tuple[GpuReport, ...] = ()
    failure: Failure | None = None
    # Why events are not heard, if they were asked for.
    deafness: str | None = None

    @property
    def answering(self) -> int:
        return sum(gpu.failure is None for gpu in self.gpus)

    @property
    def minors(self) -> list[int]:
        identities = [gpu.identity for gpu in self.gpus if gpu.identity]
        return [each.minor for each in identities if each.minor is not None]


@dataclass(frozen=True)
class Xid:
    gpu: str
    number: int
    instance: int | None
    count: int


@dataclass(frozen=True)
class EventBatch:
    """What the worker says unasked."""

    channel: str
    xids: tuple[Xid, ...]
    wants_poll: bool


@dataclass(frozen=True)
class Progress:
    """Which GPU the worker is about to call, so that a stall or a crash can be traced to it."""

    # None before calls that concern no single GPU.
    index: int | None = None
    # Zero until NVML has counted the GPUs.
    count: int = 0
    # Sent in a message of its own, when the worker has just learned it.
    identity: Identity | None = None


def parse_news(data: dict[str, Any]) -> EventBatch | Progress:
    if "index" in data:
        identity = data["identity"] and Identity(**data["identity"])
        return Progress(data["index"], data["count"], identity)
    return EventBatch(
        data["channel"], tuple(Xid(**xid) for xid in data["xids"]), data["wants_poll"]
    )


def parse_structure(data: dict[str, Any]) -> Structure:
    return Structure(
        data.get("compute_capability"),
        data.get("clique"),
        tuple(data.get("nvlink_peers", ())),
        data.get("mig_mode"),
        tuple(MigDevice(**device) for device in data.get("mig_devices", ())),
    )


def parse_report(data: dict[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`."""
    gpus = tuple(
        GpuReport(
            gpu["index"],
            gpu["identity"] and Identity(**gpu["identity"]),
            Telemetry(**gpu["telemetry"]),
            gpu["failure"] and Failure(**gpu["failure"]),
            tuple(gpu["failed_calls"]),
            parse_structure(gpu["structure"]),
            Meters(**gpu["meters"]),
            tuple(NvmlProcess(**each) for each in gpu["processes"]),
        )
        for gpu in data["gpus"]
    )
    failure = data["failure"] and Failure(**data["failure"])
    return Report(data["driver_version"], data["cuda_version"], gpus, failure, data["deafness"])
