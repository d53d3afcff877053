"""What the checks of the container runtime share."""

from dataclasses import dataclass

from gpunode.kubelet.discovery import Kubelet
from gpunode.model import Problem, Severity, problem_ids
from gpunode.runtime.discovery import Runtime
from gpunode.util.root import Root

CONFIGURE = "gpunode runtime configure"


@dataclass(frozen=True)
class CheckContext:
    """The runtime that is being checked, and the kubelet that uses it."""

    root: Root
    kubelet: Kubelet
    runtime: Runtime
    # The time limit for each program that a check runs, in seconds.
    timeout: float

    @property
    def unit(self) -> str:
        """The systemd unit to name in a fix."""
        owner = self.runtime.owner
        return self.runtime.unit or (owner.value.lower() if owner else "containerd")


def fault_if_kubelet_runs(kubelet: Kubelet) -> Severity:
    """Returns FAULT, or WARNING on a host that is still being set up and has no pods to fail."""
    return Severity.FAULT if kubelet.pid else Severity.WARNING


def unchecked(seen: str) -> Problem:
    return Problem(
        problem_ids.RUNTIME_UNCHECKED,
        Severity.UNCHECKED,
        seen=seen,
        fix="sudo gpunode doctor",
        why="The runtime may have a fault that this check could not see.",
    )
