"""Gives each comparison of gpu-check a wrong value, to show that it can fail."""

import os

import pytest

from gpunode.gpucheck.admission import container_of
from gpunode.gpucheck.target import Target
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.sim.host import SimulatedHost
from gpunode.util.clock import Clock
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer
from gpunode.vendors.nvidia.crosscheck.container import Container, CudaCheck, check_paths
from gpunode.vendors.nvidia.crosscheck.labels import compare_labels
from gpunode.vendors.nvidia.crosscheck.readings import READINGS
from gpunode.vendors.nvidia.crosscheck.results import CheckState, Group
from gpunode.vendors.nvidia.crosscheck.scratch_root import ScratchRoot
from gpunode.vendors.nvidia.driver_files import CUDA, MULTIARCH
from helpers.hosts import profile
from helpers.libraries import build_stand_in_driver
from helpers.nvidia_smi import smi_sample

T4 = profile("t4")
UUID = T4.gpus[0].identity.uuid


@pytest.fixture
def target(root):
    host = SimulatedHost(root / "host")
    host.install(profile("h100x8"))
    list(host.nvidia.admin.prepare(dry_run=False))
    return Target(root / "host", is_simulated=True)


@pytest.mark.parametrize(
    ("before", "after", "ours", "state"),
    [
        ("40", "40", 42, CheckState.OK),
        ("40", "40", 43, CheckState.FAULT),
        ("40", "50", 45, CheckState.OK),
        ("40", "50", 60, CheckState.WARNING),
        ("40", "40", None, CheckState.FAULT),
        ("[N/A]", "[N/A]", 40, CheckState.WARNING),
        ("[N/A]", "[N/A]", None, CheckState.SKIPPED),
        ("[Unknown Error]", "40", 40, CheckState.SKIPPED),
        ("warm", "warm", 40, CheckState.SKIPPED),
    ],
)
def test_a_reading_must_lie_between_the_samples_before_and_after(before, after, ours, state):
    samples = [smi_sample(T4, {"temperature.gpu": value}) for value in (before, after)]
    reference = READINGS["temperature_celsius"].within(lambda sample: sample.gpu(UUID))

    assert Comparer(Group.READINGS, samples).compare("t", "", ours, reference).state is state


def test_a_label_that_is_wrong_missing_or_unknown_does_not_pass():
    labels = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.count": "2", "nvidia.com/x": ""}

    results = compare_labels(labels, Comparer(Group.LABELS, [smi_sample(T4)]), {})

    states = {result.name.removeprefix("nvidia.com/"): result.state for result in results}
    assert [states[name] for name in ("gpu.product", "gpu.count", "gpu.memory", "x")] == [
        CheckState.OK,
        CheckState.FAULT,
        CheckState.FAULT,
        CheckState.WARNING,
    ]


def test_a_response_with_missing_paths_and_another_gpu_is_a_fault(root, target):
    scratch = ScratchRoot.of(target, root / "scratch")
    scratch.populate()
    response = api.ContainerAllocateResponse()
    response.mounts.add(container_path=f"{MULTIARCH}/{CUDA}", host_path="/gone.so")
    response.cdi_devices.add(name="example.com/gpu=0")
    for node in ("/dev/nvidiactl", "/dev/nvidia1"):
        response.devices.add(container_path=node, host_path=node)

    results = list(check_paths(scratch, container_of(scratch, response), 0, "direct", ""))

    assert {result.state for result in results} == {CheckState.FAULT}
    output = " ".join(result.detail for result in results)
    for part in (
        "/gone.so does not exist",
        "example.com/gpu=0 does not exist",
        "the container lacks /dev/nvidia0",
        "/dev/nvidia1 belongs to another GPU",
        "libnvidia-ml.so.1",
    ):
        assert part in output


@pytest.mark.parametrize(
    ("fault", "state", "output"),
    [
        ("none", CheckState.OK, "sees this device alone"),
        ("hang", CheckState.FAULT, "libcuda does not initialise"),
        ("crash", CheckState.FAULT, "the probe ended with status -6"),
        ("blind", CheckState.FAULT, "libcuda sees nothing"),
        ("other", CheckState.FAULT, f"not {UUID}"),
        (
            "foreign",
            CheckState.FAULT,
            "libnvidia-nvvm.so.550.1 was loaded, and is not in the response",
        ),
    ],
)
async def test_libcuda_must_start_from_the_response_and_see_its_device(
    root, target, monkeypatch, fault, state, output
):
    library = build_stand_in_driver(root / "given", "libcuda", "550.1")
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    if fault == "foreign":
        foreign = build_stand_in_driver(root / "other", "libnvidia-nvvm", "550.1")
        monkeypatch.setenv("STAND_IN_LOADS", os.fspath(foreign))
    check = CudaCheck(target, root, 2 if fault == "hang" else 60, Clock())

    outcome, detail = await check.run(Container(files={f"{MULTIARCH}/{CUDA}": library}), UUID)

    assert outcome is state
    assert output in detail
