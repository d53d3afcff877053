"""Manages our drop-in on k0s, which from 1.36 refuses one in containerd 1.x's "old" format."""

from collections.abc import Callable
from dataclasses import replace

from gpunode.host import programs
from gpunode.host.originals import Original
from gpunode.runtime import distributions
from gpunode.runtime.containerd.effective import ENABLE_CDI, Containerd
from gpunode.runtime.containerd.files import ConfigFile, cri_table
from gpunode.runtime.discovery import Runtime
from gpunode.runtime.distributions import K0S_DROP_IN
from gpunode.runtime.model import DesiredConfig, RuntimePlan
from gpunode.runtime.ownership import our_settings, without_our_settings
from gpunode.runtime.toml_read import leaves, lookup, parse, read_config
from gpunode.util.root import Root
from gpunode.util.text import version_key

FIRST_WITH_CONTAINERD_2 = (1, 36)
REFUSAL = f"k0s 1.36 and later do not start while {K0S_DROP_IN} has containerd 1.x's format"
UPGRADE_STEPS = (
    "Run `gpunode runtime revert` before you upgrade k0s, and `gpunode runtime configure` after."
)
NO_CDI = (
    "CDI stays off, since the drop-in for it would keep k0s 1.36 from starting. "
    "Pods get their GPUs without it."
)

# Makes the ordinary plan, assuming the given texts for some of the host's files.
MakePlan = Callable[[DesiredConfig, dict[str, str | None]], RuntimePlan]


def has_old_format(text: str | None) -> bool:
    """Whether k0s's pre-flight check refuses a drop-in for its version or for its CRI table."""
    file = ConfigFile(K0S_DROP_IN, text)
    return file.version not in (0, 3) or lookup(file.tree, cri_table(2)) is not None


def refuses_old_format(root: Root, runtime: Runtime, timeout: float = programs.TIMEOUT) -> bool:
    """Whether the installed k0s is 1.36 or later.

    k0s is asked before its containerd, since a k0s that refuses to start has not unpacked its own
    containerd.
    """
    try:
        output = programs.run(root, "k0s", "version", timeout=timeout).stdout
    except programs.ProgramError:
        output = ""
    if output.startswith("v"):
        return version_key(output) >= FIRST_WITH_CONTAINERD_2
    if runtime.program is None:
        return False
    return version_key(Containerd(root, runtime.program, runtime.config, timeout).version) >= (2,)


def plan(
    root: Root,
    runtime: Runtime,
    desired: DesiredConfig,
    record: Original | None,
    make_plan: MakePlan,
) -> RuntimePlan:
    """Returns the ordinary plan, keeping an old-format drop-in only if it is needed and accepted.

    `record` is the drop-in's saved original, if gpunode wrote it.
    """
    text = read_config(root, K0S_DROP_IN)
    is_refused = refuses_old_format(root, runtime)
    if is_refused and record and has_old_format(text):
        result = _plan_conversion(root, runtime, desired, record, make_plan)
    else:
        result = make_plan(desired, {})
        planned = result.texts.get(K0S_DROP_IN, text)
        if has_old_format(planned) and is_refused:
            # The containerd that made this plan is left over from before k0s was upgraded.
            result = _without_drop_in(result, has_record=False)
            result = replace(result, warnings=(*result.warnings, _run_again(desired.set_default)))
        elif has_old_format(planned) and _is_for_cdi_alone(planned):
            # The agent uses CDI only if it can run kubelet to learn its version. If it can, running
            # pods may depend on this drop-in.
            may_be_used = text is not None and programs.find(root, "kubelet")
            if not may_be_used and not desired.needs_cdi():
                result = _without_drop_in(result, has_record=record is not None)
                result = replace(result, notes=(*result.notes, NO_CDI))

    if record and K0S_DROP_IN in result.reverted:
        text = without_our_settings(record, text)
    if has_old_format(result.texts.get(K0S_DROP_IN, text)):
        is_ours = K0S_DROP_IN in result.texts or (record and K0S_DROP_IN not in result.reverted)
        fix = UPGRADE_STEPS if is_ours else "gpunode did not write its settings: delete the file."
        result = replace(result, warnings=(*result.warnings, f"{REFUSAL}. {fix}"))
    return result


def _plan_conversion(
    root: Root,
    runtime: Runtime,
    desired: DesiredConfig,
    record: Original,
    make_plan: MakePlan,
) -> RuntimePlan:
    """Removes our old-format settings, and rewrites them if containerd 2 is already set up."""
    remainder = without_our_settings(record, read_config(root, K0S_DROP_IN))
    was_default = any(setting.is_default_handler for setting in our_settings(record))
    if not has_old_format(remainder) and _has_started_containerd_2(root, runtime):
        desired = replace(desired, set_default=desired.set_default or was_default)
        result = make_plan(desired, {K0S_DROP_IN: remainder})
        return result if K0S_DROP_IN in result.texts else replace(result, reverted=(K0S_DROP_IN,))
    return RuntimePlan(
        reverted=(K0S_DROP_IN,), warnings=(_run_again(desired.set_default or was_default),)
    )


def _run_again(set_default: bool) -> str:
    command = "gpunode runtime configure" + (" --set-default" if set_default else "")
    return f"Once the new k0s has started, run `{command}`."


def _has_started_containerd_2(root: Root, runtime: Runtime) -> bool:
    if not runtime.program or not distributions.has_generated(root, runtime):
        return False
    return version_key(Containerd(root, runtime.program, runtime.config).version) >= (2,)


def _is_for_cdi_alone(text: str | None) -> bool:
    keys = {key for key, _value in leaves(parse(text or ""))}
    return keys <= {("version",), (*cri_table(2), *ENABLE_CDI)}


def _without_drop_in(plan: RuntimePlan, has_record: bool) -> RuntimePlan:
    texts = {path: text for path, text in plan.texts.items() if path != K0S_DROP_IN}
    return replace(plan, texts=texts, reverted=(K0S_DROP_IN,) if has_record else ())
