"""The kernel's log, RAS files, and the doctor's checks."""

import os

import pytest

from gpunode.doctor.runner import run_checks
from gpunode.model import CheckOptions
from gpunode.sim.faults import CallFault, Faults, FileChange
from gpunode.vendors.amd.log import parse_events
from gpunode.vendors.amd.vendor import Amd
from helpers.host import KERNEL, by_id
from helpers.hosts import amd_inventory, install_host

AT = "amdgpu 0000:27:00.0: "


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (
            f"{AT}amdgpu: ring gfx_0.0.0 timeout, signaled seq=1, emitted seq=3",
            "amdgpu.ring_timeout",
        ),
        (f"{AT}ring sdma0 timeout, but soft recovered", "amdgpu.ring_timeout"),
        (
            f"{AT}[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, a",
            "amdgpu.ring_timeout",
        ),
        (f"{AT}amdgpu: GPU reset begin!", "amdgpu.reset"),
        (f"{AT}amdgpu: GPU reset(2) failed", "amdgpu.reset_failed"),
        (f"{AT}amdgpu: Saved bad pages 130 reaches threshold value 128", "ras.page_limit"),
        (f"{AT}amdgpu: RAS records:300 exceed threshold:256", "ras.page_limit"),
        (f"{AT}amdgpu: Fatal error during GPU init", "amdgpu.init_failed"),
        (f"{AT}amdgpu: GPU reset(2) succeeded!", None),
        (f"{AT}amdgpu:  in process GPU reset begin! pid 7", None),
        (f"audit: comm={AT}GPU reset(1) failed", None),
    ],
)
def test_a_line_of_the_log_names_its_event_and_a_process_cannot_forge_one(line, code):
    assert [(event.code, event.gpu) for event in parse_events(line)] == [
        (code, "0000:27:00.0")
    ] * bool(code)


def test_an_older_kernels_timeout_names_no_gpu():
    [event] = parse_events(
        "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring sdma0 timeout, signaled seq=6"
    )

    assert (event.code, event.gpu) == ("amdgpu.ring_timeout", None)


@pytest.mark.parametrize(
    ("file", "text", "probes"),
    [
        ("umc_err_count", "ue: 0\nce: 9", {"ras.uncorrected": None}),
        ("umc_err_count", "ue: 2\nce: 0", {"ras.uncorrected": "2 in umc"}),
        ("aca_pcie_bif", "ue: 1\nce: 0", {"ras.uncorrected": "1 in bif"}),
        ("umc_err_count", "Query currently inaccessible", {"ras.uncorrected": "unread"}),
        (
            "gpu_vram_bad_pages",
            "0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : P",
            {"ras.pages_pending": "1", "ras.pages_failed": None},
        ),
    ],
)
def test_ras_files_give_their_probes(root, file, text, probes):
    host, _ = install_host(root, "mi300x")
    host.inject(Faults(files=(FileChange(f"ras/{file}", text, 0),)))

    found = amd_inventory(host.root).gpus[0].probes

    assert {code: found.get(code, "unread") for code in probes} == probes


def findings(root, **options):
    return by_id(run_checks(Amd(root).diagnostics.checks(CheckOptions(60, **options)), timeout=90))


@pytest.fixture
def bare(scratch_host):
    scratch_host.add_card(5, 0x74A1, vendor=0x1002, pci_class=0x120000)
    return scratch_host


def add_module(host):
    host.write(f"/lib/modules/{KERNEL}/modules.dep", "kernel/amdgpu.ko:")
    host.write(f"/lib/modules/{KERNEL}/kernel/amdgpu.ko", "")


def test_the_doctor_follows_a_host_from_nothing_to_an_unbound_gpu(bare):
    assert findings(bare.root).keys() == {"driver.module_missing", "reboot.module_missing"}
    add_module(bare)
    assert findings(bare.root).keys() == {"driver.firmware_missing", "reboot.firmware_missing"}
    bare.write("/lib/firmware/amdgpu/gc_9_4_3_mec.bin", "")
    assert findings(bare.root).keys() == {"driver.module_unloaded"}
    bare.write("/proc/cmdline", "quiet nomodeset")
    assert "mode setting" in findings(bare.root)["driver.module_disabled"].seen
    bare.write("/proc/cmdline", "quiet")
    bare.write("/sys/module/amdgpu/initstate", "live")
    assert findings(bare.root)["gpu.unbound"].seen == "amdgpu is not bound to 0000:05:00.0"


@pytest.mark.parametrize(
    ("device", "driver"), [(0x515E, None), (0x164E, None), (0x6779, "radeon"), (0x67DF, None)]
)
def test_a_display_only_card_is_not_checked(scratch_host, device, driver):
    scratch_host.add_card(5, device, driver, vendor=0x1002, pci_class=0x030000)

    assert (Amd(scratch_host.root).source.pci_gpus(), findings(scratch_host.root)) == ((), {})


def test_nomodeset_is_no_problem_where_the_gpus_work_with_it(scratch_host):
    scratch_host.add_card(5, 0x74A1, "amdgpu", vendor=0x1002, pci_class=0x120000)
    scratch_host.write("/lib/firmware/amdgpu/gc_9_4_3_mec.bin", "")
    scratch_host.write("/proc/cmdline", "quiet nomodeset")
    add_module(scratch_host)

    assert [key for key in findings(scratch_host.root) if key.startswith("reboot.")] == []


def test_the_doctor_names_what_is_wrong_with_kfd_and_its_nodes(root, scratch_host):
    host, _ = install_host(root, "mi300x-vf")
    assert findings(host.root, simulated=True) == {}

    host.inject(Faults(calls=(CallFault("GPU_IS_LOST", gpu=1),)))
    (root / "dev/kfd").unlink()
    (root / "dev/dri/renderD128").chmod(0o600)
    (root / "run/systemd/system").mkdir(parents=True)
    scratch_host.script(
        "systemctl", "echo LoadState=loaded; echo PrivateDevices=yes; echo DevicePolicy=auto"
    )

    assert {key: problem.seen for key, problem in findings(host.root, simulated=True).items()} == {
        "gpu.no_compute": "KFD does not list 0000:8b:00.0",
        "devices.kfd_missing": "missing: /dev/kfd",
        "devices.root_only": "only root may open /dev/dri/renderD128",
        "agent.hardened": "gpunode.service has PrivateDevices set",
    }


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")
def test_the_doctor_names_the_group_that_pods_need(root):
    host, _ = install_host(root, "radeon")
    os.chown(root / "dev/kfd", 0, 992)
    (root / "dev/kfd").chmod(0o660)

    assert (
        "supplementalGroups: [992]"
        in findings(host.root, simulated=True)["devices.render_group"].fix
    )
