"""`gpunode runtime configure`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from gpunode.host import programs
from gpunode.host.changes import Changes
from gpunode.host.originals import Original, Originals
from gpunode.kubelet.discovery import find_kubelet
from gpunode.kubelet.layouts import Distribution
from gpunode.runtime import distributions, k0s
from gpunode.runtime.containerd.editing import proven_edit
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.crio import Crio
from gpunode.runtime.discovery import (
    CHOICE_FILE,
    Runtime,
    RuntimeKind,
    RuntimeOverrides,
    find_runtime,
)
from gpunode.runtime.handler import Handler
from gpunode.runtime.journal import FileState, Step
from gpunode.runtime.ownership import OWNER, all_our_settings, without_our_settings
from gpunode.runtime.plan import DesiredConfig, RuntimePlan
from gpunode.runtime.revert import refuse_while_used, reverting_step
from gpunode.runtime.service import service_of
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.runtime.tomltext import TomlError
from gpunode.runtime.transaction import Transaction
from gpunode.util.root import Root


def configure(
    root: Root,
    handler: Handler,
    choice: RuntimeOverrides,
    *,
    set_default: bool,
    may_restart: bool,
    dry_run: bool,
    needs_cdi: Callable[[], bool] = lambda: False,
) -> Changes:
    recalled = RuntimeOverrides.recall(root)
    choice = recalled if choice == RuntimeOverrides() else choice
    runtime = find_runtime(root, find_kubelet(root), choice)
    if runtime is None:
        return Changes(notes=["Neither containerd nor CRI-O is installed."])
    if runtime.kind is RuntimeKind.OTHER:
        seen = f"kubelet uses {runtime.socket}, which is neither containerd's socket nor CRI-O's"
        return Changes(warnings=[f"{seen}, so nothing was changed. See --service and --socket."])

    originals = Originals(root, OWNER)
    try:
        wishes = replace(_wishes(root, originals, handler, set_default), needs_cdi=needs_cdi)
        if runtime.owner is Distribution.K0S:
            record = originals.files.get(distributions.K0S_DROP_IN)
            plan = k0s.plan(root, runtime, wishes, record, partial(_plan, root, runtime))
        else:
            plan = _plan(root, runtime, wishes, {})
        steps = {path: _step(root, originals, path, text) for path, text in plan.texts.items()}
        reverted = {path: originals.files[path] for path in plan.reverted}
        refuse_while_used(root, runtime, reverted)
        steps |= {path: reverting_step(root, path, record) for path, record in reverted.items()}
        transaction = Transaction(root, originals, service_of(root, runtime), may_restart, dry_run)
        changes = transaction.carry_out(steps, serves_cri=True)
    except (ConfigError, TomlError) as error:
        raise ConfigError(f"{error}. Nothing was changed.") from None
    if choice != recalled and originals.files and not dry_run:
        originals.write(CHOICE_FILE, choice.as_text())

    changes.notes += plan.notes
    changes.warnings += plan.warnings
    if runtime.unit is None and runtime.owner is None:
        changes.notes.append(f"containerd is not started with {runtime.config}.")
    if wishes.handler is None:
        outcome = "cannot be the default" if set_default else "was not added"
        remarks = changes.warnings if set_default else changes.notes
        remarks.append(f"{handler.program} is not installed: the {handler.name} handler {outcome}.")
    return changes


def _wishes(root: Root, originals: Originals, handler: Handler, set_default: bool) -> DesiredConfig:
    program = programs.find(root, handler.program)
    if program is None:
        return DesiredConfig()
    wishes = DesiredConfig(replace(handler, program=program), set_default)
    for setting in all_our_settings(originals):
        if setting.handler == handler.name:
            wishes = replace(wishes, our_copy=setting.new)
        elif setting.is_default_handler:
            wishes = replace(wishes, former_default=setting.old)
    return wishes


def _plan(
    root: Root, runtime: Runtime, wishes: DesiredConfig, assumed: Mapping[str, str | None]
) -> RuntimePlan:
    if runtime.kind is RuntimeKind.CRIO:
        return Crio(root, runtime).plan(wishes)
    owner = runtime.owner
    if owner and not distributions.has_generated(root, runtime):
        later = f"{owner.value} has not set up its containerd yet. Run this again once it has."
        # These two find the toolkit by themselves when they start.
        is_enough = owner in (Distribution.K3S, Distribution.RKE2) and not wishes.set_default
        return RuntimePlan(notes=(later,)) if is_enough else RuntimePlan(warnings=(later,))

    containerd = Containerd(root, runtime.program or "containerd", runtime.config, assumed=assumed)
    if owner and distributions.is_generated(root, runtime):
        plan = distributions.plan_beside(containerd, owner, wishes)
    else:
        plan = RuntimePlan(proven_edit(containerd, wishes).texts)
    if wishes.set_default and wishes.handler:
        _require_program(containerd, plan, wishes.handler.name)
    if containerd.version.startswith("1.6."):
        return replace(plan, notes=(*plan.notes, f"containerd {containerd.version} has no CDI."))
    return plan


def _require_program(containerd: Containerd, plan: RuntimePlan, name: str) -> None:
    """CRI would come up well with such a default, and then no pod would start."""
    handler = containerd.effective(plan.texts).summary.handlers.get(name)
    if handler and handler.program and not programs.find(containerd.root, handler.program):
        raise ConfigError(
            f"the {name} handler runs {handler.program}, which is missing, "
            "so it cannot be the default"
        )


def _step(root: Root, originals: Originals, path: str, text: str) -> Step:
    now, known = read_config(root, path), originals.files.get(path)
    if known:
        # Edits that others have made since become part of the original, to outlive a revert.
        record = Original(without_our_settings(known, now), text, known.made_directories)
    else:
        missing = [str(up) for up in PurePosixPath(path).parents if not root.exists(str(up))]
        record = Original(now, text, missing)
    return Step(FileState(now, known), FileState(text, record))
