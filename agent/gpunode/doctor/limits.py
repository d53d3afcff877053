"""Checks the kernel's limits and boot modules against what `gpunode kernel configure` set."""

from collections.abc import Iterator

from gpunode.host import dropins, sysctl
from gpunode.host.tuning import boot_modules
from gpunode.host.tuning.plan import MinimumLimits
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed

CONFIGURE = "gpunode kernel configure"
WHY = 'All of root\'s containers share it, and fail with "too many open files" when it runs out.'


def examine_settings(root: Root) -> Iterator[Fact | Problem]:
    """Checks that each limit is high enough, and that no later sysctl file lowers it."""
    defaults = MinimumLimits()
    if instances := sysctl.live(root, sysctl.INOTIFY_INSTANCES):
        watches = sysctl.live(root, sysctl.INOTIFY_WATCHES)
        yield Fact(Stage.LIMITS, f"{instances} inotify instances, {watches} watches")
    for key in defaults.inotify | defaults.descriptors:
        settings = sysctl.at_boot(root, key)
        ours = next((setting for setting in settings if dropins.is_ours(setting.file)), None)
        floor, live = ours.value if ours else defaults.inotify.get(key, 0), sysctl.live(root, key)
        if live is not None and live < floor:
            seen = f"{key} is {live}, below {floor}"
            yield Problem(problem_ids.LIMITS_LOW, Severity.WARNING, seen, CONFIGURE, why=WHY)
        if ours:
            yield from _overrides(root, key, ours, settings[-1])


def examine_boot_modules(root: Root) -> Iterator[Problem]:
    """Yields a warning if a module that gpunode lists for boot is not loaded."""
    wanted = dropins.text_of(root, boot_modules.FILE).split()
    usual = [name for name in boot_modules.DEFAULT_MODULES if name in wanted]
    if unloaded := [name for name in usual if not boot_modules.is_active(root, name)]:
        yield Problem(
            problem_ids.KERNEL_MODULES_UNLOADED,
            Severity.WARNING,
            seen=(
                f"neither loaded nor built in, though {boot_modules.FILE} asks: {listed(unloaded)}"
            ),
            fix=CONFIGURE,
            why="Pod networks, images and the GPU's driver may depend on them.",
        )


def _overrides(
    root: Root, key: str, ours: sysctl.Setting, last: sysctl.Setting
) -> Iterator[Problem]:
    """Yields a warning for the first setting that is applied after ours and is lower."""
    legacy = sysctl.in_file(root, sysctl.LEGACY_FILE, key)
    for later in [setting for setting in (last, *legacy) if setting.value < ours.value][:1]:
        is_at_boot = later is last
        occasion = "boot" if is_at_boot else "`sysctl --system`"
        yield Problem(
            problem_ids.LIMITS_OVERRIDDEN,
            Severity.WARNING,
            seen=(
                f"{later.file} sets {key} to {later.value}, after {ours.file} has set {ours.value}"
            ),
            fix=CONFIGURE if is_at_boot else f"sed -i '/{key}/d' {later.file}",
            why=f"The lower value wins at the next {occasion}.",
        )
