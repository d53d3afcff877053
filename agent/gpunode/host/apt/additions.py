"""Installs or upgrades a few packages, provided that nothing else on the host is harmed."""

from collections.abc import Callable, Sequence

from gpunode.host.apt.transaction import NODE_SOFTWARE, AptRequest, InstallMode
from gpunode.host.apt.workspace import AptWorkspace
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed


def add_packages(
    apt: AptWorkspace,
    names: Sequence[str],
    mode: InstallMode,
    hint: str = "",
    if_available: Sequence[str] = (),
    before_install: Callable[[], None] = lambda: None,
) -> list[str]:
    """Installs or upgrades `names`, and those of `if_available` that exist. Returns the actions.

    Refuses if apt would remove a package, change one that is on hold, or change kubelet or a
    container runtime. `hint` is added to the error when no repository has one of `names`.
    """
    update_errors = apt.update()
    wanted = [*names, *if_available]
    known = {*apt.available_versions(wanted), *apt.installed.versions}
    if unknown := sorted(set(names) - known):
        lines = [f"no apt repository has {listed(unknown)}. {hint}", update_errors]
        raise GpunodeError("\n".join(filter(None, lines)))
    request = AptRequest({name: None for name in wanted if name in known})
    steps = apt.simulate(request)
    if harmful := [
        str(step)
        for step in steps
        if step.after is None
        or step.name in apt.installed.held
        or NODE_SOFTWARE.fullmatch(step.name)
    ]:
        raise GpunodeError(
            f"apt would also {listed(harmful)}, so nothing was changed. "
            "Make that change yourself on a drained node, or choose other packages."
        )
    if steps and mode.downloads:
        apt.download(request)
    if steps and mode.installs:
        before_install()
        apt.install(request, may_remove=False)
    return mode.actions(steps)
