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
    """The exit code, standard output and standard error of one gpunode command."""

    code: int
    output: str
    errors: str

    @property
    def report(self):
        assert self.code in (0, 1), self.errors
        return json.loads(self.output)


class AptHost:
    """A Debian 12 host in a directory. Paths that its methods take are relative to `root`."""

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

    def publish(self, *packages):
        """Adds packages to the repository."""
        publish(self.repository, *packages)

    def add_repository_to_sources(self):
        """Lists the repository in the host's own sources.list."""
        self.write("etc/apt/sources.list", f"deb [trusted=yes] file:{self.repository} ./\n")
        self.apt("apt-get", "update")

    def apt(self, *command):
        """Runs an apt or dpkg command as the operator would, and returns its output."""
        return run(*command, env={**os.environ, "APT_CONFIG": str(self._config)}).stdout

    def install(self, version, *options, add_repository=True):
        """Installs a version of NVIDIA's driver, by default with `--repository`."""
        repository = ("--repository", f"file:{self.repository} ./") if add_repository else ()
        return self.driver_install("--version", version, "--json", *repository, *options)

    def driver_install(self, *options):
        return self.run("driver", "install", *options)

    def run(self, *arguments):
        """Runs a gpunode command in this process."""
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                main("--root", str(self.root), *map(str, arguments))
            except SystemExit as system_exit:
                code = system_exit.code
        return Result(code, output.getvalue(), errors.getvalue())

    def install_error(self, *arguments, **options):
        """Returns the error of an installation, which must fail and leave the host unchanged."""
        before = self.files()
        result = self.install(*arguments, **options)
        assert result.code == 2, result
        assert self.files() == before
        return result.errors

    def installed(self):
        """Returns each package's version from the files on the disk, not from dpkg's database."""
        markers = (self.root / "usr/share/gpunode-lab").glob("*")
        return {marker.name: marker.read_text().strip() for marker in markers}

    def held(self):
        return set(self.apt("apt-mark", "showhold").split())

    def files(self):
        """Returns the modification time and size of every file, to detect any change."""
        return {
            path: path.is_file() and (path.stat().st_mtime_ns, path.stat().st_size)
            for path in self.root.rglob("*")
        }
