"""Records a host's AMD GPUs, from only the files that the agent itself reads."""

import re
from dataclasses import replace

from gpunode.host import pci
from gpunode.model import PciDevice
from gpunode.sim.amd_profile import AmdGpu, AmdProfile
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.worker_client import WorkerError
from gpunode.vendors.amd import kernel, sensors, worker
from gpunode.vendors.amd.diagnostics import AmdDiagnostics
from gpunode.vendors.amd.report import Card
from gpunode.vendors.amd.source import FIRST_DEADLINE
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.vendor import Amd

FILES = (
    "revision",
    *worker.NAMED_FILES,
    *sensors.COUNTS,
    *(f"{end}_link_speed" for end in ("current", "max")),
    *(f"{a}_{b}_partition" for a in ("current", "available") for b in ("compute", "memory")),
    *(f"mem_info_{kind}_{part}" for kind in sensors.MEMORIES for part in ("total", "used")),
    *(f"pp_dpm_{clock}" for clock in sensors.CLOCKS),
    *(f"fw_version/{name}_fw_version" for name in worker.FIRMWARES),
    *(f"{worker.GRAPHICS_CORE}/{part}" for part in ("major", "minor", "revision")),
)
RAS_FILE = re.compile(r"\w+_err_count|aca_\w+|gpu_vram_bad_pages")


async def capture(amd: Amd, clock: Clock) -> AmdProfile:
    devices = {device.address: device for device in kernel.find_host_gpus(amd.root)}
    if not devices:
        return AmdProfile()
    try:
        # The worker reads first, with a deadline, so that a GPU whose reads block gives an error.
        report = await AmdDiagnostics(amd.root, amd.worker_command).report(clock, FIRST_DEADLINE)
    except WorkerError as error:
        raise GpunodeError(f"nothing to capture: amdgpu's files cannot be read: {error}") from None
    cards = [card for card in report.cards if card.partitions]
    gpus = tuple(_record(amd, devices[card.address], card, list(devices)) for card in cards)
    return AmdProfile(gpus, report.texts.get("version"))


def _record(amd: Amd, device: PciDevice, card: Card, addresses: list[str]) -> AmdGpu:
    if card.failure:
        raise GpunodeError(f"the GPU at {card.address} cannot be captured: {card.failure}")
    directory, first = Directory(amd.root, f"{pci.DEVICES}/{card.address}"), card.partitions[0]
    hwmons = (directory / "hwmon").names()[:1]
    names = [*FILES, *(f"hwmon/{hwmon}/{file}" for hwmon in hwmons for file in sensors.HWMON)]
    names += (f"ras/{name}" for name in (directory / "ras").names() if RAS_FILE.fullmatch(name))
    present = (name for name in names if amd.root.exists(f"{directory.path}/{name}"))
    hive = 1 + addresses.index(min([card.address, *card.xgmi_peers]))
    return AmdGpu(
        replace(device, driver=None),
        partitions=len(card.partitions),
        simd_count=first.simd_count,
        simd_per_cu=first.simd_count // (first.cu_count or first.simd_count),
        vram_bytes=first.vram_bytes,
        gfx_target=first.target or None,
        xgmi_hive=hive if card.xgmi_peers else None,
        files={name: directory.text(name) for name in present},
        table_bytes=directory.data("gpu_metrics").hex() or None,
    )
