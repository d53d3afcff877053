"""Reaches the API server as the user, through kubectl, which knows every way of logging in."""

import json
import re
import subprocess
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from gpunode.k8s.api import Api, ApiError, Method, Object
from gpunode.util.errors import describe

TIMEOUT = 120
VERBS = {"GET": "get", "POST": "create", "PUT": "replace"}


class KubectlApi(Api):
    """Runs `kubectl VERB --raw` for each request."""

    def __init__(self, kubectl: str, kubeconfig: str, dry_run: bool = False) -> None:
        super().__init__(dry_run)
        self._command = [kubectl, f"--kubeconfig={kubeconfig}"]

    def request(self, method: Method, path: str, body: Object | None = None) -> Any:
        options, prefix = self._destination
        arguments = [*options, "--request-timeout=30s", VERBS[method], f"--raw={prefix}{path}"]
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
        except ApiError as error:
            if "current-context must exist" in str(error):
                return [], ""  # This happens in a pod, where kubectl uses the service account.
            raise
        # The context is named, so that `kubectl config use-context` cannot move a running drain.
        options = [f"--context={config['current-context']}"]
        cluster = config["clusters"][0]["cluster"] if config["clusters"] else {}
        url = urlsplit(cluster.get("server", ""))
        if prefix := url.path.rstrip("/") if url.netloc else "":
            options.append(f"--server={url.scheme}://{url.netloc}")
            # kubectl forgets the kubeconfig's name for the server when it is given --server.
            options.append(f"--tls-server-name={cluster.get('tls-server-name', '')}")
        return options, prefix

    def _run(self, arguments: Sequence[str], body: Object | None = None) -> Any:
        command = [*self._command, *arguments]
        try:
            done = subprocess.run(
                command, input=json.dumps(body), capture_output=True, text=True, timeout=TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ApiError(f"kubectl cannot be run: {describe(error)}") from None
        if done.returncode:
            message = done.stderr.strip().rpartition("\n")[2] or "kubectl failed"
            reason = re.search(r"Error from server \((\w+)\)", message)
            raise ApiError(message, reason[1] if reason else None)
        return json.loads(done.stdout)
