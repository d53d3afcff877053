"""Finds kubelet's environment variables, which choose its proxy and reach its exec plugin."""

import logging
import re
import shlex
from functools import lru_cache

from gpunode.host import programs
from gpunode.host.processes import Process
from gpunode.host.systemd import has_systemd
from gpunode.kubelet.discovery import Kubelet
from gpunode.util.errors import describe
from gpunode.util.processes import inherited_environment
from gpunode.util.root import Root

log = logging.getLogger(__name__)

TIMEOUT = 10


def kubelet_environment(root: Root, kubelet: Kubelet) -> dict[str, str]:
    """Returns the environment of the running kubelet, or the one that it would get.

    The confined agent may not read another process's environment. It has systemd's default one
    itself, and adds the variables of kubelet's unit to that.
    """
    if kubelet.pid and (text := Process(root, kubelet.pid).read("environ")):
        return _assignments(text.split("\0"))
    environment = inherited_environment()
    if kubelet.unit and has_systemd(root):
        read = _of_running_unit if kubelet.pid else _of_unit
        try:
            environment |= read(root, kubelet)
        except (programs.ProgramError, ValueError) as error:
            log.warning("the variables of %s cannot be read: %s", kubelet.unit, describe(error))
    return environment


def _of_unit(root: Root, kubelet: Kubelet) -> dict[str, str]:
    command = ("systemctl", "show", "--property=Environment,EnvironmentFiles", "--")
    shown = programs.run(root, *command, kubelet.unit or "", timeout=TIMEOUT).stdout
    variables = _assignments(shlex.split(" ".join(re.findall("^Environment=(.*)", shown, re.M))))
    for path in re.findall(r"^EnvironmentFiles=(.*) \(ignore_errors=\w+\)$", shown, re.M):
        text = (root.read(path) or "").replace("\\\n", "")
        for name, value in re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)\s*$", text, re.M):
            variables[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    return variables


# A process keeps the environment with which it started, so systemd is asked once for each.
_of_running_unit = lru_cache(maxsize=1)(_of_unit)


def _assignments(words: list[str]) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in words if "=" in word)
