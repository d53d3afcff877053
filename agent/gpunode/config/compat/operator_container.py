"""Works out the variables and arguments with which gpu-operator starts NVIDIA's plugin."""

import re
from typing import Any, NamedTuple

import yaml

from gpunode.config import suggestions
from gpunode.config.compat.plugin_flags import FLAGS, FlagOverrides
from gpunode.config.schema_reader import NO_EFFECT, SchemaReader
from gpunode.config.yaml_nodes import children
from gpunode.util import goyaml
from gpunode.util.yamlfile import is_null

# The plugin and gpu-feature-discovery accept these second names for some variables.
ALIASES = {
    "NVIDIA_CTK_PATH": "NVIDIA_CDI_HOOK_PATH",
    "DRIVER_ROOT_CTR_PATH": "CONTAINER_DRIVER_ROOT",
    "GFD_USE_NODE_FEATURE_API": "USE_NODE_FEATURE_API",
}
# Those two programs also read these variables, which have no key in the plugin's config file.
OTHER_VARIABLES = (
    *("CDI_DISABLE_HOOKS", "CDI_ENABLED", "CDI_FEATURE_FLAGS", "CONFIG_FILE", "KUBELET_SOCKET"),
    *("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS"),
    *("GFD_CONFIG_FILE", "GFD_FAIL_ON_INIT_ERROR", "GFD_MIG_STRATEGY"),
    *("NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_MIG_MONITOR_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
LABEL_VARIABLES = {name for name in FLAGS if name.startswith("GFD_")} | {"USE_NODE_FEATURE_API"}
ARGUMENT = re.compile(r"""(?:^|\s)--?([a-z][a-z-]+)(?:(=|\s+(?!-))["']?([^\s"';&|]*))?""")
REFERENCE = re.compile(r"\$\((\w+)\)")
# Earlier releases of gpu-operator set their own variables last, overriding `devicePlugin.env`.
ENV_WINS_SINCE = (25, 3, 3)
VERSION = re.compile(r"(?:gpu-operator-)?v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})")
VERSION_PATHS = (
    ("operator", "version"),
    ("metadata", "labels", "app.kubernetes.io/version"),
    ("metadata", "labels", "helm.sh/chart"),
    # The validator is released with the operator, under the same version number.
    ("validator", "version"),
    ("spec", "validator", "version"),
)

Values = dict[str, Any]


class OperatorVariable(NamedTuple):
    """The value that the operator gives a variable, and the key that makes it do so."""

    # The value is None if it depends on how the operator was installed.
    value: str | None
    key: str


class PluginContainer:
    """Collects the plugin's flags from the operator's Helm values or from a ClusterPolicy."""

    def __init__(
        self, node: yaml.Node, prefix: str, reader: SchemaReader, overridden: set[str]
    ) -> None:
        """`prefix` is the path to the operator's keys: `spec.` in a ClusterPolicy.

        `overridden` names the variables that gpunode's own keys in the same file override.
        """
        self.overrides = FlagOverrides(node, reader)
        self._prefix = prefix
        self._reader = reader
        self._overridden = overridden
        self._version = _operator_version(node)
        # For these variables, the operator's release decides whether `env` overrides them.
        self._operator_variables: dict[str, OperatorVariable] = {}

    def set_default_strategy(self) -> None:
        """Applies the Helm chart's default MIG strategy."""
        self._operator_variables["MIG_STRATEGY"] = OperatorVariable(
            "single", "the chart's default for mig.strategy"
        )
        self.overrides.set("MIG_STRATEGY", "single", "the chart's default for mig.strategy")

    def read(self, spec: Values) -> None:
        """Sets the flags in rising order of precedence: the operator's own, `env`, `args`."""
        plugin = spec.get("devicePlugin", {})
        env = plugin.get("env", [])
        arguments = self._arguments(plugin.get("args", []), env)
        self._overridden = self._overridden | arguments.keys()
        self._set_operator_variables(spec)
        self._set_variables(env, "devicePlugin.env", set(FLAGS))
        self._set_variables(spec.get("gfd", {}).get("env", []), "gfd.env", LABEL_VARIABLES)
        for variable, (name, value) in arguments.items():
            self._set(variable, value, f"{self._prefix}devicePlugin.args", name)
        if "DEVICE_LIST_STRATEGY" in self.overrides and "PASS_DEVICE_SPECS" not in self.overrides:
            self.overrides.set("PASS_DEVICE_SPECS", "true", "the operator")

    def _set_operator_variables(self, spec: Values) -> None:
        # The operator always sets these, so a profile's values never applied. They control how a
        # container gets its GPUs, which gpunode's `auto` strategy chooses for each host.
        masked = ["PASS_DEVICE_SPECS", "DEVICE_LIST_STRATEGY", "DEVICE_ID_STRATEGY"]
        has_toolkit = spec.get("toolkit", {}).get("enabled", True)
        if spec.get("cdi", {}).get("enabled", True):
            masked += ["CDI_ANNOTATION_PREFIX", *(["NVIDIA_CDI_HOOK_PATH"] if has_toolkit else [])]
        for variable in masked:
            self.overrides.mask(variable, "the operator")
        # Only an explicit `cdi.enabled` counts here, because CDI was off by default in the releases
        # whose own variables overrode `env`.
        if spec.get("cdi", {}).get("enabled"):
            key = f"{self._prefix}cdi.enabled"
            self._operator_variables["DEVICE_LIST_STRATEGY"] = OperatorVariable(
                "envvar,cdi-annotations", key
            )
            self._operator_variables["CDI_ANNOTATION_PREFIX"] = OperatorVariable(
                "nvidia.cdi.k8s.io/", key
            )
            if has_toolkit:
                self._operator_variables["NVIDIA_CDI_HOOK_PATH"] = OperatorVariable(None, key)

        if spec.get("driver", {}).get("rdma", {}).get("enabled"):
            self.overrides.set_default("MOFED_ENABLED", "true")
        if spec.get("gdrcopy", {}).get("enabled"):
            self.overrides.set("GDRCOPY_ENABLED", "true", f"{self._prefix}gdrcopy.enabled")
        if spec.get("gds", {}).get("enabled"):
            for variable in ("GDS_ENABLED", "MOFED_ENABLED"):
                self._operator_variables[variable] = OperatorVariable(
                    "true", f"{self._prefix}gds.enabled"
                )
                self.overrides.set(variable, "true", f"{self._prefix}gds.enabled")
        strategy = spec.get("mig", {}).get("strategy")
        if strategy and goyaml.to_python(strategy) not in (None, ""):
            key = f"{self._prefix}mig.strategy"
            self._operator_variables["MIG_STRATEGY"] = OperatorVariable(str(strategy.value), key)
            self.overrides.set("MIG_STRATEGY", strategy, key)

    def _set_variables(self, entries: list[Values], key: str, effective: set[str]) -> None:
        """Applies an `env` list. A variable that is not in `effective` only gets a warning."""
        source, known = self._prefix + key, (*FLAGS, *ALIASES, *OTHER_VARIABLES)
        # A variable's first name wins over its second, whatever their order in the list.
        for index, entry in sorted(
            enumerate(entries), key=lambda item: _name(item[1]) not in ALIASES
        ):
            position, name = entry["name"], _name(entry)
            variable, key_path = ALIASES.get(name, name), f"{source}: {name}"
            value = _expand_references(
                entry.get("value") or _text_at(position, ""), entries[:index]
            )
            if name not in known and (suggestion := suggestions.find_misspelling(name, known)):
                self._reader.add_error(
                    position, key_path, f"unknown variable; did you mean {suggestion}?"
                )
            elif variable not in effective:
                self._reader.add_warning(position, key_path, NO_EFFECT)
            elif "valueFrom" in entry and not is_null(entry["valueFrom"]):
                self._report_unresolvable(variable, position, key_path, "`valueFrom`")
            elif self._env_wins(variable, value, key_path):
                self._set(variable, value, source, name)

    def _env_wins(self, variable: str, value: yaml.Node, key_path: str) -> bool:
        """Returns whether an entry of `env` reached the plugin.

        The entry is an error if the answer depends on an operator version that the file omits.
        """
        operator_variable = self._operator_variables.get(variable)
        if not operator_variable or (self._version and self._version >= ENV_WINS_SINCE):
            return True
        if operator_variable.value and not self.overrides.differs(
            variable, value, operator_variable.value
        ):
            return True
        if self._version:
            winner = operator_variable.key
            reason = f"ignored, because {winner} overrides it in gpu-operator before v25.3.3"
            self._reader.add_warning(value, key_path, reason)
        elif variable in self._overridden:
            self._reader.add_warning(
                value, key_path, "ignored, because another setting overrides it"
            )
        else:
            is_strategy = variable == "MIG_STRATEGY"
            target = f"as {self._prefix}mig.strategy" if is_strategy else "under `injection`"
            other_value = operator_variable.value or "another value"
            self._reader.add_error(
                value,
                key_path,
                f"the value is ambiguous: {operator_variable.key} sets this variable to "
                f"{other_value}, which wins only in gpu-operator before v25.3.3, and this file "
                "does not name the operator's version. Delete this entry. If the plugin's log "
                f"shows this entry's value, write that value {target}",
            )
        return False

    def _set(self, variable: str, value: yaml.Node, source: str, name: str) -> None:
        if isinstance(value, yaml.ScalarNode) and "$" in value.value:
            self._report_unresolvable(
                variable, value, f"{source}: {name}", "the reference with `$`"
            )
        else:
            self.overrides.set(variable, value, source, name)

    def _report_unresolvable(
        self, variable: str, position: yaml.Node, key_path: str, reference: str
    ) -> None:
        """Reports a value that is kept outside the file.

        That is an error only for a flag that has an effect in gpunode, and otherwise a warning.
        """
        schema = FLAGS[variable].schema
        if "ignored" in schema:
            self._reader.add_warning(position, key_path, f"ignored. {schema['description']}")
        else:
            reason = f"{reference} cannot be resolved from this file; write the value itself"
            self._reader.add_error(position, key_path, reason)

    def _arguments(
        self, args: list[yaml.Node], env: list[Values]
    ) -> dict[str, tuple[str, yaml.Node]]:
        """Returns the name and value of each flag in `args`, by the flag's variable.

        Older operators pass `args` to the plugin. Newer ones run the first as a shell command.
        """
        key = f"{self._prefix}devicePlugin.args"
        for node in args:
            if not isinstance(node, yaml.ScalarNode):
                self._reader.add_error(node, key, "each argument must be a single value")
        words = [
            _expand_references(node, env) for node in args if isinstance(node, yaml.ScalarNode)
        ]
        words = words if words and words[0].value.startswith("-") else words[:1]
        known = (*FLAGS, *ALIASES, *OTHER_VARIABLES)
        names = {name.lower().replace("_", "-"): name for name in known}
        text = " ".join(word.value for word in words)
        command = re.split(r"nvidia-device-plugin(?=\s|$)", text)[-1]
        given: dict[str, tuple[str, yaml.Node]] = {}
        for name, separator, value in ARGUMENT.findall(command):
            position = next(word for word in reversed(words) if f"-{name}" in word.value)
            variable = ALIASES.get(names.get(name, ""), names.get(name))
            if variable in FLAGS:
                kind = FLAGS[variable].schema.get("type")
                if kind == "boolean" and separator != "=":
                    value = "true"
                elif kind == "array" and variable in given:
                    value = f"{given[variable][1].value},{value}"
                given[variable] = f"--{name}", _text_at(position, value)
            elif not variable and (suggestion := suggestions.find_misspelling(name, names)):
                self._reader.add_error(
                    position, f"{key}: --{name}", f"unknown flag; did you mean --{suggestion}?"
                )
            else:
                self._reader.add_warning(position, f"{key}: --{name}", NO_EFFECT)
        return given


def _operator_version(root: yaml.Node) -> tuple[int, ...] | None:
    """Returns the operator's version, or None if the file does not state it."""
    for path in VERSION_PATHS:
        node: yaml.Node | None = root
        for name in path:
            node = children(node).get(name)
        if isinstance(node, yaml.ScalarNode) and (found := VERSION.match(node.value)):
            return tuple(map(int, found.groups()))
    return None


def _expand_references(node: yaml.Node, env: list[Values]) -> yaml.Node:
    """Returns the value with each `$(NAME)` replaced from `env`, as Kubernetes does.

    To bound the size of the result, a variable is not expanded if its own value is long or contains
    a reference.
    """
    if not isinstance(node, yaml.ScalarNode) or "$(" not in node.value:
        return node
    texts = {_name(entry): str(entry["value"].value) for entry in env if "value" in entry}
    expandable = {
        name: text for name, text in texts.items() if len(text) <= 256 and "$" not in text
    }
    return _text_at(
        node, REFERENCE.sub(lambda found: expandable.get(found[1], found[0]), node.value, 64)
    )


def _name(entry: Values) -> str:
    return str(entry["name"].value)


def _text_at(position: yaml.Node, text: str) -> yaml.Node:
    """Returns a scalar node for `text`, with the line number of `position`."""
    return yaml.ScalarNode("", text, position.start_mark)
