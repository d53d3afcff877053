"""Installs or upgrades packages, and removes or overrides nothing for it."""

from collections.abc import Callable, Sequence

from gpunode.host.apt.sources import DIRECTORY
from gpunode.host.apt.transaction import NODE_SOFTWARE, AptRequest, InstallMode
from gpunode.host.apt.workspace import PINS_DIRECTORY, Workspace
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed

# A workspace wants these names. Neither file is ever written.
NO_PINS, NO_SOURCES = f"{PINS_DIRECTORY}/gpunode-none.pref", f"{DIRECTORY}/gpunode-none.sources"


def add_packages(
    apt: Workspace,
    names: Sequence[str],
    stage: InstallMode,
    hint: str,
    if_offered: Sequence[str] = (),
    before_install: Callable[[], None] = lambda: None,
) -> list[str]:
    """Returns the actions. `hint` is for when a package is not offered."""
    complaint = apt.fetch_lists(NO_SOURCES, "")
    known = {*apt.offers([*names, *if_offered]), *apt.installed.versions}
    if unknown := sorted(set(names) - known):
        lines = [f"no repository offers {listed(unknown)}. {hint}", complaint]
        raise GpunodeError("\n".join(filter(None, lines)))
    order = AptRequest(
        dict.fromkeys(n for n in (*names, *if_offered) if n in known), frozenset(), {}
    )
    steps = apt.simulate(order)
    if harmful := [
        str(step)
        for step in steps
        if step.after is None
        or step.name in apt.installed.held
        or NODE_SOFTWARE.fullmatch(step.name)
    ]:
        raise GpunodeError(f"apt would also {listed(harmful)}; nothing was changed")
    if steps and stage.downloads:
        apt.download(order)
    if steps and stage.installs:
        before_install()
        apt.install(order, may_remove=False)
    return stage.actions(steps)
