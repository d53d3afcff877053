"""Runs every `sh` block of docs/getting-started.md, in order, as a reader would.

The lab has no internet and no GPU, so three things differ from the page: the inventory's host,
the simulator setting that the page itself suggests, and the pod's image.
"""

import json
import os
import re

import pytest
import yaml
from markdown_it import MarkdownIt

from lab.image import POD_IMAGE
from lab.lab import NODE, Lab
from lab.node import eventually
from lab.snapshots import BARE
from lab.support import PROJECT, run

PAGE = PROJECT / "docs/getting-started.md"
ON_THE_HOST = "# On the GPU host:"
# The lab's image has only busybox, so its `sleep` has another path.
IMAGE_SUBSTITUTIONS = {
    "image: ubuntu:24.04": f"image: {POD_IMAGE}",
    "command: [sleep,": "command: [/bin/busybox, sleep,",
}


def code_blocks(language):
    tokens = MarkdownIt().parse(PAGE.read_text())
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def lab_host():
    """Returns the lab's inventory variables for the VM: how to log in, and how to run kubectl."""
    variables = json.loads(Lab.inventory.read_text())["gpu_nodes"]["hosts"][NODE]
    del variables["gpunode_agent_config"]  # The page must supply the simulator setting.
    return variables


def lab_inventory():
    """Returns the page's inventory, with the VM as its host and the page's simulator setting."""
    groups = [yaml.safe_load(block)["gpu_nodes"] for block in code_blocks("yaml")]
    [with_hosts] = [group for group in groups if "hosts" in group]
    [simulation] = [group for group in groups if "gpunode_agent_config" in group["vars"]]
    variables = with_hosts["vars"] | simulation["vars"]
    return {"gpu_nodes": {"hosts": {NODE: lab_host()}, "vars": variables}}


def lab_commands(inventory_file):
    """Returns the page's shell blocks, with the lab's inventory and image."""
    blocks = code_blocks("sh")
    substitutions = {"INVENTORY=inventory.yml": f"INVENTORY={inventory_file}"} | IMAGE_SUBSTITUTIONS
    for old, new in substitutions.items():
        assert any(old in block for block in blocks), f"the page does not have {old!r}"
        blocks = [block.replace(old, new) for block in blocks]
    return blocks


def readers_environment():
    """Returns an environment whose kubectl uses the lab, without Molecule's or make's settings."""
    inherited = re.compile(r"_?ANSIBLE|MOLECULE|MAKE|MFLAGS$|PLAYBOOK$|ARGS$|PYTHONPATH$")
    environment = {key: value for key, value in os.environ.items() if not inherited.match(key)}
    host = lab_host()
    kubectl_directory = host["gpunode_common_kubectl"].rpartition("/")[0]
    return environment | {
        "KUBECONFIG": host["gpunode_common_kubeconfig"],
        "PATH": f"{kubectl_directory}:{environment['PATH']}",
    }


@pytest.mark.starts_from(BARE)
def test_the_getting_started_page_leads_to_a_running_gpu_pod(node, tmp_path):
    inventory_file = tmp_path / "inventory.yml"
    inventory_file.write_text(yaml.safe_dump(lab_inventory()))

    def follow(block):
        """Runs the block where the page says to, and returns its output. It must succeed."""
        if block.startswith(ON_THE_HOST):
            return node.vm.output(block)
        return run("sh", "-ec", block, cwd=PROJECT, env=readers_environment(), timeout=900).stdout

    install, status, list_nodes, start_pod, show_pod, delete_pod = lab_commands(inventory_file)

    assert re.search(rf"^{NODE} +: ok=\d+ .* failed=0", follow(install), re.MULTILINE)
    assert "8 of 8 healthy" in follow(status)
    assert [NODE, "8"] in [line.split() for line in follow(list_nodes).splitlines()]

    follow(start_pod)
    assert len(node.gpu_ids_in("gpu-example")) == 1
    eventually("the agent to show the pod", lambda: "gpu-example" in follow(show_pod))

    follow(delete_pod)
    assert node.cluster.get("namespaces/default/pods")["items"] == []
