"""`gpunode kernel configure` and `revert`."""

from collections.abc import Callable, Sequence

from gpunode.host import programs, units
from gpunode.host.changes import Changes
from gpunode.host.originals import Originals
from gpunode.host.tuning.boot_modules import plan_modules
from gpunode.host.tuning.floors import Floors
from gpunode.host.tuning.plan import Plan
from gpunode.host.tuning.system_limits import plan_system_limits
from gpunode.host.tuning.unit_limits import plan_unit_limits
from gpunode.util.root import Root

OWNER = "kernel"
RELOAD = "reload systemd's unit files, which restarts nothing"
RUNTIME_UNITS = ("containerd.service", "crio.service")


def configure(
    root: Root,
    *,
    modules: Sequence[str],
    gpu_modules: Sequence[str],
    floors: Floors,
    more_units: Sequence[str],
    reload_hazard: Callable[[], str | None],
    dry_run: bool,
) -> Changes:
    # While an image is baked, the running kernel is the builder's.
    is_booted = units.has_systemd(root)
    plan = Plan()
    plan_modules(plan, root, modules, gpu_modules, is_booted)
    plan_system_limits(plan, root, floors, is_booted)
    plan_unit_limits(plan, root, floors, (*RUNTIME_UNITS, *more_units), is_booted)
    if plan.read_backs:
        _plan_reload(plan, root, reload_hazard())
    changes = _carry_out(plan, root, dry_run)
    if not is_booted:
        changes.notes.append("systemd is not running, so all this takes effect at boot.")
    return changes


def revert(root: Root, reload_hazard: Callable[[], str | None], dry_run: bool) -> Changes:
    plan = Plan()
    if units.has_systemd(root) and any(
        "/systemd/" in path for path in Originals(root, OWNER).files
    ):
        _plan_reload(plan, root, reload_hazard())
    changes = _carry_out(plan, root, dry_run)
    if changes.changed:
        changes.notes.append("Modules and raised limits stay until a reboot: jobs may need them.")
    return changes


def _plan_reload(plan: Plan, root: Root, hazard: str | None) -> None:
    def reload() -> None:
        programs.run(root, "systemctl", "daemon-reload", timeout=120)

    if hazard:
        plan.warnings.append(f"The units' files are read at the next boot, since {hazard}.")
    else:
        plan.steps |= {RELOAD: reload, **plan.read_backs}


def _carry_out(plan: Plan, root: Root, dry_run: bool) -> Changes:
    files = Originals(root, OWNER).converge(plan.files, dry_run)
    for step in () if dry_run else plan.steps.values():
        step()
    return Changes(files, list(plan.steps), warnings=plan.warnings)
