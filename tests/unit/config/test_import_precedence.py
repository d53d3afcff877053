"""`config import` produces the settings that NVIDIA's plugin really ran with."""

import json

import pytest
import yaml
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from gpunode.config.profile import InjectionConfig
from gpunode.resources.profiles import choose
from gpunode.util.yamlfile import FileError

MIXED = {"migStrategy": "mixed"}
OLD, NEW = {"version": "v25.3.2"}, {"version": "v25.3.3"}
ENV = {"MIG_STRATEGY": "mixed"}
SINGLE = {"strategy": "single"}
SHARING = {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 2}]}}


def profile_data(flags):
    return {"a": json.dumps({"version": "v1", "flags": flags, "sharing": SHARING})}


def operator(flags=MIXED, env=None, args=(), **values):
    config = {"create": True, "name": "profiles", "default": "a", "data": profile_data(flags)}
    variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
    return {"devicePlugin": {"config": config, "env": variables, "args": args}, **values}


def policy(spec, **metadata):
    return {"kind": "ClusterPolicy", "metadata": {"name": "site", **metadata}, "spec": spec}


def plugin_chart(flags=MIXED, **values):
    return {"config": {"map": profile_data(flags)}, **values}


@pytest.fixture
def run_import(tmp_path):
    def run_import(*documents):
        paths = [tmp_path / f"{number}.json" for number in range(len(documents))]
        for path, document in zip(paths, documents, strict=True):
            path.write_text(json.dumps(document, indent=1))
        return CliRunner().invoke(gpunode, ["config", "import", *map(str, paths)])

    return run_import


@pytest.fixture
def imported_profile(run_import, load):
    """Imports the documents, and returns the config profile of a Node with no profile label."""

    def imported_profile(*documents):
        result = run_import(*documents)
        assert result.stdout, result.stderr
        return choose(load(result.stdout), "").profile

    return imported_profile


@pytest.mark.parametrize(
    ("document", "strategy"),
    [
        (operator(), "single"),
        (operator(mig={}), "single"),
        (operator(mig={"strategy": "none"}), "none"),
        (operator(mig={"strategy": None}), "mixed"),
        (operator({}, mig={"strategy": ""}), "none"),
        (operator(env=ENV, mig=SINGLE, operator=NEW), "mixed"),
        (operator(env=ENV, mig=SINGLE, operator=OLD), "single"),
        (operator(env=ENV, validator=OLD), "single"),
        (operator(env=ENV, mig={"strategy": "mixed"}), "mixed"),
        (operator(env=ENV, mig_strategy="none"), "none"),
        (policy(operator({}, ENV)), "mixed"),
        (policy(operator(env=ENV, mig=SINGLE, validator={"version": "v25.10.0"})), "mixed"),
        (
            policy(operator(env=ENV, mig=SINGLE), labels={"app.kubernetes.io/version": "v24.9.2"}),
            "single",
        ),
        (
            policy(operator(env=ENV, mig=SINGLE), labels={"helm.sh/chart": "gpu-operator-v26.3.0"}),
            "mixed",
        ),
        (operator(env={"MIG": "none"}, args=["--mig-strategy=$(MIG)"]), "none"),
        (policy(operator(env={"MIG": "single", "MIG_STRATEGY": "$(MIG)"})), "single"),
        (operator(gfd={"env": [{"name": "MIG_STRATEGY", "value": "none"}]}), "single"),
        (operator(env={"MIG_STRATEGY": "mixed"}, args=["--mig-strategy=none"]), "none"),
        (operator(args=["--pass-device-specs", "--mig-strategy", "none"]), "none"),
        (operator(args=["sleep 1; exec nvidia-device-plugin --mig-strategy=none"]), "none"),
        (operator(args=["/bin/entrypoint.sh", "--mig-strategy=none"]), "single"),
        (operator(mig_strategy="none"), "none"),
        ({"driver": {"enabled": False}}, "single"),
        ({"USER-SUPPLIED VALUES": None, "toolkit": {"enabled": False}}, "single"),
        ({"devicePlugin": {"version": "v0.17.0"}}, "single"),
        (policy({"devicePlugin": {"enabled": True}}), "none"),
        (policy(operator()), "mixed"),
        (policy(operator(mig={"strategy": "single"})), "single"),
        (plugin_chart(), "mixed"),
        (plugin_chart({}), "none"),
        (plugin_chart(migStrategy=None), "mixed"),
        (plugin_chart(migStrategy="single"), "single"),
        ({"runtimeClassName": "nvidia", "devicePlugin": {"enabled": True}}, "none"),
        ({"cdi": {"nvidiaHookPath": "/opt/hook"}}, "none"),
    ],
)
def test_the_mig_strategy_is_the_one_that_the_plugin_had(
    imported_profile, load, document, strategy
):
    assert imported_profile(document).mig_strategy == strategy
    assert choose(load(json.dumps(document)), "").profile.mig_strategy == strategy


@pytest.mark.parametrize(
    ("document", "advice"),
    [
        (operator(env=ENV), "as mig.strategy"),
        (operator(env=ENV, mig=SINGLE, operator={"version": "latest"}), "as mig.strategy"),
        (policy(operator(env=ENV, mig=SINGLE)), "as spec.mig.strategy"),
        (operator(env={"GDS_ENABLED": "false"}, gds={"enabled": True}), "under `injection`"),
        (
            operator(env={"DEVICE_LIST_STRATEGY": "envvar"}, cdi={"enabled": True}),
            "under `injection`",
        ),
    ],
)
def test_a_variable_that_wins_only_in_some_releases_is_ambiguous(load, document, advice):
    with pytest.raises(
        FileError, match=rf"devicePlugin.env: \w+: the value is ambiguous: .* {advice}$"
    ):
        load(json.dumps(document))


ARGS = "devicePlugin:\n  args:\n  - --pass-device-specs\n  - "
VARIABLE = "mig: {strategy: null}\ndevicePlugin:\n  env:\n  - "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARGS + "--mig-strategy=$(MIG)", "devicePlugin.args: --mig-strategy: the reference"),
        (ARGS + "--mig-strategy=both", "devicePlugin.args: --mig-strategy: 'both' is not one of"),
        (
            ARGS + "--mig-stratgy=none",
            "devicePlugin.args: --mig-stratgy: unknown flag; did you mean",
        ),
        (VARIABLE + "{name: MIG_STRATEGY, value: both}", "devicePlugin.env: MIG_STRATEGY: 'both'"),
        (
            VARIABLE + "{name: MIG_STRATEGY, valueFrom: {}}",
            "devicePlugin.env: MIG_STRATEGY: `valueFrom`",
        ),
        ("kind: ClusterPolicy\nspec:\n  mig:\n    strategy: both", "spec.mig.strategy: 'both'"),
        ("\n\n\nmigStrategy: both", "migStrategy: 'both'"),
    ],
)
def test_a_bad_flag_is_named_by_the_key_and_line_that_the_file_has(load, text, message):
    with pytest.raises(FileError) as caught:
        load(text)
    [error] = str(caught.value).splitlines()
    assert f"config.yaml:4: {message}" in error


@pytest.mark.parametrize(
    "text",
    [
        VARIABLE + "{name: NVIDIA_DRIVER_ROOT, valueFrom: {configMapKeyRef: {name: a, key: b}}}",
        VARIABLE + "{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}",
        ARGS + "--nvidia-driver-root=$(ROOT)",
    ],
)
def test_an_unresolvable_value_only_gets_a_warning_if_its_flag_has_no_effect(load, text):
    [warning] = load(text).warnings
    assert "config.yaml:4: devicePlugin." in warning


def test_an_overridden_flag_gets_a_warning_that_names_what_overrides_it(run_import):
    [warning] = run_import(operator()).stderr.splitlines()
    assert "flags.migStrategy: ignored" in warning
    assert "the chart's default for mig.strategy sets MIG_STRATEGY" in warning
    assert run_import(operator({"migStrategy": "single"})).stderr == ""


def test_the_strategy_is_stated_if_it_is_known_and_otherwise_gets_a_warning(run_import):
    assert yaml.safe_load(run_import(policy({})).stdout) == {"mig_strategy": "none"}
    for document in ({"flags": MIXED}, {"kind": "ConfigMap", "data": profile_data(MIXED)}):
        assert "does not show the plugin's environment variables" in run_import(document).stderr


def test_a_failed_export_is_not_imported_as_the_defaults(run_import):
    result = run_import(None)
    assert (result.stdout, "holds no settings" in result.stderr) == ("", True)


def test_values_that_fit_both_charts_are_refused_until_they_say_which(load):
    both = "devicePlugin: {enabled: true}\ngfd: {enabled: true}\n"
    with pytest.raises(FileError, match="fit both"):
        load(both)
    assert load(both + "migStrategy: none").base_profile.mig_strategy == "none"
    assert load(both + "mig: {strategy: single}").base_profile.mig_strategy == "single"
    assert load(both + "mig_strategy: mixed").base_profile.mig_strategy == "mixed"


def test_a_config_map_that_is_only_named_is_read_with_the_variables_applied(
    run_import, imported_profile
):
    plugin = {"config": {"name": "shared", "default": "a"}}
    values = policy({"mig": {"strategy": "single"}, "devicePlugin": plugin})
    config_map = {"kind": "ConfigMap", "metadata": {"name": "shared"}, "data": profile_data(MIXED)}

    result = imported_profile(values, config_map)

    assert (result.mig_strategy, result.pools[0].replicas) == ("single", 2)
    assert "config import THIS_FILE CONFIGMAP_FILE" in run_import(values).stderr
    assert "come first" in run_import(config_map, values).stderr
    wrong_config_map = config_map | {"metadata": {"name": "other"}}
    assert "not the ConfigMap shared" in run_import(values, wrong_config_map).stderr
    broken = config_map | {"data": profile_data({"migStratgy": "none"})}
    assert "1.json:7: flags.migStratgy" in run_import(values, broken).stderr


PLUGIN_FLAGS = {
    "deviceListStrategy": "volume-mounts",
    "deviceIDStrategy": "index",
    "passDeviceSpecs": False,
    "cdiAnnotationPrefix": "a.io/",
}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (operator({"plugin": PLUGIN_FLAGS}), {}),
        (
            operator({"plugin": PLUGIN_FLAGS}, cdi={"enabled": False}),
            {"annotation_prefix": "a.io/"},
        ),
        (
            operator({"plugin": PLUGIN_FLAGS}, {"DEVICE_LIST_STRATEGY": "envvar"}),
            {"strategies": ("envvar",), "pass_device_specs": True},
        ),
        (
            operator({"gdsEnabled": False}, gds={"enabled": True}),
            {"features": ("gds", "mofed")},
        ),
        (
            operator(
                {"gdrcopyEnabled": True},
                {"MOFED_ENABLED": "0"},
                gds={"enabled": True},
                operator=NEW,
            ),
            {"features": ("gds", "gdrcopy")},
        ),
        (
            operator({}, {"MOFED_ENABLED": "0"}, gds={"enabled": True}, operator=OLD),
            {"features": ("gds", "mofed")},
        ),
        (
            operator({}, {"MOFED_ENABLED": "1"}, gds={"enabled": True}),
            {"features": ("gds", "mofed")},
        ),
        (operator({}, {"DEVICE_LIST_STRATEGY": "envvar"}, cdi={"enabled": True}, operator=OLD), {}),
        (operator({"mofedEnabled": False}, driver={"rdma": {"enabled": True}}), {}),
        (operator({}, {"NVIDIA_CTK_PATH": "/opt/ctk"}), {"hook_program": "/opt/ctk"}),
        (plugin_chart({"mofedEnabled": True}, gdsEnabled=True), {"features": ("gds", "mofed")}),
        # The chart passes on only a real boolean.
        (plugin_chart({}, gdsEnabled="true"), {}),
        (plugin_chart({}, cdi={"nvidiaHookPath": "/opt/hook"}), {"hook_program": "/opt/hook"}),
    ],
)
def test_the_other_flags_have_the_same_precedence(imported_profile, document, expected):
    assert imported_profile(document).injection == InjectionConfig(**expected)


def test_variables_reach_a_profiles_pools_and_labels(imported_profile):
    gfd = {"env": [{"name": "USE_NODE_FEATURE_API", "value": "true"}]}
    packed = {"SHARED_DEVICES_ALLOCATION_POLICY": "packed"}

    result = imported_profile(operator({"useNodeFeatureAPI": False}, packed, gfd=gfd))

    assert (result.pools[0].placement, result.labels.output) == ("pack", "node")
