"""Which of the free devices GetPreferredAllocation chooses."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.model import Problem, Severity
from gpunode.resources.placement.affinity import affinities
from gpunode.resources.placement.grouping import best_group
from gpunode.resources.placement.preference import prefer
from helpers.hosts import install_host, resource


@pytest.fixture
def choose(root):
    def choose(host, free, size, required=()):
        advertised = resource(install_host(root, host)[1])
        ids = [device.id for device in advertised.devices]
        chosen = prefer(advertised, [ids[n] for n in free], [ids[n] for n in required], size)
        return sorted(map(ids.index, chosen))

    return choose


@pytest.mark.parametrize(
    ("host", "free", "size", "required", "expected"),
    [
        ("h100x8", [3, 4, 5, 6], 2, [], [4, 5]),
        ("h100x8", [0, 1, 2, 3, 6, 7], 2, [], [6, 7]),
        ("h100x8", [0, 1, 2, 3, 7], 1, [], [7]),
        ("h100x8", [0, 1, 4, 5, 6, 7], 2, [7], [4, 7]),
        ("h100x8", [0, 1, 4, 5, 6, 7], 5, [], [0, 4, 5, 6, 7]),
        ("bridged", [0, 1, 2, 3], 2, [], [0, 2]),
        ("bridged", [0, 1, 2], 1, [], [1]),
        ("bridged", [0, 1, 2, 3], 2, [3], [1, 3]),
        ("l40sx16", range(1, 16), 4, [], [4, 5, 6, 7]),
        ("l40sx16", range(1, 16), 8, [], list(range(8, 16))),
        ("l40sx16", range(1, 16), 3, [], [1, 2, 3]),
        ("l40sx16", range(3, 16), 1, [], [3]),
        ("l40sx16", range(2, 16), 2, [], [2, 3]),
        ("l40sx16", range(16), 4, [9], [8, 9, 10, 11]),
    ],
)
def test_close_gpus_are_chosen_and_large_sets_kept_whole(
    choose, host, free, size, required, expected
):
    assert choose(host, free, size, required) == expected


def test_pairs_get_the_scores_of_nvidias_plugin(root):
    inventory = install_host(root, "l40sx16")[1]
    paths = [
        ("0:1.0", "1:0.0", "2:0.0"),
        ("0:1.0", "1:0.0", "2:1.0"),
        ("0:1.0", "1:0.0", "2:2.0", "3:0.0", "4:0.0"),
        ("0:2.0",),
        ("9:1.0",),
    ]
    devices = [replace(d, bridges=p) for d, p in zip(inventory.pci_devices, paths, strict=False)]
    scores = affinities(inventory.gpus, devices)[0]
    assert [*scores[1:5], scores[15]] == [50, 40, 30, 20, 10]

    bridged = install_host(root, "bridged")[1]
    assert affinities(bridged.gpus, bridged.pci_devices)[0] == (0, 20, 420, 20)


def test_unknown_unhealthy_and_leaving_gpus_are_never_preferred(root):
    advertised = resource(install_host(root, "bridged")[1])
    unhealthy, leaving, healthy, _ = advertised.devices
    devices = (
        replace(unhealthy, fault=Problem("x", Severity.FAULT, "", "")),
        replace(leaving, leaving_ids=(leaving.id,)),
        healthy,
    )
    assert prefer(
        replace(advertised, devices=devices),
        ["stranger", unhealthy.id, leaving.id, healthy.id],
        [],
        3,
    ) == [healthy.id]


def divisions(free, size):
    """Yields every division into groups of this size, of which one may be short."""
    if len(free) <= size:
        yield [free]
        return
    for group in combinations(free, size):
        rest = tuple(gpu for gpu in free if gpu not in group)
        yield from (
            [group, *others]
            for others in divisions(rest, size)
            if len(others[0]) < size or others[0] > group
        )


@st.composite
def requests(draw, most):
    count = draw(st.integers(2, most))
    scores = [[0] * count for _ in range(count)]
    for first, second in combinations(range(count), 2):
        score = draw(st.sampled_from([10, 20, 30, 40, 50])) + 100 * draw(
            st.sampled_from([0, 0, 1, 2, 12])
        )
        scores[first][second] = scores[second][first] = score
    size = draw(st.integers(1, count - 1))
    required = draw(st.lists(st.integers(0, count - 1), unique=True, max_size=size - 1))
    return scores, required, size


@settings(max_examples=300)
@given(requests(most=8))
def test_on_eight_gpus_no_exhaustive_search_does_better(request):
    scores, required, size = request

    def score(group):
        return sum(scores[first][second] for first, second in combinations(group, 2))

    ranks = {}
    for division in divisions(tuple(range(len(scores))), size):
        for group in division:
            if len(group) == size and set(required) <= set(group):
                rank = sum(map(score, division)), score(group)
                ranks[group] = max(rank, ranks.get(group, rank))

    assert ranks[best_group(scores, required, size)] == max(ranks.values())


@given(requests(most=16))
def test_any_request_gets_its_size_and_what_it_must_include(request):
    scores, required, size = request
    group = best_group(scores, required, size)
    assert len(set(group)) == size
    assert set(required) <= set(group)


@pytest.mark.parametrize(
    ("placement", "expected"), [("spread", {1: 2, 2: 2, 3: 1}), ("pack", {0: 2, 3: 3})]
)
def test_replicas_are_spread_or_packed(root, placement, expected):
    advertised = resource(
        install_host(root, "bridged")[1], pools=[{"replicas": 4, "placement": placement}]
    )
    ids = [device_id for device in advertised.devices for device_id in device.device_ids]
    chosen = prefer(advertised, ids[2:15], [], 5)
    assert Counter(ids.index(device_id) // 4 for device_id in set(chosen)) == expected


def test_partitions_come_from_a_partly_used_gpu_first(root):
    advertised = resource(install_host(root, "a100-halves")[1], mig_strategy="single")
    ids = [device.id for device in advertised.devices]
    assert prefer(advertised, ids[:3], [], 1) == [ids[2]]
