"""The script with which a rollout asks the agent how things stand, against stand-in programs."""

import json
import os

import pytest
import yaml

from lab.support import PROJECT, run

jinja2 = pytest.importorskip("jinja2", reason="it comes with Ansible")


def ask(directory, main_pid, answers_at):
    """Runs the script. Its clock moves by 25 s for each question that the agent leaves open."""
    tasks = yaml.safe_load((PROJECT / "roles/gpunode_fleet/tasks/claim.yml").read_text())
    [shell] = (task["ansible.builtin.shell"] for task in tasks if "ansible.builtin.shell" in task)
    script = jinja2.Template(shell["cmd"]).render(
        ansible_check_mode=True,
        __gpunode_fleet_job="upgrade",
        __gpunode_fleet_report={"is_resumed": False},
    )
    (directory / "time").write_text("0")
    programs = {
        "gpunode": f'[ $(cat time) -ge {answers_at} ] && echo \'{{"state": "fault"}}\'; exit 2',
        "systemctl": f"echo MainPID={main_pid}",
        "date": "cat time",
        "sleep": "echo $(($(cat time) + 25)) >next; mv next time",
    }
    for name, body in programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}"}
    return run("sh", "-c", script, cwd=directory, env=environment, check=False)


@pytest.mark.parametrize(
    ("main_pid", "answers_at", "status"),
    [(7, 0, {"state": "fault"}), (7, 50, {"state": "fault"}), (0, 999, None)],
    ids=["answers", "busy", "stopped"],
)
def test_only_an_agent_without_a_process_counts_as_absent(tmp_path, main_pid, answers_at, status):
    assert json.loads(ask(tmp_path, main_pid, answers_at).stdout) == [status, None]


def test_an_agent_that_never_answers_fails_the_node(tmp_path):
    done = ask(tmp_path, 7, 999)
    assert (done.returncode, done.stdout, "is running, but" in done.stderr) == (1, "", True)
