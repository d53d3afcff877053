"""Runs the .deb's agent for the benchmarks, with all that it loads and keeps open on a host."""

import socket
import sys
import threading

import httpx
from plugin_runner import PluginRunner

from lab.package import package
from lab.support import free_ports, run

# The package uses the system's interpreter, which is optimised. A developer's build may not be.
PYTHON = "/usr/bin/python3"
# This is WatchdogSec of gpunode.service.
WATCHDOG_SECONDS = 30


class Installed(PluginRunner):
    def __init__(self, scratch, node):
        super().__init__(
            node.root,
            scratch,
            [[unpack_package(scratch), "run"]],
            GPUNODE_ROOT=str(node.root),
            NOTIFY_SOCKET=str(discard_notifications(scratch / "notify")),
            WATCHDOG_USEC=str(WATCHDOG_SECONDS * 10**6),
        )
        self._node, self._metrics = node, f"127.0.0.1:{free_ports(1)[0]}"
        (config := node.root / "etc/gpunode/config.yaml").parent.mkdir(parents=True)
        config.write_text(f"metrics: {{listen: '{self._metrics}'}}\n")

    def use_every_part(self):
        """Uses the labels, pod list and metrics, so that the agent has loaded all its code."""
        self._node.wait_for_label("nvidia.com/gpu.count", str(len(self.session.healthy)))
        self.kubelet.serve_pods()
        httpx.get(f"http://{self._metrics}/metrics", timeout=30, trust_env=False).raise_for_status()


def unpack_package(directory):
    """Returns the .deb's command, compiled as it is on a host."""
    if run(PYTHON, "-c", "import systemd, yaml", check=False).returncode:
        sys.exit("The package depends on these: apt install python3-systemd python3-yaml")
    run("dpkg-deb", "--extract", package(), directory / "deb")
    code, launcher = directory / "deb/usr/lib/gpunode", directory / "deb/usr/bin/gpunode"
    run(PYTHON, "-m", "compileall", "-q", code)
    launcher.write_text(launcher.read_text().replace("/usr/lib/gpunode", str(code)))
    return launcher


def discard_notifications(path):
    """Listens in place of systemd. The socket must be read, or a sender would soon block."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(str(path))

    def discard():
        while True:
            listener.recv(4096)

    threading.Thread(target=discard, daemon=True).start()
    return path
