"""A scratch root on which the real apt and dpkg work, with a repository of dummy packages."""

import contextlib
import io
import json
import os
import shutil
from dataclasses import dataclass

from gpunode.cli.main import main
from helpers.tools import need
from lab.repository import build_driver_repository, publish
from lab.support import run

KERNEL = "6.1.0-9-amd64"
PROGRAMS = ("apt-get", "apt-cache", "apt-mark", "dpkg", "dpkg-query")
DIRECTORIES = (
    *("etc/apt/preferences.d", "etc/apt/sources.list.d", "run", "usr/bin", "var/log/apt"),
    *("var/cache/apt/archives/partial", "var/lib/apt/lists/partial", "var/lib/dpkg/updates"),
)
SETTINGS = """
APT::Sandbox::User "root";
DPkg::Options { "--force-not-root"; "--force-script-chrootless"; "--force-unsafe-io"; };
"""


@dataclass
class Result:
    code: int
    output: str
    errors: str

    @property
    def report(self):
        assert self.code in (0, 1), self.errors
        return json.loads(self.output)


class AptHost:
    def __init__(self, directory):
        need(*PROGRAMS)
        self.root = directory / "host"
        self.repository = build_driver_repository(directory / "repository", KERNEL)
        for name in DIRECTORIES:
            (self.root / name).mkdir(parents=True)
        for program in PROGRAMS:
            (self.root / "usr/bin" / program).symlink_to(shutil.which(program))
        self.write("etc/apt/apt.conf.d/scratch", SETTINGS)
        self.write("etc/os-release", 'ID=debian\nVERSION_ID="12"\n')
        self.write("var/lib/dpkg/status", "")
        self.write("proc/sys/kernel/osrelease", KERNEL)
        self.add_kernel(KERNEL)
        self.write_program(
            "update-initramfs", f'echo "$@" >>{self.root}/boot/initrd.img-"$3"', "usr/sbin"
        )
        self._config = directory / "apt.conf"
        self._config.write_text(
            f'Dir "{self.root}/";\n'
            f'DPkg::Options {{ "--root={self.root}"; "--log={self.root}/var/log/dpkg.log"; }};\n'
        )

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def read(self, path):
        return (self.root / path).read_text()

    def write_program(self, name, script, directory="usr/bin"):
        self.write(f"{directory}/{name}", f"#!/bin/sh\n{script}\n")
        (self.root / directory / name).chmod(0o755)

    def add_kernel(self, release):
        self.write(f"boot/vmlinuz-{release}", "")
        self.write(f"boot/initrd.img-{release}", "")

    def add_device(self, address, device_id, class_code=0x030200, driver=None, vendor=0x10DE):
        directory = f"sys/bus/pci/devices/{address}"
        for name, value in {"vendor": vendor, "device": device_id, "class": class_code}.items():
            self.write(f"{directory}/{name}", hex(value))
        (self.root / directory / "driver").unlink(missing_ok=True)
        if driver:
            (self.root / directory / "driver").symlink_to(f"../../drivers/{driver}")

    def add_process(self, pid, name, opened, cmdline=""):
        self.write(f"proc/{pid}/comm", name)
        self.write(f"proc/{pid}/cmdline", cmdline)
        (self.root / f"proc/{pid}/fd").mkdir()
        (self.root / f"proc/{pid}/fd/3").symlink_to(opened)

    def offer(self, *packages):
        publish(self.repository, *packages)

    def list_repository(self):
        """Make the repository one of the host's own."""
        self.write("etc/apt/sources.list", f"deb [trusted=yes] file:{self.repository} ./\n")
        self.apt("apt-get", "update")

    def apt(self, *command):
        """Use apt as the operator would."""
        return run(*command, env={**os.environ, "APT_CONFIG": str(self._config)}).stdout

    def install(self, version, *options, added=True):
        repository = ("--repository", f"file:{self.repository} ./") if added else ()
        return self.gpunode("--version", version, "--json", *repository, *options)

    def gpunode(self, *options):
        return self.run("driver", "install", *options)

    def run(self, *arguments):
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                main("--root", str(self.root), *map(str, arguments))
            except SystemExit as end:
                code = end.code
        return Result(code, output.getvalue(), errors.getvalue())

    def refusal(self, *arguments, **options):
        """The error of an installation that must fail and leave the host as it was."""
        before = self.files()
        result = self.install(*arguments, **options)
        assert result.code == 2, result
        assert self.files() == before
        return result.errors

    def installed(self):
        """Going by the files that are in place, not by what dpkg has recorded."""
        markers = (self.root / "usr/share/gpunode-lab").glob("*")
        return {marker.name: marker.read_text().strip() for marker in markers}

    def held(self):
        return set(self.apt("apt-mark", "showhold").split())

    def files(self):
        return {
            path: path.is_file() and (path.stat().st_mtime_ns, path.stat().st_size)
            for path in self.root.rglob("*")
        }
