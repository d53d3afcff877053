"""The rule table, which says for each code whether it withdraws a GPU and what to do about it.

HealthContext passes the rules to the ledger's updates, along with the settings and the time.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.config.settings import HealthConfig, RuleOverride
from gpunode.health.ledger import ActiveFault
from gpunode.model import Action, Blame, Rule, Withdrawal, problem_ids
from gpunode.util.errors import GpunodeError

FLAPPING = "gpu.flapping"
QUARANTINED = "gpu.quarantined"
ALLOCATE_FAILED = "plugin.allocate_failed"
LOG_OVERRUN = "log.overrun"

# The withdrawal that an override gets when it sets only an action.
DEFAULT_WITHDRAWAL = {
    Action.NONE: Withdrawal.NEVER,
    Action.RESTART_JOB: Withdrawal.NEVER,
    Action.RESET: Withdrawal.UNTIL_PROOF,
    Action.REBOOT: Withdrawal.UNTIL_PROOF,
    Action.REPLACE: Withdrawal.UNTIL_RELEASE,
}


def _unusable(code: str, meaning: str, blame: Blame, action: Action = Action.NONE) -> Rule:
    """Returns a rule that withdraws a GPU while the problem lasts, and cannot be overridden."""
    return Rule(code, meaning, blame, action, Withdrawal.WHILE_SEEN, fixed=True)


# The rules that apply to every vendor.
COMMON_RULES = (
    _unusable(problem_ids.DRIVER_MODULE_MISSING, "the kernel module is not loaded", Blame.HOST),
    _unusable(
        problem_ids.DRIVER_LIBRARY_MISSING, "the driver's library is not installed", Blame.HOST
    ),
    _unusable(
        problem_ids.DRIVER_MISMATCH,
        "the kernel module and the library have different versions",
        Blame.HOST,
        Action.REBOOT,
    ),
    _unusable(problem_ids.DRIVER_FAILED, "the driver returns errors", Blame.DRIVER, Action.REBOOT),
    _unusable(problem_ids.DRIVER_HUNG, "the driver does not answer", Blame.DRIVER, Action.REBOOT),
    _unusable(problem_ids.DEVICES_MISSING, "a device node is absent or stale", Blame.HOST),
    _unusable(problem_ids.DEVICES_UNKNOWN, "the GPU's device node is not known", Blame.DRIVER),
    _unusable(
        problem_ids.GPU_UNREADABLE, "the driver cannot read the GPU", Blame.GPU, Action.REBOOT
    ),
    _unusable(
        problem_ids.GPU_MISSING, "a GPU that was seen before is gone", Blame.GPU, Action.REBOOT
    ),
    _unusable(
        problem_ids.GPU_DUPLICATE_ID, "several GPUs report the same UUID", Blame.GPU, Action.REBOOT
    ),
    _unusable(problem_ids.GPU_UNWATCHED, "the driver is starting again", Blame.DRIVER),
    _unusable(
        problem_ids.AGENT_UNWATCHED,
        "the task or worker that watches the GPUs crashed, or got no CPU time",
        Blame.GPUNODE,
    ),
    replace(
        _unusable(ALLOCATE_FAILED, "the agent failed to admit a pod", Blame.GPUNODE),
        advice="Report this as a bug, and attach the output of `gpunode bundle`.",
    ),
    Rule(
        FLAPPING,
        "transient faults keep coming back",
        Blame.UNKNOWN,
        Action.RESET,
        Withdrawal.UNTIL_PROOF,
        advice="Run `gpunode events` to see them.",
        fixed=True,
    ),
    Rule(
        QUARANTINED,
        "quarantined",
        Blame.OPERATOR,
        withdrawal=Withdrawal.UNTIL_RELEASE,
        fixed=True,
    ),
    Rule(
        LOG_OVERRUN,
        "kernel messages were overwritten before they were read",
        Blame.HOST,
        advice="Run `journalctl -k` to see what is flooding the log.",
        fixed=True,
    ),
    Rule(
        "pcie.fatal",
        "fatal PCIe error at the GPU or a bridge above it",
        Blame.LINK,
        Action.REBOOT,
        Withdrawal.UNTIL_PROOF,
        advice="If it recurs, reseat the card and its riser.",
    ),
    Rule("pcie.nonfatal", "uncorrected PCIe error that the link survived", Blame.LINK),
    Rule("pcie.corrected", "corrected PCIe error", Blame.LINK),
    Rule(
        "pcie.narrow",
        "under load, the PCIe link has fewer lanes than it should",
        Blame.LINK,
        advice="Reseat the card and its riser. If the slot is wired with fewer lanes, run "
        "`gpunode release` to accept that.",
        polls=3,
    ),
    Rule(
        "pcie.slow",
        "under load, the PCIe link runs at an older generation than before",
        Blame.LINK,
        advice="Reseat the card and its riser. The warning ends once the link is at full speed "
        "under load, or after `gpunode release`.",
        polls=3,
    ),
    Rule(
        "thermal.slowdown",
        "the clocks are slowed because the GPU is too hot",
        Blame.HOST,
        advice="Check the fans, the airflow and the room temperature.",
        polls=3,
    ),
    Rule(
        "power.slowdown",
        "the clocks are slowed by a signal from the power supply or the board",
        Blame.HOST,
        advice="Check the power supplies and their cables.",
        polls=3,
    ),
)


class Rules:
    """The common rules and the vendors' rules, with the config's overrides applied."""

    def __init__(
        self, vendor_rules: Iterable[Rule], overrides: Sequence[RuleOverride] = ()
    ) -> None:
        """Raises GpunodeError for an override that cannot be applied."""
        self.table = {rule.code: rule for rule in (*COMMON_RULES, *vendor_rules)}
        changed: dict[str, Rule] = {}
        for position, override in enumerate(overrides):
            if error := self._override_error(override, changed):
                raise GpunodeError(f"health.rules[{position}]: {error}")
            changed[override.code] = _apply_override(self[override.code], override)
        self.table |= changed
        # The codes of the events that can explain a bad reading.
        self.excusing_events = {rule.excused_by for rule in self.table.values() if rule.excused_by}

    def __getitem__(self, code: str) -> Rule:
        """Returns the code's rule, or its family's, or else a rule that never withdraws."""
        if rule := self.table.get(code):
            return rule
        family = self.table.get(family_of(code))
        return replace(family, code=code) if family else Rule(code, "unknown", Blame.UNKNOWN)

    def _override_error(self, override: RuleOverride, changed: Iterable[str]) -> str | None:
        """Returns why the override cannot be applied, or None if it can."""
        code = override.code
        is_numbered = code.partition(".")[2].isdecimal() and family_of(code) in self.table
        if code not in self.table and not is_numbered:
            close = difflib.get_close_matches(code, self.table, n=1)
            return f"no rule has the code {code}" + (f"; did you mean {close[0]}?" if close else "")
        if self[code].fixed:
            return f"the rule for {code} cannot be changed"
        if code in changed:
            return f"{code} is listed twice"
        if override.action is None and override.withdraw is None:
            return f"give {code} an `action`, or `withdraw`"
        return None


def is_outage_code(code: str) -> bool:
    """Returns whether the code means that the driver or the agent has failed, not a GPU."""
    return code.startswith("driver.") or code in (
        problem_ids.GPU_UNWATCHED,
        problem_ids.AGENT_UNWATCHED,
    )


def family_of(code: str) -> str:
    """Returns the wildcard code that covers this one, such as `xid.*` for `xid.79`."""
    return f"{code.partition('.')[0]}.*"


def _apply_override(rule: Rule, override: RuleOverride) -> Rule:
    rule = replace(rule, is_overridden=True)
    if override.action is not None:
        action = Action(override.action)
        rule = replace(rule, action=action, withdrawal=DEFAULT_WITHDRAWAL[action])
    if override.withdraw is False:
        return replace(rule, withdrawal=Withdrawal.NEVER)
    if override.withdraw and not rule.withdraws:
        default = DEFAULT_WITHDRAWAL[rule.action]
        never_withdraws = default is Withdrawal.NEVER
        return replace(rule, withdrawal=Withdrawal.WHILE_SEEN if never_withdraws else default)
    return rule


@dataclass(frozen=True)
class HealthContext:
    """The rules, the settings and the time with which an update of the ledger is evaluated."""

    rules: Rules
    config: HealthConfig
    # For each vendor, the command that resets the GPU whose PCI address is appended.
    reset_commands: Mapping[str, str]
    # The time on the monotonic clock, and in seconds since 1970.
    now: float
    wall_time: float

    def rule_for(self, fault: ActiveFault) -> Rule:
        """Returns the rule that applies to an active fault at present.

        A fault whose code only another version knows keeps its stored action and withdrawal.
        """
        rule = self.rules[fault.code]
        if fault.by_override or fault.code in self.rules.table:
            return rule
        return replace(rule, action=fault.action, withdrawal=fault.withdrawal)
