"""The task gpunode_command, with a stand-in payload that records how it is called."""

import json
import os
import sys

import pytest

from gpunode.util.text import printable
from lab.support import PROJECT, run

pytestmark = [pytest.mark.slow, pytest.mark.tooling]

STAND_IN = """
import json, pathlib, sys
arguments = sys.argv[1:]
with open(LOG, "a") as log:
    print(" ".join(arguments), file=log)
if arguments[0] == "broken":
    sys.exit("gpunode: it broke on " + arguments[1])
is_due = arguments[0] == "due"
print(json.dumps({
    "changed": is_due,
    "files": [{"path": "/etc/example", "diff": "+a new line"}] * is_due,
    "actions": ["restart example.service"] * is_due,
    "notes": ["A note with {{ 6 * 7 }} and \\x1b[2J."] * is_due,
    "received": {path.name: path.read_bytes().hex() for path in pathlib.Path().glob("*.in")},
}))
sys.exit(1)
"""


@pytest.fixture
def play(tmp_path):
    """Runs tasks on this machine. Returns Ansible's output and the payload's command lines."""

    def play(tasks, *options, role="gpunode_common", **environment):
        log, payload = tmp_path / "calls", tmp_path / "payload.py"
        log.write_text("")
        payload.write_text(f"LOG = {str(log)!r}\n{STAND_IN}")
        variables = {
            "ansible_python_interpreter": sys.executable,
            "gpunode_common_payload": str(payload),
            "gpunode_preflight_allow_unsupported": True,
        }
        book = {"hosts": "localhost", "gather_facts": False, "vars": variables, "roles": [role]}
        (tmp_path / "play.yml").write_text(json.dumps([book | {"tasks": tasks}]))
        environment = os.environ | {"ANSIBLE_CONFIG": str(PROJECT / "ansible.cfg")} | environment
        command = ["ansible-playbook", *options, tmp_path / "play.yml"]
        done = run(*command, env=environment, check=False, timeout=170)
        return done.stdout, log.read_text().splitlines()

    return play


def task(command, mode, is_changed):
    return [
        {"gpunode_command": {"command": [command], "mode": mode}, "register": "result"},
        {"assert": {"that": [f"result.changed == {is_changed}", "result.exit_code == 1"]}},
    ]


EVERY_MODE = [
    *task("due", "change", True),
    *task("done", "change", False),
    *task("due", "apply", True),
    *task("due", "read", False),
]


def test_a_change_is_planned_and_announced_and_made_only_if_it_is_due(play):
    output, calls = play(EVERY_MODE)

    assert "failed=0" in output, output
    assert calls == [
        *("due --dry-run --json", "due --json"),
        "done --dry-run --json",
        "due --json",
        "due --json",
    ]
    assert output.count("localhost: About to restart example.service") == 1
    assert output.index("About to change /etc/example") < output.index("changed: [localhost]")
    assert printable("A note with {{ 6 * 7 }} and \x1b[2J.") in output
    assert "+a new line" not in output


def test_check_mode_runs_only_plans_and_reads_and_diff_mode_shows_the_files(play):
    output, calls = play(EVERY_MODE, "--check", "--diff")

    assert "failed=0" in output, output
    assert calls == [f"{name} --dry-run --json" for name in ("due", "done", "due")] + ["due --json"]
    assert output.count("localhost: Would restart example.service") == 2
    assert output.count("+a new line") == 2


def test_a_real_run_shows_the_diff_once_and_before_the_change(play):
    output, _ = play(task("due", "change", True), "--diff")

    assert output.count("+a new line") == 1
    assert output.index("+a new line") < output.index("changed: [localhost]")


def test_no_log_silences_the_announcement(play):
    change = {"gpunode_command": {"command": ["due"], "mode": "change"}, "no_log": True}

    output, calls = play([change], "--diff")

    assert calls == ["due --dry-run --json", "due --json"]
    assert "example" not in output


def test_the_paths_of_kubectl_and_the_kubeconfig_do_not_depend_on_who_uses_them(play, tmp_path):
    paths = {
        ("kubectl", "~/config"): ("kubectl", f"{tmp_path}/home/config"),
        ("~/kubectl", "$HOME/config"): (f"{tmp_path}/home/kubectl", f"{tmp_path}/home/config"),
        ("bin/kubectl", "config"): (f"{tmp_path}/bin/kubectl", f"{tmp_path}/config"),
    }
    checks = [
        {
            "assert": {"that": "gpunode_common_cluster_options == expected"},
            "vars": {
                "gpunode_common_kubectl": given[0],
                "gpunode_common_kubeconfig": given[1],
                "expected": [f"--kubectl={resolved[0]}", f"--kubeconfig={resolved[1]}"],
            },
        }
        for given, resolved in paths.items()
    ]

    output, _ = play(checks, HOME=str(tmp_path / "home"))

    assert "failed=0" in output, output


def test_options_and_files_arrive_as_given_and_no_shell_sees_them(play, tmp_path):
    (tmp_path / "utf-16").write_bytes(b"\xff\xfea\x00")
    options = {"flag": "{{ 'yes' | bool }}", "off": False, "empty": "", "none": None, "zero": 0}
    arguments = {
        "command": ["done", "$(id) '"],
        "options": options | {"many": ["-a", "$HOME"], "version": "{{ '550.90' }}"},
        "files": {"text.in": "{{ {} | to_nice_yaml }}", "data.in": {"a": 1}},
        "controller_files": {"bytes.in": str(tmp_path / "utf-16")},
    }
    received = {"text.in": b"{}\n".hex(), "data.in": b'{"a": 1}'.hex(), "bytes.in": "fffe6100"}
    check = {"assert": {"that": f"result.report.received == {received}"}}

    output, calls = play([{"gpunode_command": arguments, "register": "result"}, check])

    assert "failed=0" in output, output
    assert calls == ["done $(id) ' --flag --zero=0 --many=-a --many=$HOME --version=550.90 --json"]


def test_a_failed_plan_shows_the_commands_error_but_not_the_payload(play):
    broken = {"gpunode_command": {"command": ["broken", "$HOME"], "mode": "change"}}

    output, calls = play([broken], "-vvv", ANSIBLE_INJECT_INVOCATION="true")

    assert "it broke on $HOME" in output.partition("FAILED!")[2]
    assert calls == ["broken $HOME --dry-run --json"]
    assert "TE9HID0g" not in output  # This is how the payload starts in base64.


def test_the_plugins_work_from_the_installed_collection(play, tmp_path):
    settings = {"ANSIBLE_COLLECTIONS_PATH": str(tmp_path), "ANSIBLE_ROLES_PATH": str(tmp_path)}
    options = {"cwd": tmp_path, "env": os.environ | settings}
    run("ansible-galaxy", "collection", "build", PROJECT, **options)
    run("ansible-galaxy", "collection", "install", "--offline", *tmp_path.glob("*.gz"), **options)
    reset = {"import_role": {"name": "gpunode.gpunode.gpunode_kernel", "tasks_from": "reset"}}

    output, calls = play([reset], role="gpunode.gpunode.gpunode_common", **settings)

    assert calls == ["kernel revert --dry-run --json"], output

    inventory, targets = PROJECT / "inventory.example.yml", tmp_path / "targets.json"
    playbook = ["gpunode.gpunode.targets", f"--extra-vars=gpunode_targets_file={targets}"]
    run("ansible-playbook", "--inventory", inventory, *playbook, **options)
    assert json.loads(targets.read_text())[0]["targets"][0].endswith(":9400")
