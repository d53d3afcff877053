"""Decides which of containerd's settings must change, and in which file they take effect.

Every edit is verified by comparing containerd's effective configuration before and after it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpunode.runtime import toml_edit
from gpunode.runtime.containerd.effective import (
    DEFAULT_HANDLER,
    ENABLE_CDI,
    HANDLERS,
    RUNC_SHIMS,
    Containerd,
    EffectiveConfig,
)
from gpunode.runtime.containerd.files import CRI_NAMES, ConfigFile, cri_table
from gpunode.runtime.model import DesiredConfig
from gpunode.runtime.toml_read import (
    ConfigError,
    Key,
    Tree,
    differences,
    dotted,
    errors_in,
    is_within,
    lookup,
    with_value,
    without_zeros,
)
from gpunode.util.text import listed

# Values by their key within the CRI table.
Settings = dict[Key, Any]
# The new text of each file, by its path.
Texts = dict[str, str]


@dataclass(frozen=True)
class VerifiedEdit:
    """New file texts that enable CRI, apply `settings`, and are verified to do nothing else."""

    before: EffectiveConfig
    settings: Settings
    texts: Texts


def verified_edit(containerd: Containerd, desired: DesiredConfig) -> VerifiedEdit:
    """Returns the edit that gives containerd the desired configuration. Writes nothing."""
    current = containerd.effective()
    if current.release < (2,) and (newest := max(file.version for file in current.files)) > 2:
        raise ConfigError(
            f"{containerd.main_file} is of version {newest}, which containerd {current.version} "
            "does not understand: it runs with default CRI settings instead"
        )

    texts = _with_cri_enabled(current.files)
    before = containerd.effective(texts) if texts else current
    verify_no_other_change(current, before, ())
    if not before.cri_enabled:
        raise ConfigError(f"{containerd.main_file} disables CRI, and is not valid TOML")

    settings = missing_settings(before, desired)
    if settings:
        texts |= _first_verified(containerd, before, settings, texts)
    elif texts:
        verify_startable(before)
    return VerifiedEdit(before, settings, texts)


def _with_cri_enabled(files: list[ConfigFile]) -> Texts:
    """Returns the texts that remove CRI from `disabled_plugins`, where Docker's package has it.

    containerd adds up the lists of all files, so every file that names CRI must be edited.
    """
    texts: Texts = {}
    for file in files:
        disabled = file.strings("disabled_plugins")
        if set(disabled) & set(CRI_NAMES):
            others = [name for name in disabled if name not in CRI_NAMES]
            _assign(texts, file, ("disabled_plugins",), others)
    return texts


def _first_verified(
    containerd: Containerd, before: EffectiveConfig, settings: Settings, earlier: Texts
) -> Texts:
    """Returns the first candidate edit that passes verification, or raises the first failure."""
    errors = []
    for texts in _candidates(before, settings):
        try:
            after = containerd.effective(earlier | texts)
            verify_settings(before, after, settings)
            verify_startable(after)
        except ConfigError as error:
            errors.append(error)
        else:
            return texts
    raise errors[0]


def _candidates(config: EffectiveConfig, settings: Settings) -> Iterator[Texts]:
    """Yields the ways to write the settings, the preferred one first."""
    main, *imports = config.files
    if not imports and _means_the_same_in_any_version(main):
        # A file with no version is version 1, which is deprecated, and whose CRI settings
        # containerd 2.1 silently drops.
        version = 3 if config.release >= (2,) else 2
        texts: Texts = {}
        _assign(texts, main, ("version",), version)
        yield _with_settings(config, settings, main, cri_table(version), texts)
    elif config.release < (2,):
        # In 1.x, the last version stated applies to all files, and the last CRI table replaces the
        # earlier ones.
        stated = [file.version for file in config.files if file.version]
        table = cri_table(stated[-1] if stated else 1)
        files_with_table = [file for file in config.files if lookup(file.tree, table) is not None]
        yield _with_settings(config, settings, (files_with_table or [main])[-1], table, {})
    else:
        # How files of different versions merge varies from one 2.x release to the next.
        for target in (main, *filter(_has_cri_table, reversed(imports))):
            for version in (target.version,) if target.version > 1 else (1, 3):
                yield _with_settings(config, settings, target, cri_table(version), {})


def _means_the_same_in_any_version(file: ConfigFile) -> bool:
    bound_to_version = ("version", "plugins", "imports", "disabled_plugins", "required_plugins")
    return not any(file.tree.get(name) for name in bound_to_version)


def _has_cri_table(file: ConfigFile) -> bool:
    return lookup(file.tree, cri_table(file.version)) is not None


def _with_settings(
    config: EffectiveConfig, settings: Settings, target: ConfigFile, table: Key, texts: Texts
) -> Texts:
    """Adds the settings to `target`, or to a later file that would override them there."""
    later = config.files[config.files.index(target) + 1 :]
    for key, value in settings.items():
        overriding = [
            (file, cri_table(file.version))
            for file in later
            if lookup(file.tree, (*cri_table(file.version), *key)) is not None
        ]
        file, file_table = (
            overriding[-1] if overriding and config.release >= (2,) else (target, table)
        )
        is_first_handler = key[:-1] == HANDLERS and not lookup(file.tree, (*file_table, *HANDLERS))
        if is_first_handler and config.release < (2,):
            # In 1.x, declaring any handler removes the built-in runc, so that is written too.
            for name, handler in config.handlers.items():
                _assign(texts, file, (*file_table, *HANDLERS, name), as_written(handler))
        _assign(texts, file, (*file_table, *key), value)
    return texts


def _assign(texts: Texts, file: ConfigFile, key: Key, value: Any) -> None:
    with errors_in(file.path):
        texts[file.path] = toml_edit.assign(texts.get(file.path, file.text or ""), key, value)


def missing_settings(config: EffectiveConfig, desired: DesiredConfig) -> Settings:
    """Returns the settings of the CRI table that differ from what is desired."""
    settings: Settings = {}
    if config.release >= (1, 7) and not config.cdi_enabled:
        settings[ENABLE_CDI] = True
    if (handler := desired.handler) is None:
        return settings

    if desired.set_default and config.default_handler != handler.name:
        settings[DEFAULT_HANDLER] = handler.name
    key = (*HANDLERS, handler.name)
    present = config.handlers.get(handler.name)
    is_ours = desired.written_handler and without_zeros(desired.written_handler) == without_zeros(
        present or {}
    )
    if present is None or is_ours:
        source = _handler_to_copy(config, handler.name, desired.former_default)
        if source is not None:
            copy = with_value(as_written(source), ("options", "BinaryName"), handler.program)
            if without_zeros(copy) != without_zeros(present or {}):
                settings[key] = copy
        elif present is None:
            raise ConfigError(
                f"the {handler.name} handler is made as a copy of the default one, and neither "
                f"{config.default_handler!r} nor 'runc' is a handler of type {RUNC_SHIMS[0]}"
            )
    return settings


def as_written(handler: Tree) -> Tree:
    """Returns a handler from `containerd config dump` as a person would write it."""
    # SystemdCgroup is written even when false, since people look for it and change it with sed.
    cgroup = ("options", "SystemdCgroup")
    return with_value(without_zeros(handler), cgroup, bool(lookup(handler, cgroup)))


def _handler_to_copy(config: EffectiveConfig, ours: str, former_default: str | None) -> Tree | None:
    """Returns the handler on which to base ours, or None if none is suitable.

    A new handler inherits no settings, so it starts as a copy. Its source must use a runc shim,
    since a sandbox such as Kata cannot run a wrapper around runc.
    """
    for name in (config.default_handler, former_default, "runc"):
        handler = config.handlers.get(name or "", {})
        if name != ours and handler.get("runtime_type") in RUNC_SHIMS:
            return handler
    return None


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
