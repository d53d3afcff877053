"""Runs the credential plugin that a kubeconfig names under `exec`, as client-go does."""

import json
import posixpath
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gpunode.host import programs
from gpunode.util.root import Root

TIMEOUT = 30
# A credential is used for this long at most, which is how one that has been revoked gets replaced.
MAX_AGE = 300
# A credential that expires within this time is not used again.
EXPIRY_MARGIN = 30


class ExecPluginError(Exception):
    """The plugin could not be run, or gave no credential."""


@dataclass(frozen=True)
class ExecCredential:
    """What a plugin has printed: a token, a certificate with its key, or both."""

    token: str = field(repr=False)
    certificate: bytes
    key: bytes = field(repr=False)
    # In seconds since 1970.
    usable_until: float


# The latest credential, by everything that went into the plugin's run.
_cache: dict[str, ExecCredential] = {}


def exec_credential(
    root: Root, kubeconfig: str, config: Any, cluster: Any, environment: Mapping[str, str]
) -> ExecCredential:
    """Returns the plugin's credential. `config` and `cluster` are sections of the kubeconfig."""
    try:
        command = [_program(root, kubeconfig, config, environment), *(config.get("args") or ())]
        spec = {
            "interactive": False,
            "cluster": cluster if config.get("provideClusterInfo") else None,
        }
        request = {"apiVersion": config["apiVersion"], "kind": "ExecCredential", "spec": spec}
        variables = {each["name"]: each["value"] for each in config.get("env") or ()}
        variables = {**environment, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)}
        if not all(isinstance(text, str) for text in (*command, *variables.values())):
            raise TypeError
    except (AttributeError, KeyError, TypeError):
        expected = "apiVersion and command, and strings in args and env"
        raise ExecPluginError(f"the user's exec section must have {expected}") from None
    key = repr((root, command, variables))
    credential = _cache.get(key)
    if not credential or time.time() >= credential.usable_until:
        credential = _run(root, command, variables)
        _cache.clear()
        _cache[key] = credential
    return credential


def _program(root: Root, kubeconfig: str, config: Any, environment: Mapping[str, str]) -> str:
    name: str = config["command"]
    if "/" in name:
        return posixpath.join(posixpath.dirname(kubeconfig), name)
    paths = (posixpath.join(each, name) for each in environment.get("PATH", "").split(":"))
    return next(
        (path for path in paths if path.startswith("/") and programs.find(root, path)), name
    )


def _run(root: Root, command: list[str], variables: Mapping[str, str]) -> ExecCredential:
    try:
        done = programs.run(root, *command, timeout=TIMEOUT, check=False, environment=variables)
    except programs.ProgramError as error:
        raise ExecPluginError(f"the credential plugin failed: {error}") from None
    plugin = f"the credential plugin {command[0]}"
    # Standard output is never quoted, since it may contain a credential.
    if done.returncode:
        message = " ".join(done.stderr.split())[-300:] or "it gave no reason"
        raise ExecPluginError(f"{plugin} ended with exit status {done.returncode}: {message}")
    try:
        status = json.loads(done.stdout)["status"]
        credential = ExecCredential(
            (status.get("token") or "").strip(),
            (status.get("clientCertificateData") or "").encode(),
            (status.get("clientKeyData") or "").encode(),
            _usable_until(status.get("expirationTimestamp")),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ExecPluginError(f"{plugin} did not print an ExecCredential") from None
    if not credential.token and not credential.certificate:
        raise ExecPluginError(f"{plugin} printed neither a token nor a certificate")
    return credential


def _usable_until(expiry: str | None) -> float:
    latest = time.time() + MAX_AGE
    if not expiry:
        return latest
    # Before Python 3.11, fromisoformat reads neither a Z nor every fraction of a second.
    parsed = datetime.strptime(re.sub(r"\.\d+", "", expiry), "%Y-%m-%dT%H:%M:%S%z")
    return min(latest, parsed.timestamp() - EXPIRY_MARGIN)
