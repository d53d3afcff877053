"""All that is remembered of the GPUs. These fields are the file's format: see docs/ledger.md."""

from dataclasses import dataclass, field

from gpunode.model import Action, GpuTopology, HistoryEvent, Maintenance, Withdrawal

# As an entry's cause: the driver, the agent or something else that all of the GPUs depend on.
HOST = "host"


@dataclass(frozen=True)
class ActiveFault:
    """A fault or warning that has not ended."""

    code: str
    detail: str
    since: float
    # As they were judged at the time, for a release that has no rule for the code.
    action: Action
    withdrawal: Withdrawal
    instance: int | None = None
    # The verdict was the configuration's, and goes with it.
    by_override: bool = False
    # It came from a reading, so only a clean reading shows that it has gone.
    polled: bool = False
    # Set if the source could not watch the GPU and said so in its own words, `detail` and this.
    fix: str | None = None
    # On the monotonic clock: the first poll that no longer showed it.
    clean_since: float | None = None
    # The driver has asked for a reset since it was last seen, so that reset will mend it.
    awaits_reset: bool = False
    proof: str | None = None
    # HOST, or a peer's PCI address. Such a fault does not count against the GPU.
    caused_by: str | None = None

    @property
    def key(self) -> tuple[str, int | None]:
        return self.code, self.instance

    @property
    def is_unwatched(self) -> bool:
        """Whether it says only that the GPU could not be watched."""
        return self.fix is not None and self.withdrawal is Withdrawal.WHILE_SEEN

    @property
    def is_host_wide(self) -> bool:
        return self.caused_by == HOST


@dataclass(frozen=True)
class GpuRecord:
    """A GPU. Without an `id`, a switch, or a slot whose GPU has not been named in this boot."""

    vendor: str
    id: str | None = None
    pci_address: str | None = None
    serial: str | None = None
    product: str | None = None
    index: int = 0
    memory_bytes: int | None = None
    numa_node: int | None = None
    topology: GpuTopology = field(default_factory=GpuTopology)
    # False once it is replaced or given up. It is still known, should it come back.
    expected: bool = True
    entries: tuple[ActiveFault, ...] = ()
    event_counts: dict[str, int] = field(default_factory=dict)
    baseline: dict[str, int] = field(default_factory=dict)
    # Readings that last for good, and that an operator has accepted.
    waived: tuple[str, ...] = ()

    # The rest holds for one boot.
    is_switch: bool = False
    identified: bool = False
    in_service: bool = False
    # By an event's code: for how many more polls it accounts for a reading.
    heard: dict[str, int] = field(default_factory=dict)
    # By an event's code, on the monotonic clock: each time that it came before its reading did.
    awaited: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # By a reading's code: the value that an event has accounted for.
    excused: dict[str, str] = field(default_factory=dict)
    bad_polls: dict[str, int] = field(default_factory=dict)
    # On the monotonic clock: each time that a passing fault of its own took it out of service.
    outages: tuple[float, ...] = ()
    # On the same clock: each time that it was withdrawn because the agent failed to admit a pod.
    admission_failures: tuple[float, ...] = ()

    @property
    def key(self) -> str:
        return self.id or self.pci_address or ""

    def has(self, code: str) -> bool:
        return any(entry.code == code for entry in self.entries)

    def suffers(self, code: str) -> bool:
        """It has the fault, and not just the hold that follows."""
        return any(entry.code == code and entry.clean_since is None for entry in self.entries)


@dataclass(frozen=True)
class Ledger:
    boot_id: str | None = None
    # On the monotonic clock: when the agent first ran in this boot.
    boot_seen_at: float = 0
    # The sequence number of the last kernel message that is accounted for.
    log_position: int | None = None
    maintenance: Maintenance | None = None
    records: tuple[GpuRecord, ...] = ()
    history: tuple[HistoryEvent, ...] = ()
    last_number: int = 0
