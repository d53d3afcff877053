"""`gpunode bundle`."""

import json
import stat
import tarfile

import pytest

from gpunode.sim.faults import HANG, CallFault
from lab.support import wait_for

SMI = """\
GPU 00000000:18:00.0
    Serial Number                         : 0000000000100
    Processes
        Process ID                        : 4242
            Name                          : python train.py --token=SECRET
    Capabilities
        EGM                               : disabled

GPU 00000000:2A:00.0
    Processes
        Name                              : SECRET
"""


@pytest.fixture
def bundle(agent, root):
    def make(*options):
        done = agent.cli("bundle", "--output", root / "bundle.tar.gz", *options)
        with tarfile.open(root / "bundle.tar.gz") as archive:
            files = {
                member.name.partition("/")[2]: archive.extractfile(member).read().decode()
                for member in archive
            }
        return done, files, json.loads(files["manifest.json"])["omissions"]

    return make


def test_it_has_the_evidence_for_a_dead_gpu_and_no_secret(agent, bundle, scratch_host, root):
    scratch_host.write("/smi", SMI)
    scratch_host.script("nvidia-smi", "cat smi; echo 'GPU is lost' >&2; exit 15")
    journal = "https://me:SECRET@api:6443 Bearer SECRET -----BEGIN EC PRIVATE KEY-----\\nSECRET"
    scratch_host.script("journalctl", f"printf 'unreachable {journal}'")
    scratch_host.write("/etc/kubernetes/kubelet.conf", "token: SECRET")
    scratch_host.write("/proc/cmdline", "password=SECRET")
    scratch_host.add_process(4242, "python", "/dev/nvidia0")
    scratch_host.write("/proc/4242/cmdline", "python\0--token=SECRET\0")
    agent.start().host.log("audit: type=1309 a0=python a1=--gpu=nvidia:SECRET")
    agent.host.raise_xid(3, 79)
    agent.inject(CallFault("GPU_IS_LOST", gpu=3))
    wait_for("the fault", lambda: agent.ask("events"))

    done, files, omissions = bundle()

    assert (done.returncode, omissions) == (0, {})
    assert [name for name, text in files.items() if "SECRET" in text] == []
    assert stat.S_IMODE((root / "bundle.tar.gz").stat().st_mode) == 0o600
    assert "Xid (PCI:0000:5d:00): 79" in files["kernel.log"]
    assert json.loads(files["events.json"])[0]["serial"] == "0000000000103"
    assert json.loads(files["nvidia/nvml.json"])["gpus"][3]["failure"]["code"] == 15
    assert all(
        words in files["nvidia/nvidia-smi.txt"] for words in ("Serial", "EGM", "2A", "is lost")
    )
    assert "xid.79" in files["ledger.json"]
    assert "0000:5d:00.0/vendor" in files["pci.txt"]


def test_steps_that_hang_are_given_up_and_named_with_the_agent_stopped(agent, bundle, scratch_host):
    scratch_host.script("nvidia-smi", "exec sleep 600")
    agent.start().host.raise_xid(3, 79)
    agent.wait_for_problem("xid.79")
    agent.stop()
    agent.inject(CallFault(HANG))

    done, files, omissions = bundle("--timeout", "4")

    assert done.returncode == 1
    assert all(
        "no answer in" in omissions[f"nvidia/{name}"] for name in ("nvml.json", "nvidia-smi.txt")
    )
    assert "does not answer" in omissions["status.json"]
    assert "without status.json" in done.stdout
    assert "xid.79" in files["ledger.json"]


def test_a_paused_driver_is_left_alone_and_no_file_is_overwritten(agent, bundle, root):
    agent.start().cli("pause")

    _, files, omissions = bundle()

    assert [name for name in files if name.startswith(("nvidia/", "doctor"))] == []
    assert "paused" in omissions["driver"]
    before = (root / "bundle.tar.gz").read_bytes()
    assert "File exists" in bundle()[0].stderr
    assert (root / "bundle.tar.gz").read_bytes() == before
