"""The inputs of a transition, other than the ledger and the observation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpunode.config.settings import HealthConfig
from gpunode.health.ledger import ActiveFault
from gpunode.health.rules import Rules
from gpunode.model import Rule


@dataclass(frozen=True)
class HealthContext:
    """The rules, the settings and the time with which a transition is evaluated."""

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
