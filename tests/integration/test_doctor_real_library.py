"""The doctor against Debian's real libnvidia-ml1, on a machine with no driver loaded."""

import json
import os
import shutil
from pathlib import Path

import pytest

from helpers.agent import COMMAND, ENVIRONMENT
from helpers.host import LIBRARIES
from helpers.tools import need
from lab.debian import unpacked
from lab.support import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root"),
    pytest.mark.skipif(Path("/sys/module/nvidia").exists(), reason="a real driver is loaded"),
]
DIRECTORY = f"{LIBRARIES}/nvidia/current"


@pytest.fixture
def host(scratch_host):
    need("apt-get", "setpriv")
    files = unpacked("libnvidia-ml1", "bookworm", "non-free") / DIRECTORY.lstrip("/")
    shutil.copytree(files, scratch_host.root.path(DIRECTORY), symlinks=True)
    scratch_host.link(f"{LIBRARIES}/libnvidia-ml.so.1", f"{DIRECTORY}/libnvidia-ml.so.1")
    scratch_host.add_card(0x18)
    return scratch_host


@pytest.fixture
def version(host):
    [real_file] = host.root.path(DIRECTORY).glob("libnvidia-ml.so.*.*")
    return real_file.name.removeprefix("libnvidia-ml.so.")


def examine(host):
    """Runs the doctor without the right to create nodes, which NVML would do in the real /dev."""
    environment = ENVIRONMENT | {"LD_LIBRARY_PATH": str(host.root.path(DIRECTORY))}
    doctor = [*COMMAND, "--root", host.root.directory, "doctor", "--json", "--timeout=100"]
    done = run("setpriv", "--bounding-set=-mknod", *doctor, env=environment, check=False)
    return json.loads(done.stdout)


def test_a_library_without_a_module_is_broken_at_the_module_stage(host, version):
    report = examine(host)

    assert report["findings"][0]["id"] == "driver.module_missing"
    assert report["links"][2] == {
        "name": "library",
        "state": "ok",
        "facts": [f"libnvidia-ml {version}"],
    }


def test_the_librarys_own_answer_is_shown_where_the_module_seems_healthy(host, version):
    host.load_module(version)
    host.write("/proc/devices", "Character devices:\n120 nvidia\n121 nvidia-uvm\n")
    host.root.path("/dev").mkdir()
    host.root.make_device("/dev/nvidiactl", os.makedev(120, 255))

    first = examine(host)["findings"][0]

    assert (first["id"], first["seen"]) == ("driver.failed", "NVML failed: Driver Not Loaded")
