"""One run of gpu-check: the order of its steps, and what is skipped when one cannot be done."""

import contextlib
import json
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpunode.daemon.control.client import AgentUnreachableError
from gpunode.gpucheck import labels, timing
from gpunode.gpucheck.admission import check_admissions, check_lists
from gpunode.gpucheck.comparison import Comparer
from gpunode.gpucheck.cuda import CudaCheck
from gpunode.gpucheck.metrics import compare_metrics
from gpunode.gpucheck.readings import compare_readings
from gpunode.gpucheck.results import Group, Result, State, skipped, unchecked_groups
from gpunode.gpucheck.serving import POLL_INTERVAL, NoLoopbackError, Serving, serve
from gpunode.gpucheck.smi import NvidiaSmi
from gpunode.gpucheck.smi_output import Look
from gpunode.gpucheck.target import Target
from gpunode.model import problem_ids
from gpunode.resources.injection import cdi
from gpunode.sim import capture
from gpunode.sim.profile import dump_profile, load_profile
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.text import counted
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.nvidia import fields, kernel, vgpu
from gpunode.vendors.nvidia.nvml.client import ask_worker
from gpunode.vendors.nvidia.nvml.report import NvmlRequest, Report

CAPTURE_FILE = "capture.yaml"
# A value that moves can miss once by chance, so a difference has to show in each round.
ROUNDS = 3
POLLS = 5
DEFAULT_METERS = NvmlRequest(meters=[field.meter for field in fields.FIELDS if field.is_default])
# The agent's problems that say only what a container or another user cannot have.
OUT_OF_REACH = (problem_ids.LOG_UNREADABLE,)


class NvmlError(Exception):
    """NVML gave no report of any GPU."""


class Run:
    def __init__(self, target: Target, scratch: Path, deadline: float, clock: Clock) -> None:
        self.results: list[Result] = []
        self.report = Report()
        self.capture: str | None = None
        self._target = target
        self._scratch = scratch
        self._deadline = deadline
        self._clock = clock
        self._evidence: dict[str, str] = {}
        self._cuda = CudaCheck(target, scratch, deadline, clock)
        program = target.nvidia_smi()
        self._smi = NvidiaSmi(program, deadline, clock) if program else None
        self._transcript = self._smi.transcript if self._smi else []
        self._smi_absence = (
            "the simulator has no nvidia-smi" if target.is_simulated else "nvidia-smi is not found"
        )

    @property
    def evidence(self) -> dict[str, str]:
        """The raw answers, unmasked, by the name of their file."""
        texts = {"nvidia-smi.txt": "\n".join(self._transcript), **self._evidence}
        return {name: text for name, text in texts.items() if text}

    async def check(self, obstacle: str | None) -> None:
        """Fills in the results. With an `obstacle`, no driver is used at all."""
        if amd_gpus := self._target.amd.source.pci_gpus():
            detail = f"only NVIDIA's GPUs are compared, and this host has {len(amd_gpus)} of AMD's"
            self.results.append(Result(Group.HOST, "AMD GPUs", State.SKIPPED, detail))
        reason = obstacle or self._target.nvml_obstacle()
        # With an NVIDIA GPU on the bus, a capture would open NVML.
        if reason and amd_gpus and not obstacle and not self._target.nvidia.source.pci_gpus():
            await self._capture()
        reason = reason or await self._check_nvidia()
        seen = {result.group for result in self.results}
        self.results += skipped(
            [g for g in unchecked_groups(self.results) if g not in seen], reason
        )

    async def _check_nvidia(self) -> str:
        """Returns the reason for any group that was not reached."""
        worker = WorkerProcess(self._target.nvidia.worker_command, self._clock, subprocess.DEVNULL)
        try:
            await self._poll(worker, capture.EVERYTHING)
            await self._time_polls(worker)
            await self._check_agent(worker)
        except NvmlError as error:
            self.results.append(Result(Group.HOST, "NVML", State.FAULT, str(error)))
            await self._look(is_before=True)  # What nvidia-smi says then is the evidence.
            return "NVML does not answer"
        finally:
            await worker.stop()
        await self._capture()
        return "the agent offered kubelet no healthy device"

    async def _poll(self, worker: WorkerProcess, question: NvmlRequest) -> Report:
        try:
            report = await ask_worker(worker, self._deadline, question)
        except WorkerError as error:
            raise NvmlError(f"the worker failed: {error}") from None
        self._evidence["nvml.json"] = json.dumps(asdict(report), indent=2)
        if not report.gpus:
            raise NvmlError(report.failure.message if report.failure else "it lists no GPU")
        self.report = report
        return report

    async def _time_polls(self, worker: WorkerProcess) -> None:
        for name, question in (("poll", DEFAULT_METERS), ("poll, all fields", capture.EVERYTHING)):
            seconds = []
            for _ in range(POLLS):
                # Sooner than this, the worker would not take a new profiling sample.
                await self._clock.sleep(capture.SAMPLE_SECONDS / 2)
                started_at = self._clock.now()
                report = await self._poll(worker, question)
                seconds.append(self._clock.now() - started_at)
            self.results.append(timing.judge_polls(name, seconds, len(report.gpus)))

    async def _check_agent(self, worker: WorkerProcess) -> None:
        async with self._serving("direct", "direct") as serving:
            await self._until_listed(serving, "start")
            comparer = await self._compare(worker, serving)
            status = await serving.ask("status")
            self._evidence["status.json"] = json.dumps(status, indent=2)
            self.results += _problems(status)
            if not any(serving.kubelet.devices.value.values()):
                return
            self.results += check_lists(serving, status, self.report, comparer)
            await self._admit(serving, "direct")
        async with self._serving("cdi", "cdi-cri") as serving:
            await self._until_listed(serving, "second start")
            await self._admit(serving, "cdi")
            for path in serving.root.path(cdi.DIRECTORY).glob("*.json"):
                self._evidence[path.name] = path.read_text()

    @contextlib.asynccontextmanager
    async def _serving(self, kind: str, strategy: str) -> AsyncIterator[Serving]:
        """Runs an agent. If it stops answering, that is a fault, and the block is left."""
        uses_mig = any(gpu.structure.mig_mode for gpu in self.report.gpus)
        # One letter, since a socket's path has at most 107.
        directory, mig_strategy = self._scratch / kind[0], "mixed" if uses_mig else "none"
        async with serve(self._target, directory, strategy, mig_strategy, self._clock) as serving:
            try:
                yield serving
            except AgentUnreachableError:
                seen = f"the agent does not answer: see agent-{kind}.log"
                self.results.append(Result(Group.KUBELET, f"{kind}: agent", State.FAULT, seen))
            finally:
                self._evidence[f"agent-{kind}.log"] = serving.log

    async def _until_listed(self, serving: Serving, name: str) -> None:
        try:
            seconds = await serving.until_listed(self._deadline)
        except GpunodeError as error:
            self.results.append(Result(Group.KUBELET, "Register", State.FAULT, str(error)))
        else:
            self.results.append(timing.judge_start(name, seconds))

    async def _compare(self, worker: WorkerProcess, serving: Serving) -> Comparer:
        """Compares until nothing differs, and returns the last round's comparer for kubelet."""
        best: dict[tuple[Group, str, str], Result] = {}
        for _ in range(ROUNDS):
            before = await self._look(is_before=True)
            # The agent has to poll after the first look.
            await self._clock.sleep(2 * POLL_INTERVAL)
            report = await self._poll(worker, capture.EVERYTHING)
            found = await serving.ask("labels")
            exposition, failure = await self._scrape(serving)
            after = await self._look(is_before=False)
            looks = (before, after) if before and after else ()
            comparer = Comparer(Group.KUBELET, looks, self._smi_absence)
            self._evidence["labels.json"] = json.dumps(found, indent=2)
            results = [
                *compare_readings(report, replace(comparer, group=Group.READINGS)),
                *labels.compare_labels(
                    found, replace(comparer, group=Group.LABELS), _unreadable_labels(serving)
                ),
                *(failure or compare_metrics(exposition, replace(comparer, group=Group.METRICS))),
            ]
            for result in results:
                key = result.group, result.name, result.subject
                if key not in best or _replaces(result, best[key]):
                    best[key] = result
            if not looks or all(each.state in (State.OK, State.SKIPPED) for each in best.values()):
                break
        self.results += best.values()
        return comparer

    async def _scrape(self, serving: Serving) -> tuple[str, list[Result]]:
        """Returns the metrics, or else the result that says why there are none."""
        try:
            self._evidence["metrics.txt"] = exposition = await serving.scrape()
        except NoLoopbackError as error:
            return "", skipped([Group.METRICS], str(error))
        except GpunodeError as error:
            return "", [Result(Group.METRICS, "all", State.FAULT, str(error))]
        return exposition, []

    async def _look(self, is_before: bool) -> Look | None:
        try:
            return await self._smi.look(is_before) if self._smi else None
        except GpunodeError as error:
            self.results.append(Result(Group.HOST, "nvidia-smi", State.WARNING, str(error)))
            self._smi, self._smi_absence = None, "nvidia-smi does not answer"
            return None

    async def _admit(self, serving: Serving, kind: str) -> None:
        replies: list[str] = []
        async for result in check_admissions(serving, kind, self.report, self._cuda, replies):
            self.results.append(result)
        self._evidence[f"replies-{kind}.jsonl"] = "\n".join(replies)

    async def _capture(self) -> None:
        path = self._scratch / CAPTURE_FILE
        try:
            recording = capture.capture(self._target.nvidia, self._clock, self._target.amd)
            profile = await self._clock.within(self._deadline, recording)
            self.capture = dump_profile(capture.anonymised(profile))
            path.write_text(self.capture)
            count = len(load_profile(path).pci_devices)
        except (GpunodeError, TimeoutError) as error:
            self.results.append(Result(Group.CAPTURE, CAPTURE_FILE, State.FAULT, str(error)))
        else:
            detail = f"it opens as a simulator profile of {counted(count, 'GPU')}"
            self.results.append(Result(Group.CAPTURE, CAPTURE_FILE, State.OK, detail))


def _replaces(new: Result, old: Result) -> bool:
    """Returns whether a later round's result counts. A skip never hides a difference."""
    order = [State.OK, State.WARNING, State.FAULT, State.SKIPPED]
    return order.index(new.state) < order.index(old.state)


def _unreadable_labels(serving: Serving) -> dict[str, str]:
    addresses = [gpu.address for gpu in kernel.find_host_gpus(serving.root)]
    if not addresses:
        return dict.fromkeys(labels.NEEDS_PCI, "/sys shows no NVIDIA GPU on the PCI bus here")
    if not vgpu.traits(serving.root, addresses):
        return {f"{labels.PREFIX}vgpu.present": "the PCI configuration space needs CAP_SYS_ADMIN"}
    return {}


def _problems(status: Mapping[str, Any]) -> Iterator[Result]:
    """Yields the agent's problems. Those that keep a GPU from pods also fail a kubelet check."""
    for problem in status["problems"]:
        if problem["severity"] != "note":
            state = State.SKIPPED if problem["id"] in OUT_OF_REACH else State.WARNING
            yield Result(Group.HOST, problem["id"], state, problem["seen"])
