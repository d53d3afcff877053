"""Tells gpunode's settings from other people's, by comparing a file before and after our write."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpunode.host.originals import Original, Originals
from gpunode.runtime.containerd.files import CRI_PLUGIN
from gpunode.runtime.discovery import OVERRIDES_FILE
from gpunode.runtime.toml_edit import assign
from gpunode.runtime.toml_read import Key, Tree, lookup, parse, table_at

OWNER = "runtime"
VERSION = ("version",)
# The key that names the default handler in containerd and in CRI-O.
DEFAULT_HANDLER_KEYS = ("default_runtime_name", "default_runtime")


@dataclass(frozen=True)
class ChangedSetting:
    """A value that gpunode changed.

    A whole handler counts as one, since a part of it is useless.
    """

    key: Key
    old: Any
    new: Any

    @property
    def handler(self) -> str | None:
        """The handler's name, if this setting is a handler."""
        return self.key[-1] if self.key[-2:-1] == ("runtimes",) else None

    @property
    def is_default_handler(self) -> bool:
        return self.key[-1] in DEFAULT_HANDLER_KEYS

    def is_in(self, tree: Tree) -> bool:
        """Whether the tree still has the value that gpunode wrote."""
        return bool(lookup(tree, self.key) == self.new)


def config_records(originals: Originals) -> dict[str, Original]:
    """Returns the saved originals of the runtime's own files, by path."""
    return {path: record for path, record in originals.files.items() if path != OVERRIDES_FILE}


def all_our_settings(originals: Originals) -> list[ChangedSetting]:
    return [
        setting for record in config_records(originals).values() for setting in our_settings(record)
    ]


def our_settings(original: Original) -> list[ChangedSetting]:
    return list(_changed(parse(original.before or ""), parse(original.written), ()))


def without_our_settings(original: Original, text: str | None) -> str | None:
    """Returns a file's text with our settings undone, or None if the file should be removed.

    Whatever others have changed since is kept, and so is anything of ours that they rely on.
    """
    if text is None or text == original.before:
        return text
    if text == original.written:
        return original.before

    before, current = parse(original.before or ""), parse(text)
    ours = [setting for setting in our_settings(original) if setting.is_in(current)]
    for setting in ours:
        if not setting.handler and setting.key != VERSION:
            text = _restore(text, setting, before)
    # Handlers are removed in reverse order, since runc can go only after the others have.
    for setting in reversed(ours):
        if setting.handler and not _is_needed(setting, parse(text)):
            text = _restore(text, setting, before)
    if any(setting.key == VERSION for setting in ours):
        text = _restore_version(text)
    return None if original.before is None and not text.strip() else text


def _changed(old: Any, new: Any, key: Key) -> Iterator[ChangedSetting]:
    setting = ChangedSetting(key, old, new)
    if isinstance(new, dict) and not setting.handler:
        for name, value in new.items():
            yield from _changed(lookup(old, (name,)), value, (*key, name))
    elif old != new:
        yield setting


def _restore(text: str, setting: ChangedSetting, before: Tree) -> str:
    text = assign(text, setting.key, setting.old)
    # Empty tables are removed too: to containerd 1.x, an empty `runtimes` means no runc.
    for length in range(len(setting.key) - 1, 0, -1):
        table = setting.key[:length]
        if lookup(parse(text), table) == {} and lookup(before, table) is None:
            text = assign(text, table, None)
    return text


def _is_needed(setting: ChangedSetting, tree: Tree) -> bool:
    """Whether a handler that we added must stay for the rest of the file to work."""
    if setting.handler == "runc":
        # Our runc repeats the built-in one, which is lost once any other handler is declared.
        return len(table_at(tree, setting.key[:-1])) > 1
    parent = table_at(tree, setting.key[:-2])
    return any(parent.get(key) == setting.handler for key in DEFAULT_HANDLER_KEYS)


def _restore_version(text: str) -> str:
    """Removes the `version` that we added, unless others have added settings that depend on it."""
    tree = parse(text)
    if not any(tree.get(name) for name in ("plugins", "imports", "required_plugins")):
        return assign(text, VERSION, None)
    disabled = tree.get("disabled_plugins")
    if not isinstance(disabled, list):
        return text
    # The plugin's short name is valid only in version 1 of the format.
    names = [CRI_PLUGIN if name == "cri" else name for name in disabled]
    return assign(text, ("disabled_plugins",), names)
