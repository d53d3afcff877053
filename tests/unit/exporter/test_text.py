"""The text formatter, checked by parsing its output with prometheus_client."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from gpunode.exporter.catalogue import ADMISSION
from gpunode.exporter.text import histogram_text, series_text
from gpunode.model import Durations, Metric, Samples

HEAT, POWER = Metric("heat", "Heat."), Metric("power", "Power.", "counter")
AWKWARD_TEXT = st.text('an\\"\n{},=#é ', min_size=1)


def parse(text):
    return list(text_string_to_metric_families(text.decode()))


def test_series_are_grouped_by_metric_with_sorted_labels_and_nothing_empty():
    groups = [
        Samples({"uuid": "a", "gpu": "0", "pod": ""}, [(HEAT, 40), (POWER, None)]),
        Samples({}, [(POWER, True), (HEAT, 0.5)]),
    ]

    assert series_text(groups).decode().splitlines() == [
        "# HELP heat Heat.",
        "# TYPE heat gauge",
        'heat{gpu="0",uuid="a"} 40.0',
        "heat 0.5",
        "# HELP power Power.",
        "# TYPE power counter",
        "power 1.0",
    ]


@given(AWKWARD_TEXT, st.floats(allow_nan=False))
def test_any_label_help_text_and_number_is_parsed_back(text, value):
    metric = Metric("heat", f"<{text}>")

    [family] = parse(series_text([Samples({"label": text}, [(metric, value)])]))

    [sample] = family.samples
    assert (family.documentation, sample.labels, sample.value) == (
        metric.help,
        {"label": text},
        value,
    )


@pytest.mark.parametrize(
    ("value", "text"), [(math.inf, b"+Inf"), (-math.inf, b"-Inf"), (math.nan, b"NaN")]
)
def test_special_numbers_have_prometheus_spelling(value, text):
    assert series_text([Samples({}, [(HEAT, value)])]).split()[-1] == text


def test_a_label_that_was_not_utf_8_does_not_fail_the_scrape():
    name = b"a\xff".decode(errors="surrogateescape")

    [family] = parse(series_text([Samples({"pod": name}, [(HEAT, 1)])]))

    assert family.samples[0].labels == {"pod": "a?"}


def test_a_histogram_is_one_family_and_is_left_out_while_it_is_empty():
    durations = {("gpu", call): Durations().plus(0.5).plus(9) for call in ("prefer", "allocate")}

    [family] = parse(histogram_text(ADMISSION, durations))

    assert family.type == "histogram"
    assert [sample.value for sample in family.samples[-4:]] == [1, 2, 2, 9.5]
    assert histogram_text(ADMISSION, {}) == b""
