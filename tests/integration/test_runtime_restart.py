"""Restart, CRI check and rollback, with a real containerd daemon."""

import signal
import subprocess

import pytest

from gpunode.runtime.cri import CriState, cri_state
from gpunode.util.errors import GpunodeError
from helpers.runtime_host import COMMAND, CONFIG, DOCKER, ENVIRONMENT, KUBEADM, host
from lab.containerd import SUITES
from lab.support import wait_for

pytestmark = pytest.mark.slow
__all__ = ["host"]

SOCKET = "/run/containerd/containerd.sock"
RESTART = ["restart containerd.service"]


def state(host, socket=SOCKET):
    """Returns the CRI state once containerd answers. It does not while it recovers containers."""
    wait_for("an answer", lambda: cri_state(host.root, socket) is not CriState.SILENT)
    return cri_state(host.root, socket)


def break_with_our_change(host, arguments):
    """Makes the daemon fail to start with our change, which `config dump` accepts."""
    host.write(
        "/systemd/before-start",
        f'if grep -qs nvidia "$root{CONFIG}"; then echo "{arguments}"; fi >"$state/arguments"',
    )


def break_cri_with_our_change(host):
    host.write("/etc/broken.toml", KUBEADM.replace("runtimes.runc", "runtimes.x") + CRI_ERROR)
    break_with_our_change(host, "--config /etc/broken.toml")


CRI_ERROR = '[plugins."io.containerd.grpc.v1.cri".containerd]\ndefault_runtime_name = "gone"\n'


@pytest.mark.parametrize("series", SUITES)
def test_dockers_containerd_gains_cri_and_loses_it_again(host, series):
    original = host.install(series, DOCKER).boot().files()
    assert state(host) is CriState.ABSENT
    assert host.configure(dry_run=True).actions == RESTART
    assert (host.files(), host.restarts) == (original, [])

    assert host.configure().actions == RESTART
    assert cri_state(host.root, SOCKET) is CriState.READY
    assert not host.configure().changed
    assert len(host.restarts) == 1

    assert host.revert().actions == RESTART
    assert (state(host), host.files()) == (CriState.ABSENT, original)


@pytest.mark.parametrize("series", SUITES)
def test_a_change_that_breaks_cri_is_rolled_back(host, series):
    break_cri_with_our_change(host.install(series, KUBEADM).boot())
    original = host.files()
    with pytest.raises(GpunodeError, match=r"runs without CRI\. The change was rolled back"):
        host.configure()
    assert (cri_state(host.root, SOCKET), host.files()) == (CriState.READY, original)


def test_a_change_that_stops_the_daemon_is_rolled_back(host):
    break_with_our_change(host.install("1.7").boot(), "--no-such-flag")
    original = host.files()
    done = host.cli("configure")
    assert (done.returncode, "rolled back, and it serves CRI again" in done.stderr) == (2, True)
    assert (state(host), host.files()) == (CriState.READY, original)


def test_a_failed_rollback_says_so(host):
    original = host.install("1.7", KUBEADM).boot().files()
    host.write("/systemd/arguments", "--no-such-flag")
    with pytest.raises(GpunodeError, match="ROLLBACK FAILED TOO"):
        host.configure()
    assert host.files() == original


def signal_during_restart(host, number):
    host.write("/systemd/before-start", 'mv "$state/before-start" "$state/held"; exec sleep 2')
    # Tests that run in the background or under nohup would pass on a signal as ignored.
    command = ["env", "--default-signal", *COMMAND, "--root", host.directory, "runtime"]
    command += ["configure"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        wait_for("the restart", host.path("/systemd/held").exists)
        process.send_signal(number)
        return process.communicate(timeout=60)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_change_is_rolled_back(host, number):
    original = host.install("1.7", KUBEADM).boot().files()
    assert f"interrupted by {number.name}" in signal_during_restart(host, number)
    assert (state(host), host.files()) == (CriState.READY, original)


def test_the_next_run_rolls_back_for_a_run_that_was_killed(host):
    original = host.install("1.7", KUBEADM).boot().files()
    host.write("/systemd/before-start", 'kill -KILL "$PPID"')
    host.write("/systemd/arguments", "--no-such-flag")
    assert host.cli("configure").returncode == -signal.SIGKILL
    wait_for("the failure", lambda: "ActiveState=failed" in host.systemctl("show").stdout)
    break_with_our_change(host, "--no-such-flag")
    assert "rolled back" in host.cli("configure").stderr
    assert (state(host), host.files()) == (CriState.READY, original)


def test_the_next_run_rolls_back_what_broke_a_later_restart(host):
    break_cri_with_our_change(host.install("1.7", KUBEADM).boot())
    original = host.files()
    host.configure(may_restart=False)
    host.systemctl("restart")
    assert "runtime.cri_failed" in host.examine()[1]
    with pytest.raises(GpunodeError, match="rolled back"):
        host.configure()
    assert (state(host), host.files()) == (CriState.READY, original)


def test_a_restart_that_was_postponed_is_done_by_a_later_run(host):
    changes = host.install("1.7", KUBEADM).boot().configure(may_restart=False)
    assert (changes.actions, "is due" in changes.warnings[0], host.restarts) == ([], True, [])
    assert list(host.examine()[1]) == ["runtime.restart_pending"]
    changes = host.configure()
    assert (changes.files, changes.actions) == ([], RESTART)
    assert host.examine(cdi=True)[1] == {}
    assert not host.configure().changed


def test_a_restart_by_the_operator_counts(host):
    host.install("1.7", KUBEADM).boot().configure(may_restart=False)
    host.systemctl("restart")
    assert state(host) is CriState.READY
    assert not host.configure().changed


def test_a_change_that_never_took_effect_is_reverted_without_a_restart(host):
    original = host.install("1.7", KUBEADM).boot().files()
    host.configure(may_restart=False)
    host.revert()
    assert (host.restarts, host.files()) == ([], original)


def test_a_reverts_restart_can_be_postponed_too(host):
    original = host.install("1.7", KUBEADM).boot().files()
    host.configure()
    assert host.revert(may_restart=False).actions == []
    assert host.revert().actions == RESTART
    assert host.files() == original


def test_a_rollback_keeps_what_someone_has_edited_meanwhile(host):
    break_cri_with_our_change(host.install("1.7", KUBEADM).boot())
    host.configure(may_restart=False)
    host.write(CONFIG, edited := host.read() + "# Theirs.\n")
    with pytest.raises(GpunodeError, match=f"Someone else has changed {CONFIG}"):
        host.configure()
    assert host.read() == edited


def test_a_stopped_containerd_is_not_started(host):
    host.install("1.7", KUBEADM).boot().systemctl("stop")
    changes = host.configure()
    assert (len(changes.files), changes.actions, changes.warnings) == (1, [], [])
    assert state(host) is CriState.STOPPED


@pytest.mark.parametrize(
    ("unit", "reason"),
    [
        ("KillMode=control-group\n", "would end every container"),
        ("KillMode=process\nRequiredBy=kubelet.service\n", "would restart kubelet.service"),
    ],
)
def test_a_restart_that_would_do_harm_is_left_to_the_operator(host, unit, reason):
    host.install("1.7", KUBEADM).boot().write("/systemd/containerd.service", unit)
    host.write("/systemd/kubelet.service", "")
    assert reason in host.configure().warnings[0]
    assert host.restarts == []


def test_revert_does_not_cut_a_running_kubelet_off(host):
    original = host.install("1.7", DOCKER).boot().files()
    host.configure()
    host.kubelet()
    assert "kubelet will lose its runtime" in host.revert().warnings[0]
    assert (state(host), host.files()) == (CriState.READY, original)


def test_the_containerd_behind_kubelets_socket_is_the_one_changed(host):
    arguments = "--config /etc/k8s.toml --address /run/k8s.sock"
    host.install("1.7", DOCKER).write("/etc/k8s.toml", KUBEADM)
    host.boot("k8s.service", arguments)
    pid = int(host.read("/systemd/pid"))
    host.process(pid, "containerd", "/usr/bin/containerd", *arguments.split(), unit="k8s.service")
    host.kubelet("--container-runtime-endpoint=unix:///var/run/k8s.sock")
    assert host.configure().actions == ["restart k8s.service"]
    assert (host.read(), "nvidia" in host.handlers("/etc/k8s.toml")) == (DOCKER, True)
