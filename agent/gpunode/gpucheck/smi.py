"""Asks nvidia-smi about every GPU, with options that only read, and keeps its raw answers."""

import re
from pathlib import Path

from gpunode.gpucheck.programs import run_program
from gpunode.gpucheck.smi_output import Look, parse_look
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.diagnostics import PROCESS_LIST

# As `nvidia-smi --help-query-gpu` lists them. The other values are read from `nvidia-smi -q`.
QUERY_FIELDS = (
    "index",
    "uuid",
    "name",
    "pci.bus_id",
    "driver_version",
    "vbios_version",
    "inforom.img",
    "inforom.oem",
    "inforom.ecc",
    "inforom.pwr",
    "compute_cap",
    "persistence_mode",
    "mig.mode.current",
    "gpu_recovery_action",
    "pcie.link.gen.current",
    "pcie.link.width.current",
    "pcie.link.width.max",
    "fan.speed",
    "pstate",
    "clocks_throttle_reasons.active",
    "clocks_event_reasons_counters.sw_power_cap",
    "clocks_event_reasons_counters.sync_boost",
    "memory.total",
    "memory.reserved",
    "memory.used",
    "memory.free",
    "utilization.gpu",
    "utilization.memory",
    "utilization.encoder",
    "utilization.decoder",
    "ecc.errors.corrected.volatile.total",
    "ecc.errors.corrected.aggregate.total",
    "ecc.errors.uncorrected.volatile.total",
    "ecc.errors.uncorrected.aggregate.total",
    "retired_pages.single_bit_ecc.count",
    "retired_pages.double_bit.count",
    "retired_pages.pending",
    "temperature.gpu",
    "temperature.memory",
    "power.draw",
    "power.limit",
    "clocks.current.sm",
    "clocks.current.memory",
)
UNKNOWN_FIELD = re.compile(r'Field "([^"]+)" is not a valid field to query')
OTHER_QUESTIONS = ("-q", "-L", "--version", "nvlink -s", "nvlink -p", "nvlink -e")


class NvidiaSmi:
    def __init__(self, program: Path, deadline: float, clock: Clock) -> None:
        # Each command line with its answer, unmasked.
        self.transcript: list[str] = []
        self._program = program
        self._deadline = deadline
        self._clock = clock
        self._fields = list(QUERY_FIELDS)

    async def look(self, is_before: bool) -> Look:
        """Returns one round of answers, or raises GpunodeError.

        The values that move are asked for nearest to our own reading: last before it, first after.
        """
        table = "" if is_before else await self._query()
        answers = {question: (await self._ask(question))[1] for question in OTHER_QUESTIONS}
        table = table or await self._query()
        return parse_look(self._fields, table, answers)

    async def _query(self) -> str:
        while True:
            status, text = await self._ask(f"--query-gpu={','.join(self._fields)} --format=csv")
            unknown = UNKNOWN_FIELD.search(text)
            if unknown and unknown[1] in self._fields:
                self._fields.remove(unknown[1])
            elif status:
                said = " ".join(text.split())[:300]
                raise GpunodeError(f"nvidia-smi ended with status {status}: {said}")
            else:
                return text

    async def _ask(self, question: str) -> tuple[int, str]:
        command = [str(self._program), *question.split()]
        done = await run_program(command, self._deadline, self._clock)
        # The list of processes names other people's jobs.
        text = PROCESS_LIST.sub("", done.stdout)
        self.transcript.append(
            f"$ nvidia-smi {question}  # exit status {done.returncode}\n{text}{done.stderr}"
        )
        return done.returncode, text + done.stderr if done.returncode else text
