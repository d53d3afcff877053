"""Loads kernel modules, and inspects those that are loaded or on disk."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from gpunode.host import dropins, programs
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

LOAD_TIMEOUT = 100


def is_loaded(root: Root, module: str) -> bool:
    return root.exists(f"/sys/module/{module.replace('-', '_')}")


def fingerprint(root: Root) -> object:
    """Returns a value that changes when a module is installed, or a driver is loaded or unloaded.

    Only drivers that register devices in /proc/devices are noticed.
    """
    index = root.path(f"/lib/modules/{os.uname().release}/modules.dep")
    return root.read("/proc/devices"), index.stat().st_mtime_ns if index.exists() else None


def load(root: Root, module: str) -> None:
    try:
        programs.run(root, "modprobe", module, timeout=LOAD_TIMEOUT)
    except programs.ProgramError as error:
        raise GpunodeError(f"cannot load {module}: {error}") from None


SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


@dataclass(frozen=True)
class ModuleFile:
    """What `modinfo` says of a module's file. `built_for` is a kernel release."""

    path: str
    version: str | None
    licence: str | None
    built_for: str | None
    signer: str | None


def find_file(root: Root, release: str, pattern: str) -> str | None:
    """Returns the file that modprobe would load for the first module name to match `pattern`."""
    directory = f"/lib/modules/{release}"
    listed = (line.partition(":")[0] for line in _lines(root, f"{directory}/modules.dep"))
    matching = sorted((path for path in listed if re.fullmatch(pattern, _name(path))), key=_name)
    return next(
        filter(root.exists, (str(PurePosixPath(directory, path)) for path in matching)), None
    )


def is_built_in(root: Root, release: str, name: str) -> bool:
    return _name(name) in map(_name, _lines(root, f"/lib/modules/{release}/modules.builtin"))


def describe_file(root: Root, path: str, timeout: float) -> ModuleFile:
    output = programs.run(root, "modinfo", root.path(path), timeout=timeout).stdout
    fields = dict(re.findall(r"^(\w+):[ \t]*(\S.*)$", output, re.M))
    return ModuleFile(
        path=path,
        version=fields.get("version"),
        licence=fields.get("license"),
        built_for=fields.get("vermagic", "").partition(" ")[0] or None,
        signer=fields.get("signer"),
    )


def has_headers(root: Root, release: str) -> bool:
    return root.exists(f"{root.resolve(f'/lib/modules/{release}/build')}/Makefile")


def dkms_sources(root: Root, prefix: str) -> list[str]:
    """Returns the DKMS source directories in /usr/src whose names start with `prefix`."""
    names = root.names("/usr/src") or ()
    return [
        name
        for name in names
        if name.startswith(prefix) and root.exists(f"/usr/src/{name}/dkms.conf")
    ]


def blacklisting_file(root: Root, name: str) -> str | None:
    """Returns what keeps a module from loading automatically: a file or the command line."""
    if re.search(rf"blacklist=(\S*,)?{name}\b|\b{name}\.modeset=0", _command_line(root)):
        return "the kernel's command line"
    return _modprobe_file(root, rf"blacklist\s+{name}") or disabling_file(root, name)


def disabling_file(root: Root, name: str) -> str | None:
    """Returns what keeps a module from loading even on request: a file or the command line."""
    if re.search(rf"\bmodule_blacklist=(\S*,)?{name}(,|\s|$)", _command_line(root)):
        return "the kernel's command line"
    return _modprobe_file(root, rf"alias\s+{name}\s+off|install\s+{name}\s+\S*/(false|true)")


def requires_signatures(root: Root) -> bool:
    """Whether the running kernel loads only signed modules."""
    if root.read("/sys/module/module/parameters/sig_enforce") == "Y":
        return True
    # Secure Boot enforces signatures through lockdown, which shim can be told to leave off.
    if lockdown := root.read("/sys/kernel/security/lockdown"):
        return "[none]" not in lockdown
    return (root.read(SECURE_BOOT) or "").endswith("\x01")


def is_distrusted(root: Root, signer: str) -> bool:
    """Whether the kernel is known to lack this signer's certificate. Only root can see them."""
    certificates = [line for line in _lines(root, "/proc/keys") if " asymmetri" in line]
    return bool(certificates) and not any(signer in line for line in certificates)


def _modprobe_file(root: Root, rule: str) -> str | None:
    pattern = re.compile(rf"^\s*({rule})\s*(#.*)?$", re.M)
    files = dropins.files(root, "modprobe.d")
    return next((file for file in files if pattern.search(dropins.text_of(root, file))), None)


def _command_line(root: Root) -> str:
    return root.read("/proc/cmdline") or ""


def _lines(root: Root, path: str) -> list[str]:
    return (root.read(path) or "").splitlines()


def _name(path: str) -> str:
    return path.rpartition("/")[2].partition(".ko")[0].replace("-", "_")
