"""Starts and stops the agent under test and its stand-in kubelet, and queries that agent."""

import asyncio
import contextlib
import errno
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from gpunode.config.settings import DEFAULT_FILE
from gpunode.daemon.control.client import AgentUnreachableError, ask_agent
from gpunode.gpucheck.target import Target
from gpunode.sim.kubelet import StandInKubelet
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.files import make_public_directory
from gpunode.util.root import RUNTIME_DIRECTORY
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.worker_client import python_command
from gpunode.vendors.nvidia.crosscheck.scratch_root import ScratchRoot
from gpunode.vendors.nvidia.fields import FIELDS

POLL_INTERVAL = 0.5
STATUS_INTERVAL = 0.1
STOP_DEADLINE = 10
SCRAPE_DEADLINE = 30
COUNTERS_FILE = "/etc/gpunode/counters.csv"
LOG_FILE = "/agent.log"


class NoLoopbackError(GpunodeError):
    """The metrics cannot be reached, since this network namespace has no 127.0.0.1."""


@dataclass(frozen=True)
class AgentProcess:
    """A running agent under test, with its scratch root and its stand-in kubelet."""

    root: ScratchRoot
    kubelet: StandInKubelet
    process: asyncio.subprocess.Process
    clock: Clock
    started_at: float

    async def ask(self, command: str) -> Any:
        return await in_thread(partial(ask_agent, self.root, command))

    async def until_listed(self, deadline: float) -> float:
        """Returns the seconds from the agent's start until kubelet received its first device list.

        Raises GpunodeError unless kubelet receives the list of every resource before the deadline.
        """
        listing = self._until_listed()
        outcome = await first_of(listing, self.process.wait(), self.clock.sleep(deadline))
        if isinstance(outcome, float):
            return outcome
        if self.process.returncode is not None:
            last_line = self.log.rpartition("\n")[2]
            status = self.process.returncode
            raise GpunodeError(f"the agent ended with status {status}: {last_line}")
        summary = (await self.ask("status"))["summary"]
        raise GpunodeError(f"kubelet received no device list in {deadline:g} s: {summary}")

    async def scrape(self) -> str:
        """Returns the text of /metrics, or raises GpunodeError."""
        if not (address := (await self.ask("status"))["metrics"]["address"]):
            raise NoLoopbackError("the agent cannot listen on 127.0.0.1 here")
        url = f"http://{address}/metrics"
        try:
            # Plain HTTP needs no CA certificates, and those inside the payload cannot be opened.
            get = partial(httpx.get, url, trust_env=False, verify=False, timeout=SCRAPE_DEADLINE)
            return (await in_thread(get)).raise_for_status().text
        except httpx.HTTPError as error:
            if os.strerror(errno.ENETUNREACH) in str(error):
                raise NoLoopbackError("the loopback interface is down") from None
            raise GpunodeError(f"/metrics cannot be read: {describe(error)}") from None

    @property
    def log(self) -> str:
        return self.root.read(LOG_FILE) or ""

    async def _until_listed(self) -> float:
        await self.kubelet.devices.until(lambda lists: any(lists.values()))
        seconds = self.clock.now() - self.started_at
        while True:
            with contextlib.suppress(AgentUnreachableError):
                resources = (await self.ask("status"))["resources"]
                if all(self.kubelet.devices.value.get(resource["name"]) for resource in resources):
                    return seconds
            await self.clock.sleep(STATUS_INTERVAL)


@contextlib.asynccontextmanager
async def start_agent(
    target: Target, directory: Path, strategy: str, mig_strategy: str, clock: Clock
) -> AsyncIterator[AgentProcess]:
    """Runs an agent that writes only under `directory`, and stops it at the end of the block."""
    root = ScratchRoot.of(target, directory)
    make_public_directory(root.path(RUNTIME_DIRECTORY))
    root.populate()
    _configure(root, strategy, mig_strategy)
    kind = "simulated" if target.is_simulated else "real"
    arguments = str(directory), str(target.root.directory), kind
    command = python_command("gpunode.gpucheck.scratch_agent", *arguments)
    async with StandInKubelet(root) as kubelet:
        started_at = clock.now()
        with root.path(LOG_FILE).open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            yield AgentProcess(root, kubelet, process, clock, started_at)
        finally:
            for stop in (process.terminate, process.kill):
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError, TimeoutError):
                        stop()
                        await clock.within(STOP_DEADLINE, process.wait())


def _configure(root: ScratchRoot, strategy: str, mig_strategy: str) -> None:
    settings = {
        "poll_interval_seconds": POLL_INTERVAL,
        "mig_strategy": mig_strategy,
        "injection": {"strategies": [strategy]},
        "metrics": {
            "listen": "127.0.0.1:0",
            "checkup_interval_seconds": 0,
            "dcgm": {"counters_file": COUNTERS_FILE},
        },
        "node": {"enabled": False},
    }
    make_public_directory(root.path(DEFAULT_FILE).parent)
    root.path(DEFAULT_FILE).write_text(json.dumps(settings))
    counters = (f"{field.metric.name}, {field.metric.kind}\n" for field in FIELDS)
    root.path(COUNTERS_FILE).write_text("".join(counters))
