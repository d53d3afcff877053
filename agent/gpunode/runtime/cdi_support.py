"""Whether the running runtime and kubelet both take CDI devices. Older ones drop them silently."""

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

# Before this, a feature gate can make it drop them.
FIRST_KUBELET = (1, 31)
FIRST_RUNTIMES = {"containerd": (1, 7, 2), "cri-o": (1, 29)}
SPEC_DIRECTORIES = {"/run/cdi", "/var/run/cdi"}
# These have kubelet's version as their own.
PROGRAMS = {Distribution.K3S: "k3s", Distribution.RKE2: "rke2"}
TIMEOUT = 20


@dataclass(frozen=True)
class Support:
    # None: both take them.
    obstacle: str | None
    # The answer holds for as long as this socket has this incarnation.
    socket: str | None = None
    incarnation: str | None = None
    # What containerd's default handler runs in place of runc, if anything.
    default_program: str | None = None
    # The question could not be answered, so asking again may give another result.
    has_failed: bool = False


async def find_support(root: Root) -> Support:
    kubelet = await in_thread(partial(find_kubelet, root))
    try:
        runtime = await in_thread(
            lambda: find_runtime(root, kubelet, RuntimeOverrides.recall(root))
        )
        if runtime is None:
            return Support("no container runtime is installed")
        incarnation = cri.socket_identity(root, runtime.socket)
        name, version, config_json = await cri.describe_runtime(root, runtime.socket)
        obstacle = runtime_obstacle(name, version, config_json)
        obstacle = obstacle or await in_thread(partial(_kubelet_obstacle, root, kubelet))
    except (GpunodeError, OSError) as error:
        return Support(str(error), has_failed=True)
    return Support(obstacle, runtime.socket, incarnation, default_program(config_json))


def default_program(config_json: str) -> str | None:
    """Returns the default handler's BinaryName from the configuration that containerd reports."""
    try:
        config = json.loads(config_json)["containerd"]
        program = config["runtimes"][config["defaultRuntimeName"]]["options"]["BinaryName"]
    except (ValueError, LookupError, TypeError):
        return None
    return str(program) if program else None


def runtime_obstacle(name: str, version: str, config_json: str) -> str | None:
    if name not in FIRST_RUNTIMES or version_key(version) < FIRST_RUNTIMES[name]:
        return f"{name} {version} is not known to take CDI devices"
    if name != "containerd":
        return None
    try:
        config = json.loads(config_json)
        # A release that has dropped the switch has it on.
        is_enabled = config.get("enableCDI", version_key(version) >= (2,))
        directories = {each.rstrip("/") for each in config.get("cdiSpecDirs") or ()}
    except (ValueError, AttributeError, TypeError):
        return "containerd does not show its configuration"
    if not is_enabled:
        return "enable_cdi is off in the running containerd"
    return None if directories & SPEC_DIRECTORIES else "containerd does not read /var/run/cdi"


def _kubelet_obstacle(root: Root, kubelet: Kubelet) -> str | None:
    if kubelet.pid is None:
        return "kubelet is not running"
    program = PROGRAMS.get(kubelet.distribution, "kubelet")
    said = programs.run(root, program, "--version", timeout=TIMEOUT).stdout
    version = next((word for word in said.split() if word.startswith("v1.")), "of unknown version")
    if version_key(version) < FIRST_KUBELET:
        return f"kubelet {version} is not known to pass CDI devices on"
    return None
