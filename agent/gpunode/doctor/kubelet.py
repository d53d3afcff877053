"""Checks kubelet, and looks for conflicting device plugins that advertise the same GPUs."""

from collections.abc import Iterator, Mapping

from gpunode.deviceplugin.conflicts import find_conflicts
from gpunode.host.processes import Process
from gpunode.kubelet.discovery import Kubelet
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.processes import listener_pid
from gpunode.util.root import Root


def examine(root: Root, kubelet: Kubelet, sockets: Mapping[str, str]) -> Iterator[Fact | Problem]:
    """Checks kubelet. `sockets` has each vendor's pattern for conflicting plugins' socket names."""
    if kubelet.pid:
        cgroups = f", {kubelet.cgroup_driver} cgroups" if kubelet.cgroup_driver else ""
        yield Fact(Stage.KUBELET, f"{kubelet.distribution.value} runs{cgroups}")
    else:
        seen, fix = "no kubelet is installed", "Join the host to a cluster."
        if kubelet.installed:
            unit = kubelet.unit or "kubelet.service"
            seen, fix = f"{unit} is not running", f"systemctl start {unit}; journalctl -u {unit}"
        why = "Only kubelet can give a GPU to a pod."
        yield Problem(problem_ids.KUBELET_ABSENT, Severity.FAULT, seen, fix, why=why)

    for _, path in find_conflicts(root, sockets):
        yield Problem(
            problem_ids.KUBELET_RIVAL_PLUGIN,
            Severity.FAULT,
            seen=f"another GPU device plugin{_server_of(root, path)} listens on {path}",
            fix="ansible-playbook playbooks/migrate.yml",
            why="Two plugins would allocate the same GPUs, so the agent waits.",
        )


def _server_of(root: Root, path: str) -> str:
    """Returns a clause that names the process listening on a socket, if it answers."""
    pid = listener_pid(str(root.path(path)))
    return "" if pid is None else f", {Process(root, pid).name} (pid {pid}),"
