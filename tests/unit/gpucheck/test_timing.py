"""How gpu-check evaluates the times that it measures."""

from gpunode.gpucheck.run import evaluate_polls, evaluate_start
from gpunode.vendors.nvidia.crosscheck.results import CheckState


def test_a_slow_start_or_poll_is_a_warning():
    assert [evaluate_start("", seconds).state for seconds in (59, 61)] == [
        CheckState.OK,
        CheckState.WARNING,
    ]
    assert evaluate_polls("", [0.1, 0.1, 6], gpus=1).state is CheckState.WARNING
