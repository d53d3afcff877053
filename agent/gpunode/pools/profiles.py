"""Which profile a Node's label stands for."""

from dataclasses import dataclass

from gpunode.base.text import listed, printable
from gpunode.config.serving import Serving
from gpunode.config.settings import Config
from gpunode.model import PROFILE_LABEL, Problem, Severity


@dataclass(frozen=True)
class Choice:
    # None: the settings outside any profile.
    name: str | None
    serving: Serving


def choose(config: Config, label: str) -> Choice | None:
    """None if the label names no profile, or is empty and no fallback applies."""
    if label or not config.profiles:
        serving = config.profiles.get(label) if label else config.serving
        return Choice(label or None, serving) if serving else None
    only = next(iter(config.profiles)) if len(config.profiles) == 1 else ""
    names = {"named": "default", "single": only, "empty": None}
    for name in (config.default_profile or "", *map(names.get, config.profile_fallbacks)):
        if name is None:
            return Choice(None, config.serving)
        if name in config.profiles:
            return Choice(name, config.profiles[name])
    return None


def unknown(config: Config, label: str, current: Choice) -> Problem:
    cause = f"is {printable(label)!r}, which is no profile" if label else "is not set"
    kept = f"the profile {current.name} stays" if current.name else "no profile is"
    fix = f"Set it to one of {listed(config.profiles)}." if config.profiles else "Remove it."
    seen = f"the label {PROFILE_LABEL} {cause}, so {kept} in force"
    return Problem("profile.unknown", Severity.WARNING, seen, fix)
