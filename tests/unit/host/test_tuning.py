"""`gpunode kernel` under a scratch root. The lab tests it with the real systemd and modprobe."""

import json
import os
import resource
import subprocess

import pytest

from helpers.host import KERNEL

MODULES = "/etc/modules-load.d/gpunode.conf"
SYSCTL = "/etc/sysctl.d/90-gpunode.conf"
DROP_IN = "/etc/systemd/system/containerd.service.d/90-gpunode.conf"
INSTANCES = "/proc/sys/fs/inotify/max_user_instances"
MODPROBE = """for name; do :; done
[ -e "absent-$name" ] && exit 1
[ "$1" = --dry-run ] && exit 0
[ -e "refuse-$name" ] && { echo "No such device" >&2; exit 1; }
mkdir -p "sys/module/$(echo "$name" | tr - _)"
"""


@pytest.fixture
def host(scratch_host):
    host = scratch_host
    host.write("/etc/hostname", "gpu-1")
    host.write("/var/lib/dpkg/status", "")
    host.write("/run/systemd/system/.booted", "")
    host.write(f"/lib/modules/{KERNEL}/modules.builtin", "kernel/drivers/i2c/i2c-core.ko")
    host.write(INSTANCES, 128)
    host.write("/proc/sys/fs/inotify/max_user_watches", 2_000_000)
    host.write("/proc/sys/fs/nr_open", 1048576)
    host.write("/proc/sys/fs/file-max", 2**63 - 1)
    host.script("modprobe", MODPROBE)
    host.script("systemctl", "echo LoadState=not-found")
    return host


@pytest.fixture
def kernel(agent):
    def command(*arguments):
        done = agent.cli("kernel", *arguments, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return command


def settings(host, name):
    return [line for line in host.read(name).splitlines() if not line.startswith("#")]


def test_modules_and_limits_are_set_now_and_for_boot_and_only_once(host, kernel):
    assert kernel("configure")["actions"] == [
        "load the module br_netfilter",
        "load the module ipmi_msghandler",
        "load the module overlay",
        "raise fs.inotify.max_user_instances from 128 to 8192",
    ]

    assert settings(host, MODULES) == ["br_netfilter", "i2c_core", "ipmi_msghandler", "overlay"]
    assert settings(host, SYSCTL) == [
        "fs.inotify.max_user_instances = 8192",
        "fs.inotify.max_user_watches = 2000000",
    ]
    assert host.read(INSTANCES) == "8192\n"
    assert not kernel("configure")["changed"]


def test_a_dry_run_changes_nothing_and_plans_the_same(host, kernel):
    before = host.files()

    planned = kernel("configure", "--dry-run")

    assert host.files() == before
    assert kernel("configure") == planned | {"dry_run": False}


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        ({}, [], ["nvidia", "nvidia-uvm"]),
        ({}, ["--peermem"], ["nvidia", "nvidia-uvm", "nvidia-peermem"]),
        ({"driver": "vfio-pci"}, ["--peermem"], []),
        ({"vendor": 0x1002, "pci_class": 0x120000}, [], ["amdgpu"]),
        ({"vendor": 0x1002, "pci_class": 0x030000, "driver": "radeon"}, [], []),
    ],
)
def test_the_gpus_modules_follow_the_hardware(host, kernel, card, options, expected):
    host.add_card(0x18, **card)

    actions = kernel("configure", "--no-usual-modules", *options)["actions"]

    assert settings(host, MODULES) == expected
    assert actions[:-1] == [f"load the module {name}" for name in expected]


@pytest.mark.parametrize("trouble", ["absent-nvidia", "refuse-nvidia"])
def test_a_gpu_module_that_cannot_load_yet_warns_and_is_kept_for_boot(host, kernel, trouble):
    host.add_card(0x18)
    host.write(trouble, "")

    [warning] = kernel("configure")["warnings"]

    assert "gpunode doctor" in warning
    assert "nvidia" in settings(host, MODULES)
    assert host.read(INSTANCES) == "8192\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--module", "typo"], f"kernel {KERNEL} has no module typo"),
        (["--module", "a\nb"], "is not a module's name"),
        (["--unit", "../../x"], "is not a unit's name"),
        (["--open-files", "2000000"], "above the hard limit"),
        (["--inotify-watches", "9999999999"], "not in the range"),
    ],
)
def test_bad_input_is_named_before_anything_changes(host, agent, options, cause):
    host.write("absent-typo", "")
    before = host.files()

    assert cause in agent.cli("kernel", "configure", *options).stderr
    assert host.files() == before


def test_a_higher_value_for_the_next_boot_is_kept_even_if_it_comes_later(host, kernel):
    kernel("configure")
    host.write("/etc/sysctl.d/10-site.conf", "fs.inotify.max_user_instances=20000\n")

    kernel("configure", "--inotify-instances", "1000")

    assert "fs.inotify.max_user_instances = 20000" in settings(host, SYSCTL)
    assert host.read(INSTANCES) == "20000\n"


def test_our_file_is_renamed_to_override_a_later_file_with_a_lower_value(host, kernel):
    kernel("configure")
    host.write("/etc/sysctl.conf", "fs.inotify.max_user_instances=256\nfs.file-max=100000\n")
    host.link("/etc/sysctl.d/99-sysctl.conf", "../sysctl.conf")

    changes = kernel("configure")

    assert host.root.names("/etc/sysctl.d") == ["99-sysctl.conf", "99-sysctl_gpunode.conf"]
    assert f"fs.file-max = {2**63 - 1}" in settings(host, "/etc/sysctl.d/99-sysctl_gpunode.conf")
    assert "`sysctl --system`" in changes["warnings"][0]
    assert not kernel("configure")["changed"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {DROP_IN: "65536:1048576"}),
        ({"/etc/systemd/system.conf": "DefaultLimitNOFILE=infinity"}, {}),
        ({"/usr/lib/systemd/system/containerd.service": "LimitNOFILE=infinity"}, {}),
        (
            {DROP_IN.replace("90-gpunode", "10-a"): "LimitNOFILE=500000"},
            {DROP_IN: "500000:1048576"},
        ),
        (
            {DROP_IN.replace("90-gpunode", "override"): "LimitNOFILE = 1024:infinity\r"},
            {DROP_IN.replace("90-", "override_"): "65536:infinity"},
        ),
    ],
)
def test_a_units_limits_are_each_raised_and_never_lowered(host, kernel, files, expected):
    host.write("/usr/lib/systemd/system/containerd.service", "[Service]\n#LimitNOFILE=infinity\n")
    for name, line in files.items():
        host.write(name, f"[Service]\n{line}\n")

    written = [file["path"] for file in kernel("configure")["files"] if "systemd" in file["path"]]

    assert {path: settings(host, path)[1].partition("=")[2] for path in written} == expected


def test_the_agent_gets_a_drop_in_only_for_a_minimum_above_its_packaged_limit(host, kernel):
    drop_in = DROP_IN.replace("containerd", "gpunode")
    kernel("configure", "--open-files", "100000")
    assert settings(host, drop_in) == ["[Service]", "LimitNOFILE=100000:1048576"]

    kernel("configure")
    assert not host.root.exists("/etc/systemd")


def test_a_running_service_gets_its_limit_without_a_restart_and_it_is_read_back(host, agent):
    host.write("/usr/lib/systemd/system/containerd.service", "[Service]\nLimitNOFILE=100:1000\n")
    minimums = ["--open-files", "500", "--open-files-hard", "1000"]
    with subprocess.Popen(["sleep", "120"]) as service:
        try:
            resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (100, 1000))
            host.link(f"/proc/{service.pid}", f"/proc/{service.pid}")
            shown = f"LoadState=loaded MainPID={service.pid} LimitNOFILE=1000"
            answer = f"case $* in *containerd*) printf '%s\\n' {shown} LimitNOFILESoft=SOFT; esac"
            host.script("systemctl", answer.replace("SOFT", "100"))
            assert "reads back as 100:1000" in agent.cli("kernel", "configure", *minimums).stderr

            host.script("systemctl", answer.replace("SOFT", "500"))
            assert agent.cli("kernel", "configure", *minimums).returncode == 0
            assert resource.prlimit(service.pid, resource.RLIMIT_NOFILE) == (500, 1000)

            # Kubelet lowers its own hard limit in this way.
            resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (900, 900))
            assert agent.cli("kernel", "configure", *minimums).stdout == "nothing to change\n"
        finally:
            service.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root")
def test_systemd_is_not_reloaded_under_a_container_that_would_lose_its_gpu(host, kernel):
    host.write("/usr/lib/systemd/system/containerd.service", "[Service]\n")
    unit = "LoadState=loaded\nMainPID=0\nLimitNOFILE=524288\nLimitNOFILESoft=1024"
    host.add_container(f"DevicePolicy=strict\n{unit}")

    for command in ("configure", "revert"):
        assert "jupyter (pid 14)" in kernel(command)["warnings"][0]

    assert "daemon-reload" not in host.read("/calls")


def test_while_an_image_is_built_only_files_are_written(host, kernel):
    host.root.path("/run/systemd/system/.booted").unlink()
    host.root.path("/run/systemd/system").rmdir()

    assert kernel("configure")["actions"] == []
    assert host.read(INSTANCES) == "128"
    assert "fs.inotify.max_user_watches = 524288" in settings(host, SYSCTL)


def test_revert_leaves_the_files_as_they_were(host, kernel):
    def on_disk():
        live = ("proc", "sys")
        return {
            path: content
            for path, content in host.files().items()
            if not set(live) & set(path.parts)
        }

    host.write("/usr/lib/systemd/system/containerd.service", "[Service]\n")
    host.write(MODULES, "someone's own\n")
    before = on_disk()
    kernel("configure")
    assert host.root.exists(DROP_IN)

    assert kernel("revert")["changed"]

    assert on_disk() == before
    assert not kernel("revert")["changed"]
