"""`gpunode gpu-check` as a process, with stand-ins for nvidia-smi and libcuda."""

import json
import os
import re
import select
import shutil
import signal
import socket
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gpunode.sim.faults import HANG, CallFault, Faults, ReadingOverride
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import dump_profile, find_profile, load_profile
from gpunode.vendors.nvidia.driver_files import MULTIARCH
from gpunode.vendors.nvidia.nvml.report import Identity, Meters, Structure, Telemetry
from gpunode.vendors.nvidia.topology import profile_name
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.libraries import build_stand_in_driver
from helpers.nvidia_smi import JOB, install_nvidia_smi
from helpers.processes import children
from helpers.tools import need, need_root
from lab.support import run, wait_for

pytestmark = pytest.mark.slow
NOBODY = 65534
SMI = "usr/bin/nvidia-smi"


class Check:
    """One run of the command."""

    def __init__(self, root, output, *arguments, wrapper=(), **variables):
        self.output = output
        command = [*wrapper, *COMMAND, "--root", root, "gpu-check", "-o", output, *arguments]
        self.done = run(*command, env=ENVIRONMENT | variables, check=False, timeout=170)
        assert "Traceback" not in self.done.stderr, self.done.stderr
        self.code, self.text = self.done.returncode, self.done.stdout
        self.report = json.loads((output / "report.json").read_text())

    def details(self, state, group=None):
        """Returns the detail of each check in this state, keyed by the check's name."""
        checks = (check for check in self.report["checks"] if group in (None, check["group"]))
        return {check["name"]: check["detail"] for check in checks if check["state"] == state}


@pytest.fixture
def check(root, tmp_path):
    return lambda *arguments, **options: Check(root, tmp_path / "out", *arguments, **options)


def with_driver_values(gpu):
    """Returns the GPU with the values that a made-up profile lacks and a real driver has."""
    numbers = {"ecc_double_volatile": gpu.telemetry.uncorrected_ecc_errors} | gpu.meters.numbers
    size = gpu.telemetry.memory_total_bytes
    devices = tuple(
        replace(device, name=f"{gpu.identity.name} MIG {profile_name(device, size)}")
        for device in gpu.structure.mig_devices
    )
    meters = replace(gpu.meters, numbers={k: v for k, v in numbers.items() if v is not None})
    return replace(gpu, meters=meters, structure=replace(gpu.structure, mig_devices=devices))


def simulate(root, name, count=None):
    """Installs a simulated host that has an nvidia-smi and a libcuda, and returns it."""
    profile = load_profile(find_profile(name))
    profile = replace(profile, gpus=tuple(map(with_driver_values, profile.gpus[:count])))
    (root / "etc/gpunode").mkdir(parents=True)
    (root / "profile.yaml").write_text(dump_profile(profile))
    (root / "etc/gpunode/config.yaml").write_text(f"simulate: {root}/profile.yaml")
    host = SimulatedHost(root)
    host.install(profile)
    list(host.nvidia.admin.prepare(dry_run=False))
    install_nvidia_smi(root / SMI, profile)
    build_stand_in_driver(root / MULTIARCH[1:], "libcuda", profile.driver_version)
    return host


def sandbox(root):
    """Makes a host that is not simulated: no /sys, /proc, ld cache or kmsg, as under gVisor."""
    need_root()
    (root / "dev").mkdir()
    for name, number in {"0": (120, 0), "ctl": (120, 255), "-uvm": (121, 0)}.items():
        os.mknod(root / f"dev/nvidia{name}", stat.S_IFCHR, os.makedev(*number))
        (root / f"dev/nvidia{name}").chmod(0o666)
    (root / "sys/module").mkdir(parents=True)
    profile = load_profile(find_profile("t4"))
    identity = Identity(profile.gpus[0].identity.uuid, minor=0)
    telemetry = Telemetry(temperature_celsius=40)
    parts = {"telemetry": telemetry, "structure": Structure(), "meters": Meters()}
    gpu = replace(profile.gpus[0], identity=identity, **parts)
    profile = replace(profile, cuda_version=None, gpus=(gpu,))
    install_nvidia_smi(root / "usr/local/nvidia/bin/nvidia-smi", profile)
    for library in ("libcuda", "libnvidia-ml"):
        build_stand_in_driver(root / "usr/local/nvidia/lib64", library, profile.driver_version)


def tree(root):
    paths = sorted(root.rglob("*"))
    return {p: ((s := p.lstat()).st_mode, s.st_ctime_ns, s.st_nlink) for p in [root, *paths]}


def test_a_healthy_host_passes_and_leaves_a_masked_report_and_capture(root, check):
    host = simulate(root, "h100x8", 2)

    done = check("--json")

    assert (done.code, done.details("fault"), done.details("warning")) == (0, {}, {})
    assert json.loads(done.text) == done.report
    assert done.report["simulated"]
    assert "SIMULATED" in (done.output / "report.txt").read_text()
    assert done.report["counts"]["libcuda"]["ok"] == 4
    assert f"{root}{MULTIARCH}/libcuda.so.550" in done.details("ok")["cdi: cuInit"]
    assert {"power_milliwatts", "DCGM_FI_DEV_FB_FREE", "nvidia.com/gpu.family"} < {
        *done.details("ok")
    }
    assert len(done.details("ok", "timing")) == 4
    capture = load_profile(done.output / "capture.yaml")
    assert [gpu.telemetry for gpu in capture.gpus] == [gpu.telemetry for gpu in host.profile.gpus]
    written = "".join(path.read_text() for path in done.output.rglob("*") if path.is_file())
    assert "$ nvidia-smi -q" in written
    secrets = [JOB, "5ec2e7c0ffee1234"]
    secrets += [
        text for g in host.profile.gpus for text in (g.identity.uuid[4:], g.identity.serial)
    ]
    assert [secret for secret in secrets if secret in written] == []


def test_mig_devices_are_compared_and_allocated(root, check):
    simulate(root, "a100-mig", 1)

    done = check()

    assert (done.code, done.details("fault")) == (0, {}), done.text
    assert done.report["counts"]["libcuda"]["ok"] == 8
    passed = done.details("ok")
    assert "nvidia-caps" in passed["cdi: device nodes"]
    assert {"nvidia.com/mig-1g.5gb.me.engines.ofa", "{GPU_I_PROFILE}", "ListAndWatch"} < {*passed}


def test_a_wrong_value_is_a_fault_and_an_unknown_field_skips_only_its_checks(root, check):
    host = simulate(root, "h100x8", 1)
    unknown = ["memory.reserved", "compute_cap"]
    install_nvidia_smi(root / SMI, host.profile, {"memory.total": "40000 MiB"}, unknown)

    done = check()

    assert done.code == 2
    assert set(done.details("fault")) == {
        "memory_total_bytes",
        "nvidia.com/gpu.memory",
        "gpunode_gpu_memory_size_bytes",
        "DCGM_FI_DEV_FB_TOTAL",
    }
    assert "gpunode has 81559, and nvidia-smi 40000" in done.text
    assert (
        done.details("skipped")["DCGM_FI_DEV_FB_RESERVED"]
        == "this nvidia-smi has no memory.reserved"
    )
    assert "memory_free_bytes" in done.details("ok")


def test_a_libcuda_that_does_not_initialise_is_a_fault(root, check):
    simulate(root, "h100x8", 1)

    done = check(STAND_IN_FAULT="init")

    seen = "cuInit returned 803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)"
    assert (done.code, done.details("fault")) == (2, {"direct: cuInit": seen, "cdi: cuInit": seen})


def test_a_withdrawn_gpu_is_a_fault_with_its_cause(root, check):
    simulate(root, "h100x8", 1).inject(Faults(readings=(ReadingOverride("recovery_action", 1),)))

    done = check()

    assert done.code == 2
    assert "recovery.reset" in done.details("fault", "kubelet")["health"]
    assert done.details("skipped", "libcuda") == {"all": "the agent advertised no healthy device"}


def test_a_driver_that_hangs_ends_in_a_report(root, check):
    simulate(root, "t4").inject(Faults(calls=(CallFault(HANG),)))

    done = check("--timeout", "3")

    assert (done.code, done.details("fault")) == (
        2,
        {"NVML": "the worker failed: no answer in 3 s"},
    )
    assert (done.output / "raw/nvidia-smi.txt").exists()


def test_an_nvidia_smi_that_fails_does_not_stop_the_other_checks(root, check):
    simulate(root, "t4")
    (root / SMI).write_text("#!/bin/sh\necho Failed to initialize NVML: Unknown Error; exit 255")

    done = check()

    assert (done.code, done.report["unchecked"]) == (3, ["readings", "labels", "metrics"])
    assert "status 255: Failed to initialize NVML" in done.details("warning")["nvidia-smi"]


def test_a_simulator_profile_is_marked_simulated_and_leaves_groups_unchecked(check):
    done = check("--profile", "t4")

    assert done.code == 3
    assert done.report["unchecked"] == ["readings", "labels", "metrics", "libcuda"]
    assert "SIMULATED" in done.text
    assert "the simulator has no nvidia-smi" in done.text


def test_a_host_with_no_gpu_skips_everything(check):
    done = check()

    assert done.code == 3
    assert {check["detail"] for check in done.report["checks"]} == {"this host has no NVIDIA GPU"}
    assert len(done.report["checks"]) == len(done.report["unchecked"]) == 8


def test_amd_gpus_are_captured_and_not_compared(check):
    done = check("--profile", "radeon")

    assert done.code == 3
    assert "this host has 1 of AMD's" in done.text
    assert len(load_profile(done.output / "capture.yaml").amd.gpus) == 1


@pytest.mark.parametrize(
    ("node", "group", "reason"),
    [("nvidiactl", "readings", "is missing"), ("nvidia-uvm", "host", "/dev/nvidia-uvm")],
)
def test_a_missing_device_node_is_reported_and_not_created(root, check, node, group, reason):
    simulate(root, "t4")
    (root / "dev" / node).unlink()

    done = check()

    assert any(reason in c["detail"] for c in done.report["checks"] if c["group"] == group)
    assert "libcuda" in done.report["unchecked"]
    assert not (root / "dev" / node).exists()


def test_a_module_that_is_not_loaded_stays_unloaded(root, check):
    simulate(root, "t4").inject(Faults(module_loaded=False))
    shutil.rmtree(root / "dev")

    done = check()

    assert done.code == 3
    assert "kernel module is not loaded" in done.details("skipped", "readings")["all"]


def test_the_driver_of_a_paused_host_is_not_used(root, agent, check):
    agent.start(simulate=None)
    (root / "proc/sys/kernel/random").mkdir(parents=True)
    (root / "proc/sys/kernel/random/boot_id").write_text("a-boot")
    agent.stop()
    agent.start(simulate=None)
    assert agent.cli("pause").returncode == 0

    assert "gpunode is paused" in check().details("skipped", "readings")["all"]


@pytest.mark.parametrize("user", [0, NOBODY])
def test_a_sandbox_with_the_driver_outside_the_ld_cache(root, user):
    need("setpriv")
    sandbox(root)
    root.chmod(0o777)
    wrapper = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    # The checkout and Python may be in root's home. The secure bit makes access(2) allow them too.
    wrapper += ["--securebits=+no_setuid_fixup"]
    wrapper += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]

    done = Check(root, root / "out", wrapper=wrapper)

    assert (done.report["simulated"], done.report["host"]["uid"]) == (False, user)
    # The stand-in NVML does not report the GPU's family.
    assert done.details("fault").keys() <= {"nvidia.com/gpu.family"}, done.text
    assert done.report["unchecked"] == []
    assert "/usr/local/nvidia/lib64/libcuda.so.550" in done.details("ok")["direct: cuInit"]
    assert "pointed at /usr/local/nvidia/lib64" in done.text
    assert "kernel's log" in done.details("skipped")["log.unreadable"]
    assert "/sys shows no NVIDIA GPU" in done.details("skipped")["nvidia.com/gpu.mode"]


def test_without_a_loopback_interface_only_the_metrics_are_skipped(root, check):
    need_root()
    need("unshare")
    simulate(root, "h100x8", 1)

    done = check(wrapper=["unshare", "--net"])

    assert (done.code, done.report["unchecked"]) == (3, ["metrics"])


def test_nothing_outside_the_scratch_directory_is_written_or_connected_to(root, tmp_path, check):
    need("strace")
    sandbox(root)
    listeners = []
    for name in (
        "var/lib/kubelet/device-plugins/kubelet.sock",
        "var/lib/kubelet/pod-resources/kubelet.sock",
        "run/containerd/containerd.sock",
        "run/gpunode/control.sock",
        "run/nvidia-persistenced/socket",
    ):
        (root / name).parent.mkdir(parents=True)
        listeners.append(socket.create_server(str(root / name), family=socket.AF_UNIX))
    for name in ("run/cdi", "run/gpunode-pods", "dev/gpunode", "var/lib/gpunode", "usr/sbin"):
        (root / name).mkdir()
    for name in ("modprobe", "systemctl", "containerd", "kubelet", "nvidia-modprobe"):
        (root / "usr/sbin" / name).write_text(f"#!/bin/sh\ntouch {root}/ran")
        (root / "usr/sbin" / name).chmod(0o755)
    before, trace = tree(root), tmp_path / "trace"
    calls = "trace=%file,connect,bind,init_module,finit_module"

    done = check(
        wrapper=["strace", "-f", "--seccomp-bpf", "-qq", "-s", "300", "-e", calls, "-o", trace],
        STAND_IN_NODE=str(root / "dev/nvidia9"),
        GPUNODE_CONFINED="1",
    )

    assert done.report["unchecked"] == []
    assert tree(root) == before
    assert select.select(listeners, [], [], 0)[0] == []
    for listener in listeners:
        listener.close()
    lines = [line.split(maxsplit=1)[1] for line in trace.read_text().splitlines()]
    # The libraries did try to create their node.
    assert any(line.startswith("mknod") for line in lines)
    [scratch] = set(re.findall(r'"(/tmp/gpunode-\w+)/d/', "".join(lines)))
    changes = re.compile(
        r"(mkdir|unlink|rename|link|symlink|f?ch(mod|own)|rmdir)|open.*O_(WR|RDWR)"
    )
    # The last path in a call is the one that changes. Relative ones are those of the clean-up.
    changed = {
        path for c in filter(changes.match, lines) for path in re.findall(r'"(.*?)"', c)[-1:]
    }
    own = (scratch, str(done.output), "/dev/null")
    assert [p for p in changed if p[0] == "/" and not p.startswith(own) and "__pyc" not in p] == []
    ends = [line for line in lines if line.startswith(("connect", "bind"))]
    sockets = {path for line in ends for path in re.findall(r'sun_path="(.*?)"', line)}
    assert {path for path in sockets if not path.startswith(scratch)} <= {"/var/run/nscd/socket"}
    [address] = set(re.findall(r"127\.0\.0\.1:\d+", (done.output / "raw/status.json").read_text()))
    ports = {port for line in ends for port in re.findall(r"port=htons\((\d+)\)", line)}
    assert ports == {"0", address.rpartition(":")[2]}
    assert all("127.0.0.1" in line for line in ends if "AF_INET," in line)


def test_a_signal_leaves_no_process_and_no_file(root, tmp_path):
    simulate(root, "t4")
    command = [*COMMAND, "--root", root, "gpu-check", "-o", tmp_path / "out"]

    def agent_arguments():
        lines = (Path(f"/proc/{pid}/cmdline").read_text() for pid in children(process.pid))
        return next((line.split("\0") for line in lines if "scratch_agent" in line), None)

    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        try:
            scratch = Path(wait_for("the agent", agent_arguments, timeout=60)[-4])
            started = children(process.pid)
            assert scratch.is_dir()
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()

    assert not scratch.parent.exists()
    assert not (tmp_path / "out").exists()
    assert [pid for pid in started if Path(f"/proc/{pid}").exists()] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "."], "File exists"),
        (["-o", "no/such/place"], "No such file"),
        (["--profile", "h9000"], "no profile is named 'h9000'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(root, tmp_path, arguments, message):
    command = [*COMMAND, "--root", root, "gpu-check", *arguments]

    done = run(*command, env=ENVIRONMENT, cwd=tmp_path, check=False)

    assert (done.returncode, list(tmp_path.iterdir())) == (64, [])
    assert message in done.stderr
