"""Checks that the runtime has a valid configuration, serves CRI and accepts CDI devices."""

from collections.abc import Generator, Iterator

from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.runtime import distributions
from gpunode.runtime.checks.context import CONFIGURE, CheckContext, fault_if_kubelet_runs, unchecked
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.cri import CriState
from gpunode.runtime.crio import Crio
from gpunode.runtime.discovery import RuntimeKind
from gpunode.runtime.model import CdiState, ConfigSummary
from gpunode.runtime.toml_read import ConfigError
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.text import listed


def check_configuration(
    context: CheckContext,
) -> Generator[Problem | Fact, None, ConfigSummary | None]:
    """Yields the runtime's description. Returns its configuration, if that can be read."""
    runtime, name = context.runtime, context.runtime.kind.value
    of_owner = f" of {runtime.owner.value}" if runtime.owner else ""
    try:
        if runtime.kind is RuntimeKind.CRIO:
            summary = Crio(context.root, runtime, context.timeout).summary()
        elif runtime.owner and not distributions.has_generated(context.root, runtime):
            yield Fact(Stage.RUNTIME, f"{name}{of_owner}, not set up yet")
            return None
        else:
            program = runtime.program or "containerd"
            containerd = Containerd(context.root, program, runtime.config, context.timeout)
            summary = containerd.effective().summary
    except ConfigError as error:
        yield Fact(Stage.RUNTIME, f"{name}{of_owner}, configuration invalid")
        yield _invalid(context, str(error))
        return None
    except (GpunodeError, OSError) as error:
        yield unchecked(describe(error))
        return None

    default = summary.default_handler
    handlers = sorted(summary.handlers, key=lambda handler: (handler != default, handler))
    details = f"CDI {summary.cdi.value}, handlers {listed(handlers)}"
    details = details if summary.cri_enabled else "CRI disabled"
    yield Fact(Stage.RUNTIME, f"{name} {summary.version}{of_owner}, {details}")
    if summary.cri_enabled and default not in summary.handlers:
        yield _invalid(context, f"the default handler {default!r} is not defined")
    return summary


def check_cri(
    context: CheckContext, state: CriState, summary: ConfigSummary | None
) -> Iterator[Problem]:
    seen = f"{context.runtime.kind.value} {state.value} ({context.runtime.socket})"
    if state is CriState.FORBIDDEN:
        yield unchecked(seen)
    elif state is CriState.STOPPED:
        yield Problem(
            problem_ids.RUNTIME_STOPPED,
            fault_if_kubelet_runs(context.kubelet),
            seen=seen,
            fix=f"systemctl start {context.unit}",
            why="Kubelet cannot start or watch any pod.",
        )
    if summary and not summary.cri_enabled:
        yield Problem(
            problem_ids.RUNTIME_CRI_DISABLED,
            fault_if_kubelet_runs(context.kubelet),
            seen=f"disabled_plugins lists CRI in {context.runtime.config} or one of its imports",
            fix=CONFIGURE,
            why="Kubelet needs CRI to run pods. Docker's containerd package disables it.",
        )
    elif state in (CriState.ABSENT, CriState.SILENT):
        yield Problem(
            problem_ids.RUNTIME_CRI_FAILED,
            fault_if_kubelet_runs(context.kubelet),
            seen=seen,
            fix=f"journalctl -b -u {context.unit} --grep 'level=(warning|error|fatal)'",
            why="Kubelet cannot start or watch any pod, although the runtime is running.",
        )


def check_cdi(summary: ConfigSummary) -> Iterator[Problem]:
    why = "Pods will start without their GPUs, and no error will be reported."
    if summary.cdi is CdiState.UNSUPPORTED:
        yield Problem(
            problem_ids.RUNTIME_CDI_UNSUPPORTED,
            Severity.FAULT,
            seen=f"containerd {summary.version} ignores the CDI devices that kubelet passes",
            fix=f"Install containerd 1.7.2 or later, then: {CONFIGURE}",
            why=why,
        )
    elif summary.cdi is CdiState.OFF:
        yield Problem(
            problem_ids.RUNTIME_CDI_OFF,
            Severity.FAULT,
            seen=f"enable_cdi is off in containerd {summary.version}",
            fix=CONFIGURE,
            why=why,
        )


def _invalid(context: CheckContext, seen: str) -> Problem:
    return Problem(
        problem_ids.RUNTIME_CONFIG_INVALID,
        Severity.FAULT,
        seen=seen,
        fix=f"Correct {context.runtime.config}, then: systemctl restart {context.unit}",
        why=f"{context.runtime.kind.value} cannot serve kubelet after its next start.",
    )
