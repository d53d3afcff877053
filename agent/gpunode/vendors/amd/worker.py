"""Reads sysfs for the agent, in a child process and with a thread for each GPU.

A read can block for as long as a reset lasts, or for good. A thread that is stuck in the kernel
would keep the agent's own process, and so its lock and its port, from ever ending.
"""

import math
import os
import re
import threading
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gpunode.host import pci
from gpunode.util.deadline import Deadline
from gpunode.util.errors import describe
from gpunode.util.root import Root
from gpunode.util.threads import ThreadState, read_threads
from gpunode.util.worker_server import WorkerServer
from gpunode.vendors.amd import kernel, models
from gpunode.vendors.amd.ras import read_ras
from gpunode.vendors.amd.report import FIRMWARE, RETRY, Card, Report
from gpunode.vendors.amd.sensors import is_resetting, memory_meters, read_sensors
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.topology import KFD, Topology, node_directory, read_topology

READ_DEADLINE = 6
# A sound GPU is read with some milliseconds of CPU time.
MAX_CPU_SECONDS = 3
NAMED_FILES = ("product_name", "product_number", "serial_number", "vbios_version")
# By their files' names and by the labeller's.
FIRMWARES = {
    name.lower(): name for name in ("VCE", "UVD", "MC", "ME", "PFP", "CE", "RLC", "MEC", "SMC")
}
FIRMWARES["sdma"] = "SDMA0"
# Not "unknown", which the driver says when it cannot tell.
MODES = {"compute": "[a-z]px", "memory": "nps[0-9]+"}
GRAPHICS_CORE = "ip_discovery/die/0/11/0"


class Reading(threading.Thread):
    def __init__(self, session: "Session", card: Card) -> None:
        super().__init__(daemon=True)
        self._session = session
        self.card = replace(card, failure=f"a read of its files has not ended in {READ_DEADLINE} s")
        self.start()

    def run(self) -> None:
        try:
            self.card = self._session.read_card(replace(self.card, failure=None))
        except Exception as error:  # One odd GPU must not cost the others.
            self.card = replace(self.card, failure=describe(error))


class Session:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._topology = Topology({}, {})
        self._topology_key: object = None
        self._readings: dict[str, Reading] = {}
        self._product_name = cache(partial(models.product_name, root))
        self._is_virtual = " hypervisor" in (root.read("/proc/cpuinfo") or "")

    def report(self, addresses: list[str], retry: bool = False) -> Report:
        topology, started = self._current_topology(addresses), []
        for address in addresses:
            # While one thread is stuck on a GPU, another would only join it.
            last = self._readings.get(address)
            if retry or not (last and last.is_alive()):
                card = Card(address, topology.partitions[address], topology.xgmi_peers[address])
                card = replace(card, texts=last.card.texts) if last else card
                started.append(Reading(self, card))
                self._readings[address] = started[-1]
        _wait_for(started)
        module = Directory(self._root, f"/sys/module/{kernel.MODULE}")
        texts = {name: module.text(name) for name in ("version", "srcversion")}
        texts["virtual"] = "true" if self._is_virtual else ""
        return Report([self._readings[each].card for each in addresses], _filled(texts))

    def read_card(self, card: Card) -> Card:
        device = Directory(self._root, f"{pci.DEVICES}/{card.address}")
        meters, of_blocks = read_sensors(device)
        if "gpu_gfx_activity" not in meters and is_resetting(device):
            return replace(card, failure="it refuses to be read, as it does during a reset")
        error_counts, probes = read_ras(device)
        of_partitions = []
        for position, each in enumerate(card.partitions):
            bank = node_directory(self._root, each.node) / "mem_banks/0"
            own = memory_meters("vram", each.vram_bytes, bank.number("used_memory"))
            own = own if len(card.partitions) > 1 else {}
            of_partitions.append(own | (of_blocks[position] if position < len(of_blocks) else {}))
        # A GPU refuses some reads during a reset, and has not lost its name by that.
        texts = {**card.texts, **self._texts(device)}
        meters |= error_counts
        return replace(
            card, texts=texts, meters=meters, partition_meters=of_partitions, probes=probes
        )

    def _texts(self, device: Directory) -> dict[str, str]:
        texts = {name: device.text(name) for name in NAMED_FILES}
        if not texts["product_name"] and (device_id := device.number("device")):
            texts["table_name"] = self._product_name(device_id, device.number("revision")) or ""
        for kind, pattern in MODES.items():
            mode = device.text(f"current_{kind}_partition").lower()
            texts[f"{kind}_mode"] = mode if re.fullmatch(pattern, mode) else ""
            texts[f"{kind}_modes"] = device.text(f"available_{kind}_partition").lower()
        core = [device.text(f"{GRAPHICS_CORE}/{part}") for part in ("major", "minor", "revision")]
        texts["core_version"] = ".".join(core) if all(core) else ""
        for file, name in FIRMWARES.items():
            version = device.number(f"fw_version/{file}_fw_version")
            texts[FIRMWARE + name] = "" if version is None else str(version)
        return _filled(texts)

    def _current_topology(self, addresses: list[str]) -> Topology:
        """KFD counts its changes. One that leaves a GPU out is never taken on trust."""
        kfd = Directory(self._root, f"{KFD}/topology")
        key = addresses, kfd.text("generation_id"), (kfd / "nodes").names()
        if key != self._topology_key or not all(self._topology.partitions.values()):
            self._topology, self._topology_key = read_topology(self._root, addresses), key
        return self._topology


def _wait_for(readings: list[Reading]) -> None:
    """Returns when each reading has ended or is stuck. A busy host does not make one stuck."""

    def own_threads() -> dict[int, ThreadState]:
        wanted = {reading.native_id for reading in readings}
        return {tid: each for tid, each in read_threads([os.getpid()]).items() if tid in wanted}

    # The agent sees the delay too, reports it and puts a bound on it.
    deadline = Deadline(READ_DEADLINE, math.inf, time.monotonic, own_threads)
    deadline.restart(READ_DEADLINE, MAX_CPU_SECONDS)
    for reading in readings:
        while reading.is_alive() and not deadline.has_passed:
            reading.join(deadline.interval)
            if reading.is_alive():
                deadline.check()


def _filled(texts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if text}


def serve(root: Root) -> None:
    """Each question is the addresses of the GPUs to read."""
    session = Session(root)

    def answer(question: str) -> Report:
        return session.report(question.removeprefix(RETRY).split(), question.startswith(RETRY))

    WorkerServer().serve(answer)


def main(root_directory: str) -> None:
    serve(Root(Path(root_directory)))
