"""Queries systemd's units through systemctl, and tells what a daemon-reload would break."""

from gpunode.host import programs
from gpunode.util.root import Root


def has_systemd(root: Root) -> bool:
    """Whether systemd is running. It is not in a chroot or container, as when an image is built."""
    return root.exists("/run/systemd/system")


def properties(root: Root, unit: str, *names: str) -> dict[str, str]:
    """Returns these properties of a unit. Empty if the unit does not exist or systemd is off."""
    if not has_systemd(root):
        return {}
    wanted = ",".join(("LoadState", *names))
    output = programs.run(root, "systemctl", "show", f"--property={wanted}", "--", unit).stdout
    values = dict(line.partition("=")[::2] for line in output.splitlines())
    return values if values.get("LoadState") == "loaded" else {}


def is_active(root: Root, unit: str) -> bool:
    return properties(root, unit, "ActiveState").get("ActiveState") == "active"
