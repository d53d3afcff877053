"""containerd's main file and its imports, in the order in which it loads them."""

import fnmatch
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpunode.runtime import tomltext
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.runtime.trees import Key, Tree
from gpunode.util.root import Root

MAX_FILES = 200
CRI_PLUGIN = "io.containerd.grpc.v1.cri"
CRI_NAMES = ("cri", CRI_PLUGIN, "io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images")


def cri_table(config_version: int) -> Key:
    """The file's version picks the table, not the program's. A wrong one is silently ignored."""
    return ("plugins", CRI_NAMES[min(max(config_version, 1), 3) - 1])


@dataclass(frozen=True)
class ConfigFile:
    path: str
    text: str | None
    # The files that its `imports` come to.
    imports: tuple[str, ...] = ()

    @cached_property
    def tree(self) -> Tree:
        """Empty if it is not TOML to us. containerd may be more lenient, so it has the say."""
        try:
            return tomltext.parse(self.text or "")
        except tomltext.TomlError:
            return {}

    @property
    def version(self) -> int:
        """0 if it does not say."""
        version = self.tree.get("version")
        return version if isinstance(version, int) else 0

    def strings(self, name: str) -> list[str]:
        value = self.tree.get(name)
        return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def load_files(
    root: Root, main: str, globs_from_file: bool, instead: Mapping[str, str | None]
) -> list[ConfigFile]:
    """The files as they would be with the texts in `instead`, where None is an absent file."""
    files: dict[str, ConfigFile] = {}
    waiting = [main]
    while waiting:
        path = waiting.pop(0)
        if path in files:
            continue
        if len(files) == MAX_FILES:
            raise ConfigError(f"{main} imports more than the limit of {MAX_FILES} files")
        file = ConfigFile(path, instead[path] if path in instead else read_config(root, path))
        if file.text is None and path != main:
            # `config dump` of 2.x passes over this, and the daemon then fails to start.
            raise ConfigError(f"{main} imports {path}, which does not exist")
        imports = tuple(_imports(root, file, globs_from_file, instead))
        files[path] = ConfigFile(path, file.text, imports) if imports else file
        waiting += imports
    return list(files.values())


def copy_files(files: list[ConfigFile], directory: Path) -> dict[str, Path]:
    """Copies that import one another, so that containerd can judge them away from the host's."""
    copies = {file.path: directory / f"{number}.toml" for number, file in enumerate(files)}
    for file in files:
        text = file.text or ""
        if file.strings("imports"):
            text = tomltext.assign(text, ("imports",), [str(copies[each]) for each in file.imports])
        copies[file.path].write_bytes(text.encode(errors="surrogateescape"))
    return copies


def _imports(
    root: Root, file: ConfigFile, globs_from_file: bool, instead: Mapping[str, str | None]
) -> Iterator[str]:
    for entry in file.strings("imports"):
        if "\0" in entry:
            raise ConfigError(f"{file.path} imports a name with a NUL in it")
        # Older releases start a relative pattern at the daemon's working directory.
        start = posixpath.dirname(file.path) if globs_from_file or "*" not in entry else "/"
        path = posixpath.normpath(posixpath.join(start, entry))
        yield from _matches(root, path, instead) if "*" in entry else [path]


def _matches(root: Root, pattern: str, instead: Mapping[str, str | None]) -> list[str]:
    """As Go's filepath.Glob, to which a leading dot is nothing special."""
    directory, last = posixpath.split(pattern)
    if not last:
        return ["/"]
    found = []
    for parent in _matches(root, directory, instead):
        planned = (path for path in instead if path.startswith(posixpath.join(parent, "")))
        names = {posixpath.relpath(path, parent).split("/")[0] for path in planned}
        names.update(_names(root, parent))
        matching = fnmatch.filter(sorted(names), last.replace("[^", "[!"))
        found += [posixpath.join(parent, name) for name in matching]
    return [path for path in found if instead.get(path, "") is not None]


def _names(root: Root, directory: str) -> list[str]:
    """Raises for a directory that we may not read: the daemon may, and find files there."""
    try:
        return [entry.name for entry in root.path(directory).iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
