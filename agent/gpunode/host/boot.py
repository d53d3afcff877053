"""Tells which kernel is running, and which one the next boot will start."""

import itertools
import os
import re
import shlex
from dataclasses import dataclass, field

from gpunode.util.root import Root
from gpunode.util.text import version_key

GRUB = "/boot/grub"
BOOT_ID = "/proc/sys/kernel/random/boot_id"


@dataclass(frozen=True)
class NextKernel:
    """The kernel that the next boot will start."""

    release: str
    # How this was determined, in a few words for the user.
    reason: str


@dataclass
class _MenuEntry:
    """An entry or submenu of GRUB's menu. `names` holds its title and its id."""

    names: list[str]
    release: str | None = None
    children: list["_MenuEntry"] = field(default_factory=list)


def boot_id(root: Root) -> str | None:
    return root.read(BOOT_ID) or None


def running_kernel(root: Root) -> str:
    return root.read("/proc/sys/kernel/osrelease") or os.uname().release


def next_kernel(root: Root) -> NextKernel | None:
    """Returns the kernel of the next boot. None if /boot has none, as after a network boot."""
    if chosen := _grub_choice(root):
        return chosen
    names = root.names("/boot") or ()
    releases = [name.removeprefix("vmlinuz-") for name in names if name.startswith("vmlinuz-")]
    if not releases:
        return None
    return NextKernel(max(releases, key=version_key), "the newest in /boot")


def _grub_choice(root: Root) -> NextKernel | None:
    script = root.read(f"{GRUB}/grub.cfg") or ""
    saved = dict(re.findall(r"^(\w+)=(.*)$", root.read(f"{GRUB}/grubenv") or "", re.M))
    defaults = re.findall(r"""^\s*set default=["']?(.*?)["']?\s*$""", script, re.M)
    default = next((value for value in reversed(defaults) if "next_entry" not in value), "0")
    if saved.get("next_entry"):
        choice, reason = saved["next_entry"], "chosen with grub-reboot"
    else:
        choice = saved.get("saved_entry", "0") if "saved_entry" in default else default
        reason = "GRUB's default"
    menu = _parse_menu(script)
    # GRUB boots the first entry if the choice matches none.
    entry = _follow(menu, choice) or _follow(menu, "0")
    return NextKernel(entry.release, reason) if entry and entry.release else None


def _follow(menu: _MenuEntry, choice: str) -> _MenuEntry | None:
    """Returns the entry for a choice such as `1>2`. Each step is a position, a title or an id."""
    for step in choice.split(">"):
        matches = (
            child
            for position, child in enumerate(menu.children)
            if step == str(position) or step in child.names
        )
        if (match := next(matches, None)) is None:
            return None
        menu = match
    return _follow(menu, "0") or menu


def _parse_menu(script: str) -> _MenuEntry:
    open_blocks = [_MenuEntry([])]
    for line in map(str.strip, script.splitlines()):
        if line.endswith("{") and not line.startswith("#"):
            block = _MenuEntry(_names_of(line))
            if line.startswith(("menuentry", "submenu")):
                open_blocks[-1].children.append(block)
            open_blocks.append(block)
        elif line == "}" and len(open_blocks) > 1:
            open_blocks.pop()
        elif kernel := re.match(r"linux\w*\s+\S*vmlinuz-(\S+)", line):
            open_blocks[-1].release = kernel[1].removesuffix(".efi.signed")
    return open_blocks[0]


def _names_of(heading: str) -> list[str]:
    try:
        words = shlex.split(heading)
    except ValueError:
        return []
    pairs = itertools.pairwise(words)
    return words[1:2] + [value for key, value in pairs if key in ("--id", "$menuentry_id_option")]
