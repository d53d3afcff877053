"""`gpunode driver install` on HGX B200 and GB200 hosts, with the real apt and dpkg."""

import pytest

from helpers.apt_host import KERNEL, AptHost
from lab.repository import Package, fabric_manager, ubuntu_driver

pytestmark = pytest.mark.slow
B200, GB200, GB300 = 0x2901, 0x2941, 0x31C2
DRIVER = "580.95.05"
NEXT_KERNEL = "6.1.0-10-amd64"
BOOT_FILE = "etc/modules-load.d/gpunode-nvswitch.conf"
MODULES_DEP = "kernel/mlx5_ib.ko:\nkernel/ib_umad.ko:\n"
MODPROBE = """for name; do :; done
grep -qs "/$name.ko" "lib/modules/$(cat proc/sys/kernel/osrelease)/modules.dep" ||
    { echo "Module $name not found" >&2; exit 1; }
[ "$1" = --dry-run ] || mkdir -p "sys/module/$name"
"""
# Like NVIDIA's start script, Fabric Manager's unit fails unless ib_umad is loaded.
START_FABRIC_MANAGER = (
    "if [ -d sys/module/ib_umad ]; then echo active; else echo failed; fi >fabric-state"
)
SYSTEMCTL = f"""case "$*" in
show*fabricmanager*) [ -e fabric-state ] &&
    printf '%s\\n' LoadState=loaded UnitFileState=enabled "ActiveState=$(cat fabric-state)" ;;
start*fabricmanager*) {START_FABRIC_MANAGER} ;;
esac
exit 0
"""


@pytest.fixture
def host(root):
    """An Ubuntu HGX B200 host whose kernel has no InfiniBand modules."""
    host = AptHost(root)
    host.write("etc/os-release", "ID=ubuntu\n")
    host.write("run/systemd/system/.booted", "")
    host.write_program("modprobe", f"cd {host.root}\n{MODPROBE}")
    host.write_program("systemctl", f"cd {host.root}\n{SYSTEMCTL}")
    host.add_device("0000:01:00.0", B200)
    host.add_device("0000:05:00.0", 0x1021, 0x020700, vendor=0x15B3)
    host.write("sys/bus/pci/devices/0000:05:00.0/vpd", "\x82\x00VA:SMDL=SW_MNG\x00")
    manager = fabric_manager(DRIVER)
    manager.scripts["postinst"] = f'#!/bin/sh\ncd "$DPKG_ROOT"\n{START_FABRIC_MANAGER}\n'
    host.publish(*ubuntu_driver(DRIVER), manager)
    host.publish(Package("nvlsm", "2025.06.6-1"), Package("infiniband-diags", "44.0-2"))
    return host


def add_modules(host, release):
    host.write(f"lib/modules/{release}/modules.dep", MODULES_DEP)
    for name in ("mlx5_ib", "ib_umad"):
        host.write(f"lib/modules/{release}/kernel/{name}.ko", "")


def extra_modules_package(release):
    script = f"""#!/bin/sh
mkdir -p "$DPKG_ROOT/lib/modules/{release}/kernel"
cd "$DPKG_ROOT/lib/modules/{release}"
touch kernel/mlx5_ib.ko kernel/ib_umad.ko
printf '{MODULES_DEP}' >modules.dep
"""
    return Package(f"linux-modules-extra-{release}", "1", scripts={"postinst": script})


def loaded_modules(host):
    return {path.name for path in host.root.glob("sys/module/*")}


def test_the_modules_are_loaded_before_the_package_starts_fabric_manager_and_at_boot(host):
    add_modules(host, KERNEL)
    before = host.files()
    planned = host.install("580", "--dry-run").report
    assert host.files() == before

    done = host.install("580").report

    assert host.read("fabric-state") == "active\n"
    assert loaded_modules(host) == {"mlx5_ib", "ib_umad"}
    assert host.read(BOOT_FILE).splitlines()[1:] == ["mlx5_ib", "ib_umad"]
    assert done == {**planned, "dry_run": False}
    assert not host.install("580").report["changed"]


def test_ubuntus_extra_modules_are_installed_and_a_failed_fabric_manager_is_started(host):
    host.publish(
        Package("linux-image-aws", "6.1.9-1"), Package(f"linux-headers-{NEXT_KERNEL}", "1")
    )
    host.publish(*(Package("linux-modules-extra-aws", version) for version in ("6.1.9-1", "6.2-1")))
    host.publish(extra_modules_package(KERNEL), extra_modules_package(NEXT_KERNEL))
    host.add_repository_to_sources()
    host.apt("apt-get", "install", "linux-image-aws")
    host.add_kernel(NEXT_KERNEL)
    host.write("fabric-state", "failed\n")

    assert host.install("580").code == 0

    assert {name: version for name, version in host.installed().items() if "extra" in name} == {
        f"linux-modules-extra-{KERNEL}": "1",
        f"linux-modules-extra-{NEXT_KERNEL}": "1",
        "linux-modules-extra-aws": "6.1.9-1",
    }
    assert not [name for name in host.held() if name.startswith("linux-")]
    assert host.read("fabric-state") == "active\n"
    assert not host.install("580").report["changed"]


def test_a_next_kernel_that_cannot_get_the_modules_is_refused(host):
    assert f"kernel {KERNEL}, which boots next, has no mlx5_ib, ib_umad" in host.install_error(
        "580"
    )


def test_a_running_kernel_that_cannot_get_the_modules_needs_a_reboot(host):
    host.publish(Package(f"linux-headers-{NEXT_KERNEL}", "1"))
    host.add_kernel(NEXT_KERNEL)
    add_modules(host, NEXT_KERNEL)

    report = host.install("580").report

    assert report["reboot_needed"]
    assert report["warnings"] == [
        f"A reboot is needed: the running kernel, {KERNEL}, lacks Fabric Manager's modules."
    ]
    assert "ib_umad" in host.read(BOOT_FILE)


def test_a_module_that_does_not_load_is_a_warning_and_is_tried_again(host):
    add_modules(host, KERNEL)
    host.write_program("modprobe", "echo Unknown symbol >&2; exit 1")
    assert "cannot load ib_umad: Unknown symbol" in host.install("580").report["warnings"][1]

    host.write_program("modprobe", f"cd {host.root}\n{MODPROBE}")
    assert host.install("580").code == 0
    assert host.read("fabric-state") == "active\n"


def test_in_a_chroot_the_modules_are_only_listed_for_boot(host):
    add_modules(host, KERNEL)
    (host.root / "run/systemd/system").rename(host.root / "run/systemd/away")

    assert host.install("580").code == 0

    assert loaded_modules(host) == set()
    assert "ib_umad" in host.read(BOOT_FILE)


def test_the_modules_are_not_needed_when_fabric_manager_is_declined(host):
    assert host.install("580", "--fabric-manager", "no").code == 0
    assert not (host.root / BOOT_FILE).exists()


def test_kernel_configure_lists_the_modules_and_revert_removes_only_its_own_file(host):
    add_modules(host, KERNEL)
    host.write("etc/modules-load.d/site.conf", "ib_umad\n")
    host.install("580")

    host.run("kernel", "configure", "--no-usual-modules")
    assert host.read("etc/modules-load.d/gpunode.conf").split()[-2:] == ["mlx5_ib", "ib_umad"]

    assert host.run("kernel", "revert").code == 0
    remaining = {path.name for path in host.root.glob("etc/modules-load.d/*")}
    assert remaining == {"site.conf", "gpunode-nvswitch.conf"}


def test_a_new_kernel_gets_the_extra_modules_that_the_old_one_needed(host):
    image, extra = f"linux-image-{NEXT_KERNEL}", extra_modules_package(NEXT_KERNEL)
    extra.depends = image
    host.publish(extra_modules_package(KERNEL), Package(image, "1"), extra)
    host.add_repository_to_sources()
    host.apt("apt-get", "install", f"linux-modules-extra-{KERNEL}")

    planned = host.run("kernel", "install", image, "--dry-run", "--json").report
    assert planned["actions"] == [f"install {image} 1", f"install {extra.name} 1"]
    assert host.run("kernel", "install", image, "--json").report["actions"] == planned["actions"]
    assert extra.name in host.installed()


@pytest.mark.parametrize("device", [GB200, GB300])
def test_grace_blackwell_gets_no_fabric_manager_unless_it_is_requested(host, device):
    host.add_device("0000:01:00.0", device)

    assert host.install("580").code == 0
    assert not {"nvidia-fabricmanager-580", "nvlsm"} & host.installed().keys()

    requested = host.install("580", "--fabric-manager", "yes", "--dry-run").report
    assert "runs on the NVLink switch trays" in requested["warnings"][0]
