"""Runs the steps of gpu-check in order, and skips those that depend on a step that failed."""

import contextlib
import json
import statistics
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpunode.config.settings import Config
from gpunode.daemon.control.client import AgentUnreachableError
from gpunode.daemon.systemd import READY_DEADLINE
from gpunode.gpucheck.admission import check_admissions, check_lists
from gpunode.gpucheck.agent_process import POLL_INTERVAL, AgentProcess, NoLoopbackError, start_agent
from gpunode.gpucheck.metrics import compare_metrics
from gpunode.gpucheck.target import Target
from gpunode.model import problem_ids
from gpunode.resources.injection import cdi
from gpunode.sim import capture
from gpunode.sim.profile import dump_profile, load_profile
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.text import counted
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.nvidia import fields
from gpunode.vendors.nvidia.crosscheck import labels
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer
from gpunode.vendors.nvidia.crosscheck.container import CudaCheck
from gpunode.vendors.nvidia.crosscheck.readings import compare_readings
from gpunode.vendors.nvidia.crosscheck.results import (
    CheckState,
    Group,
    Result,
    skipped,
    unchecked_groups,
)
from gpunode.vendors.nvidia.crosscheck.smi import NvidiaSmi, SmiSample
from gpunode.vendors.nvidia.nvml.client import ask_worker
from gpunode.vendors.nvidia.nvml.report import NvmlReport, NvmlRequest

CAPTURE_FILE = "capture.yaml"
# A changing value can differ once by chance, so a difference counts only if every round shows it.
ROUNDS = 3
POLLS = 5
DEFAULT_METERS = NvmlRequest(meters=[field.meter for field in fields.FIELDS if field.is_default])


class NvmlError(Exception):
    """NVML did not report any GPU."""


class CheckRun:
    """One run of gpu-check, with its results and the raw outputs behind them."""

    def __init__(self, target: Target, scratch: Path, deadline: float, clock: Clock) -> None:
        self.results: list[Result] = []
        self.report = NvmlReport()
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

    def _record(self, group: Group, name: str, state: CheckState, detail: str) -> None:
        self.results.append(Result(group, name, state, detail))

    @property
    def evidence(self) -> dict[str, str]:
        """The raw outputs, not yet masked, keyed by file name."""
        texts = {"nvidia-smi.txt": "\n".join(self._transcript), **self._evidence}
        return {name: text for name, text in texts.items() if text}

    async def check(self, obstacle: str | None) -> None:
        """Fills in `results`. An `obstacle` is a reason not to use any driver at all."""
        if amd_gpus := self._target.amd.source.pci_gpus():
            detail = f"only NVIDIA's GPUs are compared, and this host has {len(amd_gpus)} of AMD's"
            self._record(Group.HOST, "AMD GPUs", CheckState.SKIPPED, detail)
        reason = obstacle or self._target.nvml_obstacle()
        # A capture of the AMD GPUs would also open NVML if an NVIDIA GPU is on the bus.
        if reason and amd_gpus and not obstacle and not self._target.nvidia.source.pci_gpus():
            await self._capture()
        reason = reason or await self._check_nvidia()
        seen = {result.group for result in self.results}
        unreached = [group for group in unchecked_groups(self.results) if group not in seen]
        self.results += skipped(unreached, reason)

    async def _check_nvidia(self) -> str:
        """Runs the NVIDIA checks, and returns the skip reason for any group not reached."""
        worker = WorkerProcess(self._target.nvidia.worker_command, self._clock, subprocess.DEVNULL)
        try:
            await self._poll(worker, capture.EVERYTHING)
            await self._time_polls(worker)
            await self._check_agent(worker)
        except NvmlError as error:
            self._record(Group.HOST, "NVML", CheckState.FAULT, str(error))
            await self._sample_smi(is_before=True)  # Its output is kept as evidence.
            return "NVML does not answer"
        finally:
            await worker.stop()
        await self._capture()
        return "the agent advertised no healthy device"

    async def _poll(self, worker: WorkerProcess, request: NvmlRequest) -> NvmlReport:
        try:
            report = await ask_worker(worker, self._deadline, request)
        except WorkerError as error:
            raise NvmlError(f"the worker failed: {error}") from None
        self._evidence["nvml.json"] = json.dumps(asdict(report), indent=2)
        if not report.gpus:
            raise NvmlError(report.failure.message if report.failure else "it lists no GPU")
        self.report = report
        return report

    async def _time_polls(self, worker: WorkerProcess) -> None:
        for name, request in (("poll", DEFAULT_METERS), ("poll, all fields", capture.EVERYTHING)):
            seconds = []
            for _ in range(POLLS):
                # Without this pause, the worker would not take a new profiling sample.
                await self._clock.sleep(capture.SAMPLE_SECONDS / 2)
                started_at = self._clock.now()
                report = await self._poll(worker, request)
                seconds.append(self._clock.now() - started_at)
            self.results.append(evaluate_polls(name, seconds, len(report.gpus)))

    async def _check_agent(self, worker: WorkerProcess) -> None:
        async with self._run_agent("direct", "direct") as agent:
            await self._until_listed(agent, "start")
            comparer = await self._compare(worker, agent)
            status = await agent.ask("status")
            self._evidence["status.json"] = json.dumps(status, indent=2)
            self.results += _problems(status)
            if not any(agent.kubelet.devices.value.values()):
                return
            self.results += check_lists(agent, status, self.report, comparer)
            await self._admit(agent, "direct")
        async with self._run_agent("cdi", "cdi-cri") as agent:
            await self._until_listed(agent, "second start")
            await self._admit(agent, "cdi")
            for path in agent.root.path(cdi.DIRECTORY).glob("*.json"):
                self._evidence[path.name] = path.read_text()

    @contextlib.asynccontextmanager
    async def _run_agent(self, kind: str, strategy: str) -> AsyncIterator[AgentProcess]:
        """Runs an agent for the block. If it stops answering, ends the block with a fault."""
        uses_mig = any(gpu.structure.mig_mode for gpu in self.report.gpus)
        # The directory's name is one letter, since the path of a socket is limited to 107 bytes.
        directory, mig_strategy = self._scratch / kind[0], "mixed" if uses_mig else "none"
        async with start_agent(
            self._target, directory, strategy, mig_strategy, self._clock
        ) as agent:
            try:
                yield agent
            except AgentUnreachableError:
                seen = f"the agent does not answer: see agent-{kind}.log"
                self._record(Group.KUBELET, f"{kind}: agent", CheckState.FAULT, seen)
            finally:
                self._evidence[f"agent-{kind}.log"] = agent.log

    async def _until_listed(self, agent: AgentProcess, name: str) -> None:
        try:
            seconds = await agent.until_listed(self._deadline)
        except GpunodeError as error:
            self._record(Group.KUBELET, "Register", CheckState.FAULT, str(error))
        else:
            self.results.append(evaluate_start(name, seconds))

    async def _compare(self, worker: WorkerProcess, agent: AgentProcess) -> Comparer:
        """Compares for up to ROUNDS rounds, and returns a comparer for the kubelet checks."""
        best: dict[tuple[Group, str, str], Result] = {}
        for _ in range(ROUNDS):
            before = await self._sample_smi(is_before=True)
            # The agent must poll at least once after the first sample.
            await self._clock.sleep(2 * POLL_INTERVAL)
            report = await self._poll(worker, capture.EVERYTHING)
            found = await agent.ask("labels")
            exposition, failure = await self._scrape(agent)
            after = await self._sample_smi(is_before=False)
            samples = (before, after) if before and after else ()
            comparer = Comparer(Group.KUBELET, samples, self._smi_absence)
            self._evidence["labels.json"] = json.dumps(found, indent=2)
            unreadable = labels.unreadable_labels(agent.root)
            results = [
                *compare_readings(report, replace(comparer, group=Group.READINGS)),
                *labels.compare_labels(found, replace(comparer, group=Group.LABELS), unreadable),
                *(failure or compare_metrics(exposition, replace(comparer, group=Group.METRICS))),
            ]
            for result in results:
                key = result.group, result.name, result.subject
                if key not in best or _replaces(result, best[key]):
                    best[key] = result
            states = {result.state for result in best.values()}
            if not samples or states <= {CheckState.OK, CheckState.SKIPPED}:
                break
        self.results += best.values()
        return comparer

    async def _scrape(self, agent: AgentProcess) -> tuple[str, list[Result]]:
        """Returns the text of /metrics, or an empty text and a result that says why."""
        try:
            self._evidence["metrics.txt"] = exposition = await agent.scrape()
        except NoLoopbackError as error:
            return "", skipped([Group.METRICS], str(error))
        except GpunodeError as error:
            return "", [Result(Group.METRICS, "all", CheckState.FAULT, str(error))]
        return exposition, []

    async def _sample_smi(self, is_before: bool) -> SmiSample | None:
        try:
            return await self._smi.sample(is_before) if self._smi else None
        except GpunodeError as error:
            self._record(Group.HOST, "nvidia-smi", CheckState.WARNING, str(error))
            self._smi, self._smi_absence = None, "nvidia-smi does not answer"
            return None

    async def _admit(self, agent: AgentProcess, kind: str) -> None:
        responses: list[str] = []
        async for result in check_admissions(agent, kind, self.report, self._cuda, responses):
            self.results.append(result)
        self._evidence[f"replies-{kind}.jsonl"] = "\n".join(responses)

    async def _capture(self) -> None:
        path = self._scratch / CAPTURE_FILE
        try:
            recording = capture.capture(self._target.nvidia, self._clock, self._target.amd)
            profile = await self._clock.within(self._deadline, recording)
            self.capture = dump_profile(capture.anonymised(profile))
            path.write_text(self.capture)
            count = len(load_profile(path).pci_devices)
        except (GpunodeError, TimeoutError) as error:
            self._record(Group.CAPTURE, CAPTURE_FILE, CheckState.FAULT, str(error))
        else:
            detail = f"it loads as a simulator profile of {counted(count, 'GPU')}"
            self._record(Group.CAPTURE, CAPTURE_FILE, CheckState.OK, detail)


def _replaces(new: Result, old: Result) -> bool:
    """Returns whether a later round's result is the one to keep. A skip never hides a fault."""
    order = [CheckState.OK, CheckState.WARNING, CheckState.FAULT, CheckState.SKIPPED]
    return order.index(new.state) < order.index(old.state)


def _problems(status: Mapping[str, Any]) -> Iterator[Result]:
    """Yields the agent's problems. One that withdraws a GPU also fails a kubelet check."""
    for problem in status["problems"]:
        if problem["severity"] != "note":
            # A container or an unprivileged user is not expected to have access to the kernel log.
            is_expected = problem["id"] == problem_ids.LOG_UNREADABLE
            state = CheckState.SKIPPED if is_expected else CheckState.WARNING
            yield Result(Group.HOST, problem["id"], state, problem["seen"])


def evaluate_start(name: str, seconds: float) -> Result:
    detail = f"{seconds:.2f} s until kubelet received a device list"
    if seconds > READY_DEADLINE:
        detail += f"; at boot, kubelet waits only {READY_DEADLINE} s for it"
    state = CheckState.WARNING if seconds > READY_DEADLINE else CheckState.OK
    return Result(Group.TIMING, name, state, detail, ours=round(seconds, 3))


def evaluate_polls(name: str, seconds: Sequence[float], gpus: int) -> Result:
    median, slowest, limit = statistics.median(seconds), max(seconds), Config.poll_interval_seconds
    detail = (
        f"{1000 * median:.1f} ms for {counted(gpus, 'GPU')} "
        f"(median of {len(seconds)}; slowest {1000 * slowest:.1f} ms)"
    )
    if slowest > limit:
        detail += f"; the default poll interval is {limit:g} s"
    state = CheckState.WARNING if slowest > limit else CheckState.OK
    return Result(Group.TIMING, name, state, detail, ours=round(median, 6))
