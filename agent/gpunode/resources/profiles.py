"""Which profile a Node's label stands for."""

import logging
from dataclasses import dataclass, replace

from gpunode.config.profile import Profile
from gpunode.config.settings import Config
from gpunode.model import PROFILE_LABEL, Problem, Severity, problem_ids
from gpunode.resources.store import ResourceStore
from gpunode.util.text import listed, printable


@dataclass(frozen=True)
class ActiveProfile:
    # None: the settings outside any profile.
    name: str | None
    profile: Profile


def choose(config: Config, label: str) -> ActiveProfile | None:
    """None if the label names no profile, or is empty and no fallback applies."""
    if label or not config.profiles:
        profile = config.profiles.get(label) if label else config.base_profile
        return ActiveProfile(label or None, profile) if profile else None
    only = next(iter(config.profiles)) if len(config.profiles) == 1 else ""
    names = {"named": "default", "single": only, "empty": None}
    for name in (config.default_profile or "", *map(names.get, config.profile_fallbacks)):
        if name is None:
            return ActiveProfile(None, config.base_profile)
        if name in config.profiles:
            return ActiveProfile(name, config.profiles[name])
    return None


def unknown(config: Config, label: str, current: ActiveProfile) -> Problem:
    cause = f"is {printable(label)!r}, which is no profile" if label else "is not set"
    kept = f"the profile {current.name} stays" if current.name else "no profile is"
    fix = f"Set it to one of {listed(config.profiles)}." if config.profiles else "Remove it."
    seen = f"the label {PROFILE_LABEL} {cause}, so {kept} in force"
    return Problem(problem_ids.PROFILE_UNKNOWN, Severity.WARNING, seen, fix)


log = logging.getLogger(__name__)


class ProfileSelector:
    def __init__(self, config: Config, memory: ResourceStore) -> None:
        self._memory = memory
        self._current = (
            choose(config, memory.value.profile_label)
            or choose(config, "")
            or ActiveProfile(None, config.base_profile)
        )

    def choose(self, config: Config, label: str | None) -> tuple[ActiveProfile, Problem | None]:
        """`label` is None while the Node has not been seen."""
        last = self._memory.value.profile_label if config.node.enabled else ""
        label = label if label is not None and config.node.enabled else last
        choice = choose(config, label)
        if choice and label != self._memory.value.profile_label:
            self._memory.set(replace(self._memory.value, profile_label=label))

        # The current one, as the file now has it.
        name = self._current.name
        kept = ActiveProfile(
            name,
            config.profiles.get(name, self._current.profile) if name else config.base_profile,
        )
        self._current = choice or kept
        if self._current.name != name:
            log.info("the profile is now %s", self._current.name or "none")
        return self._current, None if choice else unknown(config, label, kept)
