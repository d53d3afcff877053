"""Loads containerd's main file and its imports, in the order in which containerd does."""

import fnmatch
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpunode.runtime import toml_edit
from gpunode.runtime.toml_read import ConfigError, Key, TomlError, Tree, parse, read_config
from gpunode.util.root import Root

MAX_FILES = 200
CRI_PLUGIN = "io.containerd.grpc.v1.cri"
CRI_NAMES = ("cri", CRI_PLUGIN, "io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images")


def cri_table(config_version: int) -> Key:
    """Returns the key of the CRI table in this version of the file format.

    The file's version decides, not the program's. containerd silently ignores the wrong table.
    """
    return ("plugins", CRI_NAMES[min(max(config_version, 1), 3) - 1])


@dataclass(frozen=True)
class ConfigFile:
    """One of containerd's files. `text` is None if it is absent."""

    path: str
    text: str | None
    # The paths that its `imports` resolve to.
    imports: tuple[str, ...] = ()

    @cached_property
    def tree(self) -> Tree:
        """The parsed file, or an empty tree if it cannot be parsed.

        containerd's parser may be more lenient than ours, so reporting an error is left to it.
        """
        try:
            return parse(self.text or "")
        except TomlError:
            return {}

    @property
    def version(self) -> int:
        """The version of the file's format, or 0 if it states none."""
        version = self.tree.get("version")
        return version if isinstance(version, int) else 0

    def strings(self, name: str) -> list[str]:
        """Returns the strings in a top-level list."""
        value = self.tree.get(name)
        return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def load_files(
    root: Root, main: str, globs_from_file: bool, substitutes: Mapping[str, str | None]
) -> list[ConfigFile]:
    """Returns the files, with the texts in `substitutes` (None if absent) in place of the host's.

    `globs_from_file` says whether a relative pattern starts at the importing file's directory.
    """
    files: dict[str, ConfigFile] = {}
    waiting = [main]
    while waiting:
        path = waiting.pop(0)
        if path in files:
            continue
        if len(files) == MAX_FILES:
            raise ConfigError(f"{main} imports more than the limit of {MAX_FILES} files")
        file = ConfigFile(
            path, substitutes[path] if path in substitutes else read_config(root, path)
        )
        if file.text is None and path != main:
            # `config dump` in 2.x ignores a missing import, but the daemon then fails to start.
            raise ConfigError(f"{main} imports {path}, which does not exist")
        imports = tuple(_imports(root, file, globs_from_file, substitutes))
        files[path] = ConfigFile(path, file.text, imports) if imports else file
        waiting += imports
    return list(files.values())


def copy_files(files: list[ConfigFile], directory: Path) -> dict[str, Path]:
    """Writes copies that import one another, so that containerd can load them in `directory`."""
    copies = {file.path: directory / f"{number}.toml" for number, file in enumerate(files)}
    for file in files:
        text = file.text or ""
        if file.strings("imports"):
            text = toml_edit.assign(
                text, ("imports",), [str(copies[path]) for path in file.imports]
            )
        copies[file.path].write_bytes(text.encode(errors="surrogateescape"))
    return copies


def _imports(
    root: Root, file: ConfigFile, globs_from_file: bool, substitutes: Mapping[str, str | None]
) -> Iterator[str]:
    for entry in file.strings("imports"):
        if "\0" in entry:
            raise ConfigError(f"{file.path} imports a name with a NUL in it")
        # Older releases start a relative pattern at the daemon's working directory.
        start = posixpath.dirname(file.path) if globs_from_file or "*" not in entry else "/"
        path = posixpath.normpath(posixpath.join(start, entry))
        yield from _matches(root, path, substitutes) if "*" in entry else [path]


def _matches(root: Root, pattern: str, substitutes: Mapping[str, str | None]) -> list[str]:
    """Expands a pattern like Go's filepath.Glob, in which `*` also matches a leading dot."""
    directory, last = posixpath.split(pattern)
    if not last:
        return ["/"]
    found = []
    for parent in _matches(root, directory, substitutes):
        planned = (path for path in substitutes if path.startswith(posixpath.join(parent, "")))
        names = {posixpath.relpath(path, parent).split("/")[0] for path in planned}
        names.update(_names(root, parent))
        matching = fnmatch.filter(sorted(names), last.replace("[^", "[!"))
        found += [posixpath.join(parent, name) for name in matching]
    return [path for path in found if substitutes.get(path, "") is not None]


def _names(root: Root, directory: str) -> list[str]:
    """Lists a directory. Raises if we may not read it, since the daemon may find files there."""
    try:
        return [entry.name for entry in root.path(directory).iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
