"""NVIDIA's configuration, in each of the formats that people keep it in."""

import json
import os
import re
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from gpunode.config.profile import ConfigProfile, InjectionConfig, LabelsConfig, Pool
from gpunode.resources.profiles import choose
from gpunode.util.yamlfile import FileError
from helpers.hosts import indexes_by_resource, install_host, plan_for
from lab.support import PROJECT

BARE = """\
version: v1
flags:
  migStrategy: mixed
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
    - name: nvidia.com/gpu
      replicas: 4
"""
EXPECTED = ConfigProfile(
    (Pool("nvidia.com/gpu.shared", instead_of="nvidia.com/gpu", replicas=4),), "mixed"
)
PRINTED = yaml.safe_load(BARE) | {
    "resources": {
        "gpus": [{"pattern": "*", "name": "nvidia.com/gpu"}],
        "mig": [{"pattern": "1g.5gb+me", "name": "nvidia.com/mig-1g.5gb.me"}],
    },
    "imex": {},
}
PRINTED["flags"] |= {"mpsRoot": "", "nvidiaDriverRoot": "/", "useNodeFeatureAPI": None}
PRINTED["sharing"]["timeSlicing"]["resources"][0]["devices"] = "all"
LOG = f"""\
I0102 10:00:00.1       1 main.go:235] "Starting NVIDIA Device Plugin" version=<
\tcommit: abc
 >
I0102 10:00:00.2       1 main.go:353]\x20
Running with config:
{json.dumps(PRINTED, indent=2)}
I0102 10:00:00.3       1 main.go:356] Retrieving plugins.
"""


def block(text, depth):
    return "|-\n" + textwrap.indent(text, "  " * depth)


CONFIG_MAP = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: x}}\ndata:\n  a: {block(BARE, 2)}"
OPERATOR = f"""\
devicePlugin:
  config:
    create: true
    name: profiles
    default: a
    data:
      a: {block(BARE, 4)}"""
FORMS = {
    "bare": BARE,
    "JSON": json.dumps(yaml.safe_load(BARE), indent="\t"),
    "short name and quoted number": BARE.replace("nvidia.com/", "").replace("4", '"4"'),
    "keys in another case": BARE.replace("timeSlicing", "timeslicing"),
    "no version": BARE.removeprefix("version: v1\n"),
    "document marks": f"---\n{BARE}...\n",
    "log": LOG,
    "log with timestamps": textwrap.indent(LOG, "2026-01-02T10:00:00.123Z "),
    "ConfigMap": CONFIG_MAP,
    "ConfigMap as kubectl prints JSON": json.dumps(yaml.safe_load(CONFIG_MAP), indent=4),
    "plugin's chart": f"config:\n  map:\n    default: {block(BARE, 3)}    other: ''\n",
    "operator's chart": f"{OPERATOR}mig: {{strategy: mixed}}\n",
    "ClusterPolicy": f"kind: ClusterPolicy\nspec:\n{textwrap.indent(OPERATOR, '  ')}",
    "our profile": f"profiles:\n  a:\n{textwrap.indent(BARE, '    ')}",
    "beside our keys": f"log_level: debug\n{BARE}",
}
ENCODINGS = {
    "plain": str.encode,
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR alone": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("save", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_and_its_import_give_the_same_settings(load, tmp_path, form, save):
    config = load(save(form))
    assert (choose(config, "").profile, config.warnings) == (EXPECTED, ())

    imported = (
        CliRunner().invoke(gpunode, ["config", "import", str(tmp_path / "config.yaml")]).stdout
    )
    assert "renameByDefault" not in imported
    assert load(imported) == config


def test_the_real_files_are_read(load):
    if "GPUNODE_SAMPLES" not in os.environ:
        pytest.skip("GPUNODE_SAMPLES is not set")
    paths = Path(os.environ["GPUNODE_SAMPLES"], "plugin-config").iterdir()
    configs = {path.stem: load(path.read_bytes()) for path in paths}

    assert configs["bare-defaults"].base_profile.injection.strategies == ("envvar",)
    assert configs["bare-mps-rename-by-default"].base_profile.pools[0].sharing == "mps"
    a100 = configs["configmap-mig-mixed-per-model"].profiles["a100-40gb"]
    assert [pool.replicas for pool in a100.pools] == [8, 2, 2, 3, 7]


def sharing(*resources, **more):
    return json.dumps({"sharing": {"timeSlicing": {"resources": resources}}, **more})


BY_MODEL = {"gpus": [{"pattern": "*T4", "name": "t4"}, {"pattern": "*V100*", "name": "v100"}]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps({"resources": BY_MODEL}), {"v100": "0 2", "t4": "1 3"}),
        (
            sharing({"name": "t4", "replicas": 2}, resources=BY_MODEL),
            {"v100": "0 2", "t4": "1x2 3x2"},
        ),
        (
            sharing(
                {"name": "t4", "replicas": 2, "devices": [3], "rename": "s"}, resources=BY_MODEL
            ),
            {"v100": "0 2", "t4": "1", "s": "3x2"},
        ),
        (sharing({"name": "gpu", "replicas": 2, "devices": 3}), {"gpu": "0x2 1x2 2x2 3"}),
        (sharing({"name": "gpu", "replicas": 2, "devices": ["1"]}), {"gpu": "0 1x2 2 3"}),
    ],
)
def test_resources_rename_and_devices_are_honoured(load, root, text, expected):
    devices, problems = plan_for(load(text).base_profile, install_host(root, "mixed")[1])
    assert (indexes_by_resource(devices), problems) == (expected, [])


def test_every_flag_is_translated(load):
    profile = load("""
        flags:
          gdsEnabled: true
          mofedEnabled: "false"
          useNodeFeatureAPI: false
          plugin:
            passDeviceSpecs: true
            deviceListStrategy: [envvar, cdi-cri]
            deviceIDStrategy: index
            cdiAnnotationPrefix: a.io/
            nvidiaCTKPath: /opt/nvidia-ctk
            sharedDevicesAllocationPolicy: packed
          gfd: {noTimestamp: true, outputFile: /f, machineTypeFile: /m}
        imex: {channelIDs: [0], required: true}
        sharing:
          timeSlicing: {failRequestsGreaterThanOne: true, resources: [{name: gpu, replicas: 2}]}
    """).base_profile
    strategies = "envvar", "cdi-cri"
    assert profile.injection == InjectionConfig(
        strategies, "index", True, "a.io/", "/opt/nvidia-ctk", ("gds",), (0,), True
    )
    assert profile.labels == LabelsConfig("file", "/f", False, "/m")
    assert (profile.pools[0].placement, profile.pools[0].one_per_container) == ("pack", True)


@pytest.mark.parametrize(
    "values",
    [
        "devicePlugin: {enabled: true}\ncdi: {}\n"
        f"migStrategy: single\ndeviceListStrategy: envvar,cdi-cri\n"
        f"config:\n  map:\n    a: {block(BARE, 3)}",
        f"{OPERATOR}  env:\n  - {{name: DEVICE_LIST_STRATEGY, value: 'envvar,cdi-cri'}}\n"
        "mig: {strategy: single}",
    ],
)
def test_a_charts_own_values_win_over_its_profiles(load, values):
    profile = load(values).profiles["a"]
    assert (profile.mig_strategy, profile.injection.strategies) == ("single", ("envvar", "cdi-cri"))
    assert profile.pools == EXPECTED.pools


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flags: {failOnInitError: true}", ":1: flags.failOnInitError: ignored"),
        ("flags:\n  nvidiaDriverRoot: /run/nvidia/driver", ":2: flags.nvidiaDriverRoot: ignored"),
        ("migStrategy: none\ntolerations: []", "tolerations: ignored"),
        ("devicePlugin: {env: [{name: DP_DISABLE_HEALTHCHECKS, value: all}]}", "DP_DISABLE_HEALTH"),
        (CONFIG_MAP + "    novelty: 1", ":15: novelty: ignored"),
    ],
)
def test_a_key_without_effect_gets_a_warning(load, text, words):
    [warning] = load(text).warnings
    assert words in warning


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MEDIUM_BOMB = "\n".join(["version: v1", *BOMB.splitlines()[:12]])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BARE.replace("v1", "v2"), ":1: version: 'v2' is not one of v1"),
        (BARE.replace("4", "1"), "bigger than or equal to 2"),
        (BARE.replace("4", "1000000000"), "smaller than or equal to 32000"),
        (
            CONFIG_MAP.replace("replicas: 4", "replicas: many"),
            ":14: sharing.timeSlicing.resources[0].replicas",
        ),
        (BARE.replace("nvidia.com/gpu", "x" * 60), "longer than 63 characters"),
        (BARE.replace("nvidia.com/gpu", "a b"), "is not valid"),
        (BARE + "      devices: some", "'some' is not a whole number"),
        (BARE + "pools: [{replicas: 2}]", "not both"),
        (f"kind: ConfigMap\ndata:\n  a: {block(BOMB, 2)}", "more than the limit of 20000 values"),
        (json.dumps({"profiles": dict.fromkeys(map(str, range(65)), "")}), "limit of 64 profiles"),
        (json.dumps({"profiles": dict.fromkeys(map(str, range(64)), MEDIUM_BOMB)}), None),
        ("kind: List\nitems: []", "must be one ConfigMap"),
        ("config: {name: elsewhere}", "in the ConfigMap elsewhere"),
        ("default_profile: a", "there is no profile named a"),
        ("profiles: {a: {log_level: debug}}", "profiles.a.log_level: unknown key"),
        ("pools: [{exclude: true, replicas: 2}]", "cannot have `replicas`"),
        ("pools: [{sharing: mps}]", "needs `replicas`"),
        ("pools: [{gpus: []}]", "the list is empty"),
        ("pools: [{resource: kubernetes.io/gpu}]", "is not valid"),
        ("injection: {strategies: [auto, envvar]}", "`auto` cannot be combined"),
    ],
)
def test_a_bad_file_is_refused_quickly_with_its_cause(load, text, words):
    started = time.process_time()
    if words:
        with pytest.raises(FileError) as caught:
            load(text)
        assert words in str(caught.value)
    else:
        assert load(text).warnings
    assert time.process_time() - started < 3


def test_a_profile_changes_only_what_it_names(load):
    config = load("""
        pools: [{gpus: [0], exclude: true}]
        injection: {features: gds}
        profiles: {ours: {injection: {ids: index}}, theirs: {version: v1}}
    """)
    native, imported = config.profiles.values()
    assert (native.pools, native.injection.features) == (config.base_profile.pools, ("gds",))
    assert (imported.pools, imported.injection) == ((), config.base_profile.injection)


@pytest.mark.parametrize(
    ("text", "label", "expected"),
    [
        ("profiles: {a: , b: }", "b", "b"),
        ("profiles: {a: , b: }", "c", "keep"),
        ("profiles: {a: , b: }", "", None),
        ("profiles: {a: , default: }", "", "default"),
        ("{profiles: {a: , default: }, default_profile: a}", "", "a"),
        ("profiles: {a: }", "", "a"),
        ("{profiles: {a: }, profile_fallbacks: [empty]}", "", None),
        ("{profiles: {a: , b: }, profile_fallbacks: [named, single]}", "", "keep"),
        ("{}", "", None),
        ("{}", "a", "keep"),
    ],
)
def test_a_profile_is_chosen_by_the_label_then_the_default_then_the_fallbacks(
    load, text, label, expected
):
    choice = choose(load(text), label)
    assert (choice.name if choice else "keep") == expected


EXAMPLES = re.findall(
    r"```yaml\n# (\S+): (.*?)\n(.*?)```",
    (PROJECT / "docs/guides/configuration-examples.md").read_text(),
    re.S,
)


@pytest.mark.parametrize(("host", "promised", "text"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_in_the_docs_advertises_what_it_says(load, root, host, promised, text):
    devices, problems = plan_for(choose(load(text), "").profile, install_host(root, host)[1])
    counts = Counter(device.config.resource for device in devices for _ in device.device_ids)
    assert (sorted(f"{name}={n}" for name, n in counts.items()), problems) == (promised.split(), [])
