import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.hardware.nvidia.labels import label_value, labels
from gpunode.model import Driver, DriverState, Gpu, Inventory
from gpunode.node.labels import OWNED_ANNOTATION, label_patch


def inventory(*products, mib=16384, version="550.163.01"):
    gpus = tuple(
        Gpu(str(n), n, product=name, memory_bytes=mib << 20) for n, name in enumerate(products)
    )
    return Inventory(
        "nvidia", "nvidia.com/gpu", Driver(DriverState.READY, version, "12.4"), gpus=gpus
    )


@pytest.mark.parametrize(
    ("sample", "ours"),
    [
        ("gfd-t4", inventory(*["NVIDIA T4"] * 4)),
        ("gfd-h100", inventory(*["NVIDIA H100 80GB HBM3"] * 8, mib=81920)),
    ],
)
def test_each_label_has_the_value_that_nvidias_labeller_gave(recorded, sample, ours):
    assert len(labels(ours)) == 15
    assert labels(ours).items() <= recorded(sample).items()


def test_the_most_numerous_model_is_the_one_described():
    found = labels(inventory("Tesla T4", "NVIDIA A100", "NVIDIA A100"))
    assert (found["nvidia.com/gpu.product"], found["nvidia.com/gpu.count"]) == ("NVIDIA-A100", "2")


def test_what_is_unknown_is_left_out():
    found = labels(inventory(None, mib=0, version="535.86"))
    assert found["nvidia.com/gpu.count"] == "1"
    assert found["nvidia.com/cuda.driver.minor"] == "86"
    assert not {key for key in found if key.endswith(("product", "memory", "rev", "revision"))}


def test_punctuation_is_dropped_as_upstream_drops_it():
    assert label_value("NVIDIA  RTX (A6000) / Ada.") == "NVIDIA-RTX-A6000-Ada"


@given(st.text() | st.text("a-_. ", min_size=60))
def test_any_text_becomes_a_valid_value(text):
    assert re.fullmatch(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?", label_value(text))


def metadata(current, owned):
    return {"labels": current, "annotations": {OWNED_ANNOTATION: owned}}


def test_there_is_no_patch_at_rest():
    assert label_patch(metadata({"a": "1", "theirs": "x"}, "a"), {"a": "1"}, True) is None


def test_a_label_that_was_already_right_does_not_become_ours():
    patch = label_patch({"labels": {"nfd": "true"}}, {"nfd": "true", "a": "1"}, True)
    assert patch == {"metadata": metadata({"a": "1"}, "a")}


def test_only_our_own_labels_are_removed():
    patch = label_patch(metadata({"old": "1", "theirs": "x"}, "old"), {}, True)
    assert patch == {"metadata": metadata({"old": None}, None)}


def test_nothing_is_removed_on_an_inconclusive_snapshot():
    patch = label_patch(metadata({"old": "1"}, "old"), {"new": "2"}, False)
    assert patch == {"metadata": metadata({"new": "2"}, "new,old")}
