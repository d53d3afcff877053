"""Writes settings into the file where containerd will heed them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpunode.runtime import tomltext
from gpunode.runtime.containerd.effective import HANDLERS, Containerd, Effective
from gpunode.runtime.containerd.files import CRI_NAMES, ConfigFile, cri_table
from gpunode.runtime.containerd.proof import prove_confined, prove_settings, prove_startable
from gpunode.runtime.containerd.settings import Settings, missing_settings, written_out
from gpunode.runtime.plan import DesiredConfig
from gpunode.runtime.textfiles import ConfigError
from gpunode.runtime.trees import Key, lookup

Texts = dict[str, str]


@dataclass(frozen=True)
class Edit:
    """A proven change: `texts` bring about `settings`, enable CRI, and do nothing else."""

    before: Effective
    settings: Settings
    texts: Texts


def proven_edit(containerd: Containerd, wishes: DesiredConfig) -> Edit:
    found = containerd.effective()
    if found.release < (2,) and (newest := max(file.version for file in found.files)) > 2:
        raise ConfigError(
            f"{containerd.main_file} is of version {newest}, which containerd {found.version} "
            "does not understand: it runs with default CRI settings instead"
        )

    texts = _with_cri_enabled(found.files)
    before = containerd.effective(texts) if texts else found
    prove_confined(found, before, ())
    if not before.cri_enabled:
        raise ConfigError(f"{containerd.main_file} disables CRI, and is not valid TOML")

    settings = missing_settings(before, wishes)
    if settings:
        texts |= _first_that_holds(containerd, before, settings, texts)
    elif texts:
        prove_startable(before)
    return Edit(before, settings, texts)


def _with_cri_enabled(files: list[ConfigFile]) -> Texts:
    """Docker's package disables CRI. The lists of all files add up, so each has to be mended."""
    texts: Texts = {}
    for file in files:
        disabled = file.strings("disabled_plugins")
        if set(disabled) & set(CRI_NAMES):
            others = [name for name in disabled if name not in CRI_NAMES]
            _assign(texts, file, ("disabled_plugins",), others)
    return texts


def _first_that_holds(
    containerd: Containerd, before: Effective, settings: Settings, earlier: Texts
) -> Texts:
    refusals = []
    for texts in _candidates(before, settings):
        try:
            after = containerd.effective(earlier | texts)
            prove_settings(before, after, settings)
            prove_startable(after)
        except ConfigError as refusal:
            refusals.append(refusal)
        else:
            return texts
    raise refusals[0]


def _candidates(config: Effective, settings: Settings) -> Iterator[Texts]:
    main, *imports = config.files
    if not imports and _means_the_same_in_any_version(main):
        # Version 1 is deprecated, and 2.1 drops its CRI settings without a word.
        version = 3 if config.release >= (2,) else 2
        texts: Texts = {}
        _assign(texts, main, ("version",), version)
        yield _written(config, settings, main, cri_table(version), texts)
    elif config.release < (2,):
        # The last version that is stated counts for all, and the last CRI table replaces the rest.
        stated = [file.version for file in config.files if file.version]
        table = cri_table(stated[-1] if stated else 1)
        holders = [file for file in config.files if lookup(file.tree, table) is not None]
        yield _written(config, settings, (holders or [main])[-1], table, {})
    else:
        # How files of different versions merge varies from one 2.x release to the next.
        for home in (main, *filter(_has_cri_table, reversed(imports))):
            for version in (home.version,) if home.version > 1 else (1, 3):
                yield _written(config, settings, home, cri_table(version), {})


def _means_the_same_in_any_version(file: ConfigFile) -> bool:
    bound_to_version = ("version", "plugins", "imports", "disabled_plugins", "required_plugins")
    return not any(file.tree.get(name) for name in bound_to_version)


def _has_cri_table(file: ConfigFile) -> bool:
    return lookup(file.tree, cri_table(file.version)) is not None


def _written(
    config: Effective, settings: Settings, home: ConfigFile, table: Key, texts: Texts
) -> Texts:
    later = config.files[config.files.index(home) + 1 :]
    for key, value in settings.items():
        overriding = [
            (file, cri_table(file.version))
            for file in later
            if lookup(file.tree, (*cri_table(file.version), *key)) is not None
        ]
        file, its_table = overriding[-1] if overriding and config.release >= (2,) else (home, table)
        is_first_handler = key[:-1] == HANDLERS and not lookup(file.tree, (*its_table, *HANDLERS))
        if is_first_handler and config.release < (2,):
            # On 1.x, to declare any handler is to lose the built-in runc.
            for name, handler in config.handlers.items():
                _assign(texts, file, (*its_table, *HANDLERS, name), written_out(handler))
        _assign(texts, file, (*its_table, *key), value)
    return texts


def _assign(texts: Texts, file: ConfigFile, key: Key, value: Any) -> None:
    try:
        texts[file.path] = tomltext.assign(texts.get(file.path, file.text or ""), key, value)
    except tomltext.TomlError as error:
        raise ConfigError(f"{file.path}: {error}") from None
