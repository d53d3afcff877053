"""Which faults the fleet report attributes to a card, and which to its host."""

import io
import json
import tarfile

import pytest

from gpunode.fleet.summary import summarise


@pytest.fixture
def tables(tmp_path):
    def tables(**parts):
        parts = {"manifest": {"time": "t", "omissions": {}}, "doctor": {"state": "ok"}, **parts}
        with tarfile.open(tmp_path / "bundle.tar", "w") as archive:
            for name, content in parts.items():
                member = tarfile.TarInfo(f"x/{name}.json")
                member.size = len(data := json.dumps(content).encode())
                archive.addfile(member, io.BytesIO(data))
        summary = summarise({"a": {"bundle": str(tmp_path / "bundle.tar")}})
        found = {table["title"]: table["rows"] for table in summary["tables"]}
        assert found["Not collected"] == []
        return found

    return tables


def events_for(kind, code, blame, gpus=range(8), **more):
    """Returns a history event for each GPU, with the keys that 0.1.0 wrote."""
    common = {"kind": kind, "code": code, "blame": blame, "count": 1, "time": "t", "last_time": "t"}
    return [{**common, "gpu_id": f"GPU-{n}", "serial": f"S{n}", **more} for n in gpus]


async def test_a_driver_outage_counts_for_the_host_and_for_no_card(rig, tables):
    for _ in range(3):
        rig.nvml_fails = True
        await rig.poll()
        rig.nvml_fails = False
        await rig.poll(6)

    found = tables(events=await rig.ask("events"))

    assert [row[:3] for row in found["Host-wide outages"]] == [["a", "3", "3 x driver.failed"]]
    assert found["Repeat offenders"] == []


def test_an_old_history_with_an_event_for_each_gpu_counts_each_outage_once(tables):
    outage = [
        *events_for("fault", "driver.hung", "driver"),
        *events_for("fault", "driver.failed", "driver"),
        *events_for("recovered", "driver.failed", "driver"),
    ]
    history = [
        *outage * 4,
        *events_for("fault", "gpu.flapping", "unknown") * 2,
        *events_for("fault", "xid.119", "driver", gpus=[3], count=2),
    ]

    found = tables(events=history)

    assert [row[:3] for row in found["Host-wide outages"]] == [["a", "4", "4 x driver.hung"]]
    assert [row[:4] for row in found["Repeat offenders"]] == [["S3", "a", "2", "2 x xid.119"]]


@pytest.mark.parametrize(
    "faults",
    [
        events_for("fault", "fabric.not_ready", "host"),
        events_for("fault", "plugin.allocate_failed", "gpunode"),
        events_for("fault", "sxid.23001", "link"),
        events_for("fault", "amdgpu.reset", "unknown", caused_by="0000:05:00.0"),
    ],
)
def test_no_card_is_an_offender_for_what_something_else_did(tables, faults):
    assert tables(events=faults * 2)["Repeat offenders"] == []


def test_a_reboot_check_that_could_not_run_is_not_called_unsafe(tables):
    late = {"id": "doctor.timed_out", "link": "reboot", "severity": "unchecked"}

    for doctor, name in [
        ({"findings": [{**late, "seen": "s", "fix": "f"}]}, late["id"]),
        ({}, "-"),
    ]:
        found = tables(doctor=doctor)
        assert found["Unsafe to reboot"] == []
        assert [row[:3] for row in found["Faults and warnings"]] == [["a", "unchecked", name]]
