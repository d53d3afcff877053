"""How NVML's report and the kernel's state become an inventory."""

from dataclasses import replace

import pytest

from gpunode.model import PciDevice
from gpunode.vendors.nvidia.inventory import KernelView, build_inventory
from gpunode.vendors.nvidia.nvml.report import Failure, GpuReport, Identity, NvmlReport

CARD = PciDevice("0000:01:00.0", 0x10DE, 1, 0x030200, numa_node=1, driver="nvidia")
NODES = frozenset({"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia5"})
WORKING = KernelView((CARD,), True, "550.90", NODES, frozenset())
NO_MODULE = replace(WORKING, module_loaded=False)
ONE_GPU = NvmlReport(gpus=(GpuReport(0, Identity("GPU-a", CARD.address, minor=5)),))


def bound_to(driver):
    return replace(NO_MODULE, pci_gpus=(replace(CARD, driver=driver),))


def lacking(node):
    return replace(WORKING, present_nodes=NODES - {node}, missing_nodes=frozenset({node}))


@pytest.mark.parametrize(
    ("view", "code", "state", "problem_id", "words"),
    [
        (replace(NO_MODULE, pci_gpus=()), 12, "no-hardware", "hardware.absent", "no supported GPU"),
        (bound_to("vfio-pci"), 9, "no-hardware", "hardware.absent", "virtual machines"),
        (bound_to(None), 12, "waiting", "driver.module_missing", "has 1 NVIDIA GPU,"),
        (bound_to("nouveau"), 9, "waiting", "driver.module_missing", "nouveau"),
        (replace(NO_MODULE, pci_gpus=None), 12, "waiting", "driver.module_missing", "cannot be"),
        (WORKING, 12, "waiting", "driver.library_missing", "libnvidia-ml.so.1"),
        (lacking("/dev/nvidiactl"), 9, "waiting", "devices.missing", "/dev/nvidiactl"),
        (WORKING, 18, "failed", "driver.mismatch", "550.90"),
        (WORKING, 999, "failed", "driver.failed", "NVML's message"),
    ],
)
def test_each_cause_of_having_no_gpu_has_its_own_problem(view, code, state, problem_id, words):
    inventory = build_inventory(view, NvmlReport(failure=Failure(code, "NVML's message")))
    [problem] = inventory.problems
    assert (inventory.driver.state, problem.id) == (state, problem_id)
    assert words in problem.seen


def test_the_device_node_follows_the_minor_number_and_numa_comes_from_sysfs():
    [gpu] = build_inventory(WORKING, ONE_GPU).gpus
    assert (gpu.device_nodes, gpu.numa_node, gpu.healthy) == (("/dev/nvidia5",), 1, True)


@pytest.mark.parametrize("node", sorted(NODES))
def test_a_gpu_without_a_node_that_cuda_needs_is_not_advertised(node):
    [gpu] = build_inventory(lacking(node), ONE_GPU).gpus
    assert gpu.fault.id == "devices.missing"
    assert node in gpu.fault.seen


def test_a_gpu_that_nvml_omits_is_reported_and_does_not_affect_the_others():
    view = replace(WORKING, pci_gpus=(CARD, replace(CARD, address="0000:02:00.0")))
    inventory = build_inventory(view, ONE_GPU)
    assert inventory.healthy_count == 1
    assert [(problem.id, "0000:02:00.0" in problem.seen) for problem in inventory.problems] == [
        ("gpu.unlisted", True)
    ]
