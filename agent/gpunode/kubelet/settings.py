"""Reads kubelet's flags and configuration, wherever its distribution has them."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from typing import Any

from gpunode.host.processes import Process
from gpunode.kubelet.layouts import (
    ENVIRONMENT_FILES,
    LAYOUTS,
    MICROK8S_ARGUMENTS,
    SNAP_VARIABLES,
    Distribution,
)
from gpunode.util.root import Root


def flag(arguments: Sequence[str], *names: str) -> str | None:
    """Returns a flag's value, or None if the flag is absent or empty."""
    return flag_as_given(arguments, *names) or None


def flag_as_given(arguments: Sequence[str], *names: str) -> str | None:
    """Returns a flag's value as a Go program reads it: the last, after "=" or as the next word."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], None], strict=False):
        name, equals, attached = word.partition("=")
        if name in names:
            value = attached if equals else following
    return value


def switch(arguments: Sequence[str], name: str) -> bool | None:
    """Returns a boolean flag's value, or None if it is absent. It never takes the next word."""
    given = [word.partition("=") for word in arguments if word.partition("=")[0] == name]
    return (not given[-1][1] or given[-1][2].lower() in ("1", "t", "true")) if given else None


def arguments_of(root: Root, distribution: Distribution, process: Process | None) -> list[str]:
    """Returns kubelet's arguments, from its process or from the distribution's files."""
    if distribution is Distribution.MICROK8S:
        text = root.read(MICROK8S_ARGUMENTS) or ""
        for name, value in SNAP_VARIABLES.items():
            text = text.replace(f"${{{name}}}", value).replace(f"${name}", value)
        return _words(text)
    if distribution is Distribution.K3S:
        return _k3s_arguments(root, process)
    if process:
        return process.arguments
    if distribution is not Distribution.PLAIN:
        return []
    assignments = _words("\n".join(root.read(path) or "" for path in ENVIRONMENT_FILES))
    values = (re.sub(r"^[A-Za-z_]+=", "", assignment) for assignment in assignments)
    return [word for value in values for word in value.split()]


def _k3s_arguments(root: Root, process: Process | None) -> list[str]:
    """Returns kubelet's flags from among k3s's own settings, since k3s has kubelet built in."""
    words = [
        word
        for name, values in _rancher_settings(root, "/etc/rancher/k3s/config.yaml").items()
        for value in values
        for word in (f"--{name}", value)
    ]
    # k3s overwrites its arguments with one string, and mostly leaves the flags out of it.
    words += " ".join(process.arguments).split() if process else []
    arguments = []
    for name, value in re.findall(r"--([a-z-]+)[=\0]([^\0]*)", "\0".join(words)):
        if name == "kubelet-arg":
            arguments.append(f"--{value.lstrip('-')}")
        elif name in ("data-dir", "container-runtime-endpoint"):
            arguments.append(f"--{name}={value}")
    return arguments


def data_directory_of(
    root: Root, distribution: Distribution, arguments: Sequence[str]
) -> str | None:
    """Returns the directory in which the distribution keeps its files, if it has one."""
    layout = LAYOUTS[distribution]
    if distribution in (Distribution.RKE2, Distribution.K0S):
        kubeconfig = flag(arguments, "--kubeconfig") or ""
        inside = layout.kubeconfigs[0].removeprefix("{data}")
        if kubeconfig.endswith(inside):
            return kubeconfig.removesuffix(inside)
    if distribution is Distribution.RKE2:
        chosen = _rancher_settings(root, "/etc/rancher/rke2/config.yaml").get("data-dir")
        return chosen[-1] if chosen else layout.data_directory
    return flag(arguments, "--data-dir") or layout.data_directory


def read_settings(root: Root, config: str | None, drop_ins: str) -> dict[str, str]:
    """Returns the top-level strings and booleans of kubelet's config file and its drop-ins.

    A boolean is returned as "true" or "false".
    """
    files = [config] if config else []
    names = (root.names(drop_ins) or []) if drop_ins else []
    files += [posixpath.join(drop_ins, name) for name in names if name.endswith(".conf")]
    settings = {name: value for path in files for name, value in _entries(root, path)}
    return {
        name: value if isinstance(value, str) else str(value).lower()
        for name, value in settings.items()
        if isinstance(value, str | bool)
    }


def _rancher_settings(root: Root, config: str) -> dict[str, list[str]]:
    """Returns the settings of k3s or RKE2. A key replaces earlier values unless it ends in `+`."""
    names = root.names(f"{config}.d") or ()
    drop_ins = [f"{config}.d/{name}" for name in names if name.lower().endswith((".yaml", ".yml"))]
    settings: dict[str, list[str]] = {}
    for path in (config, *drop_ins):
        for key, value in _entries(root, path):
            name = key.removesuffix("+")
            earlier = settings.get(name, []) if key != name else []
            items = value if isinstance(value, list) else [value]
            settings[name] = earlier + [item for item in items if item and isinstance(item, str)]
    return settings


def _entries(root: Root, path: str) -> list[tuple[str, Any]]:
    """Returns the top-level keys and values of a YAML or JSON file, or none if it is invalid."""
    # These imports are late because the agent's start rarely needs them.
    from gpunode.util import goyaml
    from gpunode.util.yamlfile import FileError, read_bytes

    try:
        file = root.path(path)
        document = goyaml.first_document(read_bytes(file), file) if root.exists(path) else None
    except (FileError, ValueError):
        return []
    return [(str(key.value), goyaml.to_python(value)) for key, value in goyaml.entries(document)]


def _words(text: str) -> list[str]:
    """Splits text into words as a shell does, line by line, so a stray quote affects one line."""
    words = []
    for line in text.replace("\\\n", " ").replace("\0", "").splitlines():
        try:
            words += shlex.split(line, comments=True)
        except ValueError:
            words += line.replace('"', " ").replace("'", " ").split()
    return words
