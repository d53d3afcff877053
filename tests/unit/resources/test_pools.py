"""Which GPU is advertised under which resource name."""

from dataclasses import replace

import pytest

from gpunode.model import Gpu, Problem, Severity
from helpers.hosts import indexes_by_resource, install_host, plan_with, profile, with_gpu

T4 = {"products": ["*T4"]}


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ([], {"gpu": "0 1 2 3"}),
        (
            [{"resource": "v100", "products": ["*V100*"]}, {"resource": "nvidia.com/t4", **T4}],
            {"v100": "0 2", "t4": "1 3"},
        ),
        ([{**T4, "replicas": 4}], {"gpu": "0 1x4 2 3x4"}),
        ([{"gpus": ["0", "AF:00.0"], "exclude": True}], {"gpu": "1 2"}),
        ([{"gpus": ["00000000:5e:00.0"], "resource": "a.org/x"}], {"gpu": "0 2 3", "a.org/x": "1"}),
        (
            [{**T4, "gpus": ["1"], "resource": "a"}, {**T4, "resource": "b"}],
            {"gpu": "0 2", "a": "1", "b": "3"},
        ),
        (
            [{"count": 1, "resource": "a"}, {"count": 2, "resource": "b"}],
            {"a": "0", "b": "1 2", "gpu": "3"},
        ),
    ],
)
def test_the_first_pool_to_select_a_gpu_has_it(root, pools, expected):
    devices, problems = plan_with(install_host(root, "mixed")[1], pools=pools)
    assert (indexes_by_resource(devices), problems) == (expected, [])


@pytest.mark.parametrize(
    ("pool", "severity", "words"),
    [
        ({"gpus": ["0", "GPU-nosuch"]}, "warning", "'GPU-nosuch' matches nothing"),
        ({"products": ["T4"]}, "note", "'T4' matches nothing"),
        ({"products": ["Tesla T?", "*V100*"]}, "note", "'Tesla T?' matches nothing"),
        ({"instead_of": "mig-1g.5gb"}, "note", "it selects nothing"),
        ({"gpus": ["1"]}, "warning", "earlier pools have taken all"),
        ({"count": 3}, "note", "only 2 of the 3"),
    ],
)
def test_a_selector_that_matches_nothing_is_reported(root, pool, severity, words):
    _, [problem] = plan_with(install_host(root, "mixed")[1], pools=[T4, pool])
    assert (problem.id, problem.severity) == ("pool.unmatched", severity)
    assert problem.seen.startswith("pools[1]")
    assert words in problem.seen


MIXED = {
    "mig-3g.20gb": "0:0 1:0 1:1",
    "mig-2g.10gb": "0:1",
    "mig-1g.5gb": "0:2",
    "mig-1g.5gb.me": "0:3",
    "gpu": "2",
}


@pytest.mark.parametrize(
    ("host", "strategy", "expected", "problems"),
    [
        ("a100-mig", "mixed", MIXED, set()),
        ("a100-mig", "none", {"gpu": "0 1 2"}, {"mig.offered_whole"}),
        ("a100-mig", "single", {}, {"mig.unlike"}),
        ("a100-halves", "single", {"gpu": "0:0 0:1 1:0 1:1"}, set()),
        ("mixed", "single", {"gpu": "0 1 2 3"}, set()),
    ],
)
def test_each_mig_strategy(root, host, strategy, expected, problems):
    devices, found = plan_with(install_host(root, host)[1], mig_strategy=strategy)
    assert indexes_by_resource(device for device in devices if not device.fault) == expected
    assert {problem.id for problem in found} == problems


@pytest.mark.parametrize(("strategy", "expected"), [("none", "0"), ("single", "0:0 0:1")])
def test_a_mig_gpu_without_partitions_takes_no_pods_and_affects_no_other_gpu(
    root, strategy, expected
):
    host = with_gpu(profile("a100-halves"), 1, structure={"mig_devices": ()})
    devices, problems = plan_with(install_host(root, host)[1], mig_strategy=strategy)
    assert indexes_by_resource(device for device in devices if not device.fault) == {
        "gpu": expected
    }
    assert "mig.empty" in [problem.id for problem in problems]


def test_partitions_are_selected_by_profile_by_index_or_through_their_gpu(root):
    pools = [
        {"gpus": ["1"], "exclude": True},
        {"slices": ["1g.*"], "resource": "small", "replicas": 2},
        {"gpus": ["0:1"], "resource": "medium"},
        {"whole": True, "resource": "whole"},
    ]
    devices, problems = plan_with(
        install_host(root, "a100-mig")[1], mig_strategy="single", pools=pools
    )
    assert indexes_by_resource(devices) == {
        "gpu": "0:0",
        "medium": "0:1",
        "small": "0:2x2 0:3x2",
        "whole": "2",
    }
    assert problems == []


def test_a_gpu_that_was_never_read_does_not_break_the_single_strategy(root):
    inventory = install_host(root, "a100-halves")[1]
    dead = Gpu("GPU-dead", 2, fault=Problem("gpu.unreadable", Severity.FAULT, "", ""))
    devices, problems = plan_with(
        replace(inventory, gpus=(*inventory.gpus, dead)), mig_strategy="single"
    )
    assert (sum(bool(device.config and not device.fault) for device in devices), problems) == (
        4,
        [],
    )
