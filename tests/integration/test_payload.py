"""gpunode.pyz, built as `make deb` builds it and run by a Python that has no library."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from helpers.processes import children
from helpers.tools import need
from lab.support import PROJECT, run, wait_for

pytestmark = pytest.mark.tooling


@pytest.fixture(scope="module")
def payload(tmp_path_factory):
    need("dpkg-buildpackage", "dh_python3")
    checkout = tmp_path_factory.mktemp("checkout")
    for name in ("agent", "packaging", "requirements"):
        shutil.copytree(PROJECT / name, checkout / name)
    run(checkout / "packaging/build-deb.sh", sys.executable, timeout=170)
    return [sys.executable, "-IS", checkout / "dist/gpunode.pyz"]


def request(payload, scratch, *arguments, **files):
    encoded = {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}
    text = json.dumps({"arguments": arguments, "files": encoded}, default=str)
    done = run(
        *payload, "--request", base64.b64encode(text.encode()).decode(), env={"TMPDIR": scratch}
    )
    [line] = done.stdout.splitlines()
    return json.loads(line)


def test_it_examines_a_host_and_leaves_nothing(payload, root, tmp_path):
    arguments = ["--root", root, "doctor", "--timeout", 100, "--config", "config", "--json"]

    reply = request(payload, tmp_path, *arguments, config="simulate: t4")

    assert reply["report"]["links"][2]["facts"] == ["NVML lists 1 GPU: Tesla T4"]
    assert "doctor.failed" not in [finding["id"] for finding in reply["report"]["findings"]]
    assert [*tmp_path.iterdir(), *root.iterdir()] == []


def test_an_error_comes_back_as_text_and_no_shell_sees_an_argument(payload, root, tmp_path):
    reply = request(payload, tmp_path, "--root", root, "kernel", "configure", "--module", "$(id) '")

    assert reply["report"] is None
    assert "$(id) '" in reply["error"]


def test_the_roles_bring_it_along_and_show_its_error_but_not_its_bytes(payload, root, tmp_path):
    task = {
        "import_role": {"name": "gpunode_common", "tasks_from": "command"},
        "vars": {
            "gpunode_common_payload": str(payload[-1]),
            "__gpunode_common_title": "Ask",
            "__gpunode_common_arguments": [
                *("--root", str(root), "kernel", "configure", "--module", "$HOME '")
            ],
        },
    }
    play = {"hosts": "localhost", "gather_facts": False, "tasks": [task]}
    (tmp_path / "play.yml").write_text(json.dumps([play]))
    settings = {"ANSIBLE_CONFIG": str(PROJECT / "ansible.cfg"), "ANSIBLE_INJECT_INVOCATION": "true"}

    done = run(
        "ansible-playbook", "-vvv", tmp_path / "play.yml", env=os.environ | settings, check=False
    )

    assert done.returncode == 2
    assert "$HOME '" in done.stdout.partition("FAILED!")[2]
    assert base64.b64encode(payload[-1].read_bytes()[:57]).decode() not in done.stdout


def test_it_is_also_the_command_itself(payload, root):
    done = run(*payload, "--root", root, "doctor", check=False)

    assert done.returncode == 2
    assert "agent.absent" in done.stdout


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["^C", "kill"]
)
def test_a_signal_ends_the_command_and_leaves_nothing(payload, tmp_path, send, number):
    command = [*payload, "gpu-check", "--profile", "t4"]
    options = {"cwd": tmp_path, "env": {"TMPDIR": tmp_path}, "start_new_session": True}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            [check] = wait_for("the command", lambda: children(process.pid), timeout=60)
            wait_for("its worker", lambda: children(check), timeout=60)
            send(process.pid, number)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()

    assert (process.returncode, "Traceback" in said) == (130, False), said
    assert not Path(f"/proc/{check}").exists()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("shadow:\ttrue\t# Tabs.\r\n", True),
        ('\ufeff{\n\t"shadow": true\n}\n', True),
        ("shadow: true\nnode:\n\tname: a\n", False),
        ("shadow: true\nnode:\n\xa0name: a\n", False),
    ],
)
def test_it_judges_a_config_as_the_installed_agent_does(payload, root, tmp_path, text, is_valid):
    (file := tmp_path / "config.yaml").write_text(text)
    arguments = ["--root", str(root), "config", "check", "--json", str(file)]

    report = request(payload, tmp_path, *arguments)["report"]

    assert report["valid"] is is_valid
    assert report == json.loads(CliRunner().invoke(gpunode, arguments).stdout)
