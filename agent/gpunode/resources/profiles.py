"""Selects the config profile that the Node's label names."""

import logging
from dataclasses import dataclass, replace

from gpunode.config.profile import ConfigProfile
from gpunode.config.settings import Config
from gpunode.model import PROFILE_LABEL, Problem, Severity, problem_ids
from gpunode.resources.store import ResourceStore
from gpunode.util.text import listed, printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActiveProfile:
    """The config profile that applies, with its name."""

    # None for the settings outside any profile.
    name: str | None
    profile: ConfigProfile


def choose(config: Config, label: str) -> ActiveProfile | None:
    """Returns the config profile for this value of the label.

    Returns None if the label names no profile, or if it is empty and no fallback applies.
    """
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


def _unknown_profile(config: Config, label: str, current: ActiveProfile) -> Problem:
    cause = f"is {printable(label)!r}, which is not a config profile" if label else "is not set"
    kept = f"the profile {current.name} stays" if current.name else "no profile is"
    seen = f"the Node's label {PROFILE_LABEL} {cause}, so {kept} active"
    names = listed(config.profiles)
    fix = f"Set the label to one of {names}." if config.profiles else "Remove the label."
    return Problem(problem_ids.PROFILE_UNKNOWN, Severity.WARNING, seen, fix)


class ProfileSelector:
    """Follows the Node's label, and keeps the last valid profile while the label is wrong."""

    def __init__(self, config: Config, store: ResourceStore) -> None:
        self._store = store
        self._current = (
            choose(config, store.value.profile_label)
            or choose(config, "")
            or ActiveProfile(None, config.base_profile)
        )

    def choose(self, config: Config, label: str | None) -> tuple[ActiveProfile, Problem | None]:
        """Returns the active profile, and a problem if the label is wrong.

        `label` is None until the Node has been read. The stored label is used until then.
        """
        last = self._store.value.profile_label if config.node.enabled else ""
        label = label if label is not None and config.node.enabled else last
        choice = choose(config, label)
        if choice and label != self._store.value.profile_label:
            self._store.set(replace(self._store.value, profile_label=label))

        # Without a valid choice, the current profile stays, with its settings from this config.
        name = self._current.name
        kept = ActiveProfile(
            name,
            config.profiles.get(name, self._current.profile) if name else config.base_profile,
        )
        self._current = choice or kept
        if self._current.name != name:
            log.info("the profile is now %s", self._current.name or "none")
        return self._current, None if choice else _unknown_profile(config, label, kept)
