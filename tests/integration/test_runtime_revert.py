"""What `runtime revert` keeps and refuses, verified by the real containerd. No daemon runs here."""

import base64
import json

import pytest

from gpunode.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from gpunode.kubelet.checkpoint import FILE as CHECKPOINT
from gpunode.util.errors import GpunodeError
from helpers.runtime_host import (
    CONFIG,
    DOCKER,
    DROP_IN,
    KUBEADM,
    V2,
    V3,
    host,
    read_toml,
    runtime_table,
)
from lab.containerd import SUITES

pytestmark = pytest.mark.slow
__all__ = ["host"]

every_series = pytest.mark.parametrize("series", SUITES)


@every_series
def test_revert_keeps_later_edits_and_restores_the_default(host, series):
    text = f'{KUBEADM}[{V2}.containerd]\ndefault_runtime_name = "crun"\n'
    text += runtime_table(V2, "crun", "/usr/bin/crun", cgroup="false")
    host.install(series, text).configure(set_default=True)
    assert host.cri()["containerd"]["default_runtime_name"] == "nvidia"
    assert host.handlers()["nvidia"]["options"]["SystemdCgroup"] is False
    theirs = "\n# Ticket 12.\n[debug]\nlevel = 'warn'\n"
    host.write(CONFIG, host.read() + theirs)
    host.revert()
    assert host.read() == text + theirs
    assert not host.path("/var/lib/gpunode").exists()


def test_edits_between_two_runs_are_kept_by_the_revert(host):
    host.install("1.7", KUBEADM).configure()
    host.write(CONFIG, "# Theirs.\n" + host.read())
    host.configure(set_default=True)
    host.revert()
    assert host.read() == "# Theirs.\n" + KUBEADM


def test_revert_keeps_what_others_have_come_to_rely_on(host):
    host.install("1.7", DOCKER).configure()
    host.write(CONFIG, host.read() + runtime_table(V2, "crun", "/usr/bin/crun"))
    notes = host.revert().notes
    left = read_toml(host.read())
    assert list(left["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]) == [
        "runc",
        "crun",
    ]
    assert host.dump()["disabled_plugins"] == ["io.containerd.grpc.v1.cri"]
    assert any("runtimes.runc" in note for note in notes)


def test_revert_does_not_remove_the_default_handler(host):
    host.install("2", 'version = 3\nimports = ["conf.d/*.toml"]\n').configure()
    host.write(DROP_IN, f'version = 3\n[{V3}.containerd]\ndefault_runtime_name = "nvidia"\n')
    files = host.files()
    with pytest.raises(GpunodeError, match="'nvidia' is not defined"):
        host.revert()
    assert host.files() == files


@pytest.mark.parametrize(
    ("series", "response", "is_refused"),
    [
        ("1.7", {"cdi_devices": [{"name": "nvidia.com/gpu=0"}]}, True),
        ("1.7", {"annotations": {"cdi.k8s.io/gpus": "nvidia.com/gpu=0"}}, True),
        ("1.7", {"envs": {"NVIDIA_VISIBLE_DEVICES": "0"}}, False),
        ("2", {"cdi_devices": [{"name": "nvidia.com/gpu=0"}]}, False),
    ],
)
def test_revert_does_not_turn_cdi_off_under_a_pod(host, monkeypatch, series, response, is_refused):
    original = host.install(series, KUBEADM).files()
    host.configure()
    configured = host.files()
    stored = base64.b64encode(ContainerAllocateResponse(**response).SerializeToString()).decode()
    entry = {"PodUID": "1", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ["0"]}}
    checkpoint = {"Data": {"PodDeviceEntries": [entry | {"AllocResp": stored}]}}
    host.write(CHECKPOINT, json.dumps(checkpoint))
    running = {"1": "ml/a"}
    monkeypatch.setattr(
        "gpunode.runtime.revert.pods_among",
        lambda _root, _socket, uids: [name for uid, name in running.items() if uid in uids],
    )

    if is_refused:
        with pytest.raises(GpunodeError, match="restart with no GPU in ml/a"):
            host.revert()
        assert host.files() == configured
        running.clear()
    host.revert()

    assert host.files() == original


def test_revert_does_not_turn_cdi_off_while_the_checkpoint_cannot_be_read(host):
    original = host.install("1.7", KUBEADM).files()
    host.configure()
    configured = host.files()
    host.write(CHECKPOINT, '{"Data": {"PodDeviceEntries": [')

    with pytest.raises(GpunodeError, match="kubelet_internal_checkpoint cannot be read"):
        host.revert()
    assert host.files() == configured

    host.root.path(CHECKPOINT).unlink()
    host.revert()
    assert host.files() == original


def test_revert_works_once_containerd_is_gone(host):
    original = host.install("1.7", KUBEADM).files()
    host.configure()
    host.program.unlink()
    host.revert()
    assert host.files() == original
