"""Acts as kubelet: checks the agent's device lists, and admits a pod for each device."""

import json
import os
import posixpath
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict
from grpclib import GRPCError
from grpclib.exceptions import StreamTerminatedError

from gpunode.gpucheck.agent_process import AgentProcess
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.resources.injection import cdi
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import PODS_DIRECTORY
from gpunode.util.text import listed
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer, Reference
from gpunode.vendors.nvidia.crosscheck.container import Container, CudaCheck, check_paths
from gpunode.vendors.nvidia.crosscheck.readings import devices_of
from gpunode.vendors.nvidia.crosscheck.results import CheckState, Group, Result
from gpunode.vendors.nvidia.crosscheck.scratch_root import ScratchRoot
from gpunode.vendors.nvidia.nvml.report import NvmlReport

ADMISSION_DEADLINE = 20
# The position of the program in a hook's arguments, where it follows `sh -c SCRIPT SECONDS`.
HOOK_PROGRAM = 4


def check_lists(
    agent: AgentProcess, status: Mapping[str, Any], report: NvmlReport, comparer: Comparer
) -> Iterator[Result]:
    lists, names = agent.kubelet.devices.value, devices_of(report)
    yield Result(Group.KUBELET, "Register", CheckState.OK, listed(sorted(lists)))
    devices = [device for devices in lists.values() for device in devices]
    ids = sorted(device.id for device in devices)
    yield comparer.compare("ListAndWatch", "", ids, Reference(lambda sample: sample.device_ids))
    causes: dict[str, str] = {}
    for gpu in status["gpus"]:
        verdicts = "; ".join(f"{verdict['id']}: {verdict['seen']}" for verdict in gpu["verdicts"])
        causes |= {part["id"]: verdicts or part["fault"] for part in (gpu, *gpu["slices"])}
    for device in devices:
        state, detail = CheckState.OK, device.health
        if device.health != "Healthy":
            cause = causes.get(device.id) or status["summary"]
            state, detail = CheckState.FAULT, f"{device.health}, so it is not allocated: {cause}"
        yield Result(Group.KUBELET, "health", state, detail, names.get(device.id, [device.id])[0])


async def check_admissions(
    agent: AgentProcess, kind: str, report: NvmlReport, cuda: CudaCheck, responses: list[str]
) -> AsyncIterator[Result]:
    """Allocates and checks each healthy device, and appends each response to `responses`."""
    kubelet, devices, name = agent.kubelet, devices_of(report), f"{kind}: Allocate"
    for resource in sorted(kubelet.devices.value):
        for _ in kubelet.allocatable(resource):
            before = kubelet.allocated
            try:
                response = await agent.clock.within(ADMISSION_DEADLINE, kubelet.admit(resource, 1))
            except (GpunodeError, GRPCError, StreamTerminatedError, OSError) as error:
                detail = f"{resource}: {describe(error)}"
                yield Result(Group.KUBELET, name, CheckState.FAULT, detail)
                break
            [device_id] = kubelet.allocated - before
            subject, minor = devices.get(device_id, (device_id, None))
            responses.append(json.dumps({"device": device_id, **MessageToDict(response)}))
            yield Result(Group.KUBELET, name, CheckState.OK, resource, subject)
            container = container_of(agent.root, response)
            for result in check_paths(agent.root, container, minor, kind, subject):
                yield result
            outcome = await cuda.run(container, device_id)
            yield Result(Group.LIBCUDA, f"{kind}: cuInit", *outcome, subject)


def container_of(root: ScratchRoot, response: api.ContainerAllocateResponse) -> Container:
    """Returns what a container runtime would give a container for this Allocate response."""
    container = Container()
    for mount in response.mounts:
        _add_file(root, container, mount.container_path, mount.host_path)
    for device in response.devices:
        # When the path is a directory, a container runtime adds every device node in it.
        top = root.path(device.host_path)
        names = [path.relative_to(top) for path in top.rglob("*") if not path.is_dir()]
        for name in names if top.is_dir() else [Path()]:
            path = posixpath.normpath(f"{device.container_path}/{name}")
            container.nodes[path] = root.device_number(str(device.host_path / name))
        if not top.exists():
            container.missing.append(device.host_path)
    for cdi_device in response.cdi_devices:
        if not (found := list(_cdi_edits(root, cdi_device.name))):
            container.missing.append(f"the CDI device {cdi_device.name}")
        for edits in found:
            _apply(root, container, edits)
    return container


def _add_file(root: ScratchRoot, container: Container, path: str, host_path: str) -> None:
    container.files[path] = Path(os.path.realpath(root.path(host_path)))
    # When a driver file has been removed, the agent points its symlink at an empty file.
    is_gone = container.files[path] == root.path(f"{PODS_DIRECTORY}/empty").resolve()
    if is_gone or not root.exists(host_path):
        container.missing.append(host_path)


def _cdi_edits(root: ScratchRoot, name: str) -> Iterator[dict[str, Any]]:
    """Yields the common edits of the CDI spec that defines this device, then the device's own."""
    kind, _, device_name = name.partition("=")
    for path in sorted(root.path(cdi.DIRECTORY).glob("*.json")):
        spec = json.loads(path.read_bytes())
        for device in spec["devices"] if spec["kind"] == kind else ():
            if device["name"] == device_name:
                yield spec.get("containerEdits", {})
                yield device["containerEdits"]


def _apply(root: ScratchRoot, container: Container, edits: Mapping[str, Any]) -> None:
    for node in edits.get("deviceNodes", ()):
        container.nodes[node["path"]] = os.makedev(node["major"], node["minor"])
    for mount in edits.get("mounts", ()):
        _add_file(root, container, mount["containerPath"], mount["hostPath"])
    for hook in edits.get("hooks", ()):
        own = (word for word in hook["args"] if word.startswith(PODS_DIRECTORY))
        for path in (hook["path"], *hook["args"][HOOK_PROGRAM : HOOK_PROGRAM + 1], *own):
            container.hook_paths.append(path)
            is_outside = not path.startswith(PODS_DIRECTORY) and Path(path).exists()
            if not is_outside and not root.exists(path):
                container.missing.append(path)
