"""The doctor's checks of the kernel's limits and boot modules."""

import contextlib
import os

import pytest
from inotify_simple import INotify, flags

from gpunode.doctor import limits, usage
from helpers.host import by_id

INOTIFY = "/proc/sys/fs/inotify"
OURS = "/etc/sysctl.d/90-gpunode.conf"


@pytest.fixture
def host(scratch_host):
    scratch_host.write(f"{INOTIFY}/max_user_instances", 8192)
    scratch_host.write(f"{INOTIFY}/max_user_watches", 524288)
    return scratch_host


def add_process(host, pid, name, uid=0, instances=0, files=0, limit=1024):
    host.write(f"/proc/{pid}/comm", name)
    host.write(f"/proc/{pid}/status", f"Name:\t{name}\nUid:\t{uid}\t0\t0\t0\n")
    host.write(f"/proc/{pid}/limits", f"Max open files            {limit}   524288   files\n")
    for number, target in enumerate(["anon_inode:inotify"] * instances + ["socket:[1]"] * files):
        host.link(f"/proc/{pid}/fd/{number}", target)


def test_instances_count_for_each_real_user_and_the_top_consumers_are_named(host):
    host.write(f"{INOTIFY}/max_user_instances", 10)
    add_process(host, 10, "kubelet", instances=2)
    add_process(host, 11, "promtail", instances=5)
    add_process(host, 12, "editor", uid=1000, instances=7)
    assert by_id(usage.examine(host.root)) == {}

    add_process(host, 13, "fluentd", instances=1)
    [problem] = usage.examine(host.root)

    assert problem.id == "limits.inotify_instances"
    assert problem.seen == (
        "user 0 holds 8 of 10 (fs.inotify.max_user_instances): "
        "promtail (pid 11) 5, kubelet (pid 10) 2, fluentd (pid 13) 1"
    )
    assert problem.fix == "gpunode kernel configure --inotify-instances 20"


def test_watches_are_counted_as_the_real_kernel_shows_them(host, tmp_path):
    host.write(f"{INOTIFY}/max_user_watches", 6)
    host.link(f"/proc/{os.getpid()}", f"/proc/{os.getpid()}")
    with contextlib.closing(INotify()) as inotify:
        for name in "abcde":
            (tmp_path / name).touch()
            inotify.add_watch(tmp_path / name, flags.MODIFY)

        seen = by_id(usage.examine(host.root))["limits.inotify_watches"].seen

    assert "holds 5 of 6" in seen
    assert f"(pid {os.getpid()}) 5" in seen


def test_descriptors_near_the_systems_limit_and_near_a_processs_own(host):
    host.write("/proc/sys/fs/file-nr", "900\t0\t1000")
    add_process(host, 10, "containerd", files=90, limit=100)
    add_process(host, 11, "sshd", files=5, limit=1)

    problems = by_id(usage.examine(host.root))

    assert "900 of 1000 files" in problems["limits.system_files"].seen
    assert problems["limits.open_files"].seen.endswith(": containerd (pid 10) holds 90 of 100")


def test_the_minimum_is_the_configured_value_or_the_default(host):
    host.write(f"{INOTIFY}/max_user_instances", 128)
    assert "is 128, below 8192" in by_id(limits.examine_settings(host.root))["limits.low"].seen

    host.write(OURS, "fs.inotify.max_user_instances = 128")
    assert by_id(limits.examine_settings(host.root)) == {}


@pytest.mark.parametrize(
    ("file", "line", "undoes"),
    [
        ("/etc/sysctl.d/99-site.conf", "fs.inotify.max_user_instances=128", True),
        ("/usr/lib/sysctl.d/99-site.conf", " -fs/inotify/max_user_instances = 128\r", True),
        ("/etc/sysctl.d/k8s.conf", "\N{BOM}fs.inotify.max_user_instances = 128", True),
        ("/etc/sysctl.conf", "fs.inotify.max_user_instances = 128", True),
        ("/etc/sysctl.d/99-site.conf", "fs.inotify.max_user_instances = 9000", False),
        ("/etc/sysctl.d/99-site.conf", "# fs.inotify.max_user_instances = 128", False),
        ("/etc/sysctl.d/99-site.conf.bak", "fs.inotify.max_user_instances = 128", False),
        ("/etc/sysctl.d/10-site.conf", "fs.inotify.max_user_instances = 128", False),
        ("/usr/lib/sysctl.d/90-gpunode.conf", "fs.inotify.max_user_instances = 128", False),
    ],
)
def test_a_later_file_that_undoes_ours_is_named(host, file, line, undoes):
    host.write(OURS, "fs.inotify.max_user_instances = 8192\n")
    host.write(file, f"{line}\n")

    problems = by_id(limits.examine_settings(host.root))

    assert [problem.seen.split()[0] for problem in problems.values()] == [file] * undoes


def test_a_built_in_module_counts_as_loaded(host):
    host.write("/etc/modules-load.d/gpunode.conf", "i2c_core\nipmi_msghandler\noverlay\n")
    host.write("/lib/modules/6.1.0-9-amd64/modules.builtin", "kernel/drivers/i2c/i2c-core.ko\n")
    host.write("/sys/module/overlay/refcnt", 0)

    [problem] = limits.examine_boot_modules(host.root)

    assert problem.seen.endswith("asks: ipmi_msghandler")
