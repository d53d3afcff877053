"""How kernel messages about amdgpu, PCIe and NVSwitches affect the GPUs."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from gpunode.config.settings import HealthConfig
from gpunode.health import updates
from gpunode.health.dedup import EventDeduplicator
from gpunode.health.ledger import Ledger
from gpunode.health.rules import HealthContext, Rules
from gpunode.health.snapshot import build_snapshot
from gpunode.host import aer
from gpunode.model import PciDevice, Severity
from gpunode.vendors.amd import log, problems
from gpunode.vendors.amd.rules import RULES
from helpers.hosts import install_host


class AmdHost:
    """Eight simulated GPUs in one XGMI hive, under the real health functions."""

    def __init__(self, directory, profile="mi300x"):
        self.inventory = install_host(directory, profile)[1]
        self.context = HealthContext(Rules(RULES), HealthConfig(), {}, 0, 0)
        self.ledger = updates.apply_start(Ledger(), "first boot", self.context)
        self.wait(0)

    def wait(self, seconds):
        for step in (0, seconds):
            now = self.context.now + step
            self.context = replace(self.context, now=now, wall_time=now)
            self.ledger = updates.apply_poll(self.inventory, self.ledger, self.context)

    def logs(self, index, *texts):
        queue = EventDeduplicator()
        for text in texts:
            for event in log.parse_events(f"amdgpu {self.inventory.gpus[index].id}: {text}"):
                queue.add(event, self.context.now)
        events = queue.take(self.context.now)
        self.ledger = updates.apply_events(self.ledger, self.inventory, events, self.context)

    @property
    def withdrawn(self):
        gpus = build_snapshot(self.ledger, [self.inventory], (), self.context).gpus
        return {gpu.index: gpu.fault.id for gpu in gpus if gpu.fault}


@pytest.fixture
def amd(root):
    return AmdHost(root)


@pytest.mark.parametrize(
    ("texts", "code"),
    [
        (["amdgpu: GPU reset begin!", "amdgpu: GPU reset end with ret = -19"], "reset_failed"),
        (["GPU reset(3) failed with error -5", "GPU reset end with ret = -5"], "reset_failed"),
        (["amdgpu: amdgpu_device_ip_resume failed (-110)."], "resume_failed"),
    ],
)
def test_a_gpu_whose_reset_or_resume_failed_is_withdrawn_until_a_reboot(amd, texts, code):
    amd.logs(2, *texts)
    amd.wait(3600)
    assert amd.withdrawn == {2: f"amdgpu.{code}"}
    assert amd.ledger.records[2].event_counts[f"amdgpu.{code}"] == 1

    amd.ledger = updates.apply_start(amd.ledger, "second boot", amd.context)
    amd.wait(0)
    assert amd.withdrawn == {}


def test_a_fault_survives_a_change_of_partition_mode(amd, tmp_path):
    amd.logs(2, "GPU reset end with ret = -19")
    amd.inventory = install_host(tmp_path, "mi300x-cpx")[1]
    amd.wait(3600)

    assert amd.withdrawn == {2: "amdgpu.reset_failed"}


def test_stopped_jobs_keep_the_whole_hive_withdrawn(amd):
    amd.logs(0, "amdgpu: GPU jobs stop begin!")
    amd.wait(3600)

    assert amd.withdrawn == dict.fromkeys(range(8), "amdgpu.reset_failed")


def test_a_reset_withdraws_the_hive_and_counts_only_against_the_gpu_that_asked(amd):
    for round_number in range(4):
        amd.logs(5, "GPU reset begin!. Source:  1")
        assert amd.withdrawn.keys() == set(range(8))
        amd.wait(16)
        assert amd.withdrawn.keys() == ({5} if round_number else set())
        amd.wait(300)

    assert amd.withdrawn == {5: "gpu.flapping"}
    first = amd.ledger.history[:8]
    assert [event.caused_by for event in first] == [None, *[amd.inventory.gpus[5].id] * 7]
    assert all(event.pods is None for event in first), "each awaits the names of its pods"


def test_a_reset_follows_the_links_as_far_as_they_go_and_no_further(amd):
    gpus = amd.inventory.gpus
    links = {0: [1], 1: [0, 2], 2: [1], 3: [4], 4: [3]}
    peers = [{gpus[n].id: 1 for n in links.get(gpu.index, ())} for gpu in gpus]
    gpus = (replace(gpu, topology=replace(gpu.topology, peers=peers[gpu.index])) for gpu in gpus)
    amd.inventory = replace(amd.inventory, gpus=tuple(gpus))
    amd.wait(0)
    amd.logs(0, "GPU reset begin!")

    assert amd.withdrawn.keys() == {0, 1, 2}


def test_a_peer_that_cannot_be_read_during_the_reset_is_not_blamed(amd):
    amd.logs(5, "GPU reset begin!")
    first, *others = amd.inventory.gpus
    unreadable = replace(first, fault=problems.unreadable(0, first.id, "it refuses"))
    amd.inventory = replace(amd.inventory, gpus=(unreadable, *others))
    amd.wait(5)

    own = [
        (event.code, event.caused_by) for event in amd.ledger.history if event.gpu_id == first.id
    ]
    assert own == [(code, others[4].id) for code in ("amdgpu.reset", "gpu.unreadable")]


@pytest.mark.parametrize("start", ["{12}u", "amdgpu: u", "amdgpu: {3} U"])
def test_a_fatal_ras_interrupt_is_an_event_since_it_may_be_another_gpus(amd, start):
    amd.logs(1, f"{start}ncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!")

    assert [event.code for event in amd.ledger.history] == ["ras.fatal_interrupt"]
    assert amd.withdrawn == {}


async def test_a_pcie_error_at_another_function_of_the_card_is_the_gpus(rig):
    error = "xhci_hcd {}: PCIe Bus Error: severity=Uncorrected ({}), type=Transaction Layer"
    await rig.log_kernel_message(error.format("0000:01:00.2", "Non-Fatal"))
    await rig.log_kernel_message(error.format("0000:03:01.2", "Fatal"))
    await rig.log_kernel_message(error.format("0000:02:00.2", "Fatal"))

    assert rig.withdrawn == {1: "pcie.fatal"}
    assert rig.gpu(rig.cards[0]).event_counts == {"pcie.nonfatal": 1}


def test_gpus_that_are_functions_of_one_device_keep_their_own_errors():
    gpus = [PciDevice(f"0000:06:00.{function}", 0x10DE, 1, 0x030200) for function in (0, 1)]
    error = "nvidia 0000:06:00.1: PCIe Bus Error: severity=Corrected, type=Physical Layer"

    assert [event.gpu for event in aer.hardware_events(error, gpus)] == ["0000:06:00.1"]


@pytest.mark.parametrize("fix", ["release", "reboot"])
async def test_a_fatal_switch_error_is_a_warning_until_it_is_dealt_with(rig, fix):
    await rig.configure(withdraw_all=True)
    error = "nvidia-nvswitch0: SXid (PCI:0000:{}:00.0): {}, Link 4 error"
    await rig.log_kernel_message(error.format("c3", "12028, Non-fatal"))
    await rig.log_kernel_message(error.format("c4", "24007, Fatal"))
    await rig.poll()
    await rig.restart()
    await rig.poll(10)

    [problem] = rig.statuses.value.problems
    assert (problem.id, problem.severity, rig.withdrawn) == ("sxid.24007", Severity.WARNING, {})
    assert problem.seen.startswith("the switch at 0000:c4:00.0")
    await (rig.ask("release", gpus=["c4:00.0"]) if fix == "release" else rig.reboot())
    assert rig.problems == []


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("amd-reset-failed", ["amdgpu.reset", "amdgpu.reset_failed"]),
        ("amd-unheard", ["ras.fatal_interrupt", "amdgpu.resume_failed"]),
        ("pcie-audio-function", ["pcie.nonfatal", "pcie.fatal"]),
    ],
)
def test_kernel_messages_from_real_hosts(name, codes):
    if "GPUNODE_SAMPLES" not in os.environ:
        pytest.skip("GPUNODE_SAMPLES is not set")
    lines = Path(os.environ["GPUNODE_SAMPLES"], f"field/kmsg-{name}.txt").read_text().splitlines()
    gpus = [PciDevice(f"0000:{bus}:00.0", 0x10DE, 1, 0x030000) for bus in ("1b", "1c")]

    found = [
        event
        for line in lines
        for event in log.parse_events(line) or aer.hardware_events(line, gpus)
    ]

    assert [event.code for event in found] == codes
