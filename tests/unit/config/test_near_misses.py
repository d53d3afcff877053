"""A near miss of a valid key is an error in every format, and a valid key never is."""

import json
import os
import time
from pathlib import Path

import pytest

from gpunode.config.compat import helm, plugin_config
from gpunode.config.compat.mig_parted import read_layout
from gpunode.config.config_file import read_config
from gpunode.util.yamlfile import FileError

SHARED = "sharing.timeSlicing.resources[0]"
PLUGIN = "migStrategy: none\n"
OPERATOR = "operator: {}\n"
POLICY = "kind: ClusterPolicy\n"


def entry(more):
    return f"sharing: {{timeSlicing: {{resources: [{{name: gpu, {more}}}]}}}}"


def in_config_map(text):
    return json.dumps({"kind": "ConfigMap", "data": {"a": text}})


@pytest.mark.parametrize(
    ("text", "suggestion"),
    [
        (entry("replicas: 2, device: [0]"), f"{SHARED}.devices"),
        (entry("replicas: 2, Devices: [0]"), f"{SHARED}.devices"),
        (entry("replicas: 2, deviceIDs: [0]"), f"{SHARED}.devices"),
        *(
            (entry(f"replicas: 2, {typed}: [0]"), f"{SHARED}.devices")
            for typed in ("devcie", "devise", "divice", "devs", "dev")
        ),
        ("version: v1\nshared: {}", "sharing"),
        ("version: v1\nshare: {}", "sharing"),
        ("version: v1\ntimeSharing: {}", "sharing"),
        ("version: v1\nfalg: {}", "flags"),
        ("sharing: {timeSharing: {}}", "sharing.timeSlicing"),
        (POLICY + "spec: {devicePlugin: {config: {dflt: a}}}", "spec.devicePlugin.config.default"),
        (entry("replcas: 2"), f"{SHARED}.replicas"),
        (entry("replicaCount: 2"), f"{SHARED}.replicas"),
        (entry("replicas: 2, renmae: a"), f"{SHARED}.rename"),
        (entry("replicas: 2, gpus: [0]"), "resources.gpus"),
        (entry("replicas: 2, count: 1"), "pools[].count"),
        (entry("replicas: 2, renameByDefault: true"), "sharing.timeSlicing.renameByDefault"),
        ("sharing: {mps: {devices: [0]}}", "sharing.mps.resources[].devices"),
        ("sharing: {mps: {RenameByDefault: true}}", "sharing.mps.renameByDefault"),
        ("sharing: {time_slicing: {}}", "sharing.timeSlicing"),
        ("sharing: {timeSlice: {}}", "sharing.timeSlicing"),
        ("sharing: {resources: []}", "sharing.timeSlicing.resources"),
        ("flags: {mig-strategy: mixed}", "flags.migStrategy"),
        ("flags: {deviceIDStrategy: index}", "flags.plugin.deviceIDStrategy"),
        ("flags: {plugin: {migStratgy: mixed}}", "flags.migStrategy"),
        ("flags: {log_level: debug}", "log_level at the top of the file"),
        ("resources: {gpu: []}", "resources.gpus"),
        ("resources: {mig: [{patern: a, name: b}]}", "resources.mig[0].pattern"),
        ("imex: {channelID: 0}", "imex.channelIDs"),
        ("version: v1\nmigStrategy: mixed", "flags.migStrategy"),
        ("version: v1\nsharring: {}", "sharing"),
        ("version: v1\nlog_levl: debug", "log_level"),
        ("sharring: {}", "sharing"),
        ("replicas: 4", "pools[].replicas"),
        ("pools: [{replica: 2}]", "pools[0].replicas"),
        ("pools: []\ndcgm: {mig: gpus}", "metrics.dcgm"),
        ("mig_strategy: none\nenabled: false", "metrics.enabled"),
        ("profiles: {a: {version: v1, pool: []}}", "pools"),
        (in_config_map(entry("replcas: 2")), f"{SHARED}.replicas"),
        (in_config_map("migStrategy: mixed"), "flags.migStrategy"),
        ("kind: ConfigMap\nData: {}", "data"),
        ("kind: ConfigMap\nmetadata: {data: {}}", "data at the top of the file"),
        ("kind: ConfigMap\nsharing: {}", "data.NAME.sharing"),
        ("kind: Configmap", "ConfigMap"),
        ("Kind: ConfigMap", "kind"),
        ("runtimeClassName: a\nMigStrategy: mixed", "migStrategy"),
        (PLUGIN + "tolerrations: []", "tolerations"),
        (PLUGIN + "config: {maps: {}}", "config.map"),
        (PLUGIN + "config: {fallbackStrategy: [empty]}", "config.fallbackStrategies"),
        (PLUGIN + "config: {sharing: {}}", "config.map.NAME.sharing"),
        (PLUGIN + "passDeviceSpecs: true", "config.map.NAME.flags.plugin.passDeviceSpecs"),
        (PLUGIN + "gfd: {noTimestamps: true}", "gfd.noTimestamp"),
        (PLUGIN + "image: {}\nconfig: {}\nmig: {strategy: mixed}", "migStrategy"),
        ("mps: {resources: []}", "config.map.NAME.sharing.mps.resources"),
        (OPERATOR + "mig: {stratgy: mixed}", "mig.strategy"),
        (OPERATOR + "toolkit: {}\nmigStrategy: mixed", "mig.strategy"),
        (OPERATOR + "deviceplugin: {}", "devicePlugin"),
        (OPERATOR + "devicePlugin: {default: a}", "devicePlugin.config.default"),
        (OPERATOR + "devicePlugin: {env: [{name: A, values: b}]}", "devicePlugin.env[0].value"),
        (OPERATOR + "devicePlugin: {env: [{name: mig_strategy, value: mixed}]}", "MIG_STRATEGY"),
        (OPERATOR + "devicePlugin: {args: [--mig-stratgy=mixed]}", "--mig-strategy"),
        (OPERATOR + "gds: {enable: true}", "gds.enabled"),
        ("devicePlugin: {confg: {}}", "devicePlugin.config"),
        (POLICY + "specs: {}", "spec"),
        (POLICY + "spec: {}\nmig: {strategy: mixed}", "spec.mig"),
        (POLICY + "spec: {MIG: {strategy: mixed}}", "spec.mig"),
    ],
)
def test_a_near_miss_is_the_only_error_and_suggests_the_valid_key(load, text, suggestion):
    with pytest.raises(FileError) as caught:
        load(text)
    [error] = str(caught.value).splitlines()
    assert error.endswith(f"did you mean {suggestion}?")


@pytest.mark.parametrize("typed", ["gpu", "indices", "uuids", "priority"])
@pytest.mark.parametrize(
    "text",
    [
        "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2, KEY: [0]}]}}",
        "sharing: {mps: {resources: [{name: gpu, replicas: 2, KEY: [0]}]}}",
        "resources: {gpus: [{name: a, pattern: b, KEY: [0]}]}",
        "resources: {mig: [{name: a, pattern: b, KEY: [0]}]}",
    ],
)
def test_any_unknown_key_in_a_resources_entry_is_refused(load, text, typed):
    for form in (str, in_config_map):
        with pytest.raises(FileError, match=rf"\[0\]\.{typed}: unknown key"):
            load(form(text.replace("KEY", typed)))


def test_a_dotted_path_as_in_helm_set_is_not_accepted_as_a_key(load):
    with pytest.raises(FileError, match="write a dotted path as nested keys"):
        load(OPERATOR + "mig.strategy: mixed")


def test_a_misspelt_key_of_a_mig_layout_is_not_also_missing(tmp_path):
    path = tmp_path / "layout.yaml"
    path.write_text("version: v1\nmig-configs:\n  a: [{devices: all, migEnabled: false}]")
    with pytest.raises(FileError) as caught:
        read_layout(path, None)
    [error] = str(caught.value).splitlines()
    assert error.endswith("did you mean mig-configs.a[0].mig-enabled?")


def test_keys_that_the_plugin_takes_in_any_case_are_read(load):
    config = load("Flags: {MIGSTRATEGY: mixed, Plugin: {deviceIdStrategy: index}}")
    assert (config.base_profile.mig_strategy, config.base_profile.injection.ids) == (
        "mixed",
        "index",
    )

    with pytest.raises(FileError, match=r"flags\.migStrategy: this key is already set on line 1"):
        load("flags: {migstrategy: mixed, migStrategy: none}")


@pytest.mark.parametrize(
    "text",
    [
        "flags: {someFutureFlag: true}",
        "flags: {plugin: {CDIEnabled: true}}",
        "sharing: {timeSlicing: {enabled: true}}",
        "sharing: {mig: {strategy: none}}",
        PLUGIN + "x-common: &common {a: b}",
        OPERATOR + "vgpuDriver: {}",
        PLUGIN + "resources: {limits: {cpu: 1}}",
        OPERATOR.replace("{}", "{}\nmig: {enabled: true}"),
        "devicePlugin: {env: [{name: GFD_MIG_STRATEGY, value: mixed}]}",
        "devicePlugin: {env: [{name: NVIDIA_MIG_MONITOR_DEVICES, value: all}]}",
    ],
)
def test_a_key_without_effect_or_unlike_any_known_key_only_gets_a_warning(load, text):
    assert "ignored" in load(text).warnings[-1]


def keys_with_sections(schema, sections=()):
    for name, child in schema.get("properties", {}).items():
        yield sections, name
        yield from keys_with_sections(child, (*sections, name))
    if "items" in schema:
        yield from keys_with_sections(schema["items"], (*sections, 0))


@pytest.mark.parametrize(
    ("schema", "format_keys"),
    [
        (plugin_config.SCHEMA, {"version": "v1"}),
        (helm.PLUGIN_CHART, {"image": {}, "tolerations": []}),
        (helm.OPERATOR, {"operator": {}, "validator": {}}),
    ],
    ids=["file", "plugin's chart", "operator"],
)
def test_every_key_that_we_read_is_recognised_with_two_letters_swapped(load, schema, format_keys):
    for sections, name in keys_with_sections(schema):
        tree = {name[1] + name[0] + name[2:]: "x"}
        for section in reversed(sections):
            tree = [tree] if section == 0 else {section: tree}
        with pytest.raises(FileError, match=rf"did you mean (\S+\.)?{name}\?"):
            load(json.dumps(format_keys | tree))


def test_thousands_of_unknown_keys_are_refused_quickly(load):
    started = time.process_time()
    with pytest.raises(FileError, match="more than the limit of 1000 unknown keys"):
        load(OPERATOR + "".join(f"quite_unknown_{n}: 1\n" for n in range(9000)))
    assert time.process_time() - started < 5


@pytest.mark.skipif("GPUNODE_SAMPLES" not in os.environ, reason="GPUNODE_SAMPLES is not set")
def test_no_key_in_the_real_files_is_unknown():
    paths = list(Path(os.environ["GPUNODE_SAMPLES"], "plugin-config").iterdir())
    assert paths
    assert [
        line for path in paths for line in read_config(path).warnings if "unknown" in line
    ] == []
