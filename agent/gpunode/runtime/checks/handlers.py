"""Checks the runtime's handlers, which pods select through a RuntimeClass."""

from collections.abc import Callable, Iterator

from gpunode.host import programs
from gpunode.model import Problem, Severity, problem_ids
from gpunode.runtime.checks.context import CONFIGURE, CheckContext, fault_if_kubelet_runs
from gpunode.runtime.discovery import RuntimeKind
from gpunode.runtime.model import ConfigSummary, Handler
from gpunode.util.text import version_key

FIRST_KUBELET_TO_ASK_FOR_THE_DRIVER = (1, 31)


def check_vendor_handler(
    context: CheckContext, summary: ConfigSummary, handler: Handler, is_required: bool
) -> Iterator[Problem]:
    """Reports a missing handler for the vendor, or a missing program if one is required."""
    if handler.name in summary.handlers:
        return
    severity = Severity.WARNING if is_required else Severity.NOTE
    if programs.find(context.root, handler.program):
        yield Problem(
            problem_ids.RUNTIME_HANDLER_MISSING,
            severity,
            seen=f"{handler.program} is installed, but there is no {handler.name} handler",
            fix=CONFIGURE,
            why=f"Pods of the {handler.name} RuntimeClass will not start.",
        )
    elif is_required:
        yield Problem(
            problem_ids.RUNTIME_TOOLKIT_MISSING,
            Severity.FAULT,
            seen=f"{handler.program} is not installed",
            fix=f"Use the strategy auto, or install the container toolkit, then: {CONFIGURE}",
            why=handler.risk_if_missing,
        )


def check_programs(
    context: CheckContext, summary: ConfigSummary, handler: Handler
) -> Iterator[Problem]:
    """Reports a missing program of the default handler or of the vendor's."""
    in_use = (summary.default_handler, handler.name)
    for name, configured in summary.handlers.items():
        program = configured.program or ""
        # The daemon looks a bare name up in its own PATH, which a distribution extends.
        can_locate = program.startswith("/") or not context.runtime.owner
        if name in in_use and program and can_locate and not programs.find(context.root, program):
            is_default = name == summary.default_handler
            yield Problem(
                problem_ids.RUNTIME_HANDLER_BROKEN,
                Severity.FAULT if is_default else Severity.WARNING,
                seen=f"the {name} handler runs {program}, which is missing",
                fix=f"Install {program}, or correct the handler in {context.runtime.config}",
                why="No pod can start." if is_default else "Pods that use it cannot start.",
            )


def check_default(
    context: CheckContext,
    summary: ConfigSummary,
    handler: Handler,
    exposes_gpus: Callable[[str | None], bool],
) -> Iterator[Problem]:
    """Reports a default handler that gives GPUs to pods that did not request them."""
    default = summary.handlers.get(summary.default_handler)
    if default and exposes_gpus(default.program):
        yield Problem(
            problem_ids.RUNTIME_GPUS_EXPOSED,
            Severity.NOTE,
            seen=f"the default handler, {summary.default_handler}, runs {default.program}",
            fix=(
                f"gpunode does not need this default. Drain the node, make runc the default in "
                f"{context.runtime.config}, then: systemctl restart {context.unit}"
            ),
            why=handler.risk_as_default,
        )


def check_cgroup_drivers(context: CheckContext, summary: ConfigSummary) -> Iterator[Problem]:
    """Reports each handler whose cgroup driver is not the one that kubelet uses."""
    default = summary.handlers.get(summary.default_handler)
    drivers = {name: handler.cgroup_driver for name, handler in summary.handlers.items()}
    wanted, user = context.kubelet.cgroup_driver, "kubelet"
    differs = any(driver not in (None, wanted) for driver in drivers.values())
    if wanted is None or (differs and summary.reports_cgroup_driver and _asks_runtime(context)):
        wanted, user = default.cgroup_driver if default else None, "the default handler"
    for name, driver in drivers.items():
        if wanted and driver and driver != wanted:
            is_default = name == summary.default_handler
            is_crio = context.runtime.kind is RuntimeKind.CRIO
            setting = (
                f'cgroup_manager = "{wanted}"'
                if is_crio
                else f"SystemdCgroup = {str(wanted == 'systemd').lower()} for {name}"
            )
            yield Problem(
                problem_ids.RUNTIME_CGROUP_DRIVER,
                fault_if_kubelet_runs(context.kubelet) if is_default else Severity.WARNING,
                seen=f"the {name} handler's cgroup driver is {driver}, but {user}'s is {wanted}",
                fix=(
                    f"Drain the node, set {setting} in {context.runtime.config}, "
                    f"then: systemctl restart {context.unit}"
                ),
                why="Its pods fail to start, or are restarted repeatedly.",
            )


def _asks_runtime(context: CheckContext) -> bool:
    """Whether kubelet is new enough to ask the runtime for the cgroup driver to use."""
    try:
        output = programs.run(context.root, "kubelet", "--version", timeout=context.timeout).stdout
    except programs.ProgramError:
        return False
    return version_key(output) >= FIRST_KUBELET_TO_ASK_FOR_THE_DRIVER
