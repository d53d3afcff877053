"""A process whose main thread has ended, as in a killed job with a thread stuck in the driver."""

import os
import signal
import subprocess

import pytest

from gpunode.host.processes import Process
from gpunode.util.root import Root
from helpers.processes import WITHOUT_MAIN_THREAD, is_zombie
from lab.support import start_time, wait_for


@pytest.fixture
def job(tmp_path):
    with (
        (tmp_path / "nvidia0").open("w") as device,
        subprocess.Popen(WITHOUT_MAIN_THREAD, stdin=subprocess.DEVNULL, stdout=device) as process,
    ):
        try:
            wait_for("the main thread to end", lambda: is_zombie(process.pid))
            yield Process(Root(), process.pid)
        finally:
            process.kill()


def test_a_process_without_its_main_thread_still_has_files_and_arguments(job, tmp_path):
    assert job.open_files()["1"] == str(tmp_path / "nvidia0")
    assert job.arguments == WITHOUT_MAIN_THREAD


def test_a_process_has_ended_only_with_its_last_thread(job):
    assert not job.has_ended
    assert start_time(job.pid) is not None

    os.kill(job.pid, signal.SIGKILL)
    wait_for("the last thread to end", lambda: job.has_ended)

    assert is_zombie(job.pid)
    assert (job.open_files(), start_time(job.pid)) == ({}, None)
