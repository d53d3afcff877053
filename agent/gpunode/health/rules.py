"""The rule table: the rules that hold for every vendor, each vendor's own, and the overrides."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpunode.config.settings import RuleOverride
from gpunode.model import Action, Blame, Rule, Withdrawal, problem_ids
from gpunode.util.errors import GpunodeError

MISSING = problem_ids.GPU_MISSING
UNWATCHED = problem_ids.GPU_UNWATCHED
WATCHER_CRASHED = problem_ids.AGENT_UNWATCHED
DUPLICATE_ID = problem_ids.GPU_DUPLICATE_ID
FLAPPING = "gpu.flapping"
RECOVERING = problem_ids.GPU_RECOVERING
QUARANTINED = "gpu.quarantined"
ALLOCATE_FAILED = "plugin.allocate_failed"
LOG_OVERRUN = "log.overrun"

USUAL_WITHDRAWAL = {
    Action.NONE: Withdrawal.NEVER,
    Action.RESTART_JOB: Withdrawal.NEVER,
    Action.RESET: Withdrawal.UNTIL_PROOF,
    Action.REBOOT: Withdrawal.UNTIL_PROOF,
    Action.REPLACE: Withdrawal.UNTIL_RELEASE,
}


def _unusable(code: str, meaning: str, blame: Blame, action: Action = Action.NONE) -> Rule:
    return Rule(code, meaning, blame, action, Withdrawal.WHILE_SEEN, fixed=True)


COMMON = (
    _unusable(problem_ids.DRIVER_MODULE_MISSING, "the kernel module is not loaded", Blame.HOST),
    _unusable(
        problem_ids.DRIVER_LIBRARY_MISSING, "the driver's library is not installed", Blame.HOST
    ),
    _unusable(problem_ids.DRIVER_MISMATCH, "module and library differ", Blame.HOST, Action.REBOOT),
    _unusable(problem_ids.DRIVER_FAILED, "the driver returns errors", Blame.DRIVER, Action.REBOOT),
    _unusable(problem_ids.DRIVER_HUNG, "the driver does not answer", Blame.DRIVER, Action.REBOOT),
    _unusable(problem_ids.DEVICES_MISSING, "a device node is absent or stale", Blame.HOST),
    _unusable(problem_ids.DEVICES_UNKNOWN, "the GPU's device node is not known", Blame.DRIVER),
    _unusable(
        problem_ids.GPU_UNREADABLE, "the driver cannot read the GPU", Blame.GPU, Action.REBOOT
    ),
    _unusable(MISSING, "a GPU that was seen before is gone", Blame.GPU, Action.REBOOT),
    _unusable(DUPLICATE_ID, "several GPUs report the same UUID", Blame.GPU, Action.REBOOT),
    _unusable(UNWATCHED, "the driver is starting again", Blame.DRIVER),
    _unusable(
        WATCHER_CRASHED,
        "the part that watches the GPUs crashed, or the host did not run it",
        Blame.GPUNODE,
    ),
    replace(
        _unusable(ALLOCATE_FAILED, "the agent failed to admit a pod", Blame.GPUNODE),
        advice="Report it, with `gpunode bundle`.",
    ),
    Rule(
        FLAPPING,
        "passing faults keep coming back",
        Blame.UNKNOWN,
        Action.RESET,
        Withdrawal.UNTIL_PROOF,
        advice="`gpunode events` shows them.",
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
        advice="See what floods `journalctl -k`.",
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
        advice="Reseat the card and its riser. If it is wired so, `gpunode release` accepts it.",
        polls=3,
    ),
    Rule(
        "pcie.slow",
        "under load, the PCIe link runs at an older generation than it did",
        Blame.LINK,
        advice="Reseat the card and its riser. Only load or `gpunode release` shows it mended.",
        polls=3,
    ),
    Rule(
        "thermal.slowdown",
        "clocks are cut because of heat",
        Blame.HOST,
        advice="Check the fans, the airflow and the room.",
        polls=3,
    ),
    Rule(
        "power.slowdown",
        "clocks are cut by a signal from the power supply or the board",
        Blame.HOST,
        advice="Check the power supplies and their cables.",
        polls=3,
    ),
)


class Rules:
    def __init__(self, of_vendors: Iterable[Rule], overrides: Sequence[RuleOverride] = ()) -> None:
        """Raises GpunodeError for an override that cannot be applied."""
        self.table = {rule.code: rule for rule in (*COMMON, *of_vendors)}
        changed: dict[str, Rule] = {}
        for position, override in enumerate(overrides):
            if mistake := self._mistake(override, changed):
                raise GpunodeError(f"health.rules[{position}]: {mistake}")
            changed[override.code] = _overridden(self[override.code], override)
        self.table |= changed
        self.excusing_events = {rule.excused_by for rule in self.table.values() if rule.excused_by}

    def __getitem__(self, code: str) -> Rule:
        """Any code has a rule. One that nobody knows is counted, and costs nothing."""
        if rule := self.table.get(code):
            return rule
        family = self.table.get(family_of(code))
        return replace(family, code=code) if family else Rule(code, "unknown", Blame.UNKNOWN)

    def _mistake(self, override: RuleOverride, changed: Iterable[str]) -> str | None:
        code = override.code
        is_numbered = code.partition(".")[2].isdecimal() and family_of(code) in self.table
        if code not in self.table and not is_numbered:
            close = difflib.get_close_matches(code, self.table, n=1)
            return f"no rule has the code {code}" + (f"; did you mean {close[0]}?" if close else "")
        if self[code].fixed:
            return f"the rule for {code} cannot be changed"
        if code in changed:
            return f"{code} is there twice"
        if override.action is None and override.withdraw is None:
            return f"give {code} an `action`, or `withdraw`"
        return None


def is_outage_code(code: str) -> bool:
    """Returns whether the code means that the driver, or our part that watches it, has failed."""
    return code.startswith("driver.") or code in (UNWATCHED, WATCHER_CRASHED)


def family_of(code: str) -> str:
    return f"{code.partition('.')[0]}.*"


def _overridden(rule: Rule, override: RuleOverride) -> Rule:
    rule = replace(rule, is_overridden=True)
    if override.action is not None:
        action = Action(override.action)
        rule = replace(rule, action=action, withdrawal=USUAL_WITHDRAWAL[action])
    if override.withdraw is False:
        return replace(rule, withdrawal=Withdrawal.NEVER)
    if override.withdraw and not rule.withdraws:
        usual = USUAL_WITHDRAWAL[rule.action]
        is_mild = usual is Withdrawal.NEVER
        return replace(rule, withdrawal=Withdrawal.WHILE_SEEN if is_mild else usual)
    return rule
