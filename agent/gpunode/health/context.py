"""What a judgement depends on, besides the ledger and the observation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpunode.config.settings import HealthConfig
from gpunode.health.ledger import ActiveFault
from gpunode.health.rules import Rules
from gpunode.model import Rule


@dataclass(frozen=True)
class HealthContext:
    rules: Rules
    config: HealthConfig
    # By vendor: the command that resets the GPU whose address is appended.
    reset_commands: Mapping[str, str]
    now: float
    wall_time: float

    def rule_for(self, entry: ActiveFault) -> Rule:
        """Today's rule. A fault that only another release knows stays what it was."""
        rule = self.rules[entry.code]
        if entry.by_override or entry.code in self.rules.table:
            return rule
        return replace(rule, action=entry.action, withdrawal=entry.withdrawal)
