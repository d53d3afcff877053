"""dcgm-exporter's counters file is read in each of the forms in which people save it."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.config.compat.dcgm_counters import read_counters
from gpunode.config.metrics import DcgmConfig, DcgmCounter
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.fields import chosen_fields, warnings

TEMP, ENERGY = "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
CLEAN = f"# Heat\n{TEMP} ,  gauge, Die, in °C.\n\n{ENERGY}, counter, Energy.\n"
EXPECTED = (DcgmCounter(TEMP, "gauge", "Die, in °C."), DcgmCounter(ENERGY, "counter", "Energy."))
INDENTED = "".join(f"    {line}\n" for line in CLEAN.splitlines())
FORMS = {
    "clean": CLEAN.encode(),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "spreadsheet": f'sep=;\n"#";\n{TEMP};Gauge;Die, in °C.;\n;\n{ENERGY};counter;Energy.'.encode(),
    "tabs": f"{TEMP}\tgauge\tDie, in °C.\n{ENERGY}\t, counter,\tEnergy.\n".encode(),
    "quoted": f'"{TEMP}","gauge","Die, in °C."\n"{ENERGY}","counter","Energy."\n'.encode(),
    "title and header": f"Our counters\nField,Type,Help\n{CLEAN}".encode(),
    "indented, with a line twice": f"{INDENTED}{TEMP}, gauge, Again\n".encode(),
    "ConfigMap": f"apiVersion: v1\nkind: ConfigMap\ndata:\n  metrics: |\n{INDENTED}".encode(),
    "ConfigMap as JSON": json.dumps({"kind": "ConfigMap", "data": {"metrics": CLEAN}}).encode(),
}


def read(directory, data):
    (path := directory / "counters.csv").write_bytes(data)
    return read_counters(path)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_counters(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CLEAN}GPU_TEMP, gauge, x", r":5: 'GPU_TEMP' is not the name of a DCGM field"),
        ('DCGM_x{a="b"} 1, gauge', r":1: .* is not the name of a DCGM field"),
        (f"\n{TEMP}, guage, x", rf":2: the type of {TEMP} is 'guage', not one of gauge"),
        (f"{TEMP}, gauge\n{TEMP}, label", ":2: .* twice, with different types"),
        (f"kind: ConfigMap\ndata:\n  a: |\n    # x\n    {TEMP}\n", ":5: the type"),
        ("kind: ConfigMap\ndata: {a: x, b: y}", "exactly one file"),
        ("kind: ConfigMap\ndate: {a: x}", ":2: date: unknown key; did you mean data"),
        (f"{TEMP} gauge Heat\n{ENERGY}, counter", ":1: .* is not the name of a DCGM field"),
        ("# nothing\n", "names no field"),
        ("".join(f"DCGM_{n}, gauge\n" for n in range(501)), "limit of 500 fields"),
        ("#" * 300_000, "limit of 256 KiB"),
    ],
    ids=range(11),
)
def test_an_error_is_reported_with_its_line(tmp_path, text, message):
    with pytest.raises(GpunodeError, match=message):
        read(tmp_path, text.encode())


def test_a_legacy_code_page_is_not_guessed_at(tmp_path):
    with pytest.raises(
        GpunodeError, match=":2: this line is not valid UTF-8; save the file as UTF-8"
    ):
        read(tmp_path, CLEAN.encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_no_other_form_of_unicode_is_guessed_at(tmp_path, encoding):
    with pytest.raises(GpunodeError, match=r":1: .*save the file as UTF-8"):
        read(tmp_path, f"{TEMP}, gauge, Heat\n".encode(encoding))


PIECES = [TEMP, "gauge", "label", "kind: ConfigMap", "data:", " a: |", *',;|"#\t\r\n \0[&*']


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode) | st.binary())
def test_any_file_gives_fields_or_an_error_that_names_it(tmp_path_factory, data):
    try:
        result = read(tmp_path_factory.getbasetemp(), data)
    except GpunodeError as error:
        result = str(error)

    assert "counters.csv" in result if isinstance(result, str) else result[0].field


def test_a_field_that_has_no_series_gets_a_warning():
    names = "DCGM_FI_DEV_GPU_TMP", "DCGM_EXP_P2P_STATUS", "DCGM_FI_DEV_SERIAL", TEMP
    config = DcgmConfig("c.csv", counters=tuple(DcgmCounter(name, "gauge") for name in names))

    assert list(warnings(config)) == [
        f"c.csv: {names[0]} has no series, since gpunode cannot read it; did you mean {TEMP}?",
        f"c.csv: {names[1]} has no series, since gpunode cannot read it",
        f"c.csv: {names[2]} is text, so it has no series; make it a label",
    ]


@pytest.mark.skipif("GPUNODE_SAMPLES" not in os.environ, reason="GPUNODE_SAMPLES is not set")
@pytest.mark.parametrize("name", ["default-counters", "dcp-included", "1.x-compatibility"])
def test_the_files_that_nvidia_ships_are_exported_in_full(name):
    counters = read_counters(Path(os.environ["GPUNODE_SAMPLES"], f"other/dcgm-{name}.csv"))

    assert list(warnings(DcgmConfig(counters=counters))) == []
    if name != "1.x-compatibility":
        defaults = {(field.metric.name, field.metric.kind) for field in chosen_fields(DcgmConfig())}
        assert {(counter.field, counter.kind) for counter in counters} == defaults
