"""Verifies an edit by comparing containerd's effective configuration before and after it."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpunode.runtime.containerd.effective import EffectiveConfig
from gpunode.runtime.containerd.files import CRI_NAMES
from gpunode.runtime.toml_read import (
    ConfigError,
    Key,
    differences,
    dotted,
    is_within,
    with_value,
    without_zeros,
)
from gpunode.util.text import listed


def verify_settings(
    before: EffectiveConfig, after: EffectiveConfig, settings: Mapping[Key, Any]
) -> None:
    """Raises unless these settings of the CRI table take effect and nothing else changes."""
    expected = before.tree
    for key, value in settings.items():
        expected = with_value(expected, (*before.table, *key), value)
    verify_no_other_change(before, after, settings)
    if missed := differences(without_zeros(expected), without_zeros(after.tree)):
        raise ConfigError(f"containerd would ignore the new {listed(map(dotted, missed), 3)}")


def verify_no_other_change(
    before: EffectiveConfig, after: EffectiveConfig, settings: Iterable[Key]
) -> None:
    """Raises if anything changes except these CRI settings and whether CRI is enabled."""
    allowed = [(*before.table, *key) for key in settings]
    if before.cri_enabled != after.cri_enabled:
        # A disabled plugin is left out of the dump.
        allowed += [("disabled_plugins",), *(("plugins", name) for name in CRI_NAMES)]
    changed = differences(without_zeros(before.tree), without_zeros(after.tree))
    if unexpected := [
        key for key in changed if not any(is_within(key, table) for table in allowed)
    ]:
        raise ConfigError(f"the edit would also change {listed(map(dotted, unexpected), 3)}")


def verify_startable(config: EffectiveConfig) -> None:
    """Raises if the default handler is undefined. `config dump` accepts that, but CRI does not."""
    if config.cri_enabled and config.default_handler not in config.handlers:
        raise ConfigError(
            f"CRI would not start: the default handler {config.default_handler!r} is not defined "
            f"in {config.files[0].path} or its imports"
        )
