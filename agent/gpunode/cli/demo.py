"""`gpunode demo`: runs the real agent on a simulated host, with a stand-in kubelet."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import click
import httpx

from gpunode.cli.health_view import print_events, print_explanation
from gpunode.cli.status_view import print_status
from gpunode.daemon.control.client import ask_agent
from gpunode.sim.faults import Faults, ReadingOverride
from gpunode.sim.host import SimulatedHost
from gpunode.sim.kubelet import StandInKubelet
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.tasks import first_of
from gpunode.util.worker_client import python_command

DEADLINE = 60
POLL_INTERVAL = 0.5
METRICS_SHOWN = (
    "gpunode_simulated",
    "gpunode_gpus_healthy",
    "DCGM_FI_DEV_GPU_TEMP",
    "gpu_power_usage",
)


async def run_demo(profile: str) -> None:
    load_profile(find_profile(profile))
    # TMPDIR is not used, since it may be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp") as directory:
        root = Root(Path(directory))
        _step(f"Starting the agent on a simulated host ({profile}), with a stand-in kubelet")
        async with StandInKubelet(root) as kubelet, _agent(root, profile) as agent:
            resource = await _await_devices(kubelet, agent, root)
            count = len(kubelet.allocatable(resource))
            click.echo(f"kubelet sees {resource}: {count}")
            await _show_admission(kubelet, root, resource, min(count, 2))
            await asyncio.to_thread(_show_agent, root)
            await _show_fault_and_recovery(kubelet, root, resource, count)


@contextlib.asynccontextmanager
async def _agent(root: Root, profile: str) -> AsyncIterator[asyncio.subprocess.Process]:
    config = root.path("/config.yaml")
    settings = {
        "simulate": profile,
        "poll_interval_seconds": POLL_INTERVAL,
        "metrics": {"listen": "127.0.0.1:0", "checkup_interval_seconds": 0},
        "node": {"enabled": False},
    }
    config.write_text(json.dumps(settings))
    arguments = ["--root", str(root.directory), "run", "--config", str(config)]
    with root.path("/agent.log").open("wb") as log:
        command = python_command("gpunode.cli.main", *arguments)
        agent = await asyncio.create_subprocess_exec(*command, stderr=log)
    try:
        yield agent
    finally:
        with contextlib.suppress(ProcessLookupError):
            agent.terminate()
        await agent.wait()


async def _await_devices(
    kubelet: StandInKubelet, agent: asyncio.subprocess.Process, root: Root
) -> str:
    listed = kubelet.devices.until(lambda devices: any(devices.values()))
    await first_of(listed, agent.wait(), Clock().sleep(DEADLINE))
    if kubelet.devices.value:
        resource: str = (await asyncio.to_thread(ask_agent, root, "status"))["resources"][0]["name"]
        await Clock().within(DEADLINE, kubelet.devices.until(lambda seen: seen.get(resource)))
        return resource
    raise GpunodeError(f"the agent advertised no device. Its log:\n{root.read('/agent.log')}")


async def _show_admission(kubelet: StandInKubelet, root: Root, resource: str, count: int) -> None:
    _step(f"Admitting a pod that asks for {resource}: {count}")
    response = await Clock().within(DEADLINE, kubelet.admit(resource, count))
    for path in (device.host_path for device in response.devices):
        names = root.names(path)
        click.echo(f"{path}: {' '.join(names)}" if names else path)
    for mount in response.mounts:
        click.echo(mount.container_path)
    for name, value in response.envs.items():
        click.echo(f"{name}={value}")


def _show_agent(root: Root) -> None:
    _step("gpunode status")
    status = ask_agent(root, "status")
    print_status(status)

    _step("gpunode labels")
    for key, value in ask_agent(root, "labels").items():
        click.echo(f"{key}={value}")

    url = f"http://{status['metrics']['address']}/metrics"
    lines = httpx.get(url, trust_env=False, timeout=DEADLINE).text.splitlines()
    series = [line for line in lines if not line.startswith("#")]
    _step(f"Some of the {len(series)} series at {url}")
    for name in METRICS_SHOWN:
        for line in [line for line in series if line.startswith(name)][:1]:
            click.echo(line)


async def _show_fault_and_recovery(
    kubelet: StandInKubelet, root: Root, resource: str, count: int
) -> None:
    async def show_count(wanted: int) -> None:
        seen = kubelet.devices.until(lambda _: len(kubelet.allocatable(resource)) == wanted)
        await Clock().within(DEADLINE, seen)
        click.echo(f"kubelet sees {resource}: {wanted}")

    async def ask(command: str) -> Any:
        return await asyncio.to_thread(ask_agent, root, command, gpu="0")

    host = SimulatedHost(root.directory)
    if not host.profile.gpus:
        _step("GPU 0 fails to reset")
        host.log_amdgpu(0, "GPU reset(1) failed")
        await show_count(count - host.profile.amd.gpus[0].partitions)
        _step("gpunode explain 0")
        print_explanation(await ask("explain"), with_history=True)
        return
    _step("GPU 0 has an uncorrectable memory error, and the driver asks for a reset")
    host.inject(Faults(readings=(ReadingOverride("recovery_action", 1, gpu=0),)))
    host.raise_xid(0, 48)
    await show_count(count - 1)

    _step("gpunode explain 0")
    print_explanation(await ask("explain"), with_history=False)

    _step("The GPU is reset, so the driver no longer requests a reset. Nothing is restarted")
    await Clock().within(DEADLINE, _until_reset_requested(ask))
    host.inject(Faults(readings=(ReadingOverride("recovery_action", 0, gpu=0),)))
    await show_count(count)

    _step("gpunode events")
    print_events(await ask("events"))


async def _until_reset_requested(ask: Callable[[str], Awaitable[Any]]) -> None:
    """Waits until the agent has seen the reset request, whose end is its only proof of a reset."""
    while all(verdict["id"] != "recovery.reset" for verdict in (await ask("explain"))["verdicts"]):
        await Clock().sleep(POLL_INTERVAL)


def _step(title: str) -> None:
    click.secho(f"\n== {title}", bold=True)
