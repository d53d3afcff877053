"""Prints compatibility.md from the schemas by which NVIDIA's files are read."""

from collections.abc import Iterator
from typing import Any

from gpunode.config import nvidia, wrappers

INTRODUCTION = """\
# Coming from NVIDIA's device plugin

`make docs` generates this page from the schemas. It follows k8s-device-plugin v0.20.0.

Wherever our configuration is read, so is NVIDIA's: the `version: v1` file, the plugin's log with
"Running with config", a ConfigMap, either chart's Helm values, or a ClusterPolicy. Our own keys may
stand beside theirs. `gpunode config import FILE` prints our equivalent. A key that is unknown or
ignored gets a warning from `config check` and in the journal.

**Upstream discards `resources`, `rename` and `devices`, and we honour them,** so a file that has
them may advertise other names than it did. We also differ where upstream would exit, or would offer
what cannot work: see [MIG and MPS](pools.md#mig). Labels are in [labels.md](labels.md).

## The file

The variables count only in the operator's `devicePlugin.env`, and not in the agent's environment.

| Key | Variable | Here |
|---|---|---|"""
WRAPPED = """
## Around the file

The plugin's chart also takes each flag by its name, and `compatWithCPUManager` for
`passDeviceSpecs`. As upstream, such values win over every profile. A ConfigMap does not say which
profile is the default: a sole one is, unless you add `profile_fallbacks: [empty]`, as the operator
has it.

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
| `KUBELET_SOCKET` | Ignored: kubelet's path is a constant |
| The operator's `cdi.enabled` | Ignored: `auto` uses CDI where it works |"""


def keys(schema: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    for name, child in schema.get("properties", {}).items():
        if "description" in child:
            mark = "Ignored. " if child.get("ignored", ["*"]) != ["*"] else ""
            yield f"`{prefix}{name}`", child, mark + child["description"]
        yield from keys(child, f"{prefix}{name}.")
        yield from keys(child.get("items", {}), f"{prefix}{name}[].")


print(INTRODUCTION)
for key, schema, text in keys(nvidia.SCHEMA):
    print(
        f"| {key} | {'`{}`'.format(schema['variable']) if 'variable' in schema else ''} | {text} |"
    )
print(WRAPPED)
for wrapper in wrappers.SCHEMAS.values():
    shown = (each for each in keys(wrapper) if "ignored" not in each[1])
    for position, (key, _, text) in enumerate(shown):
        print(f"| {'' if position else wrapper['title']} | {key} | {text} |")
print(OTHERS)
