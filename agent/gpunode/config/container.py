"""The variables and arguments with which gpu-operator starts NVIDIA's plugin."""

import re
from typing import Any, NamedTuple

import yaml

from gpunode.config import spelling
from gpunode.config.document import UNUSED, Reader, children
from gpunode.config.overrides import FLAGS, Overrides
from gpunode.util import goyaml
from gpunode.util.yamlfile import is_null

# The second names that the plugin and gpu-feature-discovery have for a variable.
ALIASES = {
    "NVIDIA_CTK_PATH": "NVIDIA_CDI_HOOK_PATH",
    "DRIVER_ROOT_CTR_PATH": "CONTAINER_DRIVER_ROOT",
    "GFD_USE_NODE_FEATURE_API": "USE_NODE_FEATURE_API",
}
# Variables that they really read, and that have no key in the plugin's file.
OTHER_VARIABLES = (
    *("CDI_DISABLE_HOOKS", "CDI_ENABLED", "CDI_FEATURE_FLAGS", "CONFIG_FILE", "KUBELET_SOCKET"),
    *("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS"),
    *("GFD_CONFIG_FILE", "GFD_FAIL_ON_INIT_ERROR", "GFD_MIG_STRATEGY"),
    *("NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_MIG_MONITOR_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
LABEL_VARIABLES = {name for name in FLAGS if name.startswith("GFD_")} | {"USE_NODE_FEATURE_API"}
ARGUMENT = re.compile(r"""(?:^|\s)--?([a-z][a-z-]+)(?:(=|\s+(?!-))["']?([^\s"';&|]*))?""")
REFERENCE = re.compile(r"\$\((\w+)\)")
# Earlier releases set their own variables after those of `devicePlugin.env`.
ENV_WINS_SINCE = (25, 3, 3)
VERSION = re.compile(r"(?:gpu-operator-)?v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})")
VERSION_PATHS = (
    ("operator", "version"),
    ("metadata", "labels", "app.kubernetes.io/version"),
    ("metadata", "labels", "helm.sh/chart"),
    # The validator is released with the operator, under the same number.
    ("validator", "version"),
    ("spec", "validator", "version"),
)

Values = dict[str, Any]


class Switch(NamedTuple):
    """A variable that the operator sets because of a key."""

    # None for one that depends on the operator's installation.
    value: str | None
    key: str


class PluginContainer:
    """Collects the plugin's flags from the operator's Helm values or from a ClusterPolicy."""

    def __init__(self, node: yaml.Node, prefix: str, reader: Reader, decided: set[str]) -> None:
        """`prefix` leads to the operator's keys. Our own keys replace the `decided` variables."""
        self.overrides = Overrides(node, reader)
        self._prefix = prefix
        self._reader = reader
        self._decided = decided
        self._version = _version_of(node)
        # The variables for which the operator's release decides whether `env` wins.
        self._switches: dict[str, Switch] = {}

    def set_default_strategy(self) -> None:
        self._switches["MIG_STRATEGY"] = Switch("single", "the chart's default for mig.strategy")
        self.overrides.set("MIG_STRATEGY", "single", "the chart's default for mig.strategy")

    def read(self, spec: Values) -> None:
        """Sets the flags from the weakest to the strongest: the operator's own, `env`, `args`."""
        plugin = spec.get("devicePlugin", {})
        env = plugin.get("env", [])
        arguments = self._arguments(plugin.get("args", []), env)
        self._decided = self._decided | arguments.keys()
        self._set_own_variables(spec)
        self._set_variables(env, "devicePlugin.env", set(FLAGS))
        self._set_variables(spec.get("gfd", {}).get("env", []), "gfd.env", LABEL_VARIABLES)
        for variable, (name, value) in arguments.items():
            self._set(variable, value, f"{self._prefix}devicePlugin.args", name)
        if "DEVICE_LIST_STRATEGY" in self.overrides and "PASS_DEVICE_SPECS" not in self.overrides:
            self.overrides.set("PASS_DEVICE_SPECS", "true", "the operator")

    def _set_own_variables(self, spec: Values) -> None:
        # These say how a container gets its GPUs, which `auto` decides for a host.
        masked = ["PASS_DEVICE_SPECS", "DEVICE_LIST_STRATEGY", "DEVICE_ID_STRATEGY"]
        has_toolkit = spec.get("toolkit", {}).get("enabled", True)
        if spec.get("cdi", {}).get("enabled", True):
            masked += ["CDI_ANNOTATION_PREFIX", *(["NVIDIA_CDI_HOOK_PATH"] if has_toolkit else [])]
        for variable in masked:
            self.overrides.mask(variable, "the operator")
        # CDI was off by default in the releases that set these after `env`.
        if spec.get("cdi", {}).get("enabled"):
            key = f"{self._prefix}cdi.enabled"
            self._switches["DEVICE_LIST_STRATEGY"] = Switch("envvar,cdi-annotations", key)
            self._switches["CDI_ANNOTATION_PREFIX"] = Switch("nvidia.cdi.k8s.io/", key)
            if has_toolkit:
                self._switches["NVIDIA_CDI_HOOK_PATH"] = Switch(None, key)

        if spec.get("driver", {}).get("rdma", {}).get("enabled"):
            self.overrides.set_default("MOFED_ENABLED", "true")
        if spec.get("gdrcopy", {}).get("enabled"):
            self.overrides.set("GDRCOPY_ENABLED", "true", f"{self._prefix}gdrcopy.enabled")
        if spec.get("gds", {}).get("enabled"):
            for variable in ("GDS_ENABLED", "MOFED_ENABLED"):
                self._switches[variable] = Switch("true", f"{self._prefix}gds.enabled")
                self.overrides.set(variable, "true", f"{self._prefix}gds.enabled")
        strategy = spec.get("mig", {}).get("strategy")
        if strategy and goyaml.plain(strategy) not in (None, ""):
            key = f"{self._prefix}mig.strategy"
            self._switches["MIG_STRATEGY"] = Switch(str(strategy.value), key)
            self.overrides.set("MIG_STRATEGY", strategy, key)

    def _set_variables(self, entries: list[Values], key: str, effective: set[str]) -> None:
        source, real = self._prefix + key, (*FLAGS, *ALIASES, *OTHER_VARIABLES)
        # A variable's first name wins over its second, wherever each stands in the list.
        for at, entry in sorted(enumerate(entries), key=lambda each: _name(each[1]) not in ALIASES):
            place, name = entry["name"], _name(entry)
            variable, label = ALIASES.get(name, name), f"{source}: {name}"
            value = _expanded(entry.get("value") or _text_at(place, ""), entries[:at])
            if name not in real and (meant := spelling.misspelt(name, real)):
                self._reader.refuse(place, label, f"unknown variable; did you mean {meant}?")
            elif variable not in effective:
                self._reader.warn(place, label, UNUSED)
            elif "valueFrom" in entry and not is_null(entry["valueFrom"]):
                self._note_unreadable(variable, place, label, "`valueFrom`")
            elif self._env_wins(variable, value, label):
                self._set(variable, value, source, name)

    def _env_wins(self, variable: str, value: yaml.Node, label: str) -> bool:
        """Whether an entry of `env` reached the plugin. Refuses it if the file cannot tell."""
        switch = self._switches.get(variable)
        if not switch or (self._version and self._version >= ENV_WINS_SINCE):
            return True
        if switch.value and not self.overrides.differs(variable, value, switch.value):
            return True
        if self._version:
            reason = f"ignored, as it was by gpu-operator before v25.3.3: {switch.key} wins"
            self._reader.warn(value, label, reason)
        elif variable in self._decided:
            self._reader.warn(value, label, "ignored: another setting wins")
        else:
            is_strategy = variable == "MIG_STRATEGY"
            place = f"as {self._prefix}mig.strategy" if is_strategy else "under `injection`"
            self._reader.refuse(
                value,
                label,
                f"ambiguous: {switch.key} sets it to {switch.value or 'another value'}, which wins "
                "only before gpu-operator v25.3.3, and this file names no release. Delete this "
                f"entry and, if the plugin's log shows its value, write that {place}",
            )
        return False

    def _set(self, variable: str, value: yaml.Node, source: str, name: str) -> None:
        if isinstance(value, yaml.ScalarNode) and "$" in value.value:
            self._note_unreadable(variable, value, f"{source}: {name}", "the reference with `$`")
        else:
            self.overrides.set(variable, value, source, name)

    def _note_unreadable(self, variable: str, place: yaml.Node, label: str, what: str) -> None:
        """A value that is not in the file is a mistake only for a flag that has an effect here."""
        schema = FLAGS[variable].schema
        if "ignored" in schema:
            self._reader.warn(place, label, f"ignored. {schema['description']}")
        else:
            self._reader.refuse(place, label, f"{what} cannot be followed; write the value itself")

    def _arguments(
        self, args: list[yaml.Node], env: list[Values]
    ) -> dict[str, tuple[str, yaml.Node]]:
        """Each flag's name and value, by its variable.

        Older operators pass `args` to the plugin. Newer ones run the first as a shell command.
        """
        key = f"{self._prefix}devicePlugin.args"
        for node in args:
            if not isinstance(node, yaml.ScalarNode):
                self._reader.refuse(node, key, "expected a single value")
        words = [_expanded(node, env) for node in args if isinstance(node, yaml.ScalarNode)]
        words = words if words and words[0].value.startswith("-") else words[:1]
        real = (*FLAGS, *ALIASES, *OTHER_VARIABLES)
        names = {name.lower().replace("_", "-"): name for name in real}
        text = " ".join(word.value for word in words)
        command = re.split(r"nvidia-device-plugin(?=\s|$)", text)[-1]
        given: dict[str, tuple[str, yaml.Node]] = {}
        for name, separator, value in ARGUMENT.findall(command):
            place = next(word for word in reversed(words) if f"-{name}" in word.value)
            variable = ALIASES.get(names.get(name, ""), names.get(name))
            if variable in FLAGS:
                kind = FLAGS[variable].schema.get("type")
                if kind == "boolean" and separator != "=":
                    value = "true"
                elif kind == "array" and variable in given:
                    value = f"{given[variable][1].value},{value}"
                given[variable] = f"--{name}", _text_at(place, value)
            elif not variable and (meant := spelling.misspelt(name, names)):
                self._reader.refuse(place, f"{key}: --{name}", f"did you mean --{meant}?")
            else:
                self._reader.warn(place, f"{key}: --{name}", UNUSED)
        return given


def _version_of(root: yaml.Node) -> tuple[int, ...] | None:
    """The operator's release, if the file tells it."""
    for path in VERSION_PATHS:
        node: yaml.Node | None = root
        for name in path:
            node = children(node).get(name)
        if isinstance(node, yaml.ScalarNode) and (found := VERSION.match(node.value)):
            return tuple(map(int, found.groups()))
    return None


def _expanded(node: yaml.Node, env: list[Values]) -> yaml.Node:
    """The value with each `$(NAME)` replaced from `env`, as Kubernetes does.

    A variable whose own value is long or has a reference is not followed, which bounds the result.
    """
    if not isinstance(node, yaml.ScalarNode) or "$(" not in node.value:
        return node
    texts = {_name(entry): str(entry["value"].value) for entry in env if "value" in entry}
    known = {name: text for name, text in texts.items() if len(text) <= 256 and "$" not in text}
    return _text_at(
        node, REFERENCE.sub(lambda found: known.get(found[1], found[0]), node.value, 64)
    )


def _name(entry: Values) -> str:
    return str(entry["name"].value)


def _text_at(place: yaml.Node, text: str) -> yaml.Node:
    return yaml.ScalarNode("", text, place.start_mark)
