"""`gpunode gpu-check` on a real GPU. The comparisons are the command's own."""

import json
import shutil

import pytest

from helpers.agent import COMMAND, ENVIRONMENT
from lab.support import run

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(600)
def test_gpu_check_finds_no_difference(tmp_path):
    if not shutil.which("nvidia-smi") or "GPU" not in run("nvidia-smi", "-L", check=False).stdout:
        pytest.skip("no NVIDIA GPU here")
    output = tmp_path / "check"

    done = run(*COMMAND, "gpu-check", "--output", output, env=ENVIRONMENT, check=False, timeout=590)

    assert done.returncode in (0, 1), done.stdout + done.stderr
    report = json.loads((output / "report.json").read_text())
    assert not report["simulated"]
    assert "driver.no_events" not in [check["name"] for check in report["checks"]]
