"""k3s, RKE2, k0s, MicroK8s and CRI-O, as files that the tests write. Only containerd is real."""

import socket
import threading

import pytest

from gpunode.runtime.cri import CriState, cri_state
from gpunode.util.errors import GpunodeError
from helpers.runtime_host import DOCKER, KUBEADM, TOOLKIT, host, read_toml
from lab.support import wait_for

pytestmark = pytest.mark.slow
__all__ = ["host"]

K3S = "/var/lib/rancher/k3s"
K0S_DROP_IN = "/etc/k0s/containerd.d/gpunode.toml"
CRIO_DROP_IN = "/etc/crio/crio.conf.d/99-gpunode.conf"


def k3s(host, series, config):
    host.install("1.6", DOCKER)
    host.install(series, program=f"{K3S}/data/current/bin/containerd")
    host.process(6, "k3s-server", "/usr/local/bin/k3s server", unit="k3s.service")
    host.write(f"{K3S}/agent/etc/containerd/config.toml", config)


def test_k3s_gets_a_drop_in_and_is_never_restarted(host):
    directory = f"{K3S}/agent/etc/containerd/config-v3.toml.d"
    generated = KUBEADM.replace("2\n", f'3\nimports = ["{directory}/*.toml"]\n', 1)
    k3s(host, "2", generated.replace("grpc.v1.cri", "cri.v1.runtime"))
    host.path("/run/k3s/containerd").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(host.path("/run/k3s/containerd/containerd.sock")))
        listener.listen()
        changes = host.configure()

    assert [file.path for file in changes.files] == [f"{directory}/gpunode.toml"]
    assert (changes.actions, "restart of k3s.service is due" in changes.warnings[0]) == ([], True)
    options = host.handlers(f"{directory}/gpunode.toml")["nvidia"]["options"]
    assert options == {"BinaryName": TOOLKIT, "SystemdCgroup": True}
    assert host.read() == DOCKER
    assert not host.configure().changed
    host.revert()
    assert not host.path(directory).exists()


def test_an_older_k3s_gets_advice(host):
    k3s(host, "1.7", KUBEADM)
    changes = host.configure()
    advice, change = changes.warnings[0].split(":\n")
    assert (changes.changed, advice.endswith("/containerd/config.toml.tmpl")) == (False, True)
    assert read_toml(change)["plugins"]["io.containerd.grpc.v1.cri"]["enable_cdi"] is True
    assert host.examine()[0] == "containerd 1.7.24 of k3s, CDI off, handlers runc"


def test_rke2_that_has_never_run_does_not_get_dockers_containerd_changed(host):
    host.install("1.7", DOCKER).script("/usr/local/bin/rke2")
    changes = host.configure()
    assert (changes.changed, changes.warnings) == (False, [])
    assert "RKE2 has not set up its containerd" in changes.notes[0]


def test_microk8s_gets_advice(host):
    host.install("1.6", program="/snap/microk8s/current/bin/containerd")
    host.script("/snap/bin/microk8s")
    host.write("/var/snap/microk8s/current/args/containerd.toml", KUBEADM)
    changes = host.configure()
    assert not changes.changed
    assert "args/containerd-template.toml" in changes.warnings[0]
    assert f'BinaryName = "{TOOLKIT}"' in changes.warnings[0]


def k0s(host, marker="# k0s_managed=true\n"):
    host.install("1.7", program="/var/lib/k0s/bin/containerd").script("/usr/local/bin/k0s")
    imports = 'imports = ["/run/k0s/containerd-cri.toml"]\n'
    host.write("/etc/k0s/containerd.toml", f"{marker}version = 2\n{imports}" if marker else KUBEADM)
    host.write("/run/k0s/containerd-cri.toml", KUBEADM)


def test_k0s_gets_a_drop_in_and_restarts_containerd_itself(host):
    k0s(host)
    host.install("1.7").boot(arguments="-c /etc/k0s/containerd.toml -a /run/k0s/containerd.sock")
    original = host.files()
    assert "was left alone" in host.configure(may_restart=False).warnings[0]
    assert host.files() == original

    def watch_as_k0s_does():
        wait_for("the drop-in", host.path(K0S_DROP_IN).exists)
        host.systemctl("restart")

    watcher = threading.Thread(target=watch_as_k0s_does)
    watcher.start()
    changes = host.configure()
    assert cri_state(host.root, "/run/k0s/containerd.sock") is CriState.READY
    watcher.join()
    assert [file.path for file in changes.files] == [K0S_DROP_IN]
    assert (changes.actions, len(host.restarts)) == (["restart k0s's containerd"], 1)
    assert host.handlers(K0S_DROP_IN)["nvidia"]["options"]["SystemdCgroup"] is True


def test_a_file_that_k0s_does_not_manage_is_edited(host):
    k0s(host, marker="")
    host.configure()
    assert list(host.handlers("/etc/k0s/containerd.toml")) == ["nvidia", "runc"]


def crio(host):
    host.install("1.6", DOCKER).script("/usr/bin/crio", "echo crio version 1.32.1")
    host.kubelet("--container-runtime-endpoint=unix:///var/run/crio/crio.sock")
    host.write(
        "/etc/crio/crio.conf.d/10-crio.conf",
        '[crio.runtime]\ndefault_runtime = "crun"\n[crio.runtime.runtimes.crun]\n'
        'runtime_path = "/x/crun"\nruntime_root = "/run/crun"\nmonitor_path = "/x/conmon"\n',
    )
    host.script("/x/conmon")


def test_cri_o_gets_a_drop_in(host):
    crio(host)
    original = host.files()
    host.configure(set_default=True)
    handler = {"runtime_path": TOOLKIT, "runtime_type": "oci", "monitor_path": "/x/conmon"}
    assert read_toml(host.read(CRIO_DROP_IN)) == {
        "crio": {"runtime": {"default_runtime": "nvidia", "runtimes": {"nvidia": handler}}}
    }
    assert host.examine()[0] == "CRI-O 1.32.1, CDI on, handlers nvidia, crun"
    assert not host.configure(set_default=True).changed
    host.revert()
    assert host.files() == original


@pytest.mark.parametrize("set_default", [False, True])
def test_a_cri_o_drop_in_follows_a_conmon_that_an_upgrade_has_moved(host, set_default):
    crio(host)
    host.configure(set_default=set_default)
    assert "runtime.drop_in_outdated" not in host.examine()[1]
    packaged = "/etc/crio/crio.conf.d/10-crio.conf"
    host.write(packaged, host.read(packaged).replace("/x/conmon", "/x/moved"))
    host.path("/x/conmon").rename(host.path("/x/moved"))
    assert "/x/conmon, is missing" in host.examine()[1]["runtime.drop_in_outdated"].seen

    host.configure()

    assert 'monitor_path = "/x/moved"' in host.read(CRIO_DROP_IN)
    assert "runtime.drop_in_outdated" not in host.examine()[1]
    host.revert()
    assert not host.path(CRIO_DROP_IN).exists()


def test_a_cri_o_drop_in_that_would_be_overridden_is_not_written(host):
    crio(host)
    host.write("/etc/crio/crio.conf.d/zz.conf", '[crio.runtime]\ndefault_runtime = "crun"\n')
    with pytest.raises(GpunodeError, match=r"overrides crio\.runtime\.default_runtime"):
        host.configure(set_default=True)
    assert not host.path(CRIO_DROP_IN).exists()


@pytest.mark.parametrize("endpoint", ["/run/cri-dockerd.sock", "/run/other/cri.sock"])
def test_a_containerd_that_kubelet_does_not_use_is_left_alone(host, endpoint):
    host.install("1.7", DOCKER).kubelet(f"--container-runtime-endpoint=unix://{endpoint}")
    changes = host.configure()
    assert (changes.changed, endpoint in changes.warnings[0]) == (False, True)
    assert list(host.examine()[1]) == ["runtime.unknown"]
