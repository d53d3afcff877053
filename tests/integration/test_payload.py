"""gpunode.pyz, built as `make deb` builds it and run by a Python that has no library."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from helpers.processes import children
from lab.support import run, wait_for


@pytest.fixture
def payload(dist):
    return [sys.executable, "-IS", dist / "gpunode.pyz"]


def run_in(scratch, payload, *arguments):
    return run(*payload, *arguments, env={"TMPDIR": scratch}, check=False)


def test_it_checks_a_host_and_leaves_nothing(payload, root, tmp_path):
    (config := tmp_path / "config").write_text("simulate: t4")
    arguments = ["--root", root, "doctor", "--timeout", "100", "--config", config, "--json"]

    report = json.loads(run_in(tmp_path, payload, *arguments).stdout)

    assert report["links"][2]["facts"] == ["NVML lists 1 GPU: Tesla T4"]
    assert "doctor.failed" not in [finding["id"] for finding in report["findings"]]
    assert [*tmp_path.iterdir(), *root.iterdir()] == [config]


def test_an_error_comes_back_as_text_and_no_shell_sees_an_argument(payload, root, tmp_path):
    done = run_in(tmp_path, payload, "--root", root, "kernel", "configure", "--module", "$(id) '")

    assert (done.returncode, done.stdout) == (64, "")
    assert "$(id) '" in done.stderr


def test_the_rollout_can_be_imported_from_it_without_any_of_its_libraries(payload):
    """gpunode_rollout does this inside Ansible, whose own libraries must not be replaced."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); import gpunode.fleet.rollout; "
    script += "print(*{name.split('.')[0] for name in sys.modules} - sys.stdlib_module_names)"

    imported = run(sys.executable, "-IS", "-c", script, payload[-1]).stdout.split()

    assert sorted(imported) == ["__main__", "gpunode"]


def test_it_returns_the_commands_exit_code(payload, root):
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
def test_it_checks_a_config_as_the_installed_agent_does(payload, root, tmp_path, text, is_valid):
    (file := tmp_path / "config.yaml").write_text(text)
    arguments = ["--root", str(root), "config", "check", "--json", str(file)]

    report = json.loads(run_in(tmp_path, payload, *arguments).stdout)

    assert report["valid"] is is_valid
    assert report == json.loads(CliRunner().invoke(gpunode, arguments).stdout)
