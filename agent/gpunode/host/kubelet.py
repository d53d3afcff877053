"""Finds the host's kubelet, whichever distribution brought it, and reads how it is set up."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from gpunode.base.root import Root
from gpunode.host import programs
from gpunode.host.processes import Process, processes

KUBECONFIGS = (
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/var/lib/kubelet/kubeconfig",
)
UNIT_DIRECTORIES = (
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
# In the order in which kubeadm's unit passes their flags, then kubespray's file.
ENVIRONMENT_FILES = (
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/kubernetes/kubelet.env",
)
CONFIG_FILES = ("/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet-config.yaml")
MICROK8S_ARGUMENTS = "/var/snap/microk8s/current/args/kubelet"
SNAP_VARIABLES = {
    "SNAP_DATA": "/var/snap/microk8s/current",
    "SNAP_COMMON": "/var/snap/microk8s/common",
}
DEFAULT_ROOT_DIRECTORY = "/var/lib/kubelet"


class Distribution(str, Enum):
    PLAIN = "kubelet"
    K3S = "k3s"
    RKE2 = "RKE2"
    K0S = "k0s"
    MICROK8S = "MicroK8s"


@dataclass(frozen=True)
class Kubelet:
    """Paths are the host's. None means that nothing on the host says."""

    distribution: Distribution = Distribution.PLAIN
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


@dataclass(frozen=True)
class _Layout:
    """Where a distribution puts things. "{data}" stands for its data directory."""

    program: str
    units: tuple[str, ...]
    kubeconfigs: tuple[str, ...]
    data_directory: str | None = None
    root_directory: str = DEFAULT_ROOT_DIRECTORY
    runtime_endpoint: str | None = None
    drop_ins: str | None = None


def _rancher(name: str, units: tuple[str, ...]) -> _Layout:
    return _Layout(
        program=name,
        units=units,
        kubeconfigs=("{data}/agent/kubelet.kubeconfig",),
        data_directory=f"/var/lib/rancher/{name}",
        runtime_endpoint="/run/k3s/containerd/containerd.sock",
        drop_ins="{data}/agent/etc/kubelet.conf.d",
    )


_LAYOUTS = {
    Distribution.K3S: _rancher("k3s", ("k3s.service", "k3s-agent.service")),
    Distribution.RKE2: _rancher("rke2", ("rke2-server.service", "rke2-agent.service")),
    Distribution.K0S: _Layout(
        program="k0s",
        units=("k0sworker.service", "k0scontroller.service"),
        kubeconfigs=("{data}/kubelet.conf",),
        data_directory="/var/lib/k0s",
        root_directory="{data}/kubelet",
        runtime_endpoint="/run/k0s/containerd.sock",
    ),
    Distribution.MICROK8S: _Layout(
        program="/snap/bin/microk8s",
        units=("snap.microk8s.daemon-kubelite.service",),
        kubeconfigs=("{data}/credentials/kubelet.config",),
        data_directory=SNAP_VARIABLES["SNAP_DATA"],
        root_directory="/var/snap/microk8s/common/var/lib/kubelet",
        runtime_endpoint="/var/snap/microk8s/common/run/containerd.sock",
    ),
    Distribution.PLAIN: _Layout(
        program="kubelet",
        units=("kubelet.service",),
        kubeconfigs=("/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"),
    ),
}


def find_kubelet(root: Root) -> Kubelet:
    """The kubelet that runs, or else the one that is installed. What cannot be read is left out."""
    process, distribution = _running(root) or (None, _installed(root))
    if distribution is None:
        return Kubelet()
    layout = _LAYOUTS[distribution]
    arguments = _arguments(root, distribution, process)
    data = _data_directory(root, distribution, arguments)

    def place(template: str) -> str:
        return template.replace("{data}", data or "")

    config = flag(arguments, "--config")
    if process is None and distribution is Distribution.PLAIN:
        config = config or next(filter(root.exists, CONFIG_FILES), None)
    drop_ins = flag(arguments, "--config-dir") or place(layout.drop_ins or "")
    settings = _settings(root, config, drop_ins)
    endpoint = flag(arguments, "--container-runtime-endpoint")
    endpoint = endpoint or settings.get("containerRuntimeEndpoint") or layout.runtime_endpoint
    return Kubelet(
        distribution=distribution,
        unit=(process and unit_of(process)) or _unit(root, layout),
        pid=process.pid if process else None,
        installed=True,
        root_directory=flag(arguments, "--root-dir") or place(layout.root_directory),
        kubeconfig=flag(arguments, "--kubeconfig")
        or next(filter(root.exists, map(place, layout.kubeconfigs)), None),
        runtime_endpoint=endpoint.removeprefix("unix://") if endpoint else None,
        cgroup_driver=flag(arguments, "--cgroup-driver") or settings.get("cgroupDriver"),
        data_directory=data,
    )


def flag(arguments: Sequence[str], *names: str) -> str | None:
    """The value that a Go program takes for a flag: the last, after "=" or as the next word."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], None], strict=False):
        name, equals, attached = word.partition("=")
        if name in names:
            value = attached if equals else following
    return value or None


def is_host_daemon(process: Process) -> bool:
    """Root's, and outside any container: neither a user's namesake nor a node of kind."""
    pids = re.search(r"^NSpid:(.*)", process.read("status"), re.MULTILINE)
    return not process.real_uid and (pids is None or len(pids[1].split()) < 2)


def unit_of(process: Process) -> str | None:
    units = re.findall(r"/([^/\n]+\.service)(?=/|$)", process.read("cgroup"), re.MULTILINE)
    return units[0] if units else None


def _running(root: Root) -> tuple[Process, Distribution] | None:
    for process in processes(root):
        distribution = _distribution_of(process)
        if distribution and is_host_daemon(process):
            return process, distribution
    return None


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
    signs = " ".join([process.arguments[0], flag(process.arguments, "--kubeconfig") or ""])
    unit = unit_of(process)
    for distribution in (Distribution.RKE2, Distribution.K0S):
        layout = _LAYOUTS[distribution]
        if unit in layout.units or f"/{layout.program}/" in signs:
            return distribution
    return Distribution.PLAIN


def _installed(root: Root) -> Distribution | None:
    """Where several have left traces, the one that starts at boot, then one that has joined."""

    def evidence(distribution: Distribution) -> tuple[bool, bool, bool]:
        layout = _LAYOUTS[distribution]
        data = layout.data_directory or ""
        return (
            any(_is_enabled(root, unit) for unit in layout.units),
            any(root.exists(path.replace("{data}", data)) for path in layout.kubeconfigs),
            bool(_unit(root, layout) or programs.find(root, layout.program)),
        )

    likeliest = max(_LAYOUTS, key=evidence)
    return likeliest if any(evidence(likeliest)) else None


def _is_enabled(root: Root, unit: str) -> bool:
    return unit in (root.names("/etc/systemd/system/multi-user.target.wants") or ())


def _unit(root: Root, layout: _Layout) -> str | None:
    enabled = [unit for unit in layout.units if _is_enabled(root, unit)]
    present = [
        unit
        for unit in layout.units
        if any(root.exists(f"{directory}/{unit}") for directory in UNIT_DIRECTORIES)
    ]
    return next(iter(enabled + present), None)


def _arguments(root: Root, distribution: Distribution, process: Process | None) -> list[str]:
    if distribution is Distribution.MICROK8S:
        text = root.read(MICROK8S_ARGUMENTS) or ""
        for name, value in SNAP_VARIABLES.items():
            text = text.replace(f"${{{name}}}", value).replace(f"${name}", value)
        return _words(text)
    if distribution is Distribution.K3S:
        return _k3s_arguments(root, process)
    if process:
        return process.arguments
    if distribution is not Distribution.PLAIN:
        return []
    assignments = _words("\n".join(root.read(path) or "" for path in ENVIRONMENT_FILES))
    values = (re.sub(r"^[A-Za-z_]+=", "", assignment) for assignment in assignments)
    return [word for value in values for word in value.split()]


def _k3s_arguments(root: Root, process: Process | None) -> list[str]:
    """k3s runs kubelet inside itself, so kubelet's flags are among k3s's own settings."""
    files = ["/etc/rancher/k3s/config.yaml"]
    files += [f"{files[0]}.d/{name}" for name in root.names(f"{files[0]}.d") or ()]
    words = [
        word
        for path in files
        for name, value in _entries(root, path)
        for word in (f"--{name.rstrip('+')}", value)
    ]
    # k3s overwrites its arguments with one string, and mostly leaves the flags out of it.
    words += " ".join(process.arguments).split() if process else []
    arguments = []
    for name, value in re.findall(r"--([a-z-]+)[=\0]([^\0]*)", "\0".join(words)):
        if name == "kubelet-arg":
            arguments.append(f"--{value.lstrip('-')}")
        elif name in ("data-dir", "container-runtime-endpoint"):
            arguments.append(f"--{name}={value}")
    return arguments


def _data_directory(root: Root, distribution: Distribution, arguments: Sequence[str]) -> str | None:
    layout = _LAYOUTS[distribution]
    if distribution in (Distribution.RKE2, Distribution.K0S):
        kubeconfig = flag(arguments, "--kubeconfig") or ""
        inside = layout.kubeconfigs[0].removeprefix("{data}")
        if kubeconfig.endswith(inside):
            return kubeconfig.removesuffix(inside)
    if distribution is Distribution.RKE2:
        chosen = dict(_entries(root, "/etc/rancher/rke2/config.yaml")).get("data-dir")
        return chosen or layout.data_directory
    return flag(arguments, "--data-dir") or layout.data_directory


def _settings(root: Root, config: str | None, drop_ins: str) -> dict[str, str]:
    files = [config] if config else []
    names = (root.names(drop_ins) or []) if drop_ins else []
    files += [posixpath.join(drop_ins, name) for name in names if name.endswith(".conf")]
    return {name: value for path in files for name, value in _entries(root, path)}


def _entries(root: Root, path: str) -> Iterator[tuple[str, str]]:
    """The plain values at the top of a YAML or JSON file; a list gives one for each item."""
    import yaml

    from gpunode.base.yamlfile import FileError, is_null, read_yaml

    try:
        document = read_yaml(root.path(path)) if root.exists(path) else None
    except (FileError, ValueError):
        return
    for key, value in document.value if isinstance(document, yaml.MappingNode) else ():
        for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if isinstance(item, yaml.ScalarNode) and not is_null(item):
                yield str(key.value), item.value


def _words(text: str) -> list[str]:
    """Line by line, so that a stray quote costs only its own line."""
    words = []
    for line in text.replace("\\\n", " ").replace("\0", "").splitlines():
        try:
            words += shlex.split(line, comments=True)
        except ValueError:
            words += line.replace('"', " ").replace("'", " ").split()
    return words
