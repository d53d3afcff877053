"""Runs any device plugin's command on a scratch host, with a stand-in kubelet and NVML."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.vendors.nvidia.library import LOADER_CACHE
from helpers.kubelet import Kubelet
from helpers.processes import family
from lab.support import run

# Other plugins only use /var/lib/kubelet, so each runs in a mount namespace with its own.
ENTER = 'mount -t tmpfs none /var/lib; ln -s "$0/var/lib/kubelet" /var/lib; exec "$@"'
# From the range that Linux keeps for experiments.
MAJOR = 120


def build_library(directory):
    library, source = directory / "libnvidia-ml.so.1", Path(__file__).with_name("nvml.c")
    run("cc", "-O2", "-shared", "-fPIC", "-finstrument-functions", "-o", library, source)


class PluginRunner:
    """Starts and stops one plugin, and times kubelet's calls to it in seconds."""

    def __init__(self, root, libraries, commands, **environment):
        self._environment = environment
        self.root, self._libraries, self._commands = root, libraries, commands
        self.kubelet = Kubelet(root)
        self.processes = []
        self._kernel_log = None

    def start(self, gpus):
        """Starts the plugin with this many GPUs, and returns the seconds until its first list."""
        self._fit(gpus)
        self.kubelet.start()
        environment = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": str(self._libraries),
            "BENCH_GPUS": str(gpus),
            "BENCH_CALLS": str(self.root / "calls"),
            **self._environment,
        }
        before, started = self._latest(), time.perf_counter()
        with (self.root / "log").open("ab") as log:
            for command in self._commands:
                wrapped = ["unshare", "--mount", "sh", "-ec", ENTER, self.root, *command]
                self.processes.append(
                    subprocess.Popen(
                        wrapped, env=environment, cwd=self.root, stdout=log, stderr=log
                    )
                )
                # The labeller comes second, so as not to slow the plugin's start.
                self.session = self.kubelet.watching(after=before)
        assert len(self.session.healthy) == gpus, (self.root / "log").read_text()
        return self.session.listed_at - started

    def stop(self):
        for process in self.processes:
            process.terminate()
            process.wait(30)
        self.processes = []
        self.kubelet.stop()

    def restart_kubelet(self):
        self.kubelet.stop()
        time.sleep(0.5)
        started = time.perf_counter()
        self.kubelet.start()
        self.session = self.kubelet.watching(after=self.session)
        return self.session.listed_at - started

    def empty_call(self):
        """Returns the time of a call that does no work, which is the cost of the gRPC stack."""
        started = time.perf_counter()
        self.session.call("GetDevicePluginOptions", api.Empty(), api.DevicePluginOptions)
        return time.perf_counter() - started

    def prefer(self, size):
        # Kubelet sends them in no order.
        available = random.sample(self.session.healthy, len(self.session.healthy))
        started = time.perf_counter()
        self.preferred = self.session.prefer(available, size)
        assert len(self.preferred) == size
        return time.perf_counter() - started

    def admit(self, size):
        to_prefer = self.prefer(size)
        started = time.perf_counter()
        self.session.allocate(self.preferred)
        return to_prefer + time.perf_counter() - started

    def driver_calls_to_admit(self, size):
        before = self._driver_calls()
        self.admit(size)
        return self._driver_calls() - before

    @property
    def pids(self):
        assert all(process.poll() is None for process in self.processes), (
            self.root / "log"
        ).read_text()
        return [pid for process in self.processes for pid in family(process.pid)]

    def _driver_calls(self):
        return int.from_bytes((self.root / "calls").read_bytes(), sys.byteorder)

    def _latest(self):
        return self.kubelet.sessions[-1] if self.kubelet.sessions else None

    def _fit(self, gpus):
        for name in ("dev", "etc/gpunode", "usr/lib", "var/lib/gpunode"):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        (self.root / "calls").write_bytes(bytes(8))
        for ledger in (*self.root.glob("var/lib/gpunode/*"), *self.root.glob("run/gpunode/*.json")):
            ledger.unlink()
        if self._kernel_log is None:
            os.mkfifo(self.root / "dev/kmsg")
            # While the FIFO has a writer, a read blocks as it does on the real /dev/kmsg.
            self._kernel_log = os.open(self.root / "dev/kmsg", os.O_RDWR)
        for minor, name in enumerate([*range(gpus), "ctl", "-uvm"]):
            (self.root / f"dev/nvidia{name}").unlink(missing_ok=True)
            os.mknod(self.root / f"dev/nvidia{name}", 0o20666, os.makedev(MAJOR, minor))
        (cuda := self.root / "usr/lib/libcuda.so.550.163.01").touch()
        cuda.with_name("libcuda.so.1").unlink(missing_ok=True)
        cuda.with_name("libcuda.so.1").symlink_to(cuda.name)
        (self.root / LOADER_CACHE[1:]).write_text("/usr/lib/libcuda.so.550.163.01\0")
