"""Decides which settings of the CRI table have to change."""

from typing import Any

from gpunode.runtime.containerd.effective import (
    DEFAULT_HANDLER,
    ENABLE_CDI,
    HANDLERS,
    RUNC_SHIMS,
    Effective,
)
from gpunode.runtime.plan import DesiredConfig
from gpunode.runtime.textfiles import ConfigError
from gpunode.runtime.trees import Key, Tree, lookup, with_value, without_zeros

Settings = dict[Key, Any]


def missing_settings(config: Effective, wishes: DesiredConfig) -> Settings:
    settings: Settings = {}
    if config.release >= (1, 7) and not config.cdi_enabled:
        settings[ENABLE_CDI] = True
    if (handler := wishes.handler) is None:
        return settings

    if wishes.set_default and config.default_handler != handler.name:
        settings[DEFAULT_HANDLER] = handler.name
    key = (*HANDLERS, handler.name)
    present = config.handlers.get(handler.name)
    is_ours = wishes.our_copy and without_zeros(wishes.our_copy) == without_zeros(present or {})
    if present is None or is_ours:
        model = _model(config, handler.name, wishes.former_default)
        if model is not None:
            copy = with_value(written_out(model), ("options", "BinaryName"), handler.program)
            if without_zeros(copy) != without_zeros(present or {}):
                settings[key] = copy
        elif present is None:
            raise ConfigError(
                f"the {handler.name} handler is made as a copy of the default one, and neither "
                f"{config.default_handler!r} nor 'runc' is a handler of type {RUNC_SHIMS[0]}"
            )
    return settings


def written_out(handler: Tree) -> Tree:
    """A handler from a dump, as a person would write it."""
    # Spelt out even when false: it is the line that people look for, and change with sed.
    cgroup = ("options", "SystemdCgroup")
    return with_value(without_zeros(handler), cgroup, bool(lookup(handler, cgroup)))


def _model(config: Effective, ours: str, former_default: str | None) -> Tree | None:
    """A new handler inherits nothing, and a sandbox such as Kata cannot run a runc wrapper."""
    for name in (config.default_handler, former_default, "runc"):
        handler = config.handlers.get(name or "", {})
        if name != ours and handler.get("runtime_type") in RUNC_SHIMS:
            return handler
    return None
