"""Restarts a runtime when that harms no container, and waits for it to serve CRI again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpunode.host import programs, systemd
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
    """The runtime did not work after a restart."""


@dataclass(frozen=True)
class RuntimeService:
    """A runtime's daemon, as systemd or a distribution runs it."""

    root: Root
    runtime: Runtime
    # k0s watches its drop-ins, and restarts containerd by itself when one changes.
    restarts_itself: bool = False

    @property
    def name(self) -> str:
        if self.restarts_itself:
            return "k0s's containerd"
        return self.runtime.unit or "the distribution's containerd"

    def socket_identity(self) -> str | None:
        return socket_identity(self.root, self.runtime.socket)

    def cri_state(self) -> CriState:
        return cri_state(self.root, self.runtime.socket)

    def has_ended_since(self, previous: str | None) -> bool:
        """Whether the daemon whose socket had this identity has stopped or been replaced."""
        # A daemon that was killed leaves its socket behind, with the same identity.
        return self.socket_identity() != previous or self.cri_state() is CriState.STOPPED

    def is_running(self) -> bool:
        return self._unit_state() == "active" or self.cri_state() is not CriState.STOPPED

    def is_broken(self, serves_cri: bool) -> bool:
        """Whether the daemon should be running and does not work. A stopped unit is not broken."""
        is_meant_to_run = self._unit_state() in ("active", "activating", "failed")
        return is_meant_to_run and not _is_working(self.cri_state(), serves_cri)

    def restart_obstacle(self) -> str | None:
        """Returns why the restart must be left to the user, or None if it is safe."""
        if self.restarts_itself:
            return None
        if self.runtime.owner:
            return f"it is part of {self.runtime.owner.value}, and so is kubelet"
        dependencies = ("RequiredBy", "BoundBy", "ConsistsOf")
        unit = systemd.properties(self.root, self.name, "ActiveState", "KillMode", *dependencies)
        if unit.get("ActiveState", "inactive") == "inactive":
            return "systemd does not run it under that name"
        # containerd's shims run in its unit's cgroup, so systemd may kill them with it. CRI-O's
        # containers have their own scopes.
        kill_mode = unit.get("KillMode")
        if self.runtime.kind is RuntimeKind.CONTAINERD and kill_mode not in ("process", "none"):
            return f"with KillMode={kill_mode}, a restart would end every container"
        dependents = {name for relation in dependencies for name in unit.get(relation, "").split()}
        if running := sorted(name for name in dependents if systemd.is_active(self.root, name)):
            return f"systemd would restart {listed(running)} with it"
        return None

    def restart(self, previous: str | None, serves_cri: bool) -> None:
        """Restarts the daemon and waits until it works.

        `previous` is its socket identity from before the files changed.
        """
        if self.restarts_itself:
            self._wait(lambda: self.socket_identity() != previous, lambda: "k0s did not restart it")
        else:
            # systemd refuses to start a unit that has just failed several times.
            programs.run(self.root, "systemctl", "reset-failed", "--", self.name, check=False)
            programs.run(self.root, "systemctl", "restart", "--", self.name, timeout=DEADLINE)
        self._wait(lambda: self._has_restarted(serves_cri), lambda: f"it {self.cri_state().value}")

    def _has_restarted(self, serves_cri: bool) -> bool:
        state = self.cri_state()
        if _is_working(state, serves_cri):
            return True
        if state is CriState.ABSENT:
            raise RestartError(f"it {state.value}")
        if not self.restarts_itself and self._unit_state() != "active":
            raise RestartError("it exited right after it started")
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
        return systemd.properties(self.root, self.name, "ActiveState").get("ActiveState")


def runtime_service(root: Root, runtime: Runtime) -> RuntimeService | None:
    """Returns the runtime's daemon, or None if none is known to read its configuration."""
    if runtime.owner is Distribution.K0S and is_generated(root, runtime):
        return RuntimeService(root, runtime, restarts_itself=True)
    return RuntimeService(root, runtime) if runtime.unit or runtime.owner else None


def _is_working(state: CriState, serves_cri: bool) -> bool:
    return state is CriState.READY or (state is CriState.ABSENT and not serves_cri)
