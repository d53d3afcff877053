"""`gpunode kernel configure` and `revert`."""

from collections.abc import Sequence

from gpunode.base.root import Root
from gpunode.host import units
from gpunode.host.changes import Changes
from gpunode.host.kubelet import find_kubelet
from gpunode.host.originals import Originals
from gpunode.host.tuning.boot_modules import plan_modules
from gpunode.host.tuning.floors import Floors
from gpunode.host.tuning.plan import Plan
from gpunode.host.tuning.system_limits import plan_system_limits
from gpunode.host.tuning.unit_limits import RELOAD, plan_unit_limits, reload_systemd

OWNER = "kernel"
RUNTIME_UNITS = ("containerd.service", "crio.service")


def configure(
    root: Root,
    *,
    modules: Sequence[str],
    gpu_modules: Sequence[str],
    floors: Floors,
    more_units: Sequence[str],
    dry_run: bool,
) -> Changes:
    # While an image is baked, the running kernel is the builder's.
    is_booted = units.has_systemd(root)
    kubelet_unit = find_kubelet(root).unit or "kubelet.service"
    plan = Plan()
    plan_modules(plan, root, modules, gpu_modules, is_booted)
    plan_system_limits(plan, root, floors, is_booted)
    plan_unit_limits(plan, root, floors, (*RUNTIME_UNITS, kubelet_unit, *more_units), is_booted)

    files = Originals(root, OWNER).converge(plan.files, dry_run)
    for step in () if dry_run else plan.steps.values():
        step()
    notes = [] if is_booted else ["systemd is not running, so all this takes effect at boot."]
    return Changes(files, list(plan.steps), notes, plan.warnings)


def revert(root: Root, dry_run: bool) -> Changes:
    changes = Changes(Originals(root, OWNER).converge({}, dry_run))
    if units.has_systemd(root) and any("/systemd/" in file.path for file in changes.files):
        changes.actions.append(RELOAD)
        if not dry_run:
            reload_systemd(root)
    if changes.changed:
        changes.notes.append("Modules and raised limits stay until a reboot: jobs may need them.")
    return changes
