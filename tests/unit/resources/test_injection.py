"""What a container is handed, under NVIDIA's strategies and our own."""

import json
import os
import re
import shutil
import socket
from dataclasses import replace

import pytest
from google.protobuf.json_format import MessageToDict
from grpclib import GRPCError

from gpunode.config.settings import load_config
from gpunode.deviceplugin import responses
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.resources.injection.preparer import RECHECK_INTERVAL
from helpers.hosts import add_nodes, profile, with_gpu
from helpers.replies import KIND, Bench

LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"
VERSION = "550.163.01"
OPERATOR = "/usr/local/nvidia/toolkit"
RUNTIME = f"{OPERATOR}/nvidia-container-runtime"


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

    offer = bench.offer(load_config(bench.host.root, root / "c").base_profile)

    assert offer.name == recording["register"]["resource_name"]
    ours = api.ListAndWatchResponse.FromString(responses.encoded_list(offer)).devices
    assert {each.id: each.topology.nodes[0].id for each in ours} == {
        key: int(each["topology"]["nodes"][0].get("ID", 0)) for key, each in listed.items()
    }
    for call in (each for each in recording["calls"] if each["call"] == "allocate"):
        if "error" in call["response"]:
            with pytest.raises(GRPCError):
                bench.allocate(offer, call["request"])
        else:
            theirs = re.sub(r"plugin_[-0-9a-f]{36}", "plugin_RANDOM", json.dumps(call["response"]))
            reply = plain(bench.allocate(offer, call["request"]))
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
    assert reply.envs == {"NVIDIA_VISIBLE_DEVICES": "void", "TRITON_LIBCUDA_PATH": LIBRARIES}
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
    await clock.advance(RECHECK_INTERVAL)

    mounts = bench.reply(0).mounts

    for directory in (LIBRARIES, "/usr/lib64", "/usr/local/nvidia/lib64"):
        assert names_in(directory, mounts) == {
            *("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"),
            *("libnvcuvid.so.1", f"libnvidia-gpucomp.so.{VERSION}", "libnvidia-nvvm70.so.4"),
        }
    assert names_in("/usr/bin", mounts) == {"nvidia-smi"}
    assert not any(VERSION in each.host_path for each in mounts)


def names_in(directory, mounts):
    places = (os.path.split(mount.container_path) for mount in mounts)
    return {name for parent, name in places if parent == directory}


def test_gbm_wayland_and_vdpau_get_their_libraries_and_files(bench):
    platforms = "/usr/share/egl/egl_external_platform.d"
    for link, target in {
        "libnvidia-egl-gbm.so.1": "libnvidia-egl-gbm.so.1.1.2",
        "libnvidia-egl-wayland.so.1": "libnvidia-egl-wayland.so.1.1.13",
        "libnvidia-allocator.so.1": f"libnvidia-allocator.so.{VERSION}",
        "vdpau/libvdpau_nvidia.so.1": f"vdpau/libvdpau_nvidia.so.{VERSION}",
    }.items():
        bench.write(f"{LIBRARIES}/{target}")
        bench.host.root.path(f"{LIBRARIES}/{link}").symlink_to(target.removeprefix("vdpau/"))
    for name in ("10_nvidia_wayland.json", "15_nvidia_gbm.json", "50_other.json"):
        bench.write(f"{platforms}/{name}")

    mounts = bench.reply(0).mounts

    assert names_in(LIBRARIES, mounts) > {"libnvidia-egl-gbm.so.1", "libnvidia-egl-wayland.so.1"}
    assert names_in(f"{LIBRARIES}/gbm", mounts) == {"nvidia-drm_gbm.so"}
    assert names_in(f"{LIBRARIES}/vdpau", mounts) == {"libvdpau_nvidia.so.1"}
    assert names_in(platforms, mounts) == {"10_nvidia_wayland.json", "15_nvidia_gbm.json"}


async def test_a_daemons_socket_outlasts_it_and_follows_its_restart(bench, clock):
    path = bench.host.root.path("/run/nvidia-persistenced/socket")
    path.parent.mkdir(parents=True)
    for _ in range(2):
        with socket.create_server(str(path), family=socket.AF_UNIX):
            await clock.advance(RECHECK_INTERVAL)
            [mount] = (each for each in bench.reply(0).mounts if not each.read_only)
            source = bench.host.root.path(mount.host_path)
            assert source.samefile(path)
        path.unlink()
        assert source.exists()


def test_a_link_in_place_of_a_daemons_socket_is_not_mounted(bench):
    bench.write("/etc/shadow")
    path = bench.host.root.path("/run/nvidia-persistenced/socket")
    path.parent.mkdir(parents=True)
    path.symlink_to(bench.host.root.path("/etc/shadow"))
    assert all(mount.read_only for mount in bench.reply(0).mounts)


def hook_commands(bench):
    """Those of the toolkit, which come before our own."""
    *toolkits, own = (hook["args"][4:] for hook in bench.spec()["containerEdits"]["hooks"])
    assert f"{LIBRARIES}/libcuda.so.1" in json.loads(own[-1])["libraries"]
    return [" ".join(command[:3]).removesuffix(" --folder") for command in toolkits]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"/usr/bin/nvidia-ctk": "update-ldcache"}, ["/usr/bin/nvidia-ctk hook update-ldcache"]),
        (
            {"/usr/bin/nvidia-cdi-hook": "update-ldcache enable-cuda-compat"},
            [
                f"/usr/bin/nvidia-cdi-hook enable-cuda-compat --host-driver-version={VERSION}",
                "/usr/bin/nvidia-cdi-hook update-ldcache",
            ],
        ),
        (
            {f"{OPERATOR}/nvidia-cdi-hook": "update-ldcache"},
            [f"{OPERATOR}/nvidia-cdi-hook update-ldcache"],
        ),
        (
            {f"{OPERATOR}/nvidia-ctk": "a script", f"{OPERATOR}/nvidia-ctk.real": "update-ldcache"},
            [f"{OPERATOR}/nvidia-ctk hook update-ldcache"],
        ),
        ({"/usr/bin/no-toolkit": "update-ldcache"}, []),
    ],
)
def test_the_spec_has_the_hooks_that_the_toolkit_knows(bench, files, expected):
    for path, text in files.items():
        bench.write(path, text)
    bench.write("/run/cdi/nvidia.yaml", "theirs")
    bench.offer()
    assert hook_commands(bench) == expected
    assert bench.host.root.read("/run/cdi/nvidia.yaml") == "theirs"


def test_the_toolkit_is_not_asked_for_forward_compatibility_on_geforce(root, clock):
    bench = Bench(root, clock, with_gpu(profile("t4"), 0, identity={"name": "NVIDIA GeForce 4090"}))
    bench.write("/usr/bin/nvidia-cdi-hook", "update-ldcache enable-cuda-compat")
    bench.offer()
    assert hook_commands(bench) == ["/usr/bin/nvidia-cdi-hook update-ldcache"]


@pytest.mark.parametrize(
    ("product", "alone", "with_toolkit"),
    [
        ("Tesla T4", True, True),
        ("NVIDIA T4G", True, True),
        ("NVIDIA L40S", True, True),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", True, True),
        ("NVIDIA RTX A2000 12GB", False, True),
        ("Quadro P2000", False, True),
        ("NVIDIA T1000", False, True),
        ("NVIDIA TITAN RTX", False, False),
    ],
)
def test_which_cards_get_forward_compatibility(root, clock, product, alone, with_toolkit):
    def has_it():
        bench.restart()
        bench.offer()
        settings = json.loads(bench.spec()["containerEdits"]["hooks"][-1]["args"][-1])
        return "/dev/nvidia0" not in settings["no_compat_nodes"]

    bench = Bench(root, clock, with_gpu(profile("t4"), 0, identity={"name": product}))
    assert has_it() is alone
    bench.write("/usr/bin/nvidia-cdi-hook", "update-ldcache enable-cuda-compat")
    assert has_it() is with_toolkit


def test_without_cdi_nvidias_default_runtime_is_asked_for_the_gpus_by_id(bench):
    bench.default_program = "/usr/bin/nvidia-container-runtime"
    direct = bench.reply(0, 7, injection={"strategies": ["direct"]})

    reply = bench.reply(0, 7)

    ids = ",".join(bench.inventory.gpus[position].id for position in (0, 7))
    assert (reply.envs, reply.devices) == ({"NVIDIA_VISIBLE_DEVICES": ids}, direct.devices)
    assert len(names_in("/usr/lib", reply.mounts)) == len(reply.mounts) == 3
    bench.takes_cdi = True
    assert bench.reply(0).cdi_devices


@pytest.mark.parametrize(
    ("program", "config", "expected"),
    [
        (RUNTIME, '[nvidia-container-runtime]\nmode = "legacy"', "runtime"),
        (RUNTIME, '[nvidia-container-runtime]\nmode = "cdi"', "direct"),
        (RUNTIME, "accept-nvidia-visible-devices-envvar-when-unprivileged = false", "direct"),
        (RUNTIME, '[nvidia-container-cli]\nroot = "/run/nvidia/driver"', "direct"),
        (RUNTIME, "not = = TOML", "direct"),
        (f"{RUNTIME}.cdi", "", "direct"),
        ("/usr/bin/crun", "", "direct"),
    ],
)
def test_that_runtime_is_asked_only_if_it_would_obey(bench, program, config, expected):
    bench.default_program = program
    bench.write(f"{OPERATOR}/.config/nvidia-container-runtime/config.toml", config)
    bench.offer()
    assert bench.preparer.injection().mode == expected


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
