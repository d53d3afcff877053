"""`gpunode runtime configure`: enables CRI and CDI, and adds the vendor's handler."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from gpunode.host import programs
from gpunode.host.changes import Changes
from gpunode.host.originals import Original, Originals, missing_directories
from gpunode.kubelet.discovery import find_kubelet
from gpunode.kubelet.layouts import Distribution
from gpunode.runtime import distributions, k0s
from gpunode.runtime.containerd.editing import verified_edit
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.crio import Crio
from gpunode.runtime.discovery import (
    OVERRIDES_FILE,
    UNKNOWN_SOCKET,
    Runtime,
    RuntimeKind,
    RuntimeOverrides,
    find_runtime,
)
from gpunode.runtime.journal import FileState, FileStep
from gpunode.runtime.model import DesiredConfig, Handler, RuntimePlan
from gpunode.runtime.ownership import OWNER, all_our_settings, without_our_settings
from gpunode.runtime.revert import refuse_while_used, reverting_step
from gpunode.runtime.service import runtime_service
from gpunode.runtime.toml_read import ConfigError, TomlError, read_config
from gpunode.runtime.transaction import RuntimeTransaction
from gpunode.util.root import Root


def configure(
    root: Root,
    handler: Handler,
    overrides: RuntimeOverrides,
    *,
    set_default: bool,
    may_restart: bool,
    dry_run: bool,
    needs_cdi: Callable[[], bool] = lambda: False,
) -> Changes:
    """Configures the runtime that kubelet uses, and restarts it if needed and allowed.

    If `overrides` is empty, those of an earlier run apply.
    """
    saved = RuntimeOverrides.load(root)
    overrides = saved if overrides == RuntimeOverrides() else overrides
    runtime = find_runtime(root, find_kubelet(root), overrides)
    if runtime is None:
        return Changes(notes=["Neither containerd nor CRI-O is installed."])
    if runtime.kind is RuntimeKind.OTHER:
        seen = UNKNOWN_SOCKET.format(runtime.socket)
        return Changes(warnings=[f"{seen}, so nothing was changed. See --service and --socket."])

    originals = Originals(root, OWNER)
    try:
        desired = _desired_config(root, originals, handler, set_default, needs_cdi)
        if runtime.owner is Distribution.K0S:
            record = originals.files.get(distributions.K0S_DROP_IN)
            plan = k0s.plan(root, runtime, desired, record, partial(_plan, root, runtime))
        else:
            plan = _plan(root, runtime, desired, {})
        steps = {
            path: _writing_step(root, originals, path, text) for path, text in plan.texts.items()
        }
        reverted = {path: originals.files[path] for path in plan.reverted}
        refuse_while_used(root, runtime, reverted)
        steps |= {path: reverting_step(root, path, record) for path, record in reverted.items()}
        service = runtime_service(root, runtime)
        transaction = RuntimeTransaction(root, originals, service, may_restart, dry_run)
        changes = transaction.apply(steps, serves_cri=True)
    except (ConfigError, TomlError) as error:
        raise ConfigError(f"{error}. Nothing was changed.") from None
    if overrides != saved and originals.files and not dry_run:
        originals.write(OVERRIDES_FILE, overrides.as_text())

    changes.notes += plan.notes
    changes.warnings += plan.warnings
    if runtime.unit is None and runtime.owner is None:
        changes.notes.append(f"containerd is not started with {runtime.config}.")
    if desired.handler is None:
        outcome = "cannot be the default" if set_default else "was not added"
        message = f"{handler.program} is not installed: the {handler.name} handler {outcome}."
        (changes.warnings if set_default else changes.notes).append(message)
    return changes


def _desired_config(
    root: Root, saved: Originals, handler: Handler, set_default: bool, needs_cdi: Callable[[], bool]
) -> DesiredConfig:
    program = programs.find(root, handler.program)
    if program is None:
        return DesiredConfig(needs_cdi=needs_cdi)
    ours = all_our_settings(saved)[::-1]
    written = next((setting.new for setting in ours if setting.handler == handler.name), None)
    former = next((setting.old for setting in ours if setting.is_default_handler), None)
    return DesiredConfig(replace(handler, program=program), set_default, written, former, needs_cdi)


def _plan(
    root: Root, runtime: Runtime, desired: DesiredConfig, assumed: Mapping[str, str | None]
) -> RuntimePlan:
    """Plans the file changes. `assumed` has texts to use in place of some of the host's files."""
    if runtime.kind is RuntimeKind.CRIO:
        return Crio(root, runtime).plan(desired)
    owner = runtime.owner
    if owner and not distributions.has_generated(root, runtime):
        message = f"{owner.value} has not set up its containerd yet. Run this again once it has."
        # k3s and RKE2 add the toolkit's handler by themselves when they start.
        is_enough = owner in (Distribution.K3S, Distribution.RKE2) and not desired.set_default
        return RuntimePlan(notes=(message,)) if is_enough else RuntimePlan(warnings=(message,))

    containerd = Containerd(root, runtime.program or "containerd", runtime.config, assumed=assumed)
    if owner and distributions.is_generated(root, runtime):
        plan = distributions.plan_drop_in(containerd, owner, desired)
    else:
        plan = RuntimePlan(verified_edit(containerd, desired).texts)
    if desired.set_default and desired.handler:
        _require_program(containerd, plan, desired.handler.name)
    if containerd.version.startswith("1.6."):
        return replace(plan, notes=(*plan.notes, f"containerd {containerd.version} has no CDI."))
    return plan


def _require_program(containerd: Containerd, plan: RuntimePlan, name: str) -> None:
    """Raises if the new default's program is missing. CRI would start, and then no pod would."""
    handler = containerd.effective(plan.texts).summary.handlers.get(name)
    if handler and handler.program and not programs.find(containerd.root, handler.program):
        raise ConfigError(
            f"the {name} handler runs {handler.program}, which is missing, "
            "so it cannot be the default"
        )


def _writing_step(root: Root, originals: Originals, path: str, text: str) -> FileStep:
    """Returns the step that writes one file and saves its original."""
    current, saved = read_config(root, path), originals.files.get(path)
    if saved:
        # Other people's later edits become part of the original, so that a revert keeps them.
        record = Original(without_our_settings(saved, current), text, saved.made_directories)
    else:
        record = Original(current, text, missing_directories(root, path))
    return FileStep(FileState(current, saved), FileState(text, record))
