"""`gpunode node baseline`, with which a rollout asks the agent for its status before a job."""

import json
from types import SimpleNamespace

import pytest

from gpunode.fleet import baseline
from gpunode.util.errors import GpunodeError

STATUS = {"state": "fault"}
SAVED = "run/gpunode/before-mig.json"


@pytest.fixture
def current_status(monkeypatch):
    """Asks an agent that answers from a given time on. Each retry moves the clock by 25 s."""
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 25)
    monkeypatch.setattr(baseline, "time", clock)

    def current_status(is_running, answers_at):
        def ask():
            if clock.now < answers_at:
                raise GpunodeError("no answer")
            return STATUS

        return baseline.current_status(ask, lambda: is_running)

    return current_status


def run_baseline(agent, *options):
    done = agent.cli("node", "baseline", "--job=mig", "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def healthy(status):
    return sum(gpu["healthy"] for gpu in status["gpus"])


@pytest.mark.parametrize(
    ("is_running", "answers_at", "status"),
    [(True, 0, STATUS), (True, 50, STATUS), (False, 999, {})],
    ids=["answers", "busy", "stopped"],
)
def test_only_an_agent_without_a_process_counts_as_absent(
    current_status, is_running, answers_at, status
):
    assert current_status(is_running, answers_at) == status


def test_an_agent_that_never_answers_fails_the_node(current_status):
    with pytest.raises(GpunodeError, match="is running, but does not answer"):
        current_status(True, 999)


def test_a_host_without_an_agent_has_no_baseline_and_is_left_untouched(agent):
    assert run_baseline(agent) == {"status": {}, "baseline": {}}
    assert list(agent.root.iterdir()) == []


def test_a_resumed_run_gets_the_baseline_of_the_first_run(agent):
    agent.start()
    agent.wait_for("eight healthy GPUs", lambda status: healthy(status) == 8)
    run_baseline(agent, "--dry-run")
    assert not (agent.root / SAVED).exists()
    run_baseline(agent)
    agent.ask("quarantine", gpus=["3"], reason="lost during the job")
    agent.wait_for("the quarantine", lambda status: healthy(status) == 7)

    resumed = run_baseline(agent, "--resumed")

    assert (healthy(resumed["status"]), healthy(resumed["baseline"])) == (7, 8)

    (agent.root / SAVED).write_text("[")
    refused = agent.cli("node", "baseline", "--job=mig", "--resumed")
    assert "before-mig.json is damaged" in refused.stderr

    (agent.root / SAVED).unlink()
    assert healthy(run_baseline(agent, "--resumed")["baseline"]) == 7
