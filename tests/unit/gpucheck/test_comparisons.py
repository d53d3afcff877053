"""Each judge of gpu-check is given something wrong, to show that its check can fail."""

import os

import pytest

from gpunode.gpucheck import timing
from gpunode.gpucheck.comparison import Comparer
from gpunode.gpucheck.cuda import CudaCheck
from gpunode.gpucheck.labels import compare_labels
from gpunode.gpucheck.references import READINGS
from gpunode.gpucheck.replies import Container, check_paths, container_of
from gpunode.gpucheck.results import Group, State
from gpunode.gpucheck.scratch_root import ScratchRoot
from gpunode.gpucheck.target import Target
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.sim.host import SimulatedHost
from gpunode.util.clock import Clock
from gpunode.vendors.nvidia.driver_files import CUDA, MULTIARCH
from helpers.hosts import profile
from helpers.libraries import build_stand_in_driver
from helpers.nvidia_smi import look_at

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
        ("40", "40", 42, State.OK),
        ("40", "40", 43, State.FAULT),
        ("40", "50", 45, State.OK),
        ("40", "50", 60, State.WARNING),
        ("40", "40", None, State.FAULT),
        ("[N/A]", "[N/A]", 40, State.WARNING),
        ("[N/A]", "[N/A]", None, State.SKIPPED),
        ("[Unknown Error]", "40", 40, State.SKIPPED),
        ("warm", "warm", 40, State.SKIPPED),
    ],
)
def test_a_reading_must_lie_between_the_answers_before_and_after(before, after, ours, state):
    looks = [look_at(T4, {"temperature.gpu": each}) for each in (before, after)]
    reference = READINGS["temperature_celsius"].within(lambda look: look.gpu(UUID))

    assert Comparer(Group.READINGS, looks).compare("t", "", ours, reference).state is state


def test_a_label_that_is_wrong_missing_or_unknown_does_not_pass():
    labels = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.count": "2", "nvidia.com/x": ""}

    results = compare_labels(labels, Comparer(Group.LABELS, [look_at(T4)]), {})

    states = {each.name.removeprefix("nvidia.com/"): each.state for each in results}
    assert [states[name] for name in ("gpu.product", "gpu.count", "gpu.memory", "x")] == [
        State.OK,
        State.FAULT,
        State.FAULT,
        State.WARNING,
    ]


def test_a_slow_start_or_poll_is_a_warning():
    assert [timing.judge_start("", each).state for each in (59, 61)] == [State.OK, State.WARNING]
    assert timing.judge_polls("", [0.1, 0.1, 6], gpus=1).state is State.WARNING


def test_a_reply_with_missing_paths_and_another_gpu_is_a_fault(root, target):
    scratch = ScratchRoot.of(target, root / "scratch")
    scratch.populate()
    reply = api.ContainerAllocateResponse()
    reply.mounts.add(container_path=f"{MULTIARCH}/{CUDA}", host_path="/gone.so")
    reply.cdi_devices.add(name="example.com/gpu=0")
    for node in ("/dev/nvidiactl", "/dev/nvidia1"):
        reply.devices.add(container_path=node, host_path=node)

    results = list(check_paths(scratch, container_of(scratch, reply), 0, "direct", ""))

    assert {each.state for each in results} == {State.FAULT}
    said = " ".join(each.detail for each in results)
    for part in (
        "/gone.so does not exist",
        "example.com/gpu=0 does not exist",
        "it lacks /dev/nvidia0",
        "/dev/nvidia1 is another GPU's",
        "libnvidia-ml.so.1",
    ):
        assert part in said


@pytest.mark.parametrize(
    ("fault", "state", "said"),
    [
        ("none", State.OK, "sees this device alone"),
        ("hang", State.FAULT, "libcuda does not initialise"),
        ("crash", State.FAULT, "its process ended with status -6"),
        ("blind", State.FAULT, "libcuda sees nothing"),
        ("other", State.FAULT, f"not {UUID}"),
        ("foreign", State.FAULT, "libnvidia-nvvm.so.550.1 was loaded, and is not in the reply"),
    ],
)
async def test_libcuda_must_start_from_the_reply_and_see_its_device(
    root, target, monkeypatch, fault, state, said
):
    library = build_stand_in_driver(root / "given", "libcuda", "550.1")
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    if fault == "foreign":
        foreign = build_stand_in_driver(root / "other", "libnvidia-nvvm", "550.1")
        monkeypatch.setenv("STAND_IN_LOADS", os.fspath(foreign))
    check = CudaCheck(target, root, 2 if fault == "hang" else 60, Clock())

    outcome, detail = await check.run(Container(files={f"{MULTIARCH}/{CUDA}": library}), UUID)

    assert outcome is state
    assert said in detail
