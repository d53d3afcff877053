"""What a container is handed, under NVIDIA's strategies and our own."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
from google.protobuf.json_format import MessageToDict
from grpclib import GRPCError

from gpunode.config.settings import load_config
from gpunode.daemon.offers.outfitter import RECHECK_INTERVAL
from gpunode.plugin import replies
from helpers.hosts import add_nodes, profile, with_gpu
from helpers.replies import KIND, Bench

LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"
VERSION = "550.163.01"


@pytest.fixture
def bench(root, clock):
    return Bench(root, clock)


def plain(message):
    text = json.dumps(MessageToDict(message, preserving_proto_field_name=True))
    return json.loads(re.sub(r"plugin_[-0-9a-f]{36}", "plugin_RANDOM", text))


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"allocate-{strategy}-specs-{specs}"
            for strategy in ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
            for specs in ("true", "false")
        ),
        "allocate-envvar-index-ids",
        "timeslicing-4",
        "timeslicing-4-renamed-failgt1",
    ],
)
def test_the_list_and_the_replies_are_those_of_nvidias_plugin(root, clock, recorded, name):
    recording = recorded(name)
    listed = {each["ID"]: each for each in recording["list_and_watch"]["devices"]}
    host = profile("h100x8")
    for n, uuid in enumerate(sorted({each.partition("::")[0] for each in listed})):
        host = with_gpu(host, n, identity={"uuid": uuid, "minor": n})
    bench = Bench(root, clock, host)
    shared = add_nodes(bench.host, "/dev/nvidia-modeset")
    bench.inventory = replace(bench.inventory, shared_device_nodes=shared)
    given = dict(each[2:].split("=") for each in recording["args"])
    plugin = {
        "deviceListStrategy": given.get("device-list-strategy", "envvar"),
        "deviceIDStrategy": given.get("device-id-strategy"),
        "passDeviceSpecs": given.get("pass-device-specs"),
    }
    bench.write("/c", json.dumps({**recording.get("config", {}), "flags": {"plugin": plugin}}))

    offer = bench.offer(load_config(bench.host.root, root / "c").serving)

    assert offer.name == recording["register"]["resource_name"]
    ours = replies.device_list(replies.listing(offer)).devices
    assert {each.id: each.topology.nodes[0].id for each in ours} == {
        key: int(each["topology"]["nodes"][0].get("ID", 0)) for key, each in listed.items()
    }
    for call in (each for each in recording["calls"] if each["call"] == "allocate"):
        if "error" in call["response"]:
            with pytest.raises(GRPCError):
                replies.allocation(offer, call["request"])
        else:
            theirs = re.sub(r"plugin_[-0-9a-f]{36}", "plugin_RANDOM", json.dumps(call["response"]))
            reply = plain(replies.allocation(offer, call["request"]))
            assert {"container_responses": [reply]} == json.loads(theirs)
    for spec in recording["cdi_specs"].values():
        assert (spec["kind"], spec["cdiVersion"]) == (
            bench.spec()["kind"],
            bench.spec()["cdiVersion"],
        )
        assert {d["name"] for d in spec["devices"]} <= {d["name"] for d in bench.spec()["devices"]}


def test_the_direct_reply_has_only_its_own_gpus_and_leaves_the_loaders_path_alone(bench):
    reply = bench.reply(0, 7)

    assert bench.nodes(reply).keys() == {
        "nvidiactl",
        "nvidia-uvm",
        "nvidia-uvm-tools",
        "nvidia2",
        "nvidia5",
    }
    assert len({each.container_path for each in reply.devices}) == 3
    assert {os.path.normpath(each.container_path) for each in reply.devices} == {"/dev"}
    assert reply.envs == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert f"{LIBRARIES}/libcuda.so.1" in [each.container_path for each in reply.mounts]
    assert all(each.read_only for each in reply.mounts)


def test_auto_names_cdi_devices_only_where_they_are_known_to_be_taken(bench):
    bench.takes_cdi = True
    reply = bench.reply(1)
    assert [each.name for each in reply.cdi_devices] == [f"{KIND}/gpu={bench.inventory.gpus[1].id}"]
    assert not reply.devices
    assert not bench.reply(1, injection={"strategies": ["direct"]}).cdi_devices


@pytest.mark.parametrize(("strategy", "severity"), [("auto", "warning"), ("cdi-cri", "fault")])
def test_specs_that_cannot_be_written_cost_capacity_only_if_they_are_needed(
    bench, strategy, severity
):
    bench.takes_cdi = True
    bench.write("/run/cdi")
    reply = bench.reply(0, injection={"strategies": [strategy]})
    assert [(each.id, each.severity) for each in bench.problems] == [("injection.failed", severity)]
    assert bool(reply.devices) is (strategy == "auto")


def test_a_replay_gets_the_same_gpu_and_the_new_driver_when_numbers_and_versions_shift(bench):
    reply = bench.reply(0)
    shifted = with_gpu(
        with_gpu(profile("h100x8"), 0, identity={"minor": 3}), 1, identity={"minor": 2}
    )

    bench.fit(replace(shifted, driver_version="570.1"))
    bench.offer()

    assert bench.nodes(reply)["nvidia3"] == bench.host.root.read("/dev/nvidia3")
    assert "nvidia2" not in bench.nodes(reply)
    targets = {bench.host.root.path(each.host_path).resolve().name for each in reply.mounts}
    assert targets == {"libcuda.so.570.1", "libnvidia-ml.so.570.1"}
    [node] = bench.spec()["devices"][0]["containerEdits"]["deviceNodes"]
    assert (node["path"], node["major"], node["minor"]) == ("/dev/nvidia3", 120, 3)


def test_a_replay_for_a_gpu_that_is_gone_gets_no_other(bench):
    reply = bench.reply(0)
    rest = with_gpu(profile("h100x8"), 1, identity={"minor": 2})
    bench.fit(replace(rest, gpus=rest.gpus[1:]))
    bench.offer()
    assert not bench.host.root.exists(reply.devices[1].host_path)


def test_a_slice_gets_its_own_capabilities_and_no_others(root, clock):
    bench = Bench(root, clock, "a100-halves")
    nodes = bench.nodes(bench.reply(3, mig_strategy="single"))
    assert {name for name in nodes if name[-1].isdecimal()} == {
        "nvidia1",
        "nvidia-caps/nvidia-cap156",
        "nvidia-caps/nvidia-cap157",
    }
    reply = bench.reply(
        3, mig_strategy="single", injection={"strategies": ["envvar"], "ids": "index"}
    )
    assert reply.envs == {"NVIDIA_VISIBLE_DEVICES": "1:1"}


async def test_libraries_are_mounted_under_the_names_by_which_they_are_loaded(bench, clock):
    bench.offer()
    for name in ("libnvidia-gpucomp", "libGLX_nvidia", "libnvcuvid"):
        bench.write(f"{LIBRARIES}/{name}.so.{VERSION}")
    for name in ("libnvidia-old.so.470.1", f"libother.so.{VERSION}", "libnvidia-nvvm70.so.4"):
        bench.write(f"{LIBRARIES}/{name}")
    for link, target in [
        ("libGLX_nvidia.so.0", "libGLX_nvidia"),
        ("libnvcuvid.so.1", "libnvcuvid"),
    ]:
        bench.host.root.path(f"{LIBRARIES}/{link}").symlink_to(f"{target}.so.{VERSION}")
    bench.write("/usr/lib/nvidia/current/nvidia-smi")
    bench.write("/run/nvidia-persistenced/socket")
    await clock.advance(RECHECK_INTERVAL)

    mounts = {each.container_path: each for each in bench.reply(0).mounts}

    assert {path.removeprefix("/usr/lib64/") for path in mounts if LIBRARIES not in path} == {
        *("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0", "libnvcuvid.so.1"),
        *(f"libnvidia-gpucomp.so.{VERSION}", "libnvidia-nvvm70.so.4"),
        *("/usr/bin/nvidia-smi", "/run/nvidia-persistenced/socket"),
    }
    assert not any(VERSION in each.host_path for each in mounts.values())

    socket = mounts["/run/nvidia-persistenced/socket"]
    bench.host.root.path(socket.container_path).unlink()
    await clock.advance(RECHECK_INTERVAL)
    bench.offer()
    assert (socket.read_only, bench.host.root.exists(socket.host_path)) == (False, True)


@pytest.mark.parametrize(
    ("program", "knows", "expected"),
    [
        ("nvidia-ctk", "update-ldcache", [["nvidia-ctk", "hook", "update-ldcache"]]),
        (
            "nvidia-cdi-hook",
            "update-ldcache enable-cuda-compat",
            [
                ["nvidia-cdi-hook", "enable-cuda-compat", f"--host-driver-version={VERSION}"],
                ["nvidia-cdi-hook", "update-ldcache", "--folder"],
            ],
        ),
        ("no-toolkit", "update-ldcache", []),
    ],
)
def test_the_spec_has_the_hooks_that_the_toolkit_knows(bench, program, knows, expected):
    bench.write(f"/usr/bin/{program}", knows)
    bench.write("/run/cdi/nvidia.yaml", "theirs")
    bench.offer()
    assert [
        each["args"][:3] for each in bench.spec()["containerEdits"].get("hooks", ())
    ] == expected
    assert bench.host.root.read("/run/cdi/nvidia.yaml") == "theirs"


def test_further_devices_come_under_every_strategy_where_the_host_has_them(bench):
    channel = "/dev/nvidia-caps-imex-channels/channel0"
    add_nodes(bench.host, "/dev/nvidia-fs0", "/dev/infiniband/uverbs0", channel)
    extras = {"features": ["gds", "mofed", "gdrcopy"], "imex_channels": [0]}

    def reply(*strategies):
        return bench.reply(
            0, injection={**extras, "strategies": strategies, "pass_device_specs": True}
        )

    assert bench.nodes(reply("direct")).keys() > {"nvidia-fs0", "infiniband/uverbs0", channel[5:]}
    assert [(each.severity, "gdrcopy" in each.seen) for each in bench.problems] == [
        ("warning", True)
    ]
    names = [each.name.removeprefix(KIND) for each in reply("cdi-cri").cdi_devices]
    assert names[1:] == ["/gds=all", "/mofed=all", "/imex-channel=0"]
    assert [each["name"] for each in bench.spec("imex-channel")["devices"]] == ["0"]
    both = reply("envvar", "volume-mounts")
    assert dict(both.envs) == {
        **dict.fromkeys(("NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY"), "enabled"),
        "NVIDIA_VISIBLE_DEVICES": "/var/run/nvidia-container-devices",
        "NVIDIA_IMEX_CHANNELS": "0",
    }
    assert both.mounts[-1].container_path.endswith("/imex/0")
    assert both.devices[-1].host_path == channel


def test_a_required_channel_that_is_missing_is_a_fault(bench):
    bench.offer(injection={"imex_channels": [0], "imex_required": True})
    assert [(each.id, each.severity) for each in bench.problems] == [
        ("injection.extra_missing", "fault")
    ]


def test_a_channel_that_is_no_longer_asked_for_stays_for_replays(bench):
    add_nodes(bench.host, "/dev/nvidia-caps-imex-channels/channel0")
    reply = bench.reply(0, injection={"imex_channels": [0]})
    shutil.rmtree(bench.host.root.path("/dev/gpunode"))
    bench.offer()
    assert "nvidia-caps-imex-channels/channel0" in bench.nodes(reply)


def test_a_driver_without_cuda_is_a_fault(bench):
    bench.host.root.path(f"/usr/lib/gpunode-simulation/libcuda.so.{VERSION}").unlink()
    bench.offer()
    assert [(each.id, each.severity) for each in bench.problems] == [("injection.no_cuda", "fault")]
