"""Plays kubelet to a running agent: reads its lists, and admits a pod for each device."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from grpclib import GRPCError
from grpclib.exceptions import StreamTerminatedError

from gpunode.gpucheck.comparison import Comparer, Reference
from gpunode.gpucheck.cuda import CudaCheck
from gpunode.gpucheck.replies import check_paths, container_of
from gpunode.gpucheck.results import Group, Result, State
from gpunode.gpucheck.serving import Serving
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.text import listed
from gpunode.vendors.nvidia.nvml.report import Report

ADMISSION_DEADLINE = 20


def devices_of(report: Report) -> dict[str, tuple[str, int | None]]:
    """Returns, by UUID, each device's name in the report and the minor number of its GPU."""
    devices = {}
    for gpu in report.gpus:
        if gpu.identity:
            devices[gpu.identity.uuid] = f"GPU {gpu.index}", gpu.identity.minor
            for device in gpu.structure.mig_devices:
                name = f"GPU {gpu.index} MIG device {device.index}"
                devices[device.uuid] = name, gpu.identity.minor
    return devices


def check_lists(
    serving: Serving, status: Mapping[str, Any], report: Report, comparer: Comparer
) -> Iterator[Result]:
    lists, names = serving.kubelet.devices.value, devices_of(report)
    yield Result(Group.KUBELET, "Register", State.OK, listed(sorted(lists)))
    devices = [device for devices in lists.values() for device in devices]
    ids = sorted(device.id for device in devices)
    yield comparer.compare("ListAndWatch", "", ids, Reference(lambda look: look.device_ids))
    causes = {
        unit["id"]: "; ".join(f"{each['id']}: {each['seen']}" for each in gpu["verdicts"])
        or unit["fault"]
        for gpu in status["gpus"]
        for unit in (gpu, *gpu["slices"])
    }
    for device in devices:
        state, detail = State.OK, device.health
        if device.health != "Healthy":
            cause = causes.get(device.id) or status["summary"]
            state, detail = State.FAULT, f"{device.health}, so it is not allocated: {cause}"
        yield Result(Group.KUBELET, "health", state, detail, names.get(device.id, [device.id])[0])


async def check_admissions(
    serving: Serving, kind: str, report: Report, cuda: CudaCheck, replies: list[str]
) -> AsyncIterator[Result]:
    """Yields the results for each healthy device, and adds each reply to `replies` as JSON."""
    kubelet, devices, name = serving.kubelet, devices_of(report), f"{kind}: Allocate"
    for resource in sorted(kubelet.devices.value):
        for _ in kubelet.allocatable(resource):
            before = kubelet.allocated
            try:
                reply = await serving.clock.within(ADMISSION_DEADLINE, kubelet.admit(resource, 1))
            except (GpunodeError, GRPCError, StreamTerminatedError, OSError) as error:
                yield Result(Group.KUBELET, name, State.FAULT, f"{resource}: {describe(error)}")
                break
            [device_id] = kubelet.allocated - before
            subject, minor = devices.get(device_id, (device_id, None))
            replies.append(json.dumps({"device": device_id, **MessageToDict(reply)}))
            yield Result(Group.KUBELET, name, State.OK, resource, subject)
            container = container_of(serving.root, reply)
            for result in check_paths(serving.root, container, minor, kind, subject):
                yield result
            outcome = await cuda.run(container, device_id)
            yield Result(Group.LIBCUDA, f"{kind}: cuInit", *outcome, subject)
