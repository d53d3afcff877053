"""Finds the runtime that kubelet uses, which need not be the one called containerd.service."""

import json
import posixpath
import re
from dataclasses import asdict, dataclass
from enum import Enum

from gpunode.host import programs
from gpunode.host.originals import STATE_DIRECTORY
from gpunode.host.processes import Process
from gpunode.kubelet.discovery import Kubelet, is_host_daemon, unit_of
from gpunode.kubelet.layouts import UNIT_DIRECTORIES, Distribution
from gpunode.kubelet.settings import flag
from gpunode.runtime.containerd.files import load_files
from gpunode.runtime.cri import listener_pid
from gpunode.runtime.trees import lookup
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.state_file import StateFile, StateFileError

CHOICE_FILE = f"{STATE_DIRECTORY}/runtime-choice.json"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CRIO_SOCKET = "/run/crio/crio.sock"
# Before version 4 of containerd's file, and since.
ADDRESS_KEYS = (("grpc", "address"), ("plugins", "io.containerd.server.v1.grpc", "address"))


class RuntimeKind(str, Enum):
    CONTAINERD = "containerd"
    CRIO = "CRI-O"
    OTHER = "another runtime"


@dataclass(frozen=True)
class RuntimeOverrides:
    """What the operator said in place of discovery. It is kept for `revert` and the doctor."""

    config: str | None = None
    service: str | None = None
    socket: str | None = None

    @classmethod
    def recall(cls, root: Root) -> "RuntimeOverrides":
        try:
            return StateFile(root.path(CHOICE_FILE), cls, format=None).load() or cls()
        except StateFileError:
            raise GpunodeError(f"{CHOICE_FILE} is damaged: delete it") from None

    def as_text(self) -> str:
        return json.dumps(asdict(self)) + "\n"


@dataclass(frozen=True)
class Runtime:
    kind: RuntimeKind
    socket: str
    # What must restart for a change to count. None: no daemon is known to read these files.
    unit: str | None = None
    # None: a distribution that has not unpacked it yet.
    program: str | None = None
    config: str = ""
    # The distribution that generates the configuration and runs the daemon, if one does.
    owner: Distribution | None = None


@dataclass(frozen=True)
class _Bundled:
    """A distribution's own containerd. "{data}" stands for its data directory."""

    program: str
    config: str
    socket: str


_BUNDLED = {
    Distribution.K3S: _Bundled(
        "{data}/data/current/bin/containerd",
        "{data}/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
    Distribution.RKE2: _Bundled(
        "{data}/bin/containerd",
        "{data}/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
    Distribution.K0S: _Bundled(
        "{data}/bin/containerd", "/etc/k0s/containerd.toml", "/run/k0s/containerd.sock"
    ),
    Distribution.MICROK8S: _Bundled(
        "/snap/microk8s/current/bin/containerd",
        "{data}/args/containerd.toml",
        "/var/snap/microk8s/common/run/containerd.sock",
    ),
}


def find_runtime(root: Root, kubelet: Kubelet, choice: RuntimeOverrides) -> Runtime | None:
    """None if the host has no runtime at all."""
    endpoint = choice.socket or kubelet.runtime_endpoint
    socket = endpoint and _canonical(endpoint)
    bundled = _BUNDLED.get(kubelet.distribution)
    if bundled and socket in (None, bundled.socket):
        return _of_distribution(root, kubelet, bundled)
    if _is_crio(root, socket, choice):
        program = programs.find(root, "crio")
        unit = choice.service or "crio.service"
        crio = Runtime(
            RuntimeKind.CRIO, socket or CRIO_SOCKET, unit, program, "/etc/crio/crio.conf"
        )
        return crio if program else None
    if socket and "docker" in posixpath.basename(socket):
        return Runtime(RuntimeKind.OTHER, socket)
    return _containerd(root, socket, choice)


def _of_distribution(root: Root, kubelet: Kubelet, bundled: _Bundled) -> Runtime:
    data = kubelet.data_directory or ""
    is_snap = kubelet.distribution is Distribution.MICROK8S
    return Runtime(
        RuntimeKind.CONTAINERD,
        bundled.socket,
        unit="snap.microk8s.daemon-containerd.service" if is_snap else kubelet.unit,
        program=programs.find(root, bundled.program.replace("{data}", data)),
        config=bundled.config.replace("{data}", data),
        owner=kubelet.distribution,
    )


def _is_crio(root: Root, socket: str | None, choice: RuntimeOverrides) -> bool:
    if socket or choice.service:
        return "crio" in posixpath.basename(socket or choice.service or "")
    if choice.config or not programs.find(root, "crio"):
        return False
    return root.exists(CRIO_SOCKET) or not programs.find(root, "containerd")


def _containerd(root: Root, socket: str | None, choice: RuntimeOverrides) -> Runtime | None:
    # With a unit named and no socket, whoever listens at the usual one may be another daemon.
    daemon = _listener(root, socket or CONTAINERD_SOCKET) if socket or not choice.service else None
    unit = choice.service or (daemon and unit_of(daemon)) or "containerd.service"
    command = daemon.arguments if daemon else _containerd_command(root, unit)
    program = programs.find(root, command[0] if command else "containerd")
    if program is None:
        return None

    its_config = posixpath.join(
        "/", flag(command, "--config", "-config", "-c") or CONTAINERD_CONFIG
    )
    config = choice.config or its_config
    is_unread = command and root.path(config).resolve() != root.path(its_config).resolve()
    if not daemon and socket != CONTAINERD_SOCKET:
        address = flag(command, "--address", "-address", "-a") or _address(root, config)
        if socket and address and socket != _canonical(address) and choice == RuntimeOverrides():
            return Runtime(RuntimeKind.OTHER, socket)
        socket = socket or (address and _canonical(address))
    unit_to_restart = None if is_unread else unit
    return Runtime(
        RuntimeKind.CONTAINERD, socket or CONTAINERD_SOCKET, unit_to_restart, program, config
    )


def _listener(root: Root, socket: str) -> Process | None:
    pid = listener_pid(root, socket)
    process = Process(root, pid) if pid else None
    return process if process and process.name == "containerd" and is_host_daemon(process) else None


def _containerd_command(root: Root, unit: str) -> list[str]:
    """From the unit's files, as there is no systemd to ask while an image is baked."""
    main = next(filter(root.exists, (f"{each}/{unit}" for each in UNIT_DIRECTORIES)), None)
    drop_ins = {
        name: f"{directory}/{unit}.d/{name}"
        for directory in reversed(UNIT_DIRECTORIES)
        for name in root.names(f"{directory}/{unit}.d") or ()
        if name.endswith(".conf")
    }
    paths = filter(None, [main, *(drop_ins[name] for name in sorted(drop_ins))])
    text = "\n".join(root.read(path) or "" for path in paths).replace("\\\n", " ")
    commands = re.findall(r"^[ \t]*ExecStart[ \t]*=[ \t]*[-+!:]*(.*)", text, re.MULTILINE)
    words = [word.strip("\"'") for word in commands[-1].split()] if commands else []
    # A wrapper or a variable hides the real command line.
    is_plain = words and posixpath.basename(words[0]) == "containerd" and "$" not in commands[-1]
    return words if is_plain else []


def _address(root: Root, config: str) -> str | None:
    """None if the files cannot be read. Whoever reads them next says what is wrong."""
    try:
        files = load_files(root, config, globs_from_file=True, instead={})
    except (GpunodeError, OSError):
        return None
    stated = [lookup(file.tree, key) for file in files for key in ADDRESS_KEYS]
    return next((str(each) for each in reversed(stated) if each), CONTAINERD_SOCKET)


def _canonical(endpoint: str) -> str:
    return re.sub(r"^/var/run/", "/run/", posixpath.normpath(endpoint.removeprefix("unix://")))
