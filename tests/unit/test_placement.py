from hypothesis import given
from hypothesis import strategies as st

from gpunode.model import Gpu, Problem, Severity
from gpunode.plugin.placement import prefer

TWO_SOCKETS = [Gpu(name, index, numa_node=index // 4) for index, name in enumerate("abcdEFGH")]


def choose(available, size, required=""):
    return "".join(prefer(TWO_SOCKETS, list(available), list(required), size))


def test_a_request_that_fits_one_numa_node_stays_on_it():
    assert choose("dEFG", 2) == "EF"


def test_the_tightest_fit_leaves_the_larger_group_whole():
    assert choose("abcdGH", 2) == "GH"


def test_required_gpus_draw_their_neighbours():
    assert choose("abEFGH", 2, required="H") == "HE"


def test_a_large_request_takes_a_whole_node_first():
    assert choose("abEFGH", 5) == "EFGHa"


def test_unknown_and_unhealthy_gpus_are_never_preferred():
    gpus = [Gpu("sick", 0, fault=Problem("x", Severity.FAULT, "", "")), Gpu("well", 1)]
    assert prefer(gpus, ["stranger", "sick", "well"], [], 3) == ["well"]


@given(st.lists(st.sampled_from([None, 0, 1, 2]), min_size=1, max_size=16), st.data())
def test_a_possible_request_is_met_on_one_numa_node_if_any_has_room(numa_nodes, data):
    gpus = [Gpu(str(index), index, numa_node=node) for index, node in enumerate(numa_nodes)]
    free = data.draw(st.lists(st.sampled_from(gpus), min_size=1, unique_by=lambda gpu: gpu.id))
    size = data.draw(st.integers(1, len(free)))
    required = [gpu.id for gpu in free[: data.draw(st.integers(0, size))]]

    chosen = prefer(gpus, [gpu.id for gpu in free], required, size)

    assert len(set(chosen)) == len(chosen) == size
    assert set(required) <= set(chosen) <= {gpu.id for gpu in free}
    for node in set(numa_nodes):
        local = {gpu.id for gpu in free if gpu.numa_node == node}
        if len(local) >= size and set(required) <= local:
            assert len({numa_nodes[int(each)] for each in chosen}) == 1
