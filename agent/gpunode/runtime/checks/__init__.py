"""The doctor's checks of the container runtime, which change nothing.

`daemon` checks the configuration, CRI and CDI. `handlers` checks the runtime handlers.
`our_changes` checks what `gpunode runtime configure` wrote.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpunode.kubelet.discovery import Kubelet
from gpunode.kubelet.layouts import Distribution
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.runtime.checks import daemon, handlers, our_changes
from gpunode.runtime.checks.context import CONFIGURE, CheckContext, fault_if_kubelet_runs, unchecked
from gpunode.runtime.cri import CriState, cri_state
from gpunode.runtime.discovery import (
    UNKNOWN_SOCKET,
    Runtime,
    RuntimeKind,
    RuntimeOverrides,
    find_runtime,
)
from gpunode.runtime.model import Handler
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

TIMEOUT = 2


@dataclass(frozen=True)
class RuntimeRequirements:
    """What the configured injection strategies need from the runtime."""

    cdi: bool
    handler: Handler
    # Whether the Allocate responses work only through the vendor's handler.
    toolkit: bool = False
    # Whether a handler with this program gives a container the GPUs that its environment names.
    exposes_gpus: Callable[[str | None], bool] = lambda _program: False


def examine_runtime(
    root: Root, kubelet: Kubelet, needs: RuntimeRequirements, timeout: float = TIMEOUT
) -> Iterator[Problem | Fact]:
    """Yields a fact that describes the runtime, and its problems. `timeout` is per program."""
    try:
        runtime = find_runtime(root, kubelet, RuntimeOverrides.load(root))
        if runtime is None:
            yield from _absent(kubelet)
        elif runtime.kind is RuntimeKind.OTHER:
            yield from _unknown(runtime)
        else:
            yield from _check_all(CheckContext(root, kubelet, runtime, timeout), needs)
    except (GpunodeError, OSError) as error:
        yield unchecked(describe(error))


def _absent(kubelet: Kubelet) -> Iterator[Problem | Fact]:
    yield Fact(Stage.RUNTIME, "none")
    yield Problem(
        problem_ids.RUNTIME_ABSENT,
        fault_if_kubelet_runs(kubelet),
        seen="neither containerd nor CRI-O is installed",
        fix=f"apt-get install containerd && {CONFIGURE}",
        why="No pod can run without a container runtime.",
    )


def _unknown(runtime: Runtime) -> Iterator[Problem | Fact]:
    yield Fact(Stage.RUNTIME, f"unknown, at {runtime.socket}")
    yield Problem(
        problem_ids.RUNTIME_UNKNOWN,
        Severity.UNCHECKED,
        seen=UNKNOWN_SOCKET.format(runtime.socket),
        fix=f"If it is containerd, run: {CONFIGURE} --service UNIT --socket {runtime.socket}",
        why="gpunode cannot tell whether this runtime can give GPUs to containers.",
    )


def _check_all(context: CheckContext, needs: RuntimeRequirements) -> Iterator[Problem | Fact]:
    state = cri_state(context.root, context.runtime.socket)
    summary = yield from daemon.check_configuration(context)
    # An outdated drop-in is reported first, since it may be why the daemon has stopped.
    if context.runtime.owner is Distribution.K0S:
        yield from our_changes.check_k0s_drop_in(context)
    if summary and context.runtime.kind is RuntimeKind.CRIO:
        yield from our_changes.check_crio_drop_in(context)
    yield from daemon.check_cri(context, state, summary)
    if summary and summary.cri_enabled:
        if needs.cdi:
            yield from daemon.check_cdi(summary)
        yield from handlers.check_vendor_handler(context, summary, needs.handler, needs.toolkit)
        yield from handlers.check_programs(context, summary, needs.handler)
        yield from handlers.check_default(context, summary, needs.handler, needs.exposes_gpus)
        yield from handlers.check_cgroup_drivers(context, summary)
    # Only root can read the saved originals and the runtime journal.
    if state is not CriState.FORBIDDEN:
        if summary:
            yield from our_changes.check_drift(context, summary)
        if state is not CriState.STOPPED:
            yield from our_changes.check_pending_restart(context)
