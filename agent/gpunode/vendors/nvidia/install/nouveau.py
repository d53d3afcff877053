"""Blacklists nouveau, also in the initramfs, so that it is not loaded at the next boot."""

from gpunode.host import programs
from gpunode.host.kernel_packages import running_and_next_kernels
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

BLACKLIST_FILE = "/etc/modprobe.d/gpunode-nouveau.conf"
BLACKLIST = "blacklist nouveau\noptions nouveau modeset=0\n"
REBUILD_TIMEOUT = 900


def kernels_to_rebuild(root: Root, blacklist_changes: bool) -> list[str]:
    """Returns those of the running and the next kernel whose initramfs predates the blacklist.

    The files' modification times are compared, so that the next run repeats a rebuild that failed
    or was interrupted.
    """
    return [
        release
        for release in running_and_next_kernels(root)
        if root.exists(_initramfs(release))
        and (blacklist_changes or _mtime(root, _initramfs(release)) < _mtime(root, BLACKLIST_FILE))
    ]


def rebuild_initramfs(root: Root, release: str) -> None:
    """Rebuilds a kernel's initramfs with update-initramfs, or with dracut on a host without it."""
    command = ["update-initramfs", "-u", "-k", release]
    if not programs.find(root, "update-initramfs") and programs.find(root, "dracut"):
        command = ["dracut", "--force", str(root.path(_initramfs(release))), release]
    try:
        programs.run(root, *command, timeout=REBUILD_TIMEOUT)
    except programs.ProgramError as error:
        raise GpunodeError(
            f"the driver is installed, but {_initramfs(release)} was not rebuilt: {error}. "
            "Fix that and run this command again before you reboot."
        ) from None


def _initramfs(release: str) -> str:
    return f"/boot/initrd.img-{release}"


def _mtime(root: Root, path: str) -> int:
    return root.path(path).stat().st_mtime_ns
