"""Runs the real `gpunode` command as a process, under a scratch root."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import httpx

from gpunode.daemon.control.client import AgentUnreachableError, ask_agent
from gpunode.sim.faults import Faults
from gpunode.sim.host import SimulatedHost
from gpunode.util.root import Root
from helpers.metrics import Series
from helpers.processes import children
from lab.support import PROJECT, run, wait_for

COMMAND = [sys.executable, "-m", "gpunode"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(PROJECT / "agent")}
ENVIRONMENT.pop("NOTIFY_SOCKET", None)
SETTINGS = {
    "simulate": "h100x8",
    "poll_interval_seconds": 0.1,
    "health": {"hold_seconds": 0},
    "metrics": {"listen": "127.0.0.1:0", "checkup_interval_seconds": 0},
    "node": {"enabled": False},
}


class Agent:
    """A `gpunode run` process, with the means to configure it, query it and inject faults."""

    def __init__(self, root):
        self.root = root
        self.config_file = root / "etc/gpunode/config.yaml"
        self.command, self.process = COMMAND, None
        self.host = SimulatedHost(root)

    def configure(self, **settings):
        self.config_file.parent.mkdir(parents=True, exist_ok=True)
        self.config_file.write_text(json.dumps(SETTINGS | settings, indent=2))

    def start(self, wrapper=(), environment=None, **settings):
        self.configure(**settings)
        with (self.root / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*wrapper, *self.command, "--root", self.root, "run"],
                stderr=log,
                env=ENVIRONMENT | (environment or {}),
            )
        self.wait_for(
            "the first snapshot",
            lambda status: all(driver["state"] != "starting" for driver in status["drivers"]),
        )
        return self

    def systemd_environment(self):
        """Returns an environment whose `systemctl` runs the command of gpunode-prepare.service.

        That command's output is added to the file `prepared` in the root.
        """
        systemctl = self.root / "bin/systemctl"
        systemctl.parent.mkdir()
        prepare = shlex.join([*COMMAND, "--root", str(self.root), "prepare"])
        output = shlex.quote(str(self.root / "prepared"))
        systemctl.write_text(
            f'#!/bin/sh\n[ "$*" = "start gpunode-prepare.service" ] && {prepare} >>{output}\n'
        )
        systemctl.chmod(0o755)
        return {"GPUNODE_CONFINED": "1", "PATH": f"{systemctl.parent}:{os.environ['PATH']}"}

    def stop(self):
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                self.process.kill()

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def reboot(self, **faults):
        """Stops the agent and deletes /run, as a reboot does. The host returns with `faults`."""
        profile = self.host.profile
        self.stop()
        shutil.rmtree(self.root / "run")
        self.host.install(profile)
        self.inject(**faults)

    def ask(self, command, **arguments):
        return ask_agent(Root(self.root), command, 30, **arguments)

    def cli(self, *arguments):
        return run(*COMMAND, "--root", self.root, *arguments, env=ENVIRONMENT, check=False)

    def status(self):
        return ask_agent(Root(self.root), "status")

    def wait_for(self, what, condition):
        def probe():
            assert self.process.poll() is None, self.log
            try:
                status = self.status()
            except AgentUnreachableError:
                return None
            return status if condition(status) else None

        return wait_for(what, probe)

    def wait_for_problem(self, problem_id):
        def find(status):
            return next(
                (problem for problem in status["problems"] if problem["id"] == problem_id), None
            )

        return find(self.wait_for(problem_id, find))

    def wait_until_ok(self):
        return self.wait_for("no problems", lambda status: status["state"] == "ok")

    def inject(self, *calls, **faults):
        self.host.inject(Faults(calls=calls, **faults))

    def http(self, method="GET", path="/metrics"):
        address = self.wait_for("the exporter", lambda status: status["metrics"]["address"])[
            "metrics"
        ]["address"]
        return httpx.request(method, f"http://{address}{path}", trust_env=False, timeout=30)

    def wait_for_series(self, what, condition):
        def probe():
            series = Series(self.http().text)
            return series if condition(series) else None

        return wait_for(what, probe, interval=0.1)

    @property
    def children(self):
        return children(self.process.pid)

    @property
    def log(self):
        return _read(self.root / "log")


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""
