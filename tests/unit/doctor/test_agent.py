"""How the doctor passes on the running agent's problems."""

import pytest

from gpunode.doctor.agent import further_problems


@pytest.mark.parametrize(
    ("problem_id", "stage"),
    [
        # site.yml refuses a host with a fault in the driver's stages, and may be run to fix these.
        ("mig.unlike", "agent"),
        ("thermal.slowdown", "agent"),
        ("power.slowdown", "agent"),
        ("xid.79", "library"),
        ("gpu.unbound", "library"),
        ("gpu.no_compute", "library"),
        ("sxid.10003", "fabric"),
        ("kubelet.rival_plugin", "kubelet"),
    ],
)
def test_a_problem_is_shown_at_the_stage_of_its_prefix(problem_id, stage):
    status = {"problems": [{"id": problem_id, "severity": "fault", "seen": "", "fix": ""}]}

    assert [problem.stage.value for problem in further_problems(status, [])] == [stage]
