"""Restarts a runtime where that harms nothing, and sees CRI come back."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpunode.host import programs, units
from gpunode.kubelet.layouts import Distribution
from gpunode.runtime.cri import CriState, cri_state, socket_identity
from gpunode.runtime.discovery import Runtime, RuntimeKind
from gpunode.runtime.distributions import is_generated
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed

# containerd reconnects to every container before it serves, which takes a while on a full node.
DEADLINE = 120
INTERVAL = 0.1


class RestartError(GpunodeError):
    pass


@dataclass(frozen=True)
class Service:
    root: Root
    runtime: Runtime
    # k0s watches its drop-ins, and restarts containerd by itself when one changes.
    restarts_itself: bool = False

    @property
    def name(self) -> str:
        if self.restarts_itself:
            return "k0s's containerd"
        return self.runtime.unit or "the distribution's containerd"

    def incarnation(self) -> str | None:
        return socket_identity(self.root, self.runtime.socket)

    def cri_state(self) -> CriState:
        return cri_state(self.root, self.runtime.socket)

    def has_ended_since(self, previous: str | None) -> bool:
        # One that was killed leaves its socket behind.
        return self.incarnation() != previous or self.cri_state() is CriState.STOPPED

    def is_running(self) -> bool:
        return self._unit_state() == "active" or self.cri_state() is not CriState.STOPPED

    def is_broken(self, serves_cri: bool) -> bool:
        """Meant to run, unlike one that the operator has stopped, and not doing its work."""
        is_meant_to_run = self._unit_state() in ("active", "activating", "failed")
        return is_meant_to_run and not _is_well(self.cri_state(), serves_cri)

    def hindrance(self) -> str | None:
        """Why a restart is the operator's to do."""
        if self.restarts_itself:
            return None
        if self.runtime.owner:
            return f"it is part of {self.runtime.owner.value}, as kubelet is"
        dependencies = ("RequiredBy", "BoundBy", "ConsistsOf")
        unit = units.properties(self.root, self.name, "ActiveState", "KillMode", *dependencies)
        if unit.get("ActiveState", "inactive") == "inactive":
            return "systemd does not run it under that name"
        # CRI-O's containers live in scopes of their own. containerd's shims are in its cgroup.
        if self.runtime.kind is RuntimeKind.CONTAINERD and unit.get("KillMode") not in (
            "process",
            "none",
        ):
            return f"with KillMode={unit.get('KillMode')} that would end every container"
        dependents = {name for each in dependencies for name in unit.get(each, "").split()}
        if running := sorted(name for name in dependents if units.is_active(self.root, name)):
            return f"systemd would restart {listed(running)} with it"
        return None

    def restart(self, previous: str | None, serves_cri: bool) -> None:
        """`previous` is the incarnation from before the files changed."""
        if self.restarts_itself:
            self._wait(lambda: self.incarnation() != previous, lambda: "k0s did not restart it")
        else:
            # A unit that has just failed a few times would be refused another start.
            programs.run(self.root, "systemctl", "reset-failed", "--", self.name, check=False)
            programs.run(self.root, "systemctl", "restart", "--", self.name, timeout=DEADLINE)
        self._wait(lambda: self._is_back(serves_cri), lambda: f"it {self.cri_state().value}")

    def _is_back(self, serves_cri: bool) -> bool:
        state = self.cri_state()
        if _is_well(state, serves_cri):
            return True
        if state is CriState.ABSENT:
            raise RestartError(f"it {state.value}")
        if not self.restarts_itself and self._unit_state() != "active":
            raise RestartError("it ended right after it had started")
        return False

    def _wait(self, is_done: Callable[[], bool], failure: Callable[[], str]) -> None:
        deadline = time.monotonic() + DEADLINE
        while not is_done():
            if time.monotonic() > deadline:
                raise RestartError(f"after {DEADLINE} s, {failure()}")
            time.sleep(INTERVAL)

    def _unit_state(self) -> str | None:
        if self.runtime.owner:
            return None
        return units.properties(self.root, self.name, "ActiveState").get("ActiveState")


def service_of(root: Root, runtime: Runtime) -> Service | None:
    if runtime.owner is Distribution.K0S and is_generated(root, runtime):
        return Service(root, runtime, restarts_itself=True)
    return Service(root, runtime) if runtime.unit or runtime.owner else None


def _is_well(state: CriState, serves_cri: bool) -> bool:
    return state is CriState.READY or (state is CriState.ABSENT and not serves_cri)
