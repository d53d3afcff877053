"""These tests share the VM that site.yml has set up, and run in the order of their files."""

import functools
import json
import os
import subprocess
from dataclasses import replace

import pytest

from gpunode.sim.profile import dump_profile
from helpers.hosts import profile
from lab import driver
from lab.lab import Lab
from lab.node import CONFIG, PROFILE, Node
from lab.support import PROJECT, run, wait_for

FAILURES = PROJECT / "build/lab-failures.txt"


def pytest_runtest_logreport(report):
    """Record a failed test and its error, which `make lab` prints after Molecule's long output."""
    if not report.failed:
        return
    lines = report.longreprtext.splitlines()
    error = [line[:200] for line in lines if line.startswith("E ")][:3]
    with FAILURES.open("a") as file:
        print(f"FAILED {report.nodeid.rpartition('/')[2]}", *error, lines[-1], sep="\n", file=file)


@pytest.fixture
def node():
    node = Node()
    yield node
    node.delete_pods()


@pytest.fixture(scope="module")
def real_driver():
    """The node, with Debian's NVIDIA files and a simulation of their version."""
    node, files = Node(), driver.driver_files()
    original = node.vm.read(CONFIG)
    node.vm.write("/var/tmp/driver.tgz", driver.packed(files))
    node.vm.write("/var/tmp/glibc.tar", driver.glibc_image())
    matching = replace(profile("h100x8"), driver_version=driver.driver_version())
    node.vm.write(PROFILE, dump_profile(matching))
    node.vm.write(CONFIG, f"simulate: {PROFILE}\n")
    node.vm.shell("""
        tar -xzf /var/tmp/driver.tgz -C /
        ctr --namespace k8s.io images import /var/tmp/glibc.tar
        systemctl restart gpunode
        gpunode release --all --reason "a new ledger reads the earlier tests' Xids" || true
    """)
    yield node
    node.vm.write(CONFIG, original)
    node.vm.shell(f"""
        rm -r {" ".join(files)} /usr/lib/nvidia /usr/lib/*/nvidia
        rm /var/tmp/driver.tgz /var/tmp/glibc.tar {PROFILE}
        systemctl restart gpunode
    """)


@pytest.fixture(scope="session")
def playbook(tmp_path_factory):
    """Runs one of the collection's playbooks from outside the checkout."""
    place = tmp_path_factory.mktemp("collection")
    environment = {key: value for key, value in os.environ.items() if "ANSIBLE" not in key}
    environment |= {"ANSIBLE_COLLECTIONS_PATH": str(place), "ANSIBLE_PIPELINING": "true"}
    environment["ANSIBLE_CALLBACK_RESULT_FORMAT"] = "yaml"
    run("ansible-galaxy", "collection", "build", PROJECT, cwd=place, env=environment)
    run(
        "ansible-galaxy",
        "collection",
        "install",
        "--offline",
        *place.glob("*.tar.gz"),
        env=environment,
    )

    def play(name, *options, until=None, **variables):
        """With `until`, the run is killed as soon as that holds."""
        command = ["ansible-playbook", "--inventory", Lab.inventory, f"gpunode.gpunode.{name}"]
        command += ["--extra-vars", json.dumps(variables), *options]
        if until:
            return _killed(command, until, cwd=place, env=environment)
        return run(*command, cwd=place, env=environment, timeout=1100, check=False)

    return play


def _killed(command, until, **options):
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, **options
    ) as play:
        try:
            wait_for("the moment to kill", lambda: play.poll() is not None or until(), 1100, 2)
            assert play.poll() is None, "the run ended first"
        finally:
            play.kill()


@pytest.fixture
def site(playbook):
    return functools.partial(playbook, "site")
