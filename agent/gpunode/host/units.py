"""systemd's units, through systemctl."""

from gpunode.host import programs
from gpunode.util.root import Root


def has_systemd(root: Root) -> bool:
    """False in a chroot or container, as when an image is baked."""
    return root.exists("/run/systemd/system")


def properties(root: Root, unit: str, *names: str) -> dict[str, str]:
    """What systemd says of a unit. Empty if there is no such unit, or no systemd to ask."""
    if not has_systemd(root):
        return {}
    wanted = ",".join(("LoadState", *names))
    shown = programs.run(root, "systemctl", "show", f"--property={wanted}", "--", unit).stdout
    values = dict(line.partition("=")[::2] for line in shown.splitlines())
    return values if values.get("LoadState") == "loaded" else {}


def is_active(root: Root, unit: str) -> bool:
    return properties(root, unit, "ActiveState").get("ActiveState") == "active"
