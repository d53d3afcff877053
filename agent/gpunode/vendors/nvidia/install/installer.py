"""Plans the whole installation, and only then changes the host."""

import contextlib
from collections.abc import Callable

from gpunode.host.apt import sources
from gpunode.host.apt.pins import pinned_names, render_pins
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import PINS_DIRECTORY, AptError, Workspace, open_workspace
from gpunode.host.changes import Changes, FileChange
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory, read_exactly, write_atomically
from gpunode.util.root import Root
from gpunode.vendors.nvidia.install import guards, losses, names, nouveau, services, switch_modules
from gpunode.vendors.nvidia.install.catalogue import NotOfferedError
from gpunode.vendors.nvidia.install.needs import Needs, read_needs
from gpunode.vendors.nvidia.install.plan import Plan, Planner
from gpunode.vendors.nvidia.install.reboot import reasons_to_reboot
from gpunode.vendors.nvidia.install.request import InstallRequest

SOURCES_FILE = f"{sources.DIRECTORY}/gpunode-nvidia.sources"
# Of two pins for one package, apt takes the one in the file that sorts first.
# This file is also the only record of which holds are ours.
PINS_FILE = f"{PINS_DIRECTORY}/00-gpunode-nvidia.pref"
HEADING = "# Written by `gpunode driver install`, which replaces any edit.\n"
NEEDLESS_FABRIC_MANAGER = (
    "A GB200 or GB300 host needs no Fabric Manager, which runs on the NVLink switch trays. "
    "Leave --fabric-manager (gpunode_driver_fabric_manager) at auto."
)


def install_driver(
    root: Root,
    request: InstallRequest,
    announce: Callable[[str], None],
    pause_agent: Callable[[], None],
    stage: InstallMode,
) -> Changes:
    """Installs the driver. `announce` is told what will be lost, before any package is changed.

    `pause_agent` is called between the download and the change of a package of the driver.
    """
    guards.refuse_run_file_driver(root)
    needs = read_needs(root)
    ours = pinned_names(root.read(PINS_FILE) or "")
    planner = Planner(root, request, needs, ours)
    added = sources.render_sources(root, SOURCES_FILE, request.repositories, request.keys)
    repositories = _file(root, SOURCES_FILE, added)

    with open_workspace(root, PINS_FILE) as apt:
        plan, notes = _plan(apt, planner, repositories)
        guards.refuse_side_effects(plan, apt.installed.held - ours)
        guards.refuse_unsigned_replacement(root, plan, apt.installed.versions)
        reasons = reasons_to_reboot(root, needs, plan)
        warnings = _plan_warnings(needs, request, plan)
        if stage.download_only:
            if plan.steps and stage.downloads:
                apt.download(plan.order)
            return Changes([], stage.actions(plan.steps), notes, warnings, bool(reasons))
        if not request.force:
            guards.refuse_while_in_use(root, plan)

        pins = _file(root, PINS_FILE, render_pins(plan.members))
        blacklist = _file(root, nouveau.BLACKLIST_FILE, nouveau.BLACKLIST)
        for_boot, to_load = _plan_switch_modules(root, needs, request, plan)
        files = [repositories, pins, blacklist, *for_boot]
        files = [file for file in files if file.before != file.after]
        kernels = nouveau.kernels_to_rebuild(root, blacklist in files)
        former = ours - plan.members.keys()
        actions = losses.describe_steps(plan)
        actions += _naming("release", former & apt.installed.held)
        actions += _naming("hold", frozenset(plan.members) - apt.installed.held)
        actions += [f"rebuild the initramfs of {release}" for release in kernels]
        actions += [f"load the module {name}" for name in to_load]

        if stage.installs:
            for warning in losses.warnings(plan):
                announce(warning)
            _run_transaction(root, apt, plan, request.force, to_load, pause_agent)
            warnings += switch_modules.load(root, to_load)
            # In this order, the pins name every hold of ours wherever the run is cut short.
            apt.release(former)
            for file in files:
                _write(root, file)
            apt.hold(plan.members)
            for release in kernels:
                nouveau.rebuild_initramfs(root, release)

    flavour = f", with the {plan.flavour.value} kernel module" if plan.flavour else ""
    notes.append(f"The pinned driver is {plan.version}{flavour}.")
    if reasons:
        warnings.insert(0, f"A reboot is needed: {'; '.join(reasons)}.")
    changes = Changes(files, actions, notes, warnings, reboot_needed=bool(reasons))
    _start_daemons(root, needs, request, changes, stage.dry_run)
    return changes


def _start_daemons(
    root: Root, needs: Needs, request: InstallRequest, changes: Changes, dry_run: bool
) -> None:
    if needs.wants_switch_modules(request.fabric_manager) and not changes.reboot_needed:
        # It fails, and is not restarted, if it was started before its modules were loaded.
        services.start_if_failed(root, services.FABRIC_MANAGER, changes, dry_run)
    # Without a switch to manage, Fabric Manager fails.
    has_fabric = needs.wants_fabric_manager(request.fabric_manager)
    daemons = [services.PERSISTENCE, *[services.FABRIC_MANAGER] * has_fabric]
    services.enable(root, daemons, changes, dry_run)


def _plan(apt: Workspace, planner: Planner, repositories: FileChange) -> tuple[Plan, list[str]]:
    """A host that has all that is asked for needs no repository to answer."""
    if repositories.before == repositories.after:
        with contextlib.suppress(GpunodeError):
            plan = planner.plan(apt)
            if not plan.steps and plan.covers_running_kernel:
                return plan, []
    complaint = apt.fetch_lists(repositories.path, repositories.after or "")
    notes = [f"apt could not refresh all of its lists:\n{complaint}"] if complaint else []
    try:
        return planner.plan(apt), notes
    except (NotOfferedError, AptError) as error:
        raise GpunodeError("\n".join([str(error), *notes])) from None


def _plan_warnings(needs: Needs, request: InstallRequest, plan: Plan) -> list[str]:
    warnings = losses.warnings(plan)
    if request.fabric_manager and needs.is_grace_blackwell:
        warnings.append(NEEDLESS_FABRIC_MANAGER)
    return warnings


def _plan_switch_modules(
    root: Root, needs: Needs, request: InstallRequest, plan: Plan
) -> tuple[list[FileChange], list[str]]:
    """Returns the file that loads Fabric Manager's modules at boot, and those to load now."""
    if not needs.wants_switch_modules(request.fabric_manager):
        # An earlier run's file stays, as does the Fabric Manager that it installed.
        return [], []
    to_load = switch_modules.to_load(root) if plan.module_packages.cover_running_kernel else []
    return [_file(root, switch_modules.BOOT_FILE, switch_modules.BOOT_LIST)], to_load


def _run_transaction(
    root: Root,
    apt: Workspace,
    plan: Plan,
    force: bool,
    to_load: list[str],
    pause_agent: Callable[[], None],
) -> None:
    if not plan.steps:
        return
    apt.download(plan.order)
    # Headers and the container toolkit leave the GPUs as they are.
    if any(names.is_driver(step.name) for step in plan.steps):
        pause_agent()
    if not force:
        # A job may have started during the download.
        guards.refuse_while_in_use(root, plan)
    # Fabric Manager's package may start it. A module that fails to load here may come with this
    # transaction, so the caller tries again afterwards and reports what still fails.
    switch_modules.load(root, to_load)
    try:
        apt.install(plan.order, may_remove=any(step.after is None for step in plan.steps))
    except GpunodeError as error:
        raise GpunodeError(
            f"{error}\nThe driver may be half installed, so do not reboot. Mend the cause and run "
            "this again, or ask for the earlier version. /var/log/apt/term.log has more."
        ) from None


def _file(root: Root, path: str, text: str) -> FileChange:
    return FileChange(path, read_exactly(root.path(path)), HEADING + text if text else None)


def _write(root: Root, file: FileChange) -> None:
    path = root.path(file.path)
    if file.after is None:
        path.unlink()
    else:
        make_public_directory(path.parent)
        write_atomically(path, file.after)


def _naming(verb: str, packages: frozenset[str]) -> list[str]:
    return [f"{verb} {', '.join(sorted(packages))}"] if packages else []
