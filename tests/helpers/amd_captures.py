"""Builds hosts around real captures of AMD's sysfs. Only what a capture lacks is made up."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from gpunode.sim.tree import SimulatedRoot

KFD = "sys/class/kfd/kfd/topology"


class ScratchRoot(SimulatedRoot):
    """A root with plain files for device nodes, and with no path mapped to the real host."""

    def path(self, host_path):
        return self.directory / host_path.lstrip("/")


def unpack(name, directory):
    if "GPUNODE_SAMPLES" not in os.environ:
        pytest.skip("GPUNODE_SAMPLES is not set")
    with tarfile.open(Path(os.environ["GPUNODE_SAMPLES"], f"amd/{name}.tar.gz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            content = archive.extractfile(member).read()
            # Some were copied at the 4096 bytes that sysfs claims. The kernel sends no padding.
            is_binary = member.name.endswith(("gpu_metrics", ".bin"))
            write(directory / member.name, content if is_binary else content.rstrip(b"\0"))
    return directory / name


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else str(content).encode())


def properties(path):
    return {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", path.read_text())}


def around_topology(host, spelling="amdgpu_xcp_"):
    """Makes up the PCI and platform devices for the KFD tree that `host` holds."""
    write(host / "dev/kfd", 1)
    write(host / "sys/module/amdgpu/initstate", "live")
    nodes = sorted((host / KFD / "nodes").iterdir(), key=lambda node: int(node.name))
    for node in nodes:
        values = properties(node / "properties")
        if not values["simd_count"]:
            continue
        minor, location = values["drm_render_minor"], values["location_id"]
        address = f"{values.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"
        device = host / f"sys/bus/pci/devices/{address}"
        if location & 7:
            device = host / f"sys/devices/platform/{spelling}{minor}"
        else:
            ends = (properties(link)["node_to"] for link in node.glob("io_links/*/properties"))
            add_function(device, values["device_id"], numa_node=min(ends))
        for name in (f"card{minor - 127}", f"renderD{minor}"):
            write(device / "drm" / name / "dev", "")
            write(host / "dev/dri" / name, minor)
    return ScratchRoot(host)


def add_function(device, device_id, numa_node=-1):
    made_up = {"vendor": "0x1002", "class": "0x038000", "device": hex(device_id)}
    for name, value in (made_up | {"numa_node": numa_node}).items():
        if not (device / name).exists():
            write(device / name, value)
    (device / "driver").symlink_to("../../drivers/amdgpu")


def around_card(capture, host):
    """Puts a captured device directory in its slot. Only the APUs have their KFD tree."""
    [source] = capture.glob("card*/device")
    event = dict(re.findall(r"(\w+)=(\S+)", (source / "uevent").read_text()))
    shutil.copytree(source, host / "sys/bus/pci/devices" / event["PCI_SLOT_NAME"])
    if (capture / "kfd").exists():
        shutil.copytree(capture / "kfd/topology", host / KFD)
    else:
        location = int(event["PCI_SLOT_NAME"].split(":")[1], 16) << 8
        device_id = int(event["PCI_ID"][5:], 16)
        text = f"simd_count 4\ndrm_render_minor 128\nlocation_id {location}\ndevice_id {device_id}"
        write(host / KFD / "nodes/1/properties", text)
        write(host / KFD / "nodes/1/io_links/0/properties", "node_to 0")
    return around_topology(host)
