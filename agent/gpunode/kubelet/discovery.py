"""Finds the kubelet that is running or installed on this host."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.host.processes import Process, processes
from gpunode.kubelet.layouts import (
    CONFIG_FILES,
    DEFAULT_CERTIFICATE_DIRECTORY,
    DEFAULT_ROOT_DIRECTORY,
    LAYOUTS,
    UNIT_DIRECTORIES,
    Distribution,
    DistributionLayout,
)
from gpunode.kubelet.settings import (
    arguments_of,
    data_directory_of,
    flag,
    flag_as_given,
    read_settings,
    switch,
)
from gpunode.util.root import Root


@dataclass(frozen=True)
class Kubelet:
    """What is known of the host's kubelet. Paths are the host's, and None means unknown."""

    distribution: Distribution = Distribution.PLAIN
    # The systemd unit that runs it.
    unit: str | None = None
    pid: int | None = None
    installed: bool = False
    root_directory: str = DEFAULT_ROOT_DIRECTORY
    kubeconfig: str | None = None
    # A socket's path, without "unix://".
    runtime_endpoint: str | None = None
    cgroup_driver: str | None = None
    # Where a distribution keeps its own files, such as /var/lib/rancher/k3s.
    data_directory: str | None = None
    # This may be empty, which means no file. If it is not set, kubelet uses /etc/resolv.conf.
    resolv_conf: str | None = None
    # The file in which kubelet keeps its current client certificate, if it rotates that.
    rotated_certificate: str | None = None
    hostname_override: str | None = None


def find_kubelet(root: Root) -> Kubelet:
    """Returns the running kubelet, or else the installed one. Unreadable facts are left out."""
    for process, distribution in _running(root):
        kubelet = _describe(root, distribution, process)
        # A process loses its arguments as it exits, and would then seem to have default settings.
        if any(process.arguments):
            return kubelet
    installed = _installed(root)
    return _describe(root, installed, None) if installed else Kubelet()


def _describe(root: Root, distribution: Distribution, process: Process | None) -> Kubelet:
    layout = LAYOUTS[distribution]
    arguments = arguments_of(root, distribution, process)
    data = data_directory_of(root, distribution, arguments)

    def expand(template: str) -> str:
        return template.replace("{data}", data or "")

    config = flag(arguments, "--config")
    if process is None and distribution is Distribution.PLAIN:
        config = config or next(filter(root.exists, CONFIG_FILES), None)
    drop_ins = flag(arguments, "--config-dir") or expand(layout.drop_ins or "")
    settings = read_settings(root, config, drop_ins)
    endpoint = flag(arguments, "--container-runtime-endpoint")
    endpoint = endpoint or settings.get("containerRuntimeEndpoint") or layout.runtime_endpoint
    resolv_conf = flag_as_given(arguments, "--resolv-conf")
    rotates = switch(arguments, "--rotate-certificates")
    if rotates is None:
        rotates = settings.get("rotateCertificates") == "true"
    certificates = flag(arguments, "--cert-dir") or DEFAULT_CERTIFICATE_DIRECTORY
    return Kubelet(
        distribution=distribution,
        unit=(process and unit_of(process)) or _unit(root, layout),
        pid=process.pid if process else None,
        installed=True,
        root_directory=flag(arguments, "--root-dir") or expand(layout.root_directory),
        kubeconfig=flag(arguments, "--kubeconfig")
        or next(filter(root.exists, map(expand, layout.kubeconfigs)), None),
        runtime_endpoint=endpoint.removeprefix("unix://") if endpoint else None,
        cgroup_driver=flag(arguments, "--cgroup-driver") or settings.get("cgroupDriver"),
        data_directory=data,
        resolv_conf=settings.get("resolvConf") if resolv_conf is None else resolv_conf,
        rotated_certificate=f"{certificates}/kubelet-client-current.pem" if rotates else None,
        hostname_override=flag(arguments, "--hostname-override"),
    )


def is_host_daemon(process: Process) -> bool:
    """Returns whether root runs the process outside any container.

    That rules out a user's program of the same name, and the kubelet of a kind node.
    """
    pids = re.search(r"^NSpid:(.*)", process.read("status"), re.MULTILINE)
    return not process.real_uid and (pids is None or len(pids[1].split()) < 2)


def unit_of(process: Process) -> str | None:
    """Returns the systemd service to which the process belongs, if there is one."""
    units = re.findall(r"/([^/\n]+\.service)(?=/|$)", process.read("cgroup"), re.MULTILINE)
    return units[0] if units else None


def _running(root: Root) -> Iterator[tuple[Process, Distribution]]:
    for process in processes(root):
        distribution = _distribution_of(process)
        if distribution and is_host_daemon(process):
            yield process, distribution


def _distribution_of(process: Process) -> Distribution | None:
    name = process.name
    if name == "kubelite":
        return Distribution.MICROK8S
    if name.startswith("k3s"):
        # The same program is also kubectl, crictl and ctr.
        is_node = {"server", "agent"} & set(" ".join(process.arguments).split()[1:2])
        return Distribution.K3S if is_node else None
    if name != "kubelet":
        return None
    paths = " ".join([process.arguments[0], flag(process.arguments, "--kubeconfig") or ""])
    unit = unit_of(process)
    for distribution in (Distribution.RKE2, Distribution.K0S):
        layout = LAYOUTS[distribution]
        if unit in layout.units or f"/{layout.program}/" in paths:
            return distribution
    return Distribution.PLAIN


def _installed(root: Root) -> Distribution | None:
    """Returns the distribution that is installed, if any.

    If several have left files, it prefers one that starts at boot, then one that has a kubeconfig.
    """

    def evidence(distribution: Distribution) -> tuple[bool, bool, bool]:
        layout = LAYOUTS[distribution]
        data = layout.data_directory or ""
        return (
            any(_is_enabled(root, unit) for unit in layout.units),
            any(root.exists(path.replace("{data}", data)) for path in layout.kubeconfigs),
            bool(_unit(root, layout) or programs.find(root, layout.program)),
        )

    likeliest = max(LAYOUTS, key=evidence)
    return likeliest if any(evidence(likeliest)) else None


def _is_enabled(root: Root, unit: str) -> bool:
    return unit in (root.names("/etc/systemd/system/multi-user.target.wants") or ())


def _unit(root: Root, layout: DistributionLayout) -> str | None:
    enabled = [unit for unit in layout.units if _is_enabled(root, unit)]
    present = [
        unit
        for unit in layout.units
        if any(root.exists(f"{directory}/{unit}") for directory in UNIT_DIRECTORIES)
    ]
    return next(iter(enabled + present), None)
