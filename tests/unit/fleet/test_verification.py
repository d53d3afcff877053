"""What a node must show to count as working, on its own and after a job."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpunode.fleet import verification
from gpunode.fleet.rollout import Postcondition, expectation_after, lasting_state
from gpunode.fleet.verification import Expectation, scrape_metrics, wait_until_met
from gpunode.util.errors import GpunodeError


def gpu(name, *withdrawals, slices=()):
    verdicts = [{"id": f"fault.{kind}", "withdrawal": kind} for kind in withdrawals]
    partitions = [{"id": partition} for partition in slices]
    return {"id": name, "healthy": not withdrawals, "verdicts": verdicts, "slices": partitions}


def resource(name="gpu", healthy=2, **more):
    usual = {"total": 2, "leaving": 0, "kubelet_connected": True, "node_allocatable": healthy}
    return {"name": name, "healthy": healthy, **usual, **more}


def status(*resources, **more):
    usual = {"gpus": [gpu("a"), gpu("b")], "node": {"enabled": True}, "problems": []}
    return {"resources": list(resources), **usual, **more}


@pytest.mark.parametrize(
    ("expectation", "seen", "is_met"),
    [
        (Expectation(2), status(resource()), True),
        (Expectation(3), status(resource(healthy=8)), False),
        (Expectation(), status(resource(), resource("mig", 0)), False),
        (Expectation(may_be_empty=["mig"]), status(resource(), resource("mig", 0)), True),
        (Expectation(), status(resource(), resource("old", 0, leaving=1)), True),
        (Expectation(), status(resource(node_allocatable=1)), False),
        (Expectation(), status(resource(node_allocatable=None), node={"enabled": False}), True),
        (Expectation(), status(resource(kubelet_connected=False), shadow=True), False),
        (Expectation(allow_shadow=True), status(resource(kubelet_connected=False)), False),
        (Expectation(allow_shadow=True), status(resource(node_allocatable=0), shadow=True), True),
        (Expectation(check_cluster=False), status(resource(kubelet_connected=False)), True),
    ],
)
def test_which_statuses_meet_an_expectation(expectation, seen, is_met):
    assert expectation.is_met_by(seen) is is_met


def test_the_wait_outlasts_a_restart_of_the_agent_and_ends_with_its_problems(monkeypatch):
    monkeypatch.setattr(verification, "MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr(verification, "POLL_INTERVAL", 0)
    late = status(resource(node_allocatable=None), problems=[{"seen": "It waits", "fix": "Start"}])
    answers = [None, late, status(resource())]

    def ask():
        if (answer := answers.pop(0)) is None:
            raise GpunodeError("no answer")
        return answer

    assert wait_until_met(Expectation(), ask, 60) == status(resource())
    with pytest.raises(GpunodeError, match=r"2 healthy here, 0 allocatable.*\nIt waits\. Start"):
        wait_until_met(Expectation(), lambda: late, 0)


def test_a_job_need_not_fix_old_faults_but_a_reboot_must_fix_all_but_a_quarantine():
    gpus = [gpu("a"), gpu("b", "until-proof"), gpu("c", "until-release")]
    before = status(resource(), resource("mig", 0), gpus=gpus)

    assert expectation_after(Postcondition.NO_GPU_LOST, before, 8) == Expectation(1, ["mig"])
    assert expectation_after(Postcondition.NOTHING_LOST, before, 8) == Expectation(1, ["mig"], True)
    assert expectation_after(Postcondition.ALL_GPUS_BACK, before, 8) == Expectation(2)
    assert expectation_after(Postcondition.NO_GPU_LOST, {}, 8) == Expectation(8, [])


def test_an_upgrade_must_keep_resources_ids_and_only_the_lasting_faults():
    gpus = [gpu("a", "while-seen", slices=["MIG-1"]), gpu("b", "until-proof")]

    kept = list(lasting_state(status(resource(), gpus=gpus)))

    assert kept == ["2 of gpu", "a", "MIG-1", "b", "fault.until-proof on b"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.code)
        self.end_headers()


def test_the_metrics_port_must_answer_unless_it_is_off_or_uses_tls():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        metrics = {"address": f":{server.server_port}"}
        for code in (200, 403):
            server.code = code
            scrape_metrics({"metrics": metrics})
        server.code = 500
        with pytest.raises(GpunodeError, match="it answered 500"):
            scrape_metrics({"metrics": metrics})
        server.shutdown()

    with pytest.raises(GpunodeError, match="cannot be scraped"):
        scrape_metrics({"metrics": metrics})
    scrape_metrics({"metrics": metrics | {"tls": True}})
    scrape_metrics({"metrics": {"address": None}})
