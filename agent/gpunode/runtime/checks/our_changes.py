"""Checks that what `gpunode runtime configure` wrote is still valid and in effect."""

from collections.abc import Iterator

from gpunode.host.originals import Originals
from gpunode.model import Problem, Severity, problem_ids
from gpunode.runtime import distributions, k0s
from gpunode.runtime.checks.context import CONFIGURE, CheckContext
from gpunode.runtime.cri import socket_identity
from gpunode.runtime.crio import Crio
from gpunode.runtime.journal import load_journal
from gpunode.runtime.model import CdiState, ConfigSummary
from gpunode.runtime.ownership import OWNER, ChangedSetting, all_our_settings
from gpunode.runtime.toml_read import read_config
from gpunode.util.text import listed


def check_k0s_drop_in(context: CheckContext) -> Iterator[Problem]:
    path = distributions.K0S_DROP_IN
    if k0s.has_old_format(read_config(context.root, path)):
        is_refused = k0s.refuses_old_format(context.root, context.runtime, context.timeout)
        yield Problem(
            problem_ids.RUNTIME_DROP_IN_OUTDATED,
            Severity.FAULT if is_refused else Severity.WARNING,
            seen=k0s.REFUSAL,
            fix=CONFIGURE if is_refused else k0s.UPGRADE_STEPS,
            why=(
                "This host has k0s 1.36 or later, so the node cannot start."
                if is_refused
                else "The next upgrade of k0s would keep this node out of the cluster."
            ),
        )


def check_crio_drop_in(context: CheckContext) -> Iterator[Problem]:
    if monitor := Crio(context.root, context.runtime, context.timeout).missing_monitor():
        yield Problem(
            problem_ids.RUNTIME_DROP_IN_OUTDATED,
            Severity.FAULT,
            seen=f"the monitor_path in gpunode's drop-in for CRI-O, {monitor}, is missing",
            fix=CONFIGURE,
            why="CRI-O does not start while the monitor of any handler is missing.",
        )


def check_drift(context: CheckContext, summary: ConfigSummary) -> Iterator[Problem]:
    """Reports the settings of gpunode's that something else has since removed or overridden."""
    settings = all_our_settings(Originals(context.root, OWNER))
    if lost := [setting for setting in settings if _is_lost(setting, summary)]:
        sets_default = any(setting.is_default_handler for setting in lost)
        names = sorted(".".join(setting.key[-2 if setting.handler else -1 :]) for setting in lost)
        yield Problem(
            problem_ids.RUNTIME_DRIFT,
            Severity.WARNING,
            seen=f"these settings that gpunode made are no longer in effect: {listed(names)}",
            fix=(
                f"Add them to the tool that manages the file, or run: {CONFIGURE}"
                + (" --set-default" if sets_default else "")
            ),
            why="Another tool, such as kubespray, rewrote the configuration and may do so again.",
        )


def check_pending_restart(context: CheckContext) -> Iterator[Problem]:
    journal, name = load_journal(context.root), context.runtime.kind.value
    if journal and journal.socket_identity == socket_identity(context.root, context.runtime.socket):
        yield Problem(
            problem_ids.RUNTIME_RESTART_PENDING,
            Severity.WARNING,
            seen=f"{name} has not been restarted since {listed(journal.steps)} changed",
            fix=f"systemctl restart {context.unit}",
            why="It still runs with the old settings.",
        )


def _is_lost(setting: ChangedSetting, summary: ConfigSummary) -> bool:
    if not summary.cri_enabled:
        return setting.key == ("disabled_plugins",)
    if setting.handler:
        return setting.handler not in summary.handlers
    if setting.is_default_handler:
        return bool(setting.new != summary.default_handler)
    return setting.key[-1] == "enable_cdi" and summary.cdi is CdiState.OFF
