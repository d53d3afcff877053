"""Prints compatibility.md from the schemas by which NVIDIA's files are read."""

from collections.abc import Iterator
from typing import Any

from gpunode.config import charts, nvidia

INTRODUCTION = """\
# Coming from NVIDIA's device plugin

`make docs` generates this page from the schemas. It follows k8s-device-plugin v0.20.0.

Wherever our configuration is read, so is NVIDIA's: the `version: v1` file, the plugin's log with
"Running with config", a ConfigMap, either chart's Helm values, or a ClusterPolicy. Our own keys may
stand beside theirs. `gpunode config import FILE` prints our equivalent. Where Helm values or a
ClusterPolicy only name their ConfigMap, run `gpunode config import FILE CONFIGMAP` with both.

**Upstream discards `resources`, `rename` and `devices`, and we honour them,** so a file that has
them may advertise other names than it did. We also differ where upstream would exit, or would offer
what cannot work: see [MIG and MPS](pools.md#mig). Labels are in [labels.md](labels.md).

## Mistakes

NVIDIA's plugin skips keys that it does not know. We tell a mistake from a key without effect:

| A key that is | Result |
|---|---|
| Misspelt, singular for plural, in snake_case or at the wrong depth | An error that suggests the \
real key. The same goes for the names of variables and flags |
| In another case | Read where the plugin reads it, which is everywhere in its file but inside \
`timeSlicing`, `mps` and the entries of lists. Otherwise an error |
| NVIDIA's, but without effect on a host | A warning from `config check` and in the journal |
| Like no known key, as one from a later release may be | A warning. Directly in `sharing` or \
in an entry of `resources`, where it may be meant to select GPUs, and in a MIG layout, an error |
| `devices` with an empty value | An error, as upstream |
| Given twice | The last one counts, with a warning |

These files are read as Go reads YAML: `010` is 8, `y` is true, and `<<` replaces the keys above it.
Only the first document of the plugin's file or of a MIG layout counts.

## Which setting wins

As upstream, the first of these that sets a flag decides it, in every profile:

1. The operator's `devicePlugin.args`.
2. The operator's `devicePlugin.env`.
3. The variables that a chart or the operator sets, such as `MIG_STRATEGY` from `mig.strategy`.
4. The profile's own file. A flag that loses gets a warning.

Our own keys, written beside NVIDIA's, win over the variables.

Before gpu-operator v25.3.3, the variables from `mig.strategy`, `gds.enabled` and `cdi.enabled` won
over `devicePlugin.env`. We take the release from `operator.version`, a ClusterPolicy's
`app.kubernetes.io/version` or `helm.sh/chart` label, or `validator.version`. If the file has none,
an entry of `env` that disagrees with such a key, or with the chart's default strategy, is an
error. Delete the entry, and write the value that the plugin's log shows as `mig.strategy` or under
`injection`.

`$(NAME)` in `args` or `env` is replaced from `env`. Any other reference, and `valueFrom`, is an
error for a flag that has an effect here, and otherwise a warning.

| Where nothing sets `MIG_STRATEGY` | The strategy is |
|---|---|
| The operator's Helm values | `single`, the chart's default, whatever the profiles say |
| A ClusterPolicy, or the plugin's Helm values | The profile's, or else `none` |
| Values that fit both charts, such as `gfd: {enabled: true}` alone | Unknown, which is an error. \
Add `migStrategy` or `mig.strategy` |

The plugin's file and its ConfigMap do not show the variables, so `config import` warns that the
plugin may have had another strategy. The plugin's log shows what it really used.

The operator always sets `DEVICE_LIST_STRATEGY`, `DEVICE_ID_STRATEGY` and `PASS_DEVICE_SPECS`, so a
profile's values for those never count. Unless `env` or `args` has them, our defaults apply.

## The file

The variables are not read from the agent's environment.

| Key | Variable | Here |
|---|---|---|"""
WRAPPED = """
## Around the file

A ConfigMap's `data` becomes `profiles`. It does not say which profile is the default: a sole one
is, unless you add `profile_fallbacks: [empty]`, as the operator has it.

| In | Key | Here |
|---|---|---|"""
OTHERS = """
## Outside the file

| Upstream | Here |
|---|---|
| The label `nvidia.com/device-plugin.config` | Chooses a [profile](pools.md#profiles) |
| `DEFAULT_CONFIG`, `FALLBACK_STRATEGIES` | `default_profile`, `profile_fallbacks` |
| `CONFIG_FILE`, SIGHUP | `--config`, and the same |
| `DP_DISABLE_HEALTHCHECKS`, `DP_ENABLE_HEALTHCHECKS` | Ignored: see [`health.rules`](health.md) |
| `CDI_FEATURE_FLAGS`, `CDI_DISABLE_HOOKS` | Ignored: see the [hooks](injection.md#cdi) |
| `KUBELET_SOCKET` | Ignored: kubelet's path is a constant |"""


def keys(schema: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    for name, child in schema.get("properties", {}).items():
        if "description" in child:
            mark = "Ignored. " if "ignored" in child else ""
            yield f"`{prefix}{name}`", child, mark + child["description"]
        yield from keys(child, f"{prefix}{name}.")
        yield from keys(child.get("items", {}), f"{prefix}{name}[].")


print(INTRODUCTION)
for key, schema, text in keys(nvidia.SCHEMA):
    print(
        f"| {key} | {'`{}`'.format(schema['variable']) if 'variable' in schema else ''} | {text} |"
    )
print(WRAPPED)
for wrapper in charts.SCHEMAS.values():
    shown = (each for each in keys(wrapper) if "ignored" not in each[1])
    for position, (key, _, text) in enumerate(shown):
        print(f"| {'' if position else wrapper['title']} | {key} | {text} |")
print(OTHERS)
