"""Finds the runtime that kubelet uses, which is not always the one in containerd.service."""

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
from gpunode.runtime.toml_read import lookup
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.state_file import StateFile, StateFileError

OVERRIDES_FILE = f"{STATE_DIRECTORY}/runtime-choice.json"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CRIO_SOCKET = "/run/crio/crio.sock"
# Where containerd's file sets its socket: before version 4 of the format, and from then on.
ADDRESS_KEYS = (("grpc", "address"), ("plugins", "io.containerd.server.v1.grpc", "address"))
UNKNOWN_SOCKET = "kubelet uses {}, which is neither containerd's socket nor CRI-O's"


class RuntimeKind(str, Enum):
    """Which runtime it is. A value is its name in messages."""

    CONTAINERD = "containerd"
    CRIO = "CRI-O"
    OTHER = "another runtime"


@dataclass(frozen=True)
class RuntimeOverrides:
    """The user's --config, --service and --socket, which take precedence over discovery.

    They are saved, so that `revert` and the doctor find the same runtime.
    """

    config: str | None = None
    service: str | None = None
    socket: str | None = None

    @classmethod
    def load(cls, root: Root) -> "RuntimeOverrides":
        """Returns the saved overrides, which are empty if none were saved."""
        try:
            return StateFile(root.path(OVERRIDES_FILE), cls, format=None).load() or cls()
        except StateFileError:
            raise GpunodeError(f"{OVERRIDES_FILE} is damaged: delete it") from None

    def as_text(self) -> str:
        return json.dumps(asdict(self)) + "\n"


@dataclass(frozen=True)
class Runtime:
    """A container runtime on the host: its socket, systemd unit, program and main config file."""

    kind: RuntimeKind
    socket: str
    # The unit to restart after a change. None if no daemon is known to read the config file.
    unit: str | None = None
    # None if the distribution has not unpacked its containerd yet.
    program: str | None = None
    config: str = ""
    # The distribution that generates the configuration and runs the daemon, if one does.
    owner: Distribution | None = None


@dataclass(frozen=True)
class _BundledContainerd:
    """The paths of a distribution's own containerd. "{data}" stands for its data directory."""

    program: str
    config: str
    socket: str


_BUNDLED = {
    Distribution.K3S: _BundledContainerd(
        "{data}/data/current/bin/containerd",
        "{data}/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
    Distribution.RKE2: _BundledContainerd(
        "{data}/bin/containerd",
        "{data}/agent/etc/containerd/config.toml",
        "/run/k3s/containerd/containerd.sock",
    ),
    Distribution.K0S: _BundledContainerd(
        "{data}/bin/containerd", "/etc/k0s/containerd.toml", "/run/k0s/containerd.sock"
    ),
    Distribution.MICROK8S: _BundledContainerd(
        "/snap/microk8s/current/bin/containerd",
        "{data}/args/containerd.toml",
        "/var/snap/microk8s/common/run/containerd.sock",
    ),
}


def find_runtime(root: Root, kubelet: Kubelet, overrides: RuntimeOverrides) -> Runtime | None:
    """Returns the runtime that kubelet uses or will use, or None if the host has none."""
    endpoint = overrides.socket or kubelet.runtime_endpoint
    socket = endpoint and _canonical(endpoint)
    bundled = _BUNDLED.get(kubelet.distribution)
    if bundled and socket in (None, bundled.socket):
        return _bundled_runtime(root, kubelet, bundled)
    if _is_crio(root, socket, overrides):
        program = programs.find(root, "crio")
        unit = overrides.service or "crio.service"
        crio = Runtime(
            RuntimeKind.CRIO, socket or CRIO_SOCKET, unit, program, "/etc/crio/crio.conf"
        )
        return crio if program else None
    if socket and "docker" in posixpath.basename(socket):
        return Runtime(RuntimeKind.OTHER, socket)
    return _containerd(root, socket, overrides)


def _bundled_runtime(root: Root, kubelet: Kubelet, bundled: _BundledContainerd) -> Runtime:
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


def _is_crio(root: Root, socket: str | None, overrides: RuntimeOverrides) -> bool:
    if socket or overrides.service:
        return "crio" in posixpath.basename(socket or overrides.service or "")
    if overrides.config or not programs.find(root, "crio"):
        return False
    return root.exists(CRIO_SOCKET) or not programs.find(root, "containerd")


def _containerd(root: Root, socket: str | None, overrides: RuntimeOverrides) -> Runtime | None:
    # If the user named a unit and no socket, the default socket may belong to another daemon.
    daemon = (
        _listener(root, socket or CONTAINERD_SOCKET) if socket or not overrides.service else None
    )
    unit = overrides.service or (daemon and unit_of(daemon)) or "containerd.service"
    command = daemon.arguments if daemon else _containerd_command(root, unit)
    program = programs.find(root, command[0] if command else "containerd")
    if program is None:
        return None

    daemon_config = posixpath.join(
        "/", flag(command, "--config", "-config", "-c") or CONTAINERD_CONFIG
    )
    config = overrides.config or daemon_config
    is_unused = command and root.path(config).resolve() != root.path(daemon_config).resolve()
    if not daemon and socket != CONTAINERD_SOCKET:
        address = flag(command, "--address", "-address", "-a") or _address(root, config)
        if socket and address and socket != _canonical(address) and overrides == RuntimeOverrides():
            return Runtime(RuntimeKind.OTHER, socket)
        socket = socket or (address and _canonical(address))
    unit_to_restart = None if is_unused else unit
    return Runtime(
        RuntimeKind.CONTAINERD, socket or CONTAINERD_SOCKET, unit_to_restart, program, config
    )


def _listener(root: Root, socket: str) -> Process | None:
    pid = listener_pid(root, socket)
    process = Process(root, pid) if pid else None
    return process if process and process.name == "containerd" and is_host_daemon(process) else None


def _containerd_command(root: Root, unit: str) -> list[str]:
    """Returns a unit's containerd command line, or an empty list if it cannot be told.

    The unit's files are read directly, because systemd is not running while an image is built.
    """
    main = next(
        filter(root.exists, (f"{directory}/{unit}" for directory in UNIT_DIRECTORIES)), None
    )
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
    """Returns the socket that containerd's files set, or None if they cannot be read.

    The error is ignored here, since the next step that reads the files reports it.
    """
    try:
        files = load_files(root, config, globs_from_file=True, substitutes={})
    except (GpunodeError, OSError):
        return None
    stated = [lookup(file.tree, key) for file in files for key in ADDRESS_KEYS]
    return next((str(address) for address in reversed(stated) if address), CONTAINERD_SOCKET)


def _canonical(endpoint: str) -> str:
    return re.sub(r"^/var/run/", "/run/", posixpath.normpath(endpoint.removeprefix("unix://")))
