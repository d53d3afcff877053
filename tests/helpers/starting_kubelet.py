"""A process that starts as kubelet does, as far as its files and the admission of pods go.

It follows `Run` and `syncLoop` in Kubernetes's pkg/kubelet/kubelet.go. One thread reads the
checkpoint and then serves plugins. The main thread opens resolvConf, sleeps until the other is
done, and admits. It then prints what it saw, and runs on.
"""

import json
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

from helpers.agent import ENVIRONMENT
from helpers.kubelet import Kubelet
from lab.support import PROJECT


class StartingKubelet:
    def __init__(self, root, resolv_conf, refusal):
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, root, resolv_conf, refusal],
            stdout=subprocess.PIPE,
            env=ENVIRONMENT | {"PYTHONPATH": f"{PROJECT}/agent:{PROJECT}/tests"},
        )

    def admission(self, timeout=20):
        """Waits for it. Returns the Healthy IDs at that moment, and the seconds since the start."""
        assert select.select([self.process.stdout], [], [], timeout)[0], "kubelet is still held"
        return json.loads(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=30)


def main(root, resolv_conf, refusal):
    kubelet, is_runtime_ready = Kubelet(Path(root)), threading.Event()

    def start_device_manager():
        time.sleep(0.05)
        (kubelet.directory / "kubelet_internal_checkpoint").read_bytes()
        # A plugin that is not waited for always loses the race against this kubelet.
        kubelet.registration_delay, kubelet.refusal = 0.5, refusal
        kubelet.start()
        is_runtime_ready.set()

    kubelet.serve_pods()
    started, sleep = time.monotonic(), 0.1
    threading.Thread(target=start_device_manager).start()
    if resolv_conf:
        os.close(os.open(root + resolv_conf, os.O_RDONLY))
    while not is_runtime_ready.is_set():
        time.sleep(sleep)
        sleep = min(2 * sleep, 5)
    healthy = [each for session in kubelet.sessions if session.lists for each in session.healthy]
    print(json.dumps([healthy, time.monotonic() - started]), flush=True)
    time.sleep(300)


if __name__ == "__main__":
    main(*sys.argv[1:])
