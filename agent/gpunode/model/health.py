"""What a GPU can suffer, what that means, and what became of it."""

from dataclasses import dataclass
from enum import Enum

from gpunode.model.problems import Problem


class Blame(str, Enum):
    APPLICATION = "application"
    GPU = "gpu"
    LINK = "link"
    DRIVER = "driver"
    HOST = "host"
    GPUNODE = "gpunode"
    OPERATOR = "operator"
    UNKNOWN = "unknown"


class Action(str, Enum):
    """What someone has to do, from the mildest to the gravest."""

    NONE = "none"
    RESTART_JOB = "restart-job"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"


class Withdrawal(str, Enum):
    """For how long a GPU takes no new pods, from the shortest to the longest."""

    NEVER = "never"
    WHILE_SEEN = "while-seen"
    UNTIL_PROOF = "until-proof"
    UNTIL_RELEASE = "until-release"


@dataclass(frozen=True)
class Rule:
    # One that ends in `.*` stands for every number that has no rule of its own.
    code: str
    meaning: str
    blame: Blame
    action: Action = Action.NONE
    withdrawal: Withdrawal = Withdrawal.NEVER
    # Said before the action's own instructions.
    advice: str = ""
    # How many polls in a row must show it.
    polls: int = 1
    # An event that accounts for the reading that comes with it.
    excused_by: str | None = None
    # The reading turns clean only through a reset, and so is proof of one.
    proves_reset: bool = False
    # It stops every partition, whichever one it is reported for.
    reaches_all: bool = False
    is_overridden: bool = False
    # A promise rests on it, so the configuration cannot change it.
    fixed: bool = False

    @property
    def withdraws(self) -> bool:
        return self.withdrawal is not Withdrawal.NEVER


@dataclass(frozen=True)
class HardwareEvent:
    """Something that happened at one moment, as opposed to a reading that lasts."""

    code: str
    # The GPU's PCI address, or else its ID. None: all of the vendor's GPUs.
    gpu: str | None
    # How it reached us. The same event may come through several.
    channel: str
    detail: str = ""
    process: str | None = None
    # The partition that it is confined to.
    instance: int | None = None
    count: int = 1
    seconds_ago: float = 0
    # It strikes every GPU that is linked to this one too.
    reaches_peers: bool = False
    # The PCI address of the peer from which it spread to this GPU.
    caused_by: str | None = None
    # The PCI address of a switch between the GPUs, which this event leaves impaired.
    switch: str | None = None


@dataclass(frozen=True)
class Verdict:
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
    EVENT = "event"
    WARNING = "warning"
    CLEARED = "cleared"
    FAULT = "fault"
    RECOVERED = "recovered"
    RELEASED = "released"
    REPLACED = "replaced"
    REBOOTED = "rebooted"
    PAUSED = "paused"
    RESUMED = "resumed"

    @property
    def is_routine(self) -> bool:
        """It never costs or returns capacity."""
        return self in (EventKind.EVENT, EventKind.WARNING, EventKind.CLEARED)


@dataclass(frozen=True)
class HistoryEvent:
    """One line of the history. Times are seconds since 1970."""

    kind: EventKind
    code: str
    text: str
    time: float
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
    # As namespace/name. None until kubelet has been asked.
    pods: tuple[str, ...] | None = ()
    # For an outage of the whole host: the IDs of the GPUs that it withdrew.
    gpus: tuple[str, ...] = ()
    # The PCI address of the peer from which it spread to this GPU.
    caused_by: str | None = None


@dataclass(frozen=True)
class Maintenance:
    reason: str
    # For people, in seconds since 1970, and for the agent, on its monotonic clock.
    until: float
    deadline: float
