"""Reads and changes the GPUs' MIG state through short-lived NVML worker processes.

Each change starts from the state that the GPUs are in, so an interrupted one can be repeated.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dacite

from gpunode.util.clock import Clock
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.errors import GpunodeError
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.nvidia.mig.placement import place_instances
from gpunode.vendors.nvidia.mig.state import GpuLayout, MigChange, MigGpu

# The seconds allowed for NVML to start, or for the resets that a change of MIG mode causes.
WORKER_TIMEOUT = 120


class LayoutDoesNotFitError(GpunodeError):
    """A layout turned out not to fit after MIG mode was enabled, which has been undone."""


@dataclass(frozen=True)
class UnfinishedGpus:
    """The GPUs that did not reach their targets, by UUID."""

    # The cause of each GPU's failure.
    failures: dict[str, str] = field(default_factory=dict)
    # These GPUs have MIG on and no GPU instances, because they did not join the fabric in time.
    unjoined: Sequence[str] = ()


@dataclass(frozen=True)
class LayoutApplier:
    """Sends MIG requests to the NVML worker that `worker_command` starts."""

    worker_command: Sequence[str]
    # False if GPUs are configured to be advertised even outside the NVSwitch fabric. Their fabric
    # state is then not read.
    needs_fabric: bool

    def read_gpus(self) -> list[MigGpu]:
        """Returns the MIG state of every GPU."""
        config = dacite.Config(cast=[tuple])
        return [dacite.from_dict(MigGpu, gpu, config) for gpu in self._request([])["gpus"]]

    def apply(
        self,
        gpus: Sequence[MigGpu],
        targets: Mapping[str, GpuLayout],
        all_must_fit: bool,
        fabric_seconds: float,
    ) -> UnfinishedGpus:
        """Gives the GPUs their targets. A GPU whose target does not fit keeps its GPU instances.

        With `all_must_fit`, such a target raises LayoutDoesNotFitError before any GPU loses its
        instances. `fabric_seconds` counts from this call, so slow resets do not add to the wait.
        """
        clock = Clock()
        fabric_deadline = clock.now() + fabric_seconds
        # MIG mode is enabled first, because some drivers list no profiles until then.
        to_enable = [gpu for gpu in gpus if targets[gpu.address].is_enabled and not gpu.is_enabled]
        failures = self._send([MigChange(gpu.uuid, True) for gpu in to_enable]).failures
        if to_enable:
            uuids = {gpu.uuid for gpu in gpus} - failures.keys()
            gpus = [gpu for gpu in self.read_gpus() if gpu.uuid in uuids]
        changes = []
        for gpu in gpus:
            target = targets[gpu.address]
            try:
                if gpu.is_enabled or not target.is_enabled:
                    instances = place_instances(gpu, target)
                    changes.append(MigChange(gpu.uuid, target.is_enabled, instances))
            except GpunodeError as error:
                failures[gpu.uuid] = str(error)
                if all_must_fit:
                    self._send([MigChange(enabled.uuid, False) for enabled in to_enable])
                    raise LayoutDoesNotFitError(str(error)) from None
        unfinished = self._send(changes, max(0, fabric_deadline - clock.now()))
        return UnfinishedGpus(failures | unfinished.failures, unfinished.unjoined)

    def _send(self, changes: Sequence[MigChange], fabric_seconds: float = 0) -> UnfinishedGpus:
        if not changes:
            return UnfinishedGpus()
        return UnfinishedGpus(**self._request(changes, fabric_seconds))

    def _request(self, changes: Sequence[MigChange], fabric_seconds: float = 0) -> Any:
        """Returns the worker's response to one request. With no changes, it only reads the GPUs.

        Each request gets a new process, since a change of MIG mode invalidates NVML's handles.
        """
        wait = fabric_seconds if self.needs_fabric else None
        request = json.dumps({"mig": [*map(asdict, changes)], "fabric_seconds": wait})

        async def ask() -> Any:
            async with WorkerProcess(self.worker_command, Clock()) as worker:
                return await worker.ask(request, WORKER_TIMEOUT + fabric_seconds, MAX_DELAY)

        try:
            response = asyncio.run(ask())
        except WorkerError as error:
            response = {"error": str(error)}
        if "error" in response:
            raise GpunodeError(f"NVML failed: {response['error']}")
        return response
