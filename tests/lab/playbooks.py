"""Runs the playbooks on the lab's node, as a collection that is installed outside the checkout."""

import functools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass

from lab.lab import Lab
from lab.support import PROJECT, run, wait_for

COLLECTION = Lab.directory / "collection"
TIMEOUT = 1100


@dataclass(frozen=True)
class Run:
    """A finished run of ansible-playbook."""

    returncode: int
    stdout: str

    @property
    def text(self):
        """The output on one line, since Ansible wraps long messages."""
        return " ".join(self.stdout.split())

    @property
    def first_error(self):
        """The start of the first failure's message, for the short summary of a lab run."""
        return self.text.partition("fatal: ")[2][:300]


def play(name, *options, **variables):
    """Runs a playbook, which must succeed."""
    done = _run(name, options, variables)
    assert done.returncode == 0, f"{done.first_error}\n{done.stdout}"
    return done


def play_and_fail(name, *options, **variables):
    """Runs a playbook, which must end with a failed task."""
    done = _run(name, options, variables)
    assert done.returncode == 2, done.stdout
    return done


def play_and_kill(name, when, **variables):
    """Starts a playbook, and kills ansible-playbook as soon as `when` returns true."""
    command = _command(name, (), variables)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, **_installed_collection()
    ) as process:
        try:
            wait_for("the moment to kill", lambda: process.poll() is not None or when(), TIMEOUT, 2)
            assert process.poll() is None, "the run ended first"
        finally:
            process.kill()


def with_unreachable_host(directory):
    """Returns the options that add `gpu-2`, a host that ssh cannot reach, to the inventory."""
    host = {"ansible_host": "127.0.0.1", "ansible_ssh_common_args": "-oProxyCommand=false"}
    inventory = directory / "unreachable.json"
    inventory.write_text(json.dumps({"gpu_nodes": {"hosts": {"gpu-2": host}}}))
    return "--inventory", inventory


def _run(name, options, variables):
    command = _command(name, options, variables)
    done = run(*command, timeout=TIMEOUT, check=False, **_installed_collection())
    return Run(done.returncode, done.stdout + done.stderr)


def _command(name, options, variables):
    return [
        *("ansible-playbook", "--inventory", Lab.inventory, f"gpunode.gpunode.{name}"),
        *("--extra-vars", json.dumps(variables), *options),
    ]


@functools.cache
def _installed_collection():
    """Installs the collection, and returns the subprocess options that make Ansible use it."""
    shutil.rmtree(COLLECTION, ignore_errors=True)
    COLLECTION.mkdir()
    environment = {key: value for key, value in os.environ.items() if "ANSIBLE" not in key}
    environment.pop("PYTHONPATH", None)
    environment |= {
        "ANSIBLE_COLLECTIONS_PATH": str(COLLECTION),
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_CALLBACK_RESULT_FORMAT": "yaml",
    }
    options = {"cwd": COLLECTION, "env": environment}
    run("ansible-galaxy", "collection", "build", PROJECT, **options)
    [archive] = COLLECTION.glob("*.tar.gz")
    run("ansible-galaxy", "collection", "install", "--offline", archive, **options)
    return options
