"""`gpunode kernel configure` and `gpunode kernel revert`."""

from collections.abc import Callable, Sequence

from gpunode.host import programs, systemd
from gpunode.host.changes import Changes
from gpunode.host.originals import Originals
from gpunode.host.tuning.boot_modules import plan_modules
from gpunode.host.tuning.plan import MinimumLimits, TuningPlan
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
    floors: MinimumLimits,
    more_units: Sequence[str],
    reload_hazard: Callable[[], str | None],
    dry_run: bool,
) -> Changes:
    """Loads the modules and raises the limits, now and for every boot.

    `reload_hazard` returns why a systemd daemon-reload would harm a container, if it would.
    """
    # While an image is built, the running kernel is the builder's and must be left alone.
    is_booted = systemd.has_systemd(root)
    plan = TuningPlan()
    plan_modules(plan, root, modules, gpu_modules, is_booted)
    plan_system_limits(plan, root, floors, is_booted)
    plan_unit_limits(plan, root, floors, (*RUNTIME_UNITS, *more_units), is_booted)
    if plan.checks_after_reload:
        _plan_reload(plan, root, reload_hazard())
    changes = _apply(plan, root, dry_run)
    if not is_booted:
        changes.notes.append("systemd is not running, so all this takes effect at boot.")
    return changes


def revert(root: Root, reload_hazard: Callable[[], str | None], dry_run: bool) -> Changes:
    """Restores the files that `configure` wrote. Loaded modules and live limits stay."""
    plan = TuningPlan()
    has_drop_ins = any("/systemd/" in path for path in Originals(root, OWNER).files)
    if has_drop_ins and systemd.has_systemd(root):
        _plan_reload(plan, root, reload_hazard())
    changes = _apply(plan, root, dry_run)
    if changes.changed:
        changes.notes.append("Modules and raised limits stay until a reboot: jobs may need them.")
    return changes


def _plan_reload(plan: TuningPlan, root: Root, hazard: str | None) -> None:
    def reload() -> None:
        programs.run(root, "systemctl", "daemon-reload", timeout=120)

    if hazard:
        plan.warnings.append(f"The new unit files take effect at the next boot, since {hazard}.")
    else:
        plan.steps |= {RELOAD: reload, **plan.checks_after_reload}


def _apply(plan: TuningPlan, root: Root, dry_run: bool) -> Changes:
    files = Originals(root, OWNER).converge(plan.files, dry_run)
    for step in () if dry_run else plan.steps.values():
        step()
    return Changes(files, list(plan.steps), warnings=plan.warnings)
