"""The VM under QEMU, and ssh into it."""

import json
import shlex
import socket
import subprocess
from pathlib import Path

from lab.cluster import ADDRESS_IN_VM
from lab.support import Daemons, LabError, free_ports, require, run, wait_for

BOOT_TIMEOUT = 600
# Without KVM, address randomisation makes QEMU translate the shared libraries again for every new
# process. `norandmaps` turns it off, which about halves the time that a program takes to start.
# An emulated TSC does not go back when QEMU loads a snapshot. A guest that kept time with it would
# see minutes pass at once, and systemd's watchdogs would kill services. `tsc=unstable` avoids it.
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps tsc=unstable"
SSH_OPTIONS = [
    "-oBatchMode=yes",
    "-oIdentitiesOnly=yes",
    "-oLogLevel=ERROR",
    "-oStrictHostKeyChecking=no",
    "-oUserKnownHostsFile=/dev/null",
]


def accelerator():
    """KVM only where the CPU shows it: some nested hosts offer a /dev/kvm that never boots."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "kvm" if flags & {"vmx", "svm"} and Path("/dev/kvm").exists() else "tcg,thread=multi"


class Vm:
    def __init__(self, directory):
        self.directory = directory
        self.daemons = Daemons(directory)

    @property
    def login(self):
        """How to log in, under the names that Molecule's instance config uses."""
        return json.loads((self.directory / "login.json").read_text())

    def boot(self, image, api_port):
        require("qemu-system-x86_64", "qemu-img", "busybox", "ssh")
        here = self.directory
        here.mkdir(parents=True)
        [port] = free_ports(1)
        login = {"address": "127.0.0.1", "port": port, "user": "lab"}
        (here / "login.json").write_text(json.dumps({**login, "identity_file": f"{image}/id"}))
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image / "disk", here / "disk")
        network = (
            f"user,id=lab,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22,"
            f"guestfwd=tcp:{ADDRESS_IN_VM}:6443-cmd:busybox nc 127.0.0.1 {api_port}"
        )
        self.daemons.start(
            "qemu",
            *("qemu-system-x86_64", "-accel", accelerator(), "-machine", "q35", "-cpu", "qemu64"),
            *("-smp", "2", "-m", "3072", "-nodefaults", "-display", "none"),
            *("-qmp", f"unix:{here}/monitor,server=on,wait=off"),
            *("-serial", f"file:{here}/console.log"),
            *("-kernel", image / "kernel", "-initrd", image / "initrd"),
            *("-append", KERNEL_ARGUMENTS),
            *("-drive", f"file={here}/disk,if=virtio,cache=unsafe"),
            *("-netdev", network, "-device", "virtio-net-pci,netdev=lab"),
            *("-device", "virtio-rng-pci"),
        )
        wait_for("ssh", self._boot_id, BOOT_TIMEOUT, interval=2)

    def begin_reboot(self):
        self.shell("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")

    def reboot(self):
        before = self.read("/proc/sys/kernel/random/boot_id")
        self.begin_reboot()
        wait_for("a new boot", lambda: self._boot_id() not in ("", before), BOOT_TIMEOUT, 2)

    def monitor(self, command):
        """Runs a command of QEMU's monitor. It must be one that prints nothing if it succeeds."""
        requests = [
            {"execute": "qmp_capabilities"},
            {"execute": "human-monitor-command", "arguments": {"command-line": command}},
        ]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(300)
            connection.connect(str(self.directory / "monitor"))
            connection.sendall("".join(map(json.dumps, requests)).encode())
            with connection.makefile() as lines:
                messages = map(json.loads, lines)
                replies = (message for message in messages if {"return", "error"} & message.keys())
                _, reply = next(replies), next(replies)
        if reply.get("return") != "":
            raise LabError(f"QEMU's `{command}` failed: {reply}")

    def stop(self):
        self.daemons.stop_all()

    def shell(self, script, timeout=600, **options):
        """Run a script as root."""
        login = self.login
        return run(
            *("ssh", "-F", "none", *SSH_OPTIONS, "-oConnectTimeout=30"),
            *("-i", login["identity_file"], "-p", login["port"], "-l", login["user"]),
            login["address"],
            f"sudo sh -ec {shlex.quote(script)}",
            timeout=timeout,
            **options,
        )

    def output(self, script):
        return self.shell(script).stdout.strip()

    def read(self, path):
        return self.shell(f"cat {shlex.quote(path)}").stdout

    def write(self, path, content):
        text = content if isinstance(content, str) else content.decode("latin-1")
        encoding = "utf-8" if isinstance(content, str) else "latin-1"
        script = f"install -D -m 644 /dev/stdin {shlex.quote(path)}"
        self.shell(script, input=text, encoding=encoding)

    def list_files(self):
        """All of /etc with its content, the names elsewhere, and what apt has been asked for."""
        return self.output("""
            find /etc -printf '%p %y %m %U:%G %l\\n'
            find /etc -type f ! -name ld.so.cache -exec cksum {} +
            find /usr /opt /root /srv -name __pycache__ -prune -o -print
            find /var/lib -maxdepth 1
            find /tmp /var/tmp /run -maxdepth 1 -name 'gpunode*'
            apt-mark showmanual
        """)

    def _boot_id(self):
        self.daemons.check()
        try:
            return self.shell("cat /proc/sys/kernel/random/boot_id", 60, check=False).stdout
        except subprocess.TimeoutExpired:
            return ""
