"""The API server through kubectl, which knows every way of logging in."""

import copy
import json
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlencode, urlsplit

from gpunode.util.errors import GpunodeError, describe

# The API server records under this name which fields were ours to set.
MANAGER = "gpunode-fleet"
TIMEOUT = 120
MAX_CONFLICTS = 20
POLL_INTERVAL = 2

# As the API server gives it.
Object = dict[str, Any]


class ClusterError(GpunodeError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        found = re.search(r"Error from server \((\w+)\)", message)
        self.reason = found[1] if found else None


@dataclass(frozen=True)
class Cluster:
    kubectl: Sequence[str]
    dry_run: bool

    def get(self, path: str) -> Any:
        return self._call("get", path)

    def items(self, path: str, **query: str) -> list[Object]:
        return list(self.get(f"{path}?{urlencode(query)}")["items"])

    def pods_on(self, node: str) -> list[Object]:
        return self.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")

    def create(self, path: str, body: Object) -> None:
        if not self.dry_run:
            self._call("create", path, body)

    def edit(self, path: str, change: Callable[[Object], None]) -> bool:
        """Whether `change` changed it. If another writer comes between, it is applied afresh."""
        for _ in range(MAX_CONFLICTS):
            change(edited := copy.deepcopy(current := self.get(path)))
            try:
                if edited != current and not self.dry_run:
                    self._call("replace", f"{path}?fieldManager={MANAGER}", edited)
            except ClusterError as error:
                if error.reason != "Conflict":
                    raise
            else:
                return bool(edited != current)
        raise GpunodeError(f"{path} keeps changing under us")

    def wait_until_none(self, remaining: Callable[[], list[str]], timeout: float) -> list[str]:
        """Returns what remains when the time is up."""
        deadline = time.monotonic() + timeout
        while (left := [] if self.dry_run else remaining()) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        return left

    def _call(self, verb: str, path: str, body: Object | None = None) -> Any:
        options, prefix = self._destination
        arguments = [*options, "--request-timeout=30s", verb, f"--raw={prefix}{path}"]
        return self._run(arguments + ([] if body is None else ["--filename=-"]), body)

    @cached_property
    def _destination(self) -> tuple[list[str], str]:
        """The options that keep kubectl on one cluster, and the path of that cluster's URL.

        With `--raw`, kubectl before 1.34 drops that path, and later ones keep it. Behind a proxy
        such as Rancher, the rest of the URL is another cluster. So kubectl is given the server
        without its path, and each request has the path in front, which every version reads alike.
        """
        try:
            config = self._run(["config", "view", "--minify", "--output=json"])
        except ClusterError as error:
            if "current-context must exist" in str(error):
                return [], ""  # As in a pod, where kubectl uses the service account.
            raise
        # Named, so that a `kubectl config use-context` meanwhile does not move a drain.
        options = [f"--context={config['current-context']}"]
        cluster = config["clusters"][0]["cluster"] if config["clusters"] else {}
        url = urlsplit(cluster.get("server", ""))
        if prefix := url.path.rstrip("/") if url.netloc else "":
            options.append(f"--server={url.scheme}://{url.netloc}")
            # kubectl forgets the kubeconfig's name for the server when it is given --server.
            options.append(f"--tls-server-name={cluster.get('tls-server-name', '')}")
        return options, prefix

    def _run(self, arguments: Sequence[str], body: Object | None = None) -> Any:
        command = [*self.kubectl, *arguments]
        try:
            done = subprocess.run(
                command, input=json.dumps(body), capture_output=True, text=True, timeout=TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ClusterError(f"kubectl cannot be run: {describe(error)}") from None
        if done.returncode:
            raise ClusterError(done.stderr.strip().rpartition("\n")[2] or "kubectl failed")
        return json.loads(done.stdout)


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{name}"


def name_of(thing: Object) -> str:
    return "{namespace}/{name}".format(**thing["metadata"])


def controller_of(thing: Object) -> Object:
    owners = thing["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def put(mapping: Object, key: str, inner: str, value: str | None) -> None:
    """Set or remove one of an object's labels, annotations or selectors."""
    if value is not None:
        mapping[key] = {**(mapping.get(key) or {}), inner: value}
    elif inner in (mapping.get(key) or ()):
        del mapping[key][inner]
