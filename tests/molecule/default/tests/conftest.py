"""These tests share the VM that site.yml has set up, and run in the order of their files."""

import functools
import json
import os

import pytest

from lab.lab import Lab
from lab.node import Node
from lab.support import PROJECT, run


@pytest.fixture
def node():
    node = Node()
    yield node
    node.delete_pods()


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

    def play(name, *options, **variables):
        command = ["ansible-playbook", "--inventory", Lab.inventory, f"gpunode.gpunode.{name}"]
        command += ["--extra-vars", json.dumps(variables), *options]
        return run(*command, cwd=place, env=environment, timeout=1100, check=False)

    return play


@pytest.fixture
def site(playbook):
    return functools.partial(playbook, "site")
