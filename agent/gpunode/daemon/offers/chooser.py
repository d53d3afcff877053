"""The profile in force. It starts from the last choice, and never waits for the Node."""

import logging
from dataclasses import replace

from gpunode.config.settings import Config
from gpunode.daemon.offers.memory import Memory
from gpunode.model import Problem
from gpunode.pools.profiles import Choice, choose, unknown

log = logging.getLogger(__name__)


class Chooser:
    def __init__(self, config: Config, memory: Memory) -> None:
        self._memory = memory
        self._current = (
            choose(config, memory.value.profile_label)
            or choose(config, "")
            or Choice(None, config.serving)
        )

    def choose(self, config: Config, label: str | None) -> tuple[Choice, Problem | None]:
        """`label` is None while the Node has not been seen."""
        last = self._memory.value.profile_label if config.node.enabled else ""
        label = label if label is not None and config.node.enabled else last
        choice = choose(config, label)
        if choice and label != self._memory.value.profile_label:
            self._memory.set(replace(self._memory.value, profile_label=label))

        # The current one, as the file now has it.
        name = self._current.name
        kept = Choice(
            name, config.profiles.get(name, self._current.serving) if name else config.serving
        )
        self._current = choice or kept
        if self._current.name != name:
            log.info("the profile is now %s", self._current.name or "none")
        return self._current, None if choice else unknown(config, label, kept)
