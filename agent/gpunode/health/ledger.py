"""The ledger: everything that the agent remembers about the GPUs' health.

These fields are the file's format: see docs/internals/file-formats.md. A field can be renamed
only by adding its stored key to `decoding.STORED_NAMES`.
"""

from dataclasses import dataclass, field

from gpunode.model import Action, GpuTopology, HistoryEvent, PauseState, Withdrawal
from gpunode.model.problem_ids import GPU_MISSING

# The cause of a fault in the driver, the agent or something else that all of the GPUs depend on.
HOST = "host"


@dataclass(frozen=True)
class ActiveFault:
    """A fault or warning that has not ended."""

    code: str
    detail: str
    # When it began, in seconds since 1970.
    since: float
    # What the rule said at the time. A version that has no rule for the code uses these.
    action: Action
    withdrawal: Withdrawal
    # The instance (partition) that it is confined to.
    instance: int | None = None
    # Its rule was overridden in the config, so removing the override also changes the verdict.
    by_override: bool = False
    # It came from a reading, so only a clean reading shows that it has gone.
    polled: bool = False
    # Set if the source could not watch the GPU. `detail` and this are then the source's Problem.
    fix: str | None = None
    # The time of the first poll that did not show it, on the monotonic clock.
    clean_since: float | None = None
    # The driver has asked for a reset since the fault was last seen, so that reset will fix it.
    awaits_reset: bool = False
    # Why it is believed to be fixed: a reset, a reboot or a release. A clean poll then ends it.
    proof: str | None = None
    # HOST, or a peer's PCI address. Such a fault does not count as an outage of this GPU.
    caused_by: str | None = None

    @property
    def key(self) -> tuple[str, int | None]:
        """What identifies the fault within its record."""
        return self.code, self.instance

    @property
    def is_unwatched(self) -> bool:
        """Whether the fault says only that the GPU could not be watched."""
        return self.fix is not None and self.withdrawal is Withdrawal.WHILE_SEEN

    @property
    def is_host_wide(self) -> bool:
        return self.caused_by == HOST


@dataclass(frozen=True)
class GpuRecord:
    """What is remembered about one GPU.

    A record without an `id` is for a switch, or for a slot whose GPU the driver has not identified
    in this boot.
    """

    vendor: str
    id: str | None = None
    pci_address: str | None = None
    serial: str | None = None
    product: str | None = None
    index: int = 0
    memory_bytes: int | None = None
    numa_node: int | None = None
    topology: GpuTopology = field(default_factory=GpuTopology)
    # False once the GPU has left the host on purpose. The record is kept in case it comes back.
    expected: bool = True
    faults: tuple[ActiveFault, ...] = ()
    event_counts: dict[str, int] = field(default_factory=dict)
    # The best value that each link has had in this slot, by the code of its rule.
    baseline: dict[str, int] = field(default_factory=dict)
    # The codes of the permanently bad readings that a user has accepted.
    waived: tuple[str, ...] = ()

    # The remaining fields are valid for one boot. Their times are on the monotonic clock.
    is_switch: bool = False
    # The driver has listed the GPU.
    identified: bool = False
    # The GPU has been Healthy since the boot or the last pause.
    in_service: bool = False
    # By an event's code, the number of further polls whose readings it excuses.
    recent_events: dict[str, int] = field(default_factory=dict)
    # By an event's code, the time of each occurrence whose reading has not appeared yet.
    unmatched_events: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # By a reading's code, the value that an event has explained.
    excused: dict[str, str] = field(default_factory=dict)
    # By a reading's code, the number of consecutive polls in which it was bad.
    bad_polls: dict[str, int] = field(default_factory=dict)
    # The times at which a transient fault of its own withdrew the GPU.
    outages: tuple[float, ...] = ()
    # The times at which the GPU was withdrawn because the agent failed to admit a pod.
    admission_failures: tuple[float, ...] = ()

    @property
    def key(self) -> str:
        """What identifies the record within the ledger."""
        return self.id or self.pci_address or ""

    @property
    def is_listed(self) -> bool:
        """Whether the snapshot lists this GPU, even while the driver does not."""
        return self.expected and self.id is not None

    @property
    def is_missing(self) -> bool:
        """Whether the GPU is missing at present, and not just recovering from that."""
        return any(fault.code == GPU_MISSING and fault.clean_since is None for fault in self.faults)

    def has_fault(self, code: str) -> bool:
        return any(fault.code == code for fault in self.faults)


@dataclass(frozen=True)
class Ledger:
    """The records of all GPUs, their history, and any pause that is in force."""

    boot_id: str | None = None
    # When the agent first ran in this boot, on the monotonic clock.
    boot_seen_at: float = 0
    # The sequence number of the last kernel message whose events have been applied.
    log_position: int | None = None
    maintenance: PauseState | None = None
    records: tuple[GpuRecord, ...] = ()
    history: tuple[HistoryEvent, ...] = ()
    # The number of the latest history event.
    last_number: int = 0
