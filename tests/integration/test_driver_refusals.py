"""What `gpunode driver install` refuses. `install_error` checks that the host is unchanged."""

import pytest

from gpunode.util.root import Root
from gpunode.vendors.nvidia.vendor import Nvidia
from helpers.apt_host import AptHost
from lab.repository import NEW_DRIVER, OLD_DRIVER, Package, debian_driver, ubuntu_driver

pytestmark = pytest.mark.slow
V100, B200, SWITCH = 0x1DB5, 0x2901, 0x22A3


@pytest.fixture
def host(root):
    return AptHost(root)


def test_an_unavailable_version_is_an_error_that_lists_the_available_ones(host):
    error = host.install_error("550.9")
    assert f"not available at version 550.9, only at {NEW_DRIVER}-1, {OLD_DRIVER}-1" in error
    assert "no apt repository has nvidia-kernel-dkms" in host.install_error(
        "550", add_repository=False
    )


def test_fabric_manager_must_be_at_the_drivers_version(host):
    host.add_device("0000:07:00.0", SWITCH, 0x068000)
    host.publish(*debian_driver("550.200.01"))
    assert "nvidia-fabricmanager is not available at version 550.200.01" in host.install_error(
        "550.200.01"
    )
    assert NEW_DRIVER in host.install("550", "--dry-run").report["notes"][0]


@pytest.mark.parametrize(
    ("device", "options", "reason"),
    [
        (V100, ["550", "--flavour", "open"], "it needs the proprietary one"),
        (V100, ["550", "--package", "nvidia-open-kernel-dkms"], "it needs the proprietary one"),
        (V100, ["590"], "use 580 or older"),
        (B200, ["550"], "use 570 or newer"),
        (B200, ["580", "--flavour", "proprietary"], "it needs the open one"),
    ],
)
def test_the_driver_must_support_the_gpus(host, device, options, reason):
    host.add_device("0000:01:00.0", device)
    assert reason in host.install_error(*options)


def test_gpus_that_need_both_modules_are_refused_unless_one_is_passed_through(host):
    host.add_device("0000:01:00.0", V100)
    host.add_device("0000:02:00.0", B200)
    assert "no kernel module supports all" in host.install_error("580")
    host.add_device("0000:02:00.0", B200, driver="vfio-pci")
    assert host.install("550", "--dry-run").code == 0


@pytest.mark.parametrize(
    ("name", "relation", "message"),
    [
        ("containerd", {"Depends": "containerd (>= 2)"}, "change containerd from 1 to 2, which r"),
        ("kubelet", {"Conflicts": "kubelet"}, "remove kubelet 1, which running pods"),
        ("slurmd", {"Conflicts": "slurmd"}, "remove slurmd 1, which is not part of the driver"),
        ("nvidia-cuda-toolkit", {"Conflicts": "nvidia-cuda-toolkit"}, "not part of the driver"),
    ],
)
def test_other_software_is_left_alone(host, name, relation, message):
    host.publish(Package(name, "1"), Package(name, "2"))
    host.publish(Package("libcuda1", f"{NEW_DRIVER}-1", fields=relation))
    host.add_repository_to_sources()
    host.apt("apt-get", "install", f"{name}=1")
    assert message in host.install_error("550", "--force")


def test_the_operators_apt_hold_is_honoured(host):
    host.add_repository_to_sources()
    host.apt("apt-get", "install", f"libnvidia-nvvm4={OLD_DRIVER}-1")
    host.apt("apt-mark", "hold", "libnvidia-nvvm4")
    assert "an apt hold that gpunode did not set" in host.install_error(NEW_DRIVER)


def test_a_retired_branch_does_not_pull_in_its_successor(host):
    host.write("etc/os-release", "ID=ubuntu\n")
    host.publish(*ubuntu_driver("580.95.05"))
    for stem in ("nvidia-dkms", "nvidia-headless", "nvidia-utils"):
        host.publish(Package(f"{stem}-550-server", "550.163.01-0ubuntu2", f"{stem}-580-server"))
    assert "would pull in libnvidia-compute-580-server" in host.install_error("550")


def test_a_signed_module_is_not_replaced_by_one_that_secure_boot_would_refuse(host):
    prebuilt = "linux-modules-nvidia-550-server-6.8.0-50-generic"
    host.write("etc/os-release", "ID=ubuntu\n")
    host.publish(*ubuntu_driver(NEW_DRIVER), Package(prebuilt, "6.8.0-50.51"))
    host.add_repository_to_sources()
    host.apt("apt-get", "install", prebuilt)
    assert host.install("550", "--dry-run").code == 0

    host.write("sys/kernel/security/lockdown", "none [integrity] confidentiality")
    assert f"would replace the signed {prebuilt}" in host.install_error("550", "--force")


def test_an_unmet_dependency_is_named(host):
    host.publish(Package("libcuda1", f"{NEW_DRIVER}-1", "libc6 (>= 9)"))
    assert "libcuda1 : Depends: libc6 (>= 9)" in host.install_error("550")


def test_a_failed_download_installs_nothing(host):
    (host.repository / f"nvidia-smi_{NEW_DRIVER}-1_all.deb").unlink()
    assert "apt could not download" in host.install("550").errors
    assert not host.installed()
    assert not list(host.root.glob("etc/**/*gpunode*"))


def test_libraries_are_replaced_during_a_job_only_with_force(host):
    worker = "\0".join(Nvidia(Root(host.root)).worker_command)
    host.add_process(11, "python3", "/dev/nvidiactl", worker)
    host.add_process(12, "nvidia-persiste", "/dev/nvidia0")
    host.add_process(13, "sshd", "/dev/null")
    host.add_process(14, "python3", "/dev/nvidia-uvm", "python3\0train.py")
    host.install(OLD_DRIVER)
    assert "in use by python3 (pid 14), and no" in host.install_error(NEW_DRIVER)
    assert host.install(OLD_DRIVER, "--toolkit-version", "1.18", "--dry-run").code == 0
    assert host.install(NEW_DRIVER, "--force").code == 0
    assert host.installed()["libcuda1"] == f"{NEW_DRIVER}-1"


def test_a_driver_from_the_run_installer_must_be_uninstalled_first(host):
    host.write_program("nvidia-uninstall", "")
    assert "run /usr/bin/nvidia-uninstall first" in host.install_error("550")


@pytest.mark.parametrize(
    "options",
    [
        ["--version", "latest"],
        ["--version", "550\nPin: x"],
        ["--toolkit-version", "*"],
        ["--package", "kubelet-"],
        ["--package", "--purge"],
        ["--repository", "file:/srv"],
        ["--repository-key", "/dev/null"],
        ["--repository", "file:/srv ./", "--repository-key", __file__],
    ],
)
def test_bad_input_is_wrong_usage(host, options):
    assert host.driver_install("--version", "550", *options).code == 64
