"""Holds a change to what it was meant to do, by containerd's own account before and after."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpunode.runtime.containerd.effective import Effective
from gpunode.runtime.containerd.files import CRI_NAMES
from gpunode.runtime.textfiles import ConfigError
from gpunode.runtime.tomltext import spell
from gpunode.runtime.trees import Key, differences, is_within, with_value, without_zeros
from gpunode.util.text import listed


def prove_settings(before: Effective, after: Effective, settings: Mapping[Key, Any]) -> None:
    """These settings of the CRI table take effect, and nothing else changes."""
    expected = before.tree
    for key, value in settings.items():
        expected = with_value(expected, (*before.table, *key), value)
    prove_confined(before, after, settings)
    if missed := differences(without_zeros(expected), without_zeros(after.tree)):
        raise ConfigError(f"containerd would ignore the new {listed(map(spell, missed), 3)}")


def prove_confined(before: Effective, after: Effective, settings: Iterable[Key]) -> None:
    """Nothing changes but these settings of the CRI table, and whether CRI is enabled."""
    allowed = [(*before.table, *key) for key in settings]
    if before.cri_enabled != after.cri_enabled:
        # A disabled plugin is left out of the dump.
        allowed += [("disabled_plugins",), *(("plugins", name) for name in CRI_NAMES)]
    changed = differences(without_zeros(before.tree), without_zeros(after.tree))
    if stray := [key for key in changed if not any(is_within(key, each) for each in allowed)]:
        raise ConfigError(f"the edit would also change {listed(map(spell, stray), 3)}")


def prove_startable(config: Effective) -> None:
    """`config dump` passes a default handler that does not exist. CRI then fails to start."""
    if config.cri_enabled and config.default_handler not in config.handlers:
        raise ConfigError(
            f"CRI would not start: the default handler {config.default_handler!r} is not defined "
            f"in {config.files[0].path} or its imports"
        )
