"""What a container gets, under NVIDIA's injection strategies and gpunode's own."""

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
from helpers.injection import KIND, PreparedHost

LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"
VERSION = "550.163.01"
OPERATOR = "/usr/local/nvidia/toolkit"
RUNTIME = f"{OPERATOR}/nvidia-container-runtime"


@pytest.fixture
def prepared(root, clock):
    return PreparedHost(root, clock)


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
def test_the_list_and_the_responses_are_those_of_nvidias_plugin(root, clock, recorded, name):
    recording = recorded(name)
    listed = {device["ID"]: device for device in recording["list_and_watch"]["devices"]}
    simulated = profile("h100x8")
    for n, uuid in enumerate(sorted({device_id.partition("::")[0] for device_id in listed})):
        simulated = with_gpu(simulated, n, identity={"uuid": uuid, "minor": n})
    prepared = PreparedHost(root, clock, simulated)
    shared = add_nodes(prepared.host, "/dev/nvidia-modeset")
    prepared.inventory = replace(prepared.inventory, shared_device_nodes=shared)
    given = dict(argument[2:].split("=") for argument in recording["args"])
    plugin = {
        "deviceListStrategy": given.get("device-list-strategy", "envvar"),
        "deviceIDStrategy": given.get("device-id-strategy"),
        "passDeviceSpecs": given.get("pass-device-specs"),
    }
    prepared.write("/c", json.dumps({**recording.get("config", {}), "flags": {"plugin": plugin}}))

    resource = prepared.prepare(load_config(prepared.host.root, root / "c").base_profile)

    assert resource.name == recording["register"]["resource_name"]
    ours = api.ListAndWatchResponse.FromString(responses.encoded_list(resource)).devices
    assert {device.id: device.topology.nodes[0].id for device in ours} == {
        key: int(device["topology"]["nodes"][0].get("ID", 0)) for key, device in listed.items()
    }
    for call in (call for call in recording["calls"] if call["call"] == "allocate"):
        if "error" in call["response"]:
            with pytest.raises(GRPCError):
                prepared.allocate(resource, call["request"])
        else:
            theirs = re.sub(r"plugin_[-0-9a-f]{36}", "plugin_RANDOM", json.dumps(call["response"]))
            response = plain(prepared.allocate(resource, call["request"]))
            assert {"container_responses": [response]} == json.loads(theirs)
    for spec in recording["cdi_specs"].values():
        assert (spec["kind"], spec["cdiVersion"]) == (
            prepared.spec()["kind"],
            prepared.spec()["cdiVersion"],
        )
        assert {device["name"] for device in spec["devices"]} <= {
            device["name"] for device in prepared.spec()["devices"]
        }


def test_the_direct_mode_gives_only_the_allocated_gpus_and_sets_no_library_path(prepared):
    response = prepared.response_for(0, 7)

    assert prepared.nodes(response).keys() == {
        "nvidiactl",
        "nvidia-uvm",
        "nvidia-uvm-tools",
        "nvidia2",
        "nvidia5",
    }
    assert len({device.container_path for device in response.devices}) == 3
    assert {os.path.normpath(device.container_path) for device in response.devices} == {"/dev"}
    assert response.envs == {"NVIDIA_VISIBLE_DEVICES": "void", "TRITON_LIBCUDA_PATH": LIBRARIES}
    assert f"{LIBRARIES}/libcuda.so.1" in [mount.container_path for mount in response.mounts]
    assert all(mount.read_only for mount in response.mounts)


def test_auto_uses_cdi_only_where_it_is_known_to_be_supported(prepared):
    prepared.supports_cdi = True
    response = prepared.response_for(1)
    assert [device.name for device in response.cdi_devices] == [
        f"{KIND}/gpu={prepared.inventory.gpus[1].id}"
    ]
    assert not response.devices
    assert not prepared.response_for(1, injection={"strategies": ["direct"]}).cdi_devices


@pytest.mark.parametrize(("strategy", "severity"), [("auto", "warning"), ("cdi-cri", "fault")])
def test_specs_that_cannot_be_written_cost_capacity_only_if_they_are_needed(
    prepared, strategy, severity
):
    prepared.supports_cdi = True
    prepared.write("/run/cdi")
    response = prepared.response_for(0, injection={"strategies": [strategy]})
    assert [(problem.id, problem.severity) for problem in prepared.problems] == [
        ("injection.failed", severity)
    ]
    assert bool(response.devices) is (strategy == "auto")


def test_a_checkpointed_response_follows_a_renumbered_gpu_and_a_new_driver(prepared):
    response = prepared.response_for(0)
    shifted = with_gpu(
        with_gpu(profile("h100x8"), 0, identity={"minor": 3}), 1, identity={"minor": 2}
    )

    prepared.install(replace(shifted, driver_version="570.1"))
    prepared.prepare()

    assert prepared.nodes(response)["nvidia3"] == prepared.host.root.read("/dev/nvidia3")
    assert "nvidia2" not in prepared.nodes(response)
    targets = {prepared.host.root.path(mount.host_path).resolve().name for mount in response.mounts}
    assert targets == {"libcuda.so.570.1", "libnvidia-ml.so.570.1"}
    [node] = prepared.spec()["devices"][0]["containerEdits"]["deviceNodes"]
    assert (node["path"], node["major"], node["minor"]) == ("/dev/nvidia3", 120, 3)


def test_a_checkpointed_response_for_a_gpu_that_is_gone_gives_no_other_gpu(prepared):
    response = prepared.response_for(0)
    rest = with_gpu(profile("h100x8"), 1, identity={"minor": 2})
    prepared.install(replace(rest, gpus=rest.gpus[1:]))
    prepared.prepare()
    assert not prepared.host.root.exists(response.devices[1].host_path)


def test_a_mig_device_gets_its_own_capabilities_and_no_others(root, clock):
    prepared = PreparedHost(root, clock, "a100-halves")
    nodes = prepared.nodes(prepared.response_for(3, mig_strategy="single"))
    assert {name for name in nodes if name[-1].isdecimal()} == {
        "nvidia1",
        "nvidia-caps/nvidia-cap156",
        "nvidia-caps/nvidia-cap157",
    }
    response = prepared.response_for(
        3, mig_strategy="single", injection={"strategies": ["envvar"], "ids": "index"}
    )
    assert response.envs == {"NVIDIA_VISIBLE_DEVICES": "1:1"}


async def test_libraries_are_mounted_under_the_names_by_which_they_are_loaded(prepared, clock):
    prepared.prepare()
    for name in ("libnvidia-gpucomp", "libGLX_nvidia", "libnvcuvid"):
        prepared.write(f"{LIBRARIES}/{name}.so.{VERSION}")
    for name in ("libnvidia-old.so.470.1", f"libother.so.{VERSION}", "libnvidia-nvvm70.so.4"):
        prepared.write(f"{LIBRARIES}/{name}")
    for link, target in [
        ("libGLX_nvidia.so.0", "libGLX_nvidia"),
        ("libnvcuvid.so.1", "libnvcuvid"),
    ]:
        prepared.host.root.path(f"{LIBRARIES}/{link}").symlink_to(f"{target}.so.{VERSION}")
    prepared.write("/usr/lib/nvidia/current/nvidia-smi")
    await clock.advance(RECHECK_INTERVAL)

    mounts = prepared.response_for(0).mounts

    for directory in (LIBRARIES, "/usr/lib64", "/usr/local/nvidia/lib64"):
        assert names_in(directory, mounts) == {
            *("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"),
            *("libnvcuvid.so.1", f"libnvidia-gpucomp.so.{VERSION}", "libnvidia-nvvm70.so.4"),
        }
    assert names_in("/usr/bin", mounts) == {"nvidia-smi"}
    assert not any(VERSION in mount.host_path for mount in mounts)


def names_in(directory, mounts):
    places = (os.path.split(mount.container_path) for mount in mounts)
    return {name for parent, name in places if parent == directory}


def test_gbm_wayland_and_vdpau_get_their_libraries_and_files(prepared):
    platforms = "/usr/share/egl/egl_external_platform.d"
    for link, target in {
        "libnvidia-egl-gbm.so.1": "libnvidia-egl-gbm.so.1.1.2",
        "libnvidia-egl-wayland.so.1": "libnvidia-egl-wayland.so.1.1.13",
        "libnvidia-allocator.so.1": f"libnvidia-allocator.so.{VERSION}",
        "vdpau/libvdpau_nvidia.so.1": f"vdpau/libvdpau_nvidia.so.{VERSION}",
    }.items():
        prepared.write(f"{LIBRARIES}/{target}")
        prepared.host.root.path(f"{LIBRARIES}/{link}").symlink_to(target.removeprefix("vdpau/"))
    for name in ("10_nvidia_wayland.json", "15_nvidia_gbm.json", "50_other.json"):
        prepared.write(f"{platforms}/{name}")

    mounts = prepared.response_for(0).mounts

    assert names_in(LIBRARIES, mounts) > {"libnvidia-egl-gbm.so.1", "libnvidia-egl-wayland.so.1"}
    assert names_in(f"{LIBRARIES}/gbm", mounts) == {"nvidia-drm_gbm.so"}
    assert names_in(f"{LIBRARIES}/vdpau", mounts) == {"libvdpau_nvidia.so.1"}
    assert names_in(platforms, mounts) == {"10_nvidia_wayland.json", "15_nvidia_gbm.json"}


async def test_a_daemons_socket_can_be_mounted_while_it_stops_and_restarts(prepared, clock):
    path = prepared.host.root.path("/run/nvidia-persistenced/socket")
    path.parent.mkdir(parents=True)
    for _ in range(2):
        with socket.create_server(str(path), family=socket.AF_UNIX):
            await clock.advance(RECHECK_INTERVAL)
            [mount] = (mount for mount in prepared.response_for(0).mounts if not mount.read_only)
            source = prepared.host.root.path(mount.host_path)
            assert source.samefile(path)
        path.unlink()
        assert source.exists()


def test_a_symlink_in_place_of_a_daemons_socket_is_not_mounted(prepared):
    prepared.write("/etc/shadow")
    path = prepared.host.root.path("/run/nvidia-persistenced/socket")
    path.parent.mkdir(parents=True)
    path.symlink_to(prepared.host.root.path("/etc/shadow"))
    assert all(mount.read_only for mount in prepared.response_for(0).mounts)


def hook_commands(prepared):
    """Returns the commands of the toolkit's hooks, which come before our own hook."""
    *toolkits, own = (hook["args"][4:] for hook in prepared.spec()["containerEdits"]["hooks"])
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
def test_the_spec_has_the_hooks_that_the_toolkit_knows(prepared, files, expected):
    for path, text in files.items():
        prepared.write(path, text)
    prepared.write("/run/cdi/nvidia.yaml", "theirs")
    prepared.prepare()
    assert hook_commands(prepared) == expected
    assert prepared.host.root.read("/run/cdi/nvidia.yaml") == "theirs"


def test_the_toolkit_is_not_asked_for_forward_compatibility_on_geforce(root, clock):
    prepared = PreparedHost(
        root, clock, with_gpu(profile("t4"), 0, identity={"name": "NVIDIA GeForce 4090"})
    )
    prepared.write("/usr/bin/nvidia-cdi-hook", "update-ldcache enable-cuda-compat")
    prepared.prepare()
    assert hook_commands(prepared) == ["/usr/bin/nvidia-cdi-hook update-ldcache"]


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
        prepared.restart()
        prepared.prepare()
        settings = json.loads(prepared.spec()["containerEdits"]["hooks"][-1]["args"][-1])
        return "/dev/nvidia0" not in settings["no_compat_nodes"]

    prepared = PreparedHost(root, clock, with_gpu(profile("t4"), 0, identity={"name": product}))
    assert has_it() is alone
    prepared.write("/usr/bin/nvidia-cdi-hook", "update-ldcache enable-cuda-compat")
    assert has_it() is with_toolkit


def test_without_cdi_nvidias_default_runtime_is_asked_for_the_gpus_by_id(prepared):
    prepared.default_program = "/usr/bin/nvidia-container-runtime"
    direct = prepared.response_for(0, 7, injection={"strategies": ["direct"]})

    response = prepared.response_for(0, 7)

    ids = ",".join(prepared.inventory.gpus[position].id for position in (0, 7))
    assert (response.envs, response.devices) == ({"NVIDIA_VISIBLE_DEVICES": ids}, direct.devices)
    assert len(names_in("/usr/lib", response.mounts)) == len(response.mounts) == 3
    prepared.supports_cdi = True
    assert prepared.response_for(0).cdi_devices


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
def test_nvidias_runtime_is_used_only_if_it_would_honour_the_variable(
    prepared, program, config, expected
):
    prepared.default_program = program
    prepared.write(f"{OPERATOR}/.config/nvidia-container-runtime/config.toml", config)
    prepared.prepare()
    assert prepared.preparer.injection().mode == expected


def test_extra_devices_are_injected_under_every_strategy_if_the_host_has_them(prepared):
    channel = "/dev/nvidia-caps-imex-channels/channel0"
    add_nodes(prepared.host, "/dev/nvidia-fs0", "/dev/infiniband/uverbs0", channel)
    extras = {"features": ["gds", "mofed", "gdrcopy"], "imex_channels": [0]}

    def response(*strategies):
        return prepared.response_for(
            0, injection={**extras, "strategies": strategies, "pass_device_specs": True}
        )

    assert prepared.nodes(response("direct")).keys() > {
        "nvidia-fs0",
        "infiniband/uverbs0",
        channel[5:],
    }
    assert [(problem.severity, "gdrcopy" in problem.seen) for problem in prepared.problems] == [
        ("warning", True)
    ]
    names = [device.name.removeprefix(KIND) for device in response("cdi-cri").cdi_devices]
    assert names[1:] == ["/gds=all", "/mofed=all", "/imex-channel=0"]
    assert [device["name"] for device in prepared.spec("imex-channel")["devices"]] == ["0"]
    both = response("envvar", "volume-mounts")
    assert dict(both.envs) == {
        **dict.fromkeys(("NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY"), "enabled"),
        "NVIDIA_VISIBLE_DEVICES": "/var/run/nvidia-container-devices",
        "NVIDIA_IMEX_CHANNELS": "0",
    }
    assert both.mounts[-1].container_path.endswith("/imex/0")
    assert both.devices[-1].host_path == channel


def test_a_required_channel_that_is_missing_is_a_fault(prepared):
    prepared.prepare(injection={"imex_channels": [0], "imex_required": True})
    assert [(problem.id, problem.severity) for problem in prepared.problems] == [
        ("injection.extra_missing", "fault")
    ]


def test_a_channel_removed_from_the_config_stays_for_checkpointed_responses(prepared):
    add_nodes(prepared.host, "/dev/nvidia-caps-imex-channels/channel0")
    response = prepared.response_for(0, injection={"imex_channels": [0]})
    shutil.rmtree(prepared.host.root.path("/dev/gpunode"))
    prepared.prepare()
    assert "nvidia-caps-imex-channels/channel0" in prepared.nodes(response)


def test_a_driver_without_cuda_is_a_fault(prepared):
    prepared.host.root.path(f"/usr/lib/gpunode-simulation/libcuda.so.{VERSION}").unlink()
    prepared.prepare()
    assert [(problem.id, problem.severity) for problem in prepared.problems] == [
        ("injection.no_cuda", "fault")
    ]
