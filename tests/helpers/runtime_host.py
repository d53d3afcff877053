"""A scratch host with a real containerd, for the tests of `gpunode runtime`."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest

from gpunode.kubelet.discovery import find_kubelet
from gpunode.model import Fact, Problem
from gpunode.runtime.checks import RuntimeRequirements, examine_runtime
from gpunode.runtime.configure import configure
from gpunode.runtime.discovery import RuntimeOverrides
from gpunode.runtime.model import Handler
from gpunode.runtime.revert import revert
from gpunode.util.root import Root
from gpunode.vendors.nvidia.runtime import HANDLER_NAME, HANDLER_PROGRAM, obeys_visible_devices
from helpers.tools import need, skip_unless_ci
from lab.containerd import containerd_binaries
from lab.support import PROJECT, LabError, run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

NVIDIA_HANDLER = Handler(HANDLER_NAME, HANDLER_PROGRAM, "Risk as default.", "Risk if missing.")
CONFIG = "/etc/containerd/config.toml"
DROP_IN = "/etc/containerd/conf.d/99-nvidia.toml"
TOOLKIT = "/usr/bin/nvidia-container-runtime"
V2 = 'plugins."io.containerd.grpc.v1.cri"'
V3 = 'plugins."io.containerd.cri.v1.runtime"'
KUBEADM = f"""\
version = 2

# As the Kubernetes documentation asks.
[{V2}.containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  [{V2}.containerd.runtimes.runc.options]
    SystemdCgroup = true
"""
DOCKER = '# Packaged with Docker.\n\ndisabled_plugins = ["cri"]\n\n#root = "/var/lib/containerd"\n'
COMMAND = [sys.executable, "-m", "gpunode"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(PROJECT / "agent")}


def runtime_table(cri, name, program="", cgroup="true"):
    return (
        f'[{cri}.containerd.runtimes.{name}]\nruntime_type = "io.containerd.runc.v2"\n'
        f'[{cri}.containerd.runtimes.{name}.options]\nBinaryName = "{program}"\n'
        f"SystemdCgroup = {cgroup}\n"
    )


def read_toml(text):
    """Parses TOML with a strict parser that the product does not use."""
    return tomllib.loads(text.removeprefix("\ufeff"))


@functools.cache
def _fetch(series):
    try:
        return containerd_binaries(series) / "containerd"
    except LabError as error:
        return error


class RuntimeHost:
    """A directory that stands in for a host, where containerd can be installed and started."""

    def __init__(self, directory):
        self.directory = directory
        self.root = Root(directory)
        self._dumped_from = None
        for name in ("etc", "opt", "run", "var/lib"):
            self.path(name).mkdir(parents=True, exist_ok=True)
        self.script("/usr/bin/runc")
        self.script(TOOLKIT)

    def path(self, host_path):
        return self.root.path(host_path)

    def write(self, host_path, text):
        self.path(host_path).parent.mkdir(parents=True, exist_ok=True)
        self.path(host_path).write_bytes(text.encode(errors="surrogateescape"))

    def read(self, host_path=CONFIG):
        return self.path(host_path).read_bytes().decode(errors="surrogateescape")

    def script(self, host_path, body=""):
        self.write(host_path, f"#!/bin/sh\n{body}\n")
        self.path(host_path).chmod(0o755)

    def install(self, series, config=None, program="/usr/bin/containerd"):
        """Installs a containerd release series, and its main file if one is given."""
        if isinstance(binary := _fetch(series), LabError):
            skip_unless_ci(f"containerd {series} cannot be fetched: {binary}")
        self.program = self.path(program)
        self.program.parent.mkdir(parents=True, exist_ok=True)
        self.program.unlink(missing_ok=True)
        self.program.symlink_to(binary)
        if config is not None:
            self.write(CONFIG, config)
        return self

    def process(self, pid, name, *arguments, unit="kubelet.service", uid=0, nested=False):
        """Writes the /proc files of a pretend process."""
        self.write(f"/proc/{pid}/comm", f"{name}\n")
        self.write(f"/proc/{pid}/cmdline", "\0".join(arguments) + "\0")
        self.write(f"/proc/{pid}/cgroup", f"0::/system.slice/{unit}\n")
        pids = f"{pid}\t1" if nested else pid
        self.write(f"/proc/{pid}/status", f"Name:\t{name}\nUid:\t{uid}\t{uid}\nNSpid:\t{pids}\n")

    def kubelet(self, *flags):
        self.process(700, "kubelet", "/usr/bin/kubelet", *flags)

    def files(self):
        """Returns the contents of every place where a gpunode command could leave a file."""
        paths = [
            *self.path("/etc").rglob("*"),
            *self.path("/var/lib").glob("gpunode*"),
            *self.path("/run").glob("*gpunode*"),
        ]
        # containerd makes these itself.
        theirs = tuple(str(self.path(f"/etc/{name}")) for name in ("cni", "cdi"))
        return {
            str(path.relative_to(self.directory)): path.read_bytes() if path.is_file() else None
            for path in paths
            if not str(path).startswith(theirs)
        }

    def dump(self, config=CONFIG):
        """Returns `containerd config dump` of the files in place, without the product's code."""
        files = (config, self.program.readlink(), self.files())
        if files != self._dumped_from:
            self._dump = run(self.program, "-c", self.path(config), "config", "dump").stdout
            self._dumped_from = files
        return read_toml(self._dump)

    def cri(self, config=CONFIG):
        plugins = self.dump(config)["plugins"]
        return plugins.get("io.containerd.cri.v1.runtime") or plugins["io.containerd.grpc.v1.cri"]

    def handlers(self, config=CONFIG):
        return self.cri(config)["containerd"]["runtimes"]

    def configure(self, set_default=False, may_restart=True, dry_run=False, **overrides):
        options = {"set_default": set_default, "may_restart": may_restart, "dry_run": dry_run}
        return configure(self.root, NVIDIA_HANDLER, RuntimeOverrides(**overrides), **options)

    def revert(self, may_restart=True, dry_run=False):
        return revert(self.root, may_restart=may_restart, dry_run=dry_run)

    def cli(self, *arguments):
        command = [*COMMAND, "--root", self.directory, "runtime", *arguments]
        return run(*command, env=ENVIRONMENT, check=False)

    def examine(self, cdi=False, toolkit=False):
        """Runs the runtime checks. Returns the fact's text, and the problems by id."""
        needs = RuntimeRequirements(
            cdi, NVIDIA_HANDLER, toolkit, functools.partial(obeys_visible_devices, self.root)
        )
        results = list(examine_runtime(self.root, find_kubelet(self.root), needs))
        fact = next((result.text for result in results if isinstance(result, Fact)), None)
        return fact, {result.id: result for result in results if isinstance(result, Problem)}

    def boot(self, unit="containerd.service", arguments=""):
        """Starts containerd in its own namespaces, under a stand-in for systemctl."""
        need("unshare", "setsid")
        if run("unshare", "--map-root-user", "--mount", "--net", "true", check=False).returncode:
            skip_unless_ci(
                "needs user namespaces, to run containerd away from this machine's files"
            )
        self.unit = unit
        self.path("/run/systemd/system").mkdir(parents=True, exist_ok=True)
        self.path("/var/run").symlink_to("../run")
        self.write(f"/systemd/{unit}", "KillMode=process\n")
        self.write("/systemd/arguments", arguments)
        self.write("/systemd/restarts", "")
        shutil.copy(
            Path(__file__).with_name("runtime_systemctl.sh"), self.path("/usr/bin/systemctl")
        )
        self.systemctl("start")
        return self

    def systemctl(self, verb, check=True):
        return run(self.path("/usr/bin/systemctl"), verb, self.unit, check=check)

    @property
    def restarts(self):
        return self.read("/systemd/restarts").split()

    def shut_down(self):
        if self.path("/systemd/pid").exists():
            self.systemctl("stop")


@pytest.fixture
def host(root):
    host = RuntimeHost(root)
    yield host
    host.shut_down()
