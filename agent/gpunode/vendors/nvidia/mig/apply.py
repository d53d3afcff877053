"""Brings GPUs to their targets. Each pass starts from what is there, so any can be repeated."""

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
from gpunode.vendors.nvidia.mig.placement import place
from gpunode.vendors.nvidia.mig.state import MigGpu, Step, Target

# For NVML's start, or for the resets that a change of mode takes.
DEADLINE = 120


class ImpossibleError(GpunodeError):
    """Found out only once MIG was on, which has been taken back."""


@dataclass(frozen=True)
class Outcome:
    """The GPUs that did not reach their targets, by UUID."""

    failures: dict[str, str] = field(default_factory=dict)
    # These have MIG on and no instances, since they did not join the fabric in time.
    unjoined: Sequence[str] = ()


@dataclass(frozen=True)
class LayoutApplier:
    worker_command: Sequence[str]
    # False where GPUs are configured to serve outside the fabric. Its state is then not read.
    needs_fabric: bool

    def survey(self) -> list[MigGpu]:
        config = dacite.Config(cast=[tuple])
        return [dacite.from_dict(MigGpu, each, config) for each in self._ask([])["gpus"]]

    def divide(
        self,
        gpus: Sequence[MigGpu],
        targets: Mapping[str, Target],
        all_must_fit: bool,
        fabric_seconds: float,
    ) -> Outcome:
        """Changes the GPUs. No instance is destroyed for what does not fit.

        `fabric_seconds` counts from this call, so that slow resets do not add to the wait.
        """
        clock = Clock()
        fabric_deadline = clock.now() + fabric_seconds
        asleep = [gpu for gpu in gpus if targets[gpu.address].is_enabled and not gpu.is_enabled]
        failures = self._take([Step(gpu.uuid, True) for gpu in asleep]).failures
        if asleep:
            uuids = {gpu.uuid for gpu in gpus} - failures.keys()
            gpus = [gpu for gpu in self.survey() if gpu.uuid in uuids]
        steps = []
        for gpu in gpus:
            target = targets[gpu.address]
            try:
                if gpu.is_enabled or not target.is_enabled:
                    steps.append(Step(gpu.uuid, target.is_enabled, place(gpu, target)))
            except GpunodeError as error:
                failures[gpu.uuid] = str(error)
                if all_must_fit:
                    self._take([Step(each.uuid, False) for each in asleep])
                    raise ImpossibleError(str(error)) from None
        outcome = self._take(steps, max(0, fabric_deadline - clock.now()))
        return Outcome(failures | outcome.failures, outcome.unjoined)

    def _take(self, steps: Sequence[Step], fabric_seconds: float = 0) -> Outcome:
        return Outcome(**self._ask(steps, fabric_seconds)) if steps else Outcome()

    def _ask(self, steps: Sequence[Step], fabric_seconds: float = 0) -> Any:
        """A new process each time, since a change of mode voids NVML's handles."""
        wait = fabric_seconds if self.needs_fabric else None
        question = json.dumps({"mig": [*map(asdict, steps)], "fabric_seconds": wait})

        async def ask() -> Any:
            worker = WorkerProcess(self.worker_command, Clock())
            try:
                return await worker.ask(question, DEADLINE + fabric_seconds, MAX_DELAY)
            finally:
                await worker.stop()

        try:
            answer = asyncio.run(ask())
        except WorkerError as error:
            answer = {"error": str(error)}
        if "error" in answer:
            raise GpunodeError(f"NVML failed: {answer['error']}")
        return answer
