"""The interface to the API server that the drain and the node lock are written against.

`KubectlApi` implements it with the user's credentials, and `KubeletApi` with kubelet's.
"""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal
from urllib.parse import urlencode

from gpunode.util.errors import GpunodeError

# The API server records under this name which fields we have set.
FIELD_MANAGER = "gpunode-fleet"
MAX_CONFLICTS = 20
PAGE_SIZE = 500
POLL_INTERVAL = 2

Method = Literal["GET", "POST", "PUT"]
# A Kubernetes object, as the API server's JSON has it.
Object = dict[str, Any]


class ApiError(GpunodeError):
    """A request that failed. `reason` is the server's, such as NotFound, if the server answered."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class Api(ABC):
    """Reads and changes objects by their paths. With `dry_run` it only reads, and never waits."""

    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run

    @abstractmethod
    def request(self, method: Method, path: str, body: Object | None = None) -> Any:
        """Sends one request and returns the JSON of its answer, or raises ApiError."""

    def as_dry_run(self) -> "Api":
        """Returns a copy that changes nothing."""
        preview = copy.copy(self)
        preview.dry_run = True
        return preview

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def items(self, path: str, **query: str) -> list[Object]:
        """Returns the objects of a collection that match the query."""
        return list(self.get(f"{path}?{urlencode(query)}")["items"])

    def paged_items(self, path: str) -> Iterator[Object]:
        """Yields a collection page by page, for one that may be too large to hold in memory."""
        query = {"limit": str(PAGE_SIZE)}
        while True:
            page = self.get(f"{path}?{urlencode(query)}")
            yield from page["items"]
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    def pods_on(self, node: str) -> list[Object]:
        return self.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")

    def create(self, path: str, body: Object) -> None:
        if not self.dry_run:
            self.request("POST", path, body)

    def edit(self, path: str, change: Callable[[Object], None]) -> bool:
        """Applies `change` to an object, and returns whether that changed it.

        If someone else writes the object meanwhile, `change` is applied again to the new version.
        """
        for _ in range(MAX_CONFLICTS):
            change(edited := copy.deepcopy(current := self.get(path)))
            try:
                if edited != current and not self.dry_run:
                    self.request("PUT", f"{path}?fieldManager={FIELD_MANAGER}", edited)
            except ApiError as error:
                # NodeRestriction runs before the check for a conflict. If a controller has just
                # tainted the Node, it refuses kubelet's stale copy as an attempt to remove a taint.
                is_stale = error.reason == "Forbidden" and self.get(path) != current
                if error.reason != "Conflict" and not is_stale:
                    raise
            else:
                return bool(edited != current)
        raise GpunodeError(f"{path} cannot be updated, because something else keeps changing it")

    def wait_until_none(self, remaining: Callable[[], list[str]], timeout: float) -> list[str]:
        """Polls `remaining` until it is empty or the time is up, and returns its last result."""
        deadline = time.monotonic() + timeout
        while (left := [] if self.dry_run else remaining()) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        return left


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{name}"


def object_path(collection: str, metadata: Object) -> str:
    """Returns the path of an object, given the cluster-wide path of its kind, and its metadata."""
    group, _, plural = collection.rpartition("/")
    return f"{group}/namespaces/{metadata['namespace']}/{plural}/{metadata['name']}"


def name_of(item: Object) -> str:
    """Returns NAMESPACE/NAME."""
    return "{namespace}/{name}".format(**item["metadata"])


def controller_of(item: Object) -> Object:
    """Returns the owner reference of the object's controller, which is empty if it has none."""
    owners = item["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def set_entry(parent: Object, field: str, key: str, value: str | None) -> None:
    """Sets one key of a field such as `labels`, `annotations` or `selector`. None removes it."""
    if value is not None:
        parent[field] = {**(parent.get(field) or {}), key: value}
    elif key in (parent.get(field) or ()):
        del parent[field][key]
