"""The NVML worker's entry point, which initialises NVML and handles the agent's requests.

Kubelet's first device list waits for this process to load, so modules that are seldom needed are
imported late. Other code recognises a worker by this module's path in its command line.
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
    NvmlReport,
    NvmlRequest,
    Progress,
)
from gpunode.vendors.nvidia.worker.calls import OptionalCalls, pci_address
from gpunode.vendors.nvidia.worker.listener import EventListener
from gpunode.vendors.nvidia.worker.meters import MeterReader
from gpunode.vendors.nvidia.worker.processes import read_processes
from gpunode.vendors.nvidia.worker.structure import read_structure
from gpunode.vendors.nvidia.worker.telemetry import read_telemetry


class NvmlSession:
    """This process's connection to NVML, with what it remembers between polls."""

    def __init__(self, root: Root, notify: Callable[[object], None]) -> None:
        self._root = root
        self._notify = notify
        self._initialised = False
        self._identities: dict[int, Identity] = {}
        self._meters: defaultdict[str, MeterReader] = defaultdict(MeterReader)
        # The GPUs that the last poll could read, by PCI address, or by UUID without one.
        self.handles: dict[str, Any] = {}
        self._indexes: dict[str, int] = {}
        self._count = 0

    def announce(self, name: str | None) -> None:
        """Tells the agent which GPU in `handles` the next calls concern. None means no GPU."""
        self._notify(Progress(None if name is None else self._indexes[name], self._count))

    def report(self, request: NvmlRequest) -> NvmlReport:
        """Reads the GPUs. An NVML error is returned in the report and not raised."""
        self.handles, self._count = {}, 0
        try:
            if not self._initialised:
                # This restarts the deadline, so that Python's start does not use up NVML's time.
                self.announce(None)
                _initialise()
                self._initialised = True
            optional = OptionalCalls()
            return NvmlReport(
                driver_version=optional(pynvml.nvmlSystemGetDriverVersion)
                or self._module_version(),
                cuda_version=optional(pynvml.nvmlSystemGetCudaDriverVersion),
                gpus=tuple(self._report_gpus(request)),
            )
        except pynvml.NVMLError as error:
            return NvmlReport(failure=_failure(error))

    def _module_version(self) -> str | None:
        from gpunode.vendors.nvidia import kernel

        return kernel.module_version(self._root)

    def _report_gpus(self, request: NvmlRequest) -> Iterator[GpuReport]:
        count = self._count = pynvml.nvmlDeviceGetCount()
        for index in range(count):
            if index in request.skipped_indexes(count):
                yield GpuReport(index, failure=STALLED)
            else:
                self._notify(Progress(index, count))
                yield self._report_gpu(index, request)
        self.announce(None)

    def _report_gpu(self, index: int, request: NvmlRequest) -> GpuReport:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            identity = self._identify(handle, self._identities.get(index))
            if identity != self._identities.get(index):
                self._identities[index] = identity
                self._notify(Progress(index, self._count, identity))
            telemetry, failed_calls = read_telemetry(handle)
            structure = read_structure(handle)
            meters = self._meters[identity.uuid].read(handle, structure, set(request.meters))
            processes = read_processes(handle) if request.list_processes else ()
            name = identity.pci_address or identity.uuid
            self.handles[name], self._indexes[name] = handle, index
            return GpuReport(
                index, identity, telemetry, None, failed_calls, structure, meters, processes
            )
        except pynvml.NVMLError as error:
            # A lost GPU cannot be identified, so its identity from an earlier poll is used.
            return GpuReport(index, self._identities.get(index), failure=_failure(error))

    def _identify(self, handle: Any, known: Identity | None) -> Identity:
        """Returns a GPU's identity. /proc supplies a UUID or minor number that NVML lacks."""
        optional = OptionalCalls()
        uuid = optional(pynvml.nvmlDeviceGetUUID, handle)
        is_complete = known and known.pci_address and known.name and known.minor is not None
        if known and is_complete and uuid == known.uuid:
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
        # pynvml calls only nvmlInitWithFlags, but every library has nvmlInit_v2.
        pynvml._nvmlCheckReturn(pynvml._nvmlGetFunctionPointer("nvmlInit_v2")())


def _handle_mig_request(steps: list[dict[str, Any]], fabric_seconds: float | None) -> object:
    from gpunode.vendors.nvidia.worker import mig

    try:
        _initialise()
        return mig.handle_request(steps, fabric_seconds)
    except pynvml.NVMLError as error:
        return {"error": str(error)}


def _failure(error: Any) -> Failure:
    return Failure(error.value, str(error))


def serve(root: Root) -> None:
    """Handles the agent's requests until the agent closes the pipe."""
    parent = WorkerServer()
    session = NvmlSession(root, parent.notify)
    listener = EventListener(parent.notify, session.announce)

    def handle(line: str) -> object:
        if "mig" in (fields := json.loads(line)):
            return _handle_mig_request(fields["mig"], fields["fabric_seconds"])
        request = NvmlRequest(**fields)
        report = session.report(request)
        if request.listen:
            report = replace(report, event_error=listener.listen_to(session.handles))
        return report

    parent.serve(handle)


def main(root_directory: str) -> None:
    serve(Root(Path(root_directory)))
