"""The child process that reads sysfs for the agent, with a thread for each GPU.

A read can block for as long as a GPU reset lasts, or forever. In the agent itself, a thread stuck
in the kernel would keep the process from ending, and so from releasing its lock and its port.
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
from gpunode.vendors.amd.report import FIRMWARE, RETRY, Card, SysfsReport
from gpunode.vendors.amd.sensors import is_resetting, memory_meters, read_sensors
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.topology import KFD, Topology, node_directory, read_topology

READ_DEADLINE = 6
# Reading a healthy GPU takes a few milliseconds of CPU time.
MAX_CPU_SECONDS = 3
NAMED_FILES = ("product_name", "product_number", "serial_number", "vbios_version")
# This maps the name of a firmware's file to its name in AMD's labels.
FIRMWARES = {
    name.lower(): name for name in ("VCE", "UVD", "MC", "ME", "PFP", "CE", "RLC", "MEC", "SMC")
}
FIRMWARES["sdma"] = "SDMA0"
# These patterns exclude "unknown", which the driver reports when it cannot tell.
MODES = {"compute": "[a-z]px", "memory": "nps[0-9]+"}
GRAPHICS_CORE = "ip_discovery/die/0/11/0"


class CardRead(threading.Thread):
    """A thread that reads one GPU. Until it ends, `card` has a failure that says it is stuck."""

    def __init__(self, reader: "SysfsReader", card: Card) -> None:
        super().__init__(daemon=True)
        self._reader = reader
        self.card = replace(card, failure=f"a read of its files has not ended in {READ_DEADLINE} s")
        self.start()

    def run(self) -> None:
        try:
            self.card = self._reader.read_card(replace(self.card, failure=None))
        except Exception as error:
            # One GPU's error must not affect the others.
            self.card = replace(self.card, failure=describe(error))


class SysfsReader:
    """Reads the GPUs on each request, and keeps what is needed from one request to the next."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._topology = Topology({}, {})
        self._topology_key: object = None
        self._reads: dict[str, CardRead] = {}
        self._product_name = cache(partial(models.product_name, root))
        self._is_virtual = " hypervisor" in (root.read("/proc/cpuinfo") or "")

    def report(self, addresses: list[str], retry: bool = False) -> SysfsReport:
        """Reads these GPUs. One with a stuck read is skipped, unless `retry` is set."""
        topology, started = self._current_topology(addresses), []
        for address in addresses:
            # While one thread is stuck on a GPU, another would only get stuck too.
            last = self._reads.get(address)
            if retry or not (last and last.is_alive()):
                card = Card(address, topology.partitions[address], topology.xgmi_peers[address])
                card = replace(card, texts=last.card.texts) if last else card
                started.append(CardRead(self, card))
                self._reads[address] = started[-1]
        _wait_for(started)
        module = Directory(self._root, f"/sys/module/{kernel.MODULE}")
        texts = {name: module.text(name) for name in ("version", "srcversion")}
        texts["virtual"] = "true" if self._is_virtual else ""
        return SysfsReport([self._reads[address].card for address in addresses], _non_empty(texts))

    def read_card(self, card: Card) -> Card:
        """Returns the card with its readings. This may block."""
        device = Directory(self._root, f"{pci.DEVICES}/{card.address}")
        meters, table_meters = read_sensors(device)
        if "gpu_gfx_activity" not in meters and is_resetting(device):
            return replace(card, failure="it refuses to be read, as it does during a reset")
        error_counts, probes = read_ras(device)
        partition_meters = []
        for position, partition in enumerate(card.partitions):
            bank = node_directory(self._root, partition.node) / "mem_banks/0"
            memory = memory_meters("vram", partition.vram_bytes, bank.number("used_memory"))
            memory = memory if len(card.partitions) > 1 else {}
            partition_meters.append(
                memory | (table_meters[position] if position < len(table_meters) else {})
            )
        # A GPU refuses some reads during a reset, so the texts from earlier reads are kept.
        texts = {**card.texts, **self._texts(device)}
        meters |= error_counts
        return replace(
            card, texts=texts, meters=meters, partition_meters=partition_meters, probes=probes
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
        return _non_empty(texts)

    def _current_topology(self, addresses: list[str]) -> Topology:
        """Returns the topology, which is read again if KFD has changed it or if it leaves a GPU
        out.
        """
        kfd = Directory(self._root, f"{KFD}/topology")
        key = addresses, kfd.text("generation_id"), (kfd / "nodes").names()
        if key != self._topology_key or not all(self._topology.partitions.values()):
            self._topology, self._topology_key = read_topology(self._root, addresses), key
        return self._topology


def _wait_for(reads: list[CardRead]) -> None:
    """Returns when each read has ended or is stuck.

    Waiting for a busy CPU does not count as stuck.
    """

    def own_threads() -> dict[int, ThreadState]:
        wanted = {read.native_id for read in reads}
        return {tid: state for tid, state in read_threads([os.getpid()]).items() if tid in wanted}

    # Starvation needs no limit here, since the agent sees it too, reports it and limits it.
    deadline = Deadline(READ_DEADLINE, math.inf, time.monotonic, own_threads)
    deadline.restart(READ_DEADLINE, MAX_CPU_SECONDS)
    for read in reads:
        while read.is_alive() and not deadline.has_passed:
            read.join(deadline.interval)
            if read.is_alive():
                deadline.check()


def _non_empty(texts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if text}


def serve(root: Root) -> None:
    """Answers the agent's requests, each of which lists the addresses of the GPUs to read."""
    session = SysfsReader(root)

    def answer(request: str) -> SysfsReport:
        return session.report(request.removeprefix(RETRY).split(), request.startswith(RETRY))

    WorkerServer().serve(answer)


def main(root_directory: str) -> None:
    serve(Root(Path(root_directory)))
