"""A scratch host with NVIDIA cards and a driver's files, which tests break in various ways."""

import functools
import os
import shutil
import struct
import tempfile
from pathlib import Path

from gpunode.doctor.runner import run_checks
from gpunode.model import CheckOptions, Problem
from gpunode.util.root import Root
from gpunode.vendors.nvidia.vendor import Nvidia
from helpers.tools import need
from lab.support import run

KERNEL, NEWER_KERNEL = "6.1.0-9-amd64", "6.1.0-10-amd64"
DRIVER = "550.163.01"
LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"
H100, V100, B200 = 0x2330, 0x1DB5, 0x2901


class Host:
    """Writes the files of a host under a scratch root."""

    def __init__(self, directory):
        self.root = Root(directory)
        self.write("/proc/sys/kernel/osrelease", KERNEL)
        self.root.path("/sys/module").mkdir(parents=True)
        self.root.path("/sys/bus/pci/devices").mkdir(parents=True)

    def write(self, name, content, mode=0o644):
        path = self.root.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else str(content).encode())
        path.chmod(mode)

    def read(self, name):
        return self.root.path(name).read_text()

    def link(self, name, target):
        path = self.root.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    def script(self, name, body):
        self.write(f"/usr/bin/{name}", f"#!/bin/sh\ncd '{self.root.directory}'\n{body}\n", 0o755)

    def borrow(self, program):
        """Give the host this machine's own copy of a program."""
        need(program)
        self.link(f"/usr/bin/{program}", shutil.which(program))

    def add_card(self, slot, device=H100, driver=None, vendor=0x10DE, pci_class=0x030200):
        place = f"/sys/bus/pci/devices/0000:{slot:02x}:00.0"
        for name, value in {"vendor": vendor, "device": device, "class": pci_class}.items():
            self.write(f"{place}/{name}", hex(value))
        if driver:
            self.link(f"{place}/driver", f"../../drivers/{driver}")

    def add_process(self, pid, name, *open_files):
        self.write(f"/proc/{pid}/comm", name)
        for number, target in enumerate(open_files):
            self.link(f"/proc/{pid}/fd/{number}", target)

    def install_module(self, release=KERNEL, name="nvidia", signer=None, **fields):
        self.borrow("modinfo")
        fields = {"version": DRIVER, "license": "NVIDIA", "vermagic": f"{release} SMP", **fields}
        directory, file = f"/lib/modules/{release}", f"updates/dkms/{name}.ko"
        self.write(f"{directory}/{file}", module_file(signer, **fields))
        index = self.root.read(f"{directory}/modules.dep") or ""
        self.write(f"{directory}/modules.dep", f"{index}\n{file}:\n")
        self.install_kernel(release)

    def install_kernel(self, release):
        self.write(f"/boot/vmlinuz-{release}", "")

    def load_module(self, version=DRIVER, banner="NVIDIA UNIX x86_64 Kernel Module"):
        self.write("/sys/module/nvidia/version", version)
        self.write("/proc/driver/nvidia/version", f"NVRM version: {banner}  {version}")

    def install_library(self, version=DRIVER):
        """Installs NVML behind absolute symlinks, as Debian's alternatives do."""
        real = f"{LIBRARIES}/nvidia/current/libnvidia-ml.so.{version}"
        self.write(real, "")
        self.link("/etc/alternatives/nvidia--libnvidia-ml.so.1", real)
        self.link(f"{LIBRARIES}/libnvidia-ml.so.1", "/etc/alternatives/nvidia--libnvidia-ml.so.1")

    def add_container(self, shown_by_systemd):
        """Adds a container that has GPU 0 in its /dev."""
        self.write("/run/systemd/system/.booted", "")
        self.write("/proc/14/comm", "jupyter")
        self.write("/proc/14/cgroup", "0::/kubepods.slice/cri-containerd-1f.scope")
        for directory in ("/dev", "/proc/14/root/dev"):
            self.root.path(directory).mkdir(parents=True)
            self.root.make_device(f"{directory}/nvidia0", os.makedev(120, 0))
            self.root.path(f"{directory}/nvidia0").chmod(0o666)
        self.script("systemctl", f'echo "$@" >>calls; echo "{shown_by_systemd}"')

    def driver_findings(self, **expectations):
        checks = Nvidia(self.root).diagnostics.checks(CheckOptions(timeout=60, **expectations))
        return by_id(run_checks(checks, timeout=90))

    def files(self):
        paths = (path for path in self.root.directory.rglob("*"))
        return {path: path.is_file() and path.read_bytes() for path in paths}


def by_id(results):
    return {result.id: result for result in results if isinstance(result, Problem)}


@functools.cache
def module_file(signer, **fields):
    """An object file that the real modinfo reads, signed as the kernel's sign-file would."""
    need("cc")
    strings = "".join(f'"{name}={value}\\0"' for name, value in fields.items())
    with tempfile.TemporaryDirectory() as scratch:
        source = f'const char info[] __attribute__((section(".modinfo"))) = {strings};'
        run("cc", "-c", "-x", "c", "-o", f"{scratch}/module", "-", input=source)
        content = Path(scratch, "module").read_bytes()
        if signer is None:
            return content
        need("openssl")
        new_key = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={signer}"]
        run("openssl", *new_key, "-keyout", "key", "-out", "certificate", cwd=scratch)
        sign = ["cms", "-sign", "-binary", "-noattr", "-nocerts", "-outform", "DER"]
        files = ["-in", "module", "-signer", "certificate", "-inkey", "key", "-out", "signature"]
        run("openssl", *sign, *files, cwd=scratch)
        signature = Path(scratch, "signature").read_bytes()
    trailer = struct.pack(">2xB5xI", 2, len(signature)) + b"~Module signature appended~\n"
    return content + signature + trailer
