"""Hardware events, the rules that classify them, and the resulting verdicts and history."""

from dataclasses import dataclass
from enum import Enum

from gpunode.model.problems import Problem


class Blame(str, Enum):
    """What most likely caused a fault."""

    APPLICATION = "application"
    GPU = "gpu"
    LINK = "link"
    DRIVER = "driver"
    HOST = "host"
    GPUNODE = "gpunode"
    OPERATOR = "operator"
    UNKNOWN = "unknown"


class Action(str, Enum):
    """What someone has to do, from the least to the most disruptive."""

    NONE = "none"
    RESTART_JOB = "restart-job"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"


class Withdrawal(str, Enum):
    """How long a GPU takes no new pods, from the shortest to the longest."""

    NEVER = "never"
    # While the fault lasts, and for the recovery delay after it.
    WHILE_SEEN = "while-seen"
    # Until a reset, a reboot or a release.
    UNTIL_PROOF = "until-proof"
    # Until a user releases the GPU.
    UNTIL_RELEASE = "until-release"


@dataclass(frozen=True)
class Rule:
    """What the code of an event or reading means, and how it is handled."""

    # A code that ends in `.*` stands for every number that has no rule of its own.
    code: str
    meaning: str
    blame: Blame
    action: Action = Action.NONE
    withdrawal: Withdrawal = Withdrawal.NEVER
    # This is shown before the instructions for the action.
    advice: str = ""
    # How many consecutive polls must show a bad reading before it counts.
    polls: int = 1
    # The code of a harmless event that explains this reading when the two come together.
    excused_by: str | None = None
    # Only a reset makes this reading clean again, so a clean reading proves that there was one.
    proves_reset: bool = False
    # The fault affects every partition of the GPU, whichever one it is reported for.
    affects_whole_gpu: bool = False
    # The config has changed this rule.
    is_overridden: bool = False
    # The config cannot change this rule, because a guarantee of gpunode's depends on it.
    fixed: bool = False

    @property
    def withdraws(self) -> bool:
        return self.withdrawal is not Withdrawal.NEVER


@dataclass(frozen=True)
class HardwareEvent:
    """An error that is reported once, such as an Xid, as opposed to a reading that is polled."""

    code: str
    # The GPU's PCI address, or else its ID. None means all of the vendor's GPUs.
    gpu: str | None
    # How it was reported, such as "log". The same event may come through several channels.
    channel: str
    detail: str = ""
    process: str | None = None
    # The instance (partition) that it is confined to.
    instance: int | None = None
    count: int = 1
    seconds_ago: float = 0
    # It also affects every GPU that is linked to this one.
    affects_peers: bool = False
    # The PCI address of the peer from which it spread to this GPU.
    caused_by: str | None = None
    # The PCI address of the switch between the GPUs that this event has degraded, if any.
    switch: str | None = None


@dataclass(frozen=True)
class Verdict:
    """One active fault or warning of a GPU, with what its rule says about it."""

    problem: Problem
    blame: Blame
    action: Action
    withdrawal: Withdrawal
    since: float | None = None
    instance: int | None = None

    @property
    def withdraws(self) -> bool:
        return self.withdrawal is not Withdrawal.NEVER


class EventKind(str, Enum):
    """The kind of a history event."""

    # A hardware event that withdraws nothing.
    EVENT = "event"
    # The start and the end of a warning.
    WARNING = "warning"
    CLEARED = "cleared"
    # The start and the end of a fault that withdraws a GPU.
    FAULT = "fault"
    RECOVERED = "recovered"
    RELEASED = "released"
    REPLACED = "replaced"
    REBOOTED = "rebooted"
    PAUSED = "paused"
    RESUMED = "resumed"

    @property
    def is_routine(self) -> bool:
        """Whether an event of this kind neither withdraws a GPU nor returns one to service."""
        return self in (EventKind.EVENT, EventKind.WARNING, EventKind.CLEARED)


@dataclass(frozen=True)
class HistoryEvent:
    """One event in the ledger's history. Times are in seconds since 1970.

    The fields are both the ledger's format and the JSON of `gpunode events`.
    """

    kind: EventKind
    code: str
    text: str
    time: float
    # The time of the last repeat that was merged into this event. `count` includes the repeats.
    last_time: float
    number: int = 0
    count: int = 1
    gpu_id: str | None = None
    serial: str | None = None
    pci_address: str | None = None
    instance: int | None = None
    blame: Blame = Blame.UNKNOWN
    action: Action = Action.NONE
    next_step: str = ""
    process: str | None = None
    # The affected pods, as namespace/name. This is None until kubelet has been asked.
    pods: tuple[str, ...] | None = ()
    # For an outage of the whole host, the IDs of the GPUs that it withdrew.
    gpus: tuple[str, ...] = ()
    # The PCI address of the peer from which it spread to this GPU.
    caused_by: str | None = None


@dataclass(frozen=True)
class PauseState:
    """A pause, during which every GPU is withdrawn and the agent does not use the driver."""

    reason: str
    # When it ends: `until` is in seconds since 1970, for display, and `deadline` is on the
    # monotonic clock.
    until: float
    deadline: float
