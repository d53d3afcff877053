"""Finds out whether the running runtime and kubelet both accept CDI devices.

Older versions drop CDI devices without an error, so a pod would start without its GPUs.
"""

import json
from dataclasses import dataclass
from functools import partial

from gpunode.host import programs
from gpunode.kubelet.discovery import Kubelet, find_kubelet
from gpunode.kubelet.layouts import Distribution
from gpunode.runtime import cri
from gpunode.runtime.discovery import RuntimeOverrides, find_runtime
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.util.text import version_key

# In an older kubelet, a feature gate can turn CDI devices off.
FIRST_KUBELET = (1, 31)
FIRST_RUNTIMES = {"containerd": (1, 7, 2), "cri-o": (1, 29)}
SPEC_DIRECTORIES = {"/run/cdi", "/var/run/cdi"}
# These distributions embed kubelet, and report its version as their own.
PROGRAMS = {Distribution.K3S: "k3s", Distribution.RKE2: "rke2"}
TIMEOUT = 20


@dataclass(frozen=True)
class CdiSupport:
    """Whether CDI devices can be used, and for how long that answer is valid."""

    # Why CDI devices cannot be used. None if they can.
    obstacle: str | None
    # The answer is valid for as long as the runtime's socket keeps this identity.
    socket: str | None = None
    socket_identity: str | None = None
    # The program that containerd's default handler runs in place of runc, if any.
    default_program: str | None = None
    # Whether the query itself failed, so that another attempt may give another result.
    has_failed: bool = False


async def find_support(root: Root) -> CdiSupport:
    """Queries the running runtime and kubelet. A failure is returned, not raised."""
    kubelet = await in_thread(partial(find_kubelet, root))
    try:
        runtime = await in_thread(lambda: find_runtime(root, kubelet, RuntimeOverrides.load(root)))
        if runtime is None:
            return CdiSupport("no container runtime is installed")
        identity = cri.socket_identity(root, runtime.socket)
        name, version, config_json = await cri.describe_runtime(root, runtime.socket)
        obstacle = runtime_obstacle(name, version, config_json)
        obstacle = obstacle or await in_thread(partial(_kubelet_obstacle, root, kubelet))
    except (GpunodeError, OSError) as error:
        return CdiSupport(str(error), has_failed=True)
    return CdiSupport(obstacle, runtime.socket, identity, default_program(config_json))


def default_program(config_json: str) -> str | None:
    """Returns the default handler's BinaryName from the configuration that containerd reports."""
    try:
        config = json.loads(config_json)["containerd"]
        program = config["runtimes"][config["defaultRuntimeName"]]["options"]["BinaryName"]
    except (ValueError, LookupError, TypeError):
        return None
    return str(program) if program else None


def runtime_obstacle(name: str, version: str, config_json: str) -> str | None:
    """Returns why this runtime cannot accept CDI devices, or None if it can."""
    if name not in FIRST_RUNTIMES or version_key(version) < FIRST_RUNTIMES[name]:
        return f"{name} {version} is not known to accept CDI devices"
    if name != "containerd":
        return None
    try:
        config = json.loads(config_json)
        # A release that has removed the setting has CDI always on.
        is_enabled = config.get("enableCDI", version_key(version) >= (2,))
        directories = {path.rstrip("/") for path in config.get("cdiSpecDirs") or ()}
    except (ValueError, AttributeError, TypeError):
        return "containerd does not report its configuration"
    if not is_enabled:
        return "enable_cdi is off in the running containerd"
    return None if directories & SPEC_DIRECTORIES else "containerd does not read /var/run/cdi"


def _kubelet_obstacle(root: Root, kubelet: Kubelet) -> str | None:
    if kubelet.pid is None:
        return "kubelet is not running"
    program = PROGRAMS.get(kubelet.distribution, "kubelet")
    output = programs.run(root, program, "--version", timeout=TIMEOUT).stdout
    version = next(
        (word for word in output.split() if word.startswith("v1.")), "of unknown version"
    )
    if version_key(version) < FIRST_KUBELET:
        return f"kubelet {version} is not known to pass CDI devices on"
    return None
