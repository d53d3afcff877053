"""The `gpu_metrics` parser, on made-up bytes."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.util.root import Root
from gpunode.vendors.amd.layouts import LAYOUTS
from gpunode.vendors.amd.sensors import read_sensors
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.table import parse_table

REVISIONS = st.sampled_from(sorted(LAYOUTS))


def table(revision, filling=b"\xff", **words_by_offset):
    size = LAYOUTS[revision].size
    data = bytearray(struct.pack("<HBB", size, *revision) + (filling * size)[: size - 4])
    for offset, word in words_by_offset.items():
        struct.pack_into("<H", data, int(offset.removeprefix("at")), word)
    return bytes(data)


def tagged(*entries):
    body = b"".join(
        struct.pack(
            f"<Q{len(values)}{'BbHhIiQq'[kind]}", len(values) | field << 10 | kind << 20, *values
        )
        for field, kind, values in entries
    )
    return struct.pack("<HBBI", 8 + len(body), 1, 9, len(entries)) + body


def sensors(directory, data, **files):
    (directory / "hwmon/hwmon3").mkdir(parents=True, exist_ok=True)
    (directory / "gpu_metrics").write_bytes(data)
    for name, value in files.items():
        (directory / "hwmon/hwmon3" / name).write_text(f"{value}\n")
    return read_sensors(Directory(Root(directory), ""))


@given(
    st.binary(max_size=64)
    | st.binary(max_size=200).map(lambda rest: b"\xc8\0\1\x09\2\0\0\0" + rest)
)
def test_any_bytes_give_a_table_of_their_own_or_none(data):
    found = parse_table(data)

    assert found is None or sum(map(len, found.board.values())) < len(data)


@given(REVISIONS, st.binary(min_size=1, max_size=64), st.data())
def test_padding_changes_nothing_and_truncation_gives_none(revision, filling, data):
    whole = table(revision, filling)

    assert parse_table(whole).board
    assert parse_table(whole + bytes(64)) == parse_table(whole)
    assert parse_table(whole[: data.draw(st.integers(0, len(whole) - 1))]) is None


@given(REVISIONS, st.binary(min_size=1, max_size=64))
def test_no_table_gives_a_load_above_100(tmp_path_factory, revision, filling):
    board, partitions = sensors(tmp_path_factory.getbasetemp() / "gpu", table(revision, filling))

    loads = (
        v for own in (board, *partitions) for k, v in own.items() if "activity" in k or "busy" in k
    )
    assert max(loads, default=0) <= 100


@pytest.mark.parametrize("revision", LAYOUTS, ids=str)
def test_not_available_gives_no_meter(tmp_path, revision):
    board, partitions = sensors(tmp_path, table(revision))

    assert (board, any(partitions)) == ({}, False)


@pytest.mark.parametrize(
    ("revision", "gfxclk", "uclk"),
    [
        ((1, 3), 54, 58),
        ((1, 4), 240, 280),
        ((1, 5), 312, 352),
        ((1, 6), 264, 304),
        ((1, 8), 296, 336),
    ],
    ids=str,
)
def test_fields_move_between_revisions(tmp_path, revision, gfxclk, uclk):
    board, _ = sensors(tmp_path, table(revision, **{f"at{gfxclk}": 2100, f"at{uclk}": 900}))

    assert board == {"gpu_clock/system/0": 2100, "gpu_clock/memory/0": 900}


def test_the_load_is_the_boards_average_and_not_a_partitions_instant(tmp_path):
    board, partitions = sensors(tmp_path, table((1, 6), at12=0, at312=13, at314=0))

    assert board == {"gpu_gfx_activity": 0}
    assert partitions[:2] == [{"gpu_gfx_busy_instantaneous/0": 13}, {}]
    assert sensors(tmp_path, table((1, 3), at16=12))[0] == {"gpu_gfx_activity": 12}


def test_the_tagged_revision_is_parsed(tmp_path):
    data = tagged((0, 2, [71]), (999, 0, [1, 2, 3]), (29, 6, [2**64 - 1, 5]), (17, 2, [320]))

    board, _ = sensors(tmp_path, data)

    assert board == {"gpu_junction_temperature": 71, "gpu_xgmi_link_rx/1": 5, "pcie_speed": 32}
    assert parse_table(data[:-1]) is None


@pytest.mark.parametrize(
    "data",
    [b"", table((1, 6), at4=99)[:400], b"\x78\0\1\x63" + bytes(116), b"\x78\0\1\6" + bytes(2000)],
    ids=["empty", "truncated", "unknown", "resized"],
)
def test_hwmon_is_still_read_when_the_table_is_invalid(tmp_path, data):
    board, _ = sensors(tmp_path, data, temp2_input=41000, power1_input=138_000_000)

    assert board == {
        "gpu_junction_temperature": 41,
        "gpu_package_power": 138,
        "gpu_power_usage": 138,
    }


def test_a_sleeping_gpu_is_not_woken(tmp_path):
    (tmp_path / "power").mkdir()
    (tmp_path / "power/runtime_status").write_text("suspended\n")

    assert sensors(tmp_path, table((1, 3), at4=40), temp1_input=40000) == ({}, [])
