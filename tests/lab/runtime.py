"""A real containerd with no VM, which is called through CRI as kubelet calls it.

It has mount and process namespaces of its own. Its /run is that of a scratch host, so it reads that
host's CDI specs, and all of its containers end with it.
"""

import os
import subprocess
import uuid

import grpc

from lab.binaries import conda_binaries
from lab.containerd import containerd_binaries
from lab.debian import unpacked
from lab.support import run, wait_for

TIMEOUT = 60
SOCKET = "run/containerd/containerd.sock"
CONFIG = """
version = 2
root = "{store}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox_image}"
enable_cdi = true
cdi_spec_dirs = ["/run/cdi"]
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{runc}"
"""
IN_NAMESPACES = ("unshare", "--mount", "--pid", "--net", "--fork", "--kill-child", "--mount-proc")
# The streaming server needs the loopback interface.
START = 'busybox ip link set lo up && mount --bind "$0/run" /run && containerd --config "$0/c.toml"'


def runc_program(series):
    """Debian 12's runc for "1.1", and conda-forge's for "1.4"."""
    is_debians = series == "1.1"
    return (
        unpacked("runc", "bookworm") / "usr/sbin" if is_debians else conda_binaries("runc")
    ) / "runc"


class Runtime:
    def __init__(self, host_directory, sandbox_image, runc, series="1.7"):
        self.directory = host_directory
        self._programs = containerd_binaries(series)
        self._messages, services = grpc.protos_and_services("lab/cri.proto")
        self._sandbox = self._sandbox_id = None
        self.pod_uid = str(uuid.uuid4())
        (host_directory / "run/cdi").mkdir(parents=True, exist_ok=True)
        settings = {"store": host_directory / "store", "sandbox_image": sandbox_image, "runc": runc}
        (host_directory / "c.toml").write_text(CONFIG.format(**settings))
        with (host_directory / "containerd.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*IN_NAMESPACES, "sh", "-c", START, host_directory],
                env={"PATH": f"{self._programs}:{os.environ['PATH']}"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._channel = grpc.insecure_channel(f"unix:{host_directory / SOCKET}")
        self._cri = services.RuntimeServiceStub(self._channel)
        self._images = services.ImageServiceStub(self._channel)

    def stop(self):
        try:
            if self._sandbox_id:
                self._cri.RemovePodSandbox(self._sandbox_id, timeout=TIMEOUT)
        finally:
            self._channel.close()
            self._process.kill()
            self._process.wait(TIMEOUT)

    def load(self, archive, names):
        """Imports the images, and waits until CRI knows each of these names."""
        socket = self.directory / SOCKET
        wait_for("containerd's socket", socket.exists, TIMEOUT)
        ctr = self._programs / "ctr", "--address", socket, "--namespace", "k8s.io"
        run(*ctr, "images", "import", archive)
        wait_for("CRI to list the images", lambda: all(map(self._has_image, names)), TIMEOUT)

    def create(self, image, reply, env=None, mounts=(), user=1000, groups=()):
        """A container with a read-only root, which has not been started. `reply` is Allocate's."""
        variables = {**reply.envs, **(env or {})}
        security = {"user": {"value": user}, "groups": groups, "read_only_root": True}
        security["namespaces"] = {"network": "NODE", "pid": "CONTAINER"}
        config = {
            "metadata": {"name": uuid.uuid4().hex},
            "image": {"name": image},
            "envs": [{"key": key, "value": value} for key, value in variables.items()],
            "mounts": [*map(_fields, reply.mounts), *mounts],
            "devices": [self._device(device) for device in reply.devices],
            "cdi_devices": [*map(_fields, reply.cdi_devices)],
            "linux": {"security": security},
        }
        self.start_sandbox()
        request = self._messages.CreateContainerRequest(
            sandbox_id=self._sandbox_id.id, config=config, sandbox=self._sandbox
        )
        return Container(self._cri, self._messages, self._cri.CreateContainer(request, TIMEOUT))

    def start(self, image, reply, **options):
        container = self.create(image, reply, **options)
        container.start()
        return container

    def stop_sandbox(self):
        self._cri.StopPodSandbox(self._sandbox_id, timeout=TIMEOUT)

    def start_sandbox(self):
        if not self._sandbox_id:
            self._sandbox = self._messages.Sandbox(
                metadata={"name": "pod", "uid": self.pod_uid, "namespace": "default"},
                linux={"security": {"namespaces": {"network": "NODE", "pid": "CONTAINER"}}},
            )
            request = self._messages.RunPodSandboxRequest(config=self._sandbox)
            self._sandbox_id = self._cri.RunPodSandbox(request, TIMEOUT)

    def _has_image(self, name):
        request = self._messages.ImageStatusRequest(image={"name": name})
        try:
            return self._images.ImageStatus(request, TIMEOUT, wait_for_ready=True).image.id
        except grpc.RpcError:  # CRI refuses calls until it has started.
            return False

    def _device(self, device):
        """Makes real nodes, since those of a scratch host are files that hold their numbers."""
        nodes = self.directory / "nodes" / uuid.uuid4().hex
        nodes.mkdir(parents=True)
        for file in (self.directory / device.host_path[1:]).iterdir():
            os.mknod(nodes / file.name, 0o020000, int(file.read_text()))
            os.chown(nodes / file.name, file.stat().st_uid, file.stat().st_gid)
            (nodes / file.name).chmod(file.stat().st_mode & 0o777)
        return _fields(device) | {"host_path": str(nodes)}


class Container:
    def __init__(self, cri, messages, identifier):
        self._cri, self._messages, self._id = cri, messages, identifier

    def start(self):
        self._cri.StartContainer(self._id, TIMEOUT)

    def remove(self):
        self._cri.RemoveContainer(self._id, TIMEOUT)

    def run(self, script):
        """All that a shell script prints in the container."""
        command = ["/bin/busybox", "sh", "-c", script]
        request = self._messages.ExecSyncRequest(id=self._id.id, command=command, timeout=TIMEOUT)
        done = self._cri.ExecSync(request, 2 * TIMEOUT)
        return (done.stdout + done.stderr).decode().strip()


def _fields(message):
    return {field.name: value for field, value in message.ListFields()}
