"""Tells our settings from other people's, by comparing a file before and after we wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpunode.host.originals import Original, Originals
from gpunode.runtime.containerd.files import CRI_PLUGIN
from gpunode.runtime.discovery import CHOICE_FILE
from gpunode.runtime.tomltext import assign, parse
from gpunode.runtime.trees import Key, Tree, lookup, table_at

OWNER = "runtime"
VERSION = ("version",)
# containerd's and CRI-O's.
DEFAULT_HANDLER_KEYS = ("default_runtime_name", "default_runtime")


@dataclass(frozen=True)
class Setting:
    """One value that we changed. A handler counts as one, since half of it is of no use."""

    key: Key
    old: Any
    new: Any

    @property
    def handler(self) -> str | None:
        return self.key[-1] if self.key[-2:-1] == ("runtimes",) else None

    @property
    def is_default_handler(self) -> bool:
        return self.key[-1] in DEFAULT_HANDLER_KEYS

    def stands_in(self, tree: Tree) -> bool:
        return bool(lookup(tree, self.key) == self.new)


def config_records(originals: Originals) -> dict[str, Original]:
    return {path: each for path, each in originals.files.items() if path != CHOICE_FILE}


def all_our_settings(originals: Originals) -> list[Setting]:
    return [each for record in config_records(originals).values() for each in our_settings(record)]


def our_settings(original: Original) -> list[Setting]:
    return list(_changed(parse(original.before or ""), parse(original.written), ()))


def without_our_settings(original: Original, text: str | None) -> str | None:
    """The file as it would be had we never written it. What others have changed since is theirs."""
    if text is None or text == original.before:
        return text
    if text == original.written:
        return original.before

    before, now = parse(original.before or ""), parse(text)
    ours = [setting for setting in our_settings(original) if setting.stands_in(now)]
    for setting in ours:
        if not setting.handler and setting.key != VERSION:
            text = _restore(text, setting, before)
    # In the reverse of the order of writing, so that runc is the last to be considered.
    for setting in reversed(ours):
        if setting.handler and not _is_needed(setting, parse(text)):
            text = _restore(text, setting, before)
    if any(setting.key == VERSION for setting in ours):
        text = _restore_version(text)
    return None if original.before is None and not text.strip() else text


def _changed(old: Any, new: Any, key: Key) -> Iterator[Setting]:
    setting = Setting(key, old, new)
    if isinstance(new, dict) and not setting.handler:
        for name, value in new.items():
            yield from _changed(lookup(old, (name,)), value, (*key, name))
    elif old != new:
        yield setting


def _restore(text: str, setting: Setting, before: Tree) -> str:
    text = assign(text, setting.key, setting.old)
    # An empty table is not harmless: to containerd 1.x, an empty `runtimes` means no runc.
    for length in range(len(setting.key) - 1, 0, -1):
        table = setting.key[:length]
        if lookup(parse(text), table) == {} and lookup(before, table) is None:
            text = assign(text, table, None)
    return text


def _is_needed(setting: Setting, tree: Tree) -> bool:
    if setting.handler == "runc":
        # It only spells out the built-in one, which any other handler would displace.
        return len(table_at(tree, setting.key[:-1])) > 1
    beside = table_at(tree, setting.key[:-2])
    return any(beside.get(key) == setting.handler for key in DEFAULT_HANDLER_KEYS)


def _restore_version(text: str) -> str:
    """The version that we stated has to stay once others have written to it."""
    tree = parse(text)
    if not any(tree.get(name) for name in ("plugins", "imports", "required_plugins")):
        return assign(text, VERSION, None)
    disabled = tree.get("disabled_plugins")
    if not isinstance(disabled, list):
        return text
    # The short name does not load in any version but the first.
    names = [CRI_PLUGIN if name == "cri" else name for name in disabled]
    return assign(text, ("disabled_plugins",), names)
