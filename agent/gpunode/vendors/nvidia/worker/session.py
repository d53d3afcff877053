"""Opens NVML, and answers the agent's questions.

Kubelet's first list waits for this process to load, so what is seldom needed is imported late.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from gpunode.util.root import Root
from gpunode.util.worker_server import WorkerServer
from gpunode.vendors.nvidia.nvml.report import (
    STALLED,
    Failure,
    GpuReport,
    Identity,
    NvmlRequest,
    Progress,
    Report,
)
from gpunode.vendors.nvidia.worker.calls import Calls, pci_address
from gpunode.vendors.nvidia.worker.listener import Listener
from gpunode.vendors.nvidia.worker.meters import MeterReader
from gpunode.vendors.nvidia.worker.processes import read_processes
from gpunode.vendors.nvidia.worker.structure import read_structure
from gpunode.vendors.nvidia.worker.telemetry import read_telemetry


class Session:
    def __init__(self, root: Root, tell: Callable[[object], None]) -> None:
        self._root = root
        self._tell = tell
        self._initialised = False
        self._identities: dict[int, Identity] = {}
        self._meters: defaultdict[str, MeterReader] = defaultdict(MeterReader)
        # Of the GPUs that answered last time, by address or else by UUID.
        self.handles: dict[str, Any] = {}
        self._indexes: dict[str, int] = {}
        self._count = 0

    def announce(self, name: str | None) -> None:
        """Tells the agent which of `handles` the next calls concern, if any."""
        self._tell(Progress(None if name is None else self._indexes[name], self._count))

    def report(self, question: NvmlRequest) -> Report:
        self.handles, self._count = {}, 0
        try:
            if not self._initialised:
                self.announce(None)  # Python's start is not to count against NVML's.
                _initialise()
                self._initialised = True
            optional = Calls()
            return Report(
                driver_version=optional(pynvml.nvmlSystemGetDriverVersion)
                or self._module_version(),
                cuda_version=optional(pynvml.nvmlSystemGetCudaDriverVersion),
                gpus=tuple(self._report_gpus(question)),
            )
        except pynvml.NVMLError as error:
            return Report(failure=_failure(error))

    def _module_version(self) -> str | None:
        from gpunode.vendors.nvidia import kernel

        return kernel.module_version(self._root)

    def _report_gpus(self, question: NvmlRequest) -> Iterator[GpuReport]:
        count = self._count = pynvml.nvmlDeviceGetCount()
        for index in range(count):
            if index in question.left_out_of(count):
                yield GpuReport(index, failure=STALLED)
            else:
                self._tell(Progress(index, count))
                yield self._report_gpu(index, question)
        self.announce(None)

    def _report_gpu(self, index: int, question: NvmlRequest) -> GpuReport:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            identity = self._identify(handle, self._identities.get(index))
            if identity != self._identities.get(index):
                self._identities[index] = identity
                self._tell(Progress(index, self._count, identity))
            telemetry, failed_calls = read_telemetry(handle)
            structure = read_structure(handle)
            meters = self._meters[identity.uuid].read(handle, structure, set(question.meters))
            processes = read_processes(handle) if question.list_processes else ()
            name = identity.pci_address or identity.uuid
            self.handles[name], self._indexes[name] = handle, index
            return GpuReport(
                index, identity, telemetry, None, failed_calls, structure, meters, processes
            )
        except pynvml.NVMLError as error:
            # A lost GPU no longer says who it is, so the answer from before stands in.
            return GpuReport(index, self._identities.get(index), failure=_failure(error))

    def _identify(self, handle: Any, known: Identity | None) -> Identity:
        optional = Calls()
        uuid = optional(pynvml.nvmlDeviceGetUUID, handle)
        is_whole = known and known.pci_address and known.name and known.minor is not None
        if known and is_whole and uuid == known.uuid:
            return known

        address = pci_address(optional(pynvml.nvmlDeviceGetPciInfo, handle))
        minor = optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        if address and (not uuid or minor is None):
            from gpunode.vendors.nvidia import kernel

            from_kernel = kernel.gpu_information(self._root, address)
            uuid = uuid or from_kernel.uuid
            minor = from_kernel.minor if minor is None else minor
        if not uuid:
            optional.raise_if_all_failed()
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        name = optional(pynvml.nvmlDeviceGetName, handle)
        serial = optional(pynvml.nvmlDeviceGetSerial, handle)
        return Identity(uuid, address, name or None, serial or None, minor)


def _initialise() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_FunctionNotFound:
        # pynvml only tries nvmlInitWithFlags, but every library has the plain entry point.
        pynvml._nvmlCheckReturn(pynvml._nvmlGetFunctionPointer("nvmlInit_v2")())


def _divide(steps: list[dict[str, Any]], fabric_seconds: float | None) -> object:
    from gpunode.vendors.nvidia.worker import mig

    try:
        _initialise()
        return mig.answer(steps, fabric_seconds)
    except pynvml.NVMLError as error:
        return {"error": str(error)}


def _failure(error: Any) -> Failure:
    return Failure(error.value, str(error))


def serve(root: Root) -> None:
    parent = WorkerServer()
    session = Session(root, parent.tell)
    listener = Listener(parent.tell, session.announce)

    def answer(line: str) -> object:
        if "mig" in (asked := json.loads(line)):
            return _divide(asked["mig"], asked["fabric_seconds"])
        question = NvmlRequest(**asked)
        report = session.report(question)
        if question.listen:
            report = replace(report, deafness=listener.follow(session.handles))
        return report

    parent.serve(answer)


def main(root_directory: str) -> None:
    serve(Root(Path(root_directory)))
