"""Keeps nouveau off the GPUs from the next boot on."""

from gpunode.host import boot, programs
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

BLACKLIST_FILE = "/etc/modprobe.d/gpunode-nouveau.conf"
BLACKLIST = "blacklist nouveau\noptions nouveau modeset=0\n"
REBUILD_TIMEOUT = 900


def kernels_to_rebuild(root: Root, blacklist_changes: bool) -> list[str]:
    """Of the running and the next kernel, those whose initramfs is older than the blacklist.

    Going by the files' times means that a rebuild that failed or was cut short is made up for.
    """
    upcoming = boot.next_kernel(root)
    releases = {boot.running_kernel(root), *([upcoming.release] if upcoming else [])}
    return [
        release
        for release in sorted(releases)
        if root.exists(_image(release))
        and (blacklist_changes or _written(root, _image(release)) < _written(root, BLACKLIST_FILE))
    ]


def rebuild_initramfs(root: Root, release: str) -> None:
    command = ["update-initramfs", "-u", "-k", release]
    if not programs.find(root, "update-initramfs") and programs.find(root, "dracut"):
        command = ["dracut", "--force", str(root.path(_image(release))), release]
    try:
        programs.run(root, *command, timeout=REBUILD_TIMEOUT)
    except programs.ProgramError as error:
        raise GpunodeError(
            f"the driver is installed, but {_image(release)} was not rebuilt: {error}. "
            "Mend that and run this again before a reboot."
        ) from None


def _image(release: str) -> str:
    return f"/boot/initrd.img-{release}"


def _written(root: Root, path: str) -> int:
    return root.path(path).stat().st_mtime_ns
