"""Installs NVIDIA's driver: plans and checks the whole installation, and then changes the host."""

import contextlib
from collections.abc import Callable

from gpunode.host import boot
from gpunode.host.apt import sources
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import (
    PINS_DIRECTORY,
    AptError,
    AptWorkspace,
    open_workspace,
    pinned_names,
    render_pins,
)
from gpunode.host.changes import Changes, FileChange
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory, read_exactly, write_atomically
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.install import guards, names, nouveau, services, switch_modules
from gpunode.vendors.nvidia.install.catalogue import NotAvailableError
from gpunode.vendors.nvidia.install.needs import DriverNeeds, read_driver_needs
from gpunode.vendors.nvidia.install.plan import InstallPlan, Planner
from gpunode.vendors.nvidia.install.request import InstallRequest

SOURCES_FILE = f"{sources.DIRECTORY}/gpunode-nvidia.sources"
# The name starts with 00 because, of two pins for one package, apt takes the one whose file sorts
# first. This file is also the only record of which apt holds gpunode has set.
PINS_FILE = f"{PINS_DIRECTORY}/00-gpunode-nvidia.pref"
HEADING = "# Written by `gpunode driver install`, which replaces any edit.\n"
NEEDLESS_FABRIC_MANAGER = (
    "A GB200 or GB300 host does not need Fabric Manager, which runs on the NVLink switch trays. "
    "Leave --fabric-manager (gpunode_driver_fabric_manager) at auto."
)


def install_driver(
    root: Root,
    request: InstallRequest,
    announce: Callable[[str], None],
    pause_agent: Callable[[], None],
    mode: InstallMode,
) -> Changes:
    """Installs, pins and holds the driver's packages, and returns what was or would be changed.

    `announce` is given each warning about packages that have no replacement, before any package
    is changed. `pause_agent` is called after the download, if a driver package is to be changed.
    """
    guards.refuse_run_file_driver(root)
    needs = read_driver_needs(root)
    pinned_before = pinned_names(root.read(PINS_FILE) or "")
    planner = Planner(root, request, needs, pinned_before)
    sources_text = sources.render_sources(root, SOURCES_FILE, request.repositories, request.keys)
    sources_file = _file_change(root, SOURCES_FILE, sources_text)

    with open_workspace(root, PINS_FILE) as apt:
        plan, notes = _make_plan(apt, planner, sources_file)
        guards.refuse_side_effects(plan, apt.installed.held - pinned_before)
        guards.refuse_unsigned_replacement(root, plan, apt.installed.versions)
        reboot_reasons = _reasons_to_reboot(root, needs, plan)
        warnings = plan.warnings()
        if request.fabric_manager and needs.is_grace_blackwell:
            warnings.append(NEEDLESS_FABRIC_MANAGER)
        if mode.download_only:
            if plan.steps and mode.downloads:
                apt.download(plan.apt_request)
            return Changes([], mode.actions(plan.steps), notes, warnings, bool(reboot_reasons))
        if not request.force:
            guards.refuse_while_in_use(root, plan)

        pins = _file_change(root, PINS_FILE, render_pins(plan.pinned))
        blacklist = _file_change(root, nouveau.BLACKLIST_FILE, nouveau.BLACKLIST)
        boot_files, modules = _plan_switch_modules(root, needs, request, plan)
        files = [sources_file, pins, blacklist, *boot_files]
        files = [file for file in files if file.before != file.after]
        kernels = nouveau.kernels_to_rebuild(root, blacklist in files)
        unpinned = pinned_before - plan.pinned.keys()
        actions = plan.actions()
        actions += _hold_actions("unhold", unpinned & apt.installed.held)
        actions += _hold_actions("hold", frozenset(plan.pinned) - apt.installed.held)
        actions += [f"rebuild the initramfs of {release}" for release in kernels]
        actions += [f"load the module {name}" for name in modules]

        if mode.installs:
            for warning in plan.warnings():
                announce(warning)
            _run_transaction(root, apt, plan, request.force, modules, pause_agent)
            warnings += switch_modules.load(root, modules)
            # With this order, the pins file names every apt hold that gpunode has set, even if the
            # run is interrupted between two steps.
            apt.unhold(unpinned)
            for file in files:
                _write(root, file)
            apt.hold(plan.pinned)
            for release in kernels:
                nouveau.rebuild_initramfs(root, release)

    flavour = f", with the {plan.flavour.value} kernel module" if plan.flavour else ""
    notes.append(f"The pinned driver is {plan.version}{flavour}.")
    if reboot_reasons:
        warnings.insert(0, f"A reboot is needed: {'; '.join(reboot_reasons)}.")
    changes = Changes(files, actions, notes, warnings, reboot_needed=bool(reboot_reasons))
    _start_services(root, needs, request, changes, mode.dry_run)
    return changes


def _make_plan(
    apt: AptWorkspace, planner: Planner, sources_file: FileChange
) -> tuple[InstallPlan, list[str]]:
    """Returns the plan, and notes about any repositories that apt could not read.

    The installed packages are tried first, so that a host that already has everything does not
    depend on a repository being reachable.
    """
    if sources_file.before == sources_file.after:
        with contextlib.suppress(GpunodeError):
            plan = planner.plan(apt)
            if not plan.steps and plan.covers_running_kernel:
                return plan, []
    errors = apt.update(sources_file.path, sources_file.after or "")
    notes = [f"apt could not refresh all of its package lists:\n{errors}"] if errors else []
    try:
        return planner.plan(apt), notes
    except (NotAvailableError, AptError) as error:
        raise GpunodeError("\n".join([str(error), *notes])) from None


def _reasons_to_reboot(root: Root, needs: DriverNeeds, plan: InstallPlan) -> list[str]:
    """Returns why the planned driver cannot run the GPUs until the host reboots.

    The reasons come from the host's present state, so every run reports them until the reboot.
    """
    reasons = []
    if addresses := [gpu.address for gpu in needs.gpus if gpu.driver == "nouveau"]:
        reasons.append(f"nouveau is bound to {listed(addresses)}")
    version, flavour = kernel.module_version(root), kernel.loaded_flavour(root)
    if version and version != plan.version:
        reasons.append(f"the loaded kernel module is {version}, not {plan.version}")
    elif flavour and plan.flavour and flavour is not plan.flavour:
        reasons.append(f"the loaded kernel module is the {flavour.value} one")
    running = boot.running_kernel(root)
    if not plan.headers.cover_running_kernel and not kernel.is_loaded(root):
        reasons.append(f"there are no headers for the running kernel, {running}")
    if not plan.extra_modules.cover_running_kernel and switch_modules.unloaded(root):
        reasons.append(f"the running kernel, {running}, lacks Fabric Manager's modules")
    return reasons


def _plan_switch_modules(
    root: Root, needs: DriverNeeds, request: InstallRequest, plan: InstallPlan
) -> tuple[list[FileChange], list[str]]:
    """Returns the file that loads Fabric Manager's modules at boot, and the modules to load now."""
    if not needs.wants_switch_modules(request.fabric_manager):
        # A file from an earlier run is kept, because that run's Fabric Manager is kept too.
        return [], []
    modules = switch_modules.to_load(root) if plan.extra_modules.cover_running_kernel else []
    return [_file_change(root, switch_modules.BOOT_FILE, switch_modules.BOOT_LIST)], modules


def _run_transaction(
    root: Root,
    apt: AptWorkspace,
    plan: InstallPlan,
    force: bool,
    modules: list[str],
    pause_agent: Callable[[], None],
) -> None:
    """Downloads and installs the plan's packages, loading Fabric Manager's `modules` in between."""
    if not plan.steps:
        return
    apt.download(plan.apt_request)
    # Kernel headers and the container toolkit do not affect the GPUs, so they need no pause.
    if any(names.is_driver(step.name) for step in plan.steps):
        pause_agent()
    if not force:
        # This check is repeated because a job may have started during the download.
        guards.refuse_while_in_use(root, plan)
    # Fabric Manager's package may start its service, which needs the modules. A module that fails
    # to load here may come with this transaction, so the caller tries again afterwards and
    # reports what still fails.
    switch_modules.load(root, modules)
    try:
        apt.install(plan.apt_request, may_remove=any(step.after is None for step in plan.steps))
    except GpunodeError as error:
        raise GpunodeError(
            f"{error}\nThe driver may be half installed, so do not reboot. Fix the cause and run "
            "this command again, or install the earlier version. The details are in "
            "/var/log/apt/term.log."
        ) from None


def _start_services(
    root: Root, needs: DriverNeeds, request: InstallRequest, changes: Changes, dry_run: bool
) -> None:
    if needs.wants_switch_modules(request.fabric_manager) and not changes.reboot_needed:
        # Fabric Manager fails if it starts before its modules are loaded, and systemd does not
        # restart it.
        services.start_if_failed(root, services.FABRIC_MANAGER, changes, dry_run)
    services.enable(root, services.PERSISTENCED, changes, dry_run)
    # Fabric Manager fails on a host that has no switch for it to manage.
    if needs.wants_fabric_manager(request.fabric_manager):
        services.enable(root, services.FABRIC_MANAGER, changes, dry_run)


def _file_change(root: Root, path: str, text: str) -> FileChange:
    """Returns the change that gives a file this text, or that deletes it if the text is empty."""
    return FileChange(path, read_exactly(root.path(path)), HEADING + text if text else None)


def _write(root: Root, file: FileChange) -> None:
    path = root.path(file.path)
    if file.after is None:
        path.unlink()
    else:
        make_public_directory(path.parent)
        write_atomically(path, file.after)


def _hold_actions(verb: str, packages: frozenset[str]) -> list[str]:
    return [f"{verb} {', '.join(sorted(packages))}"] if packages else []
