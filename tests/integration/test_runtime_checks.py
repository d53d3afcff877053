"""The doctor's checks of the container runtime, against a real containerd."""

import asyncio
import re
import socket
import time

import pytest

from gpunode.model import Severity
from gpunode.runtime.cdi_support import find_support
from helpers.runtime_host import CONFIG, DOCKER, KUBEADM, TOOLKIT, V2, host

pytestmark = pytest.mark.slow
__all__ = ["host"]


def severities(host, cdi=False, toolkit=False):
    """Returns each problem's severity by id, except that the runtime is stopped."""
    found = host.examine(cdi, toolkit)[1]
    return {
        problem_id: problem.severity
        for problem_id, problem in found.items()
        if problem_id != "runtime.stopped"
    }


def test_a_configured_host_has_a_fact_and_no_problem(host):
    host.install("1.7", KUBEADM).boot().kubelet("--cgroup-driver=systemd")
    host.configure()
    files = host.files()
    fact, found = host.examine(cdi=True)
    assert re.fullmatch(r"containerd 1\.7\.\d+, CDI on, handlers runc, nvidia", fact)
    assert (found, host.files()) == ({}, files)


def test_no_runtime_is_a_fault_once_kubelet_runs(host):
    assert severities(host) == {"runtime.absent": Severity.WARNING}
    host.kubelet()
    assert severities(host) == {"runtime.absent": Severity.FAULT}
    assert host.install("1.7").examine()[1]["runtime.stopped"].severity is Severity.FAULT


@pytest.mark.parametrize(
    ("series", "expected"),
    [("1.6", ["runtime.cdi_unsupported"]), ("1.7", ["runtime.cdi_off"]), ("2", [])],
)
def test_cdi_matters_only_where_it_is_used(host, series, expected):
    host.install(series, KUBEADM)
    assert list(severities(host, cdi=True)) == [*expected, "runtime.handler_missing"]
    assert severities(host) == {"runtime.handler_missing": Severity.NOTE}
    assert severities(host, toolkit=True) == {"runtime.handler_missing": Severity.WARNING}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DOCKER, "runtime.cri_disabled"),
        ("[oops", "runtime.config_invalid"),
        (f'version = 2\n[{V2}.containerd]\ndefault_runtime_name = "x"', "runtime.config_invalid"),
    ],
)
def test_a_configuration_that_cannot_serve_kubelet_is_a_fault(host, text, expected):
    host.install("2", text).kubelet()
    assert severities(host)[expected] is Severity.FAULT


def test_a_missing_toolkit_matters_only_where_pods_depend_on_it(host):
    host.install("1.7", KUBEADM).configure(set_default=True)
    host.path(TOOLKIT).unlink()
    assert severities(host)["runtime.handler_broken"] is Severity.FAULT
    host.revert()
    assert severities(host) == {}
    assert severities(host, toolkit=True) == {"runtime.toolkit_missing": Severity.FAULT}
    assert host.examine(toolkit=True)[1]["runtime.toolkit_missing"].why == "Risk if missing."


def test_nvidias_runtime_as_the_default_exposes_the_gpus_unless_it_ignores_the_variable(host):
    host.install("1.7", KUBEADM).configure(set_default=True)
    assert severities(host) == {"runtime.gpus_exposed": Severity.NOTE}
    assert host.examine()[1]["runtime.gpus_exposed"].why == "Risk as default."
    setting = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
    host.write("/etc/nvidia-container-runtime/config.toml", setting)
    assert severities(host) == {}


@pytest.mark.parametrize("series", ["1.6", "1.7", "2"])
def test_the_running_containerd_names_its_default_handlers_program(host, series):
    host.install(series, KUBEADM).boot()
    assert asyncio.run(find_support(host.root)).default_program is None
    host.configure(set_default=True)
    assert asyncio.run(find_support(host.root)).default_program == TOOLKIT


def test_each_handlers_cgroup_driver_is_compared_with_kubelet_s(host):
    theirs = f'[{V2}.containerd.runtimes.nvidia]\nruntime_type = "io.containerd.runc.v2"\n'
    host.install("1.7", KUBEADM + theirs).kubelet("--cgroup-driver=systemd")
    problem = host.examine()[1]["runtime.cgroup_driver"]
    assert (
        problem.seen == "the nvidia handler's cgroup driver is cgroupfs, but kubelet's is systemd"
    )
    assert problem.severity is Severity.WARNING
    host.kubelet("--cgroup-driver=cgroupfs")
    assert severities(host) == {"runtime.cgroup_driver": Severity.FAULT}


@pytest.mark.parametrize(("version", "differs"), [("1.30.4", True), ("1.31.0", False)])
def test_a_newer_kubelet_takes_the_driver_from_containerd_2(host, version, differs):
    host.install("2", KUBEADM).kubelet("--cgroup-driver=cgroupfs")
    host.script("/usr/bin/kubelet", f"echo Kubernetes v{version}")
    assert ("runtime.cgroup_driver" in severities(host)) is differs


def test_a_file_that_another_tool_has_rewritten_is_drift(host):
    host.install("1.7", KUBEADM).configure()
    host.write(CONFIG, rewritten := f"# From a template.\n{KUBEADM}")
    assert host.examine()[1]["runtime.drift"].seen.endswith("enable_cdi, runtimes.nvidia")
    host.configure()
    assert severities(host) == {}
    host.revert()
    assert host.read() == rewritten


def test_a_hung_runtime_is_reported_within_seconds(host):
    host.script("/usr/bin/containerd", "exec sleep 60")
    host.path("/run/containerd").mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(host.path("/run/containerd/containerd.sock")))
        listener.listen()
        started = time.monotonic()
        assert list(severities(host)) == ["runtime.unchecked", "runtime.cri_failed"]
    assert time.monotonic() - started < 10
