"""Changes a host so that its AMD GPUs work."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpunode.util.root import Root
from gpunode.vendors.amd.kernel import prepare


@dataclass(frozen=True)
class AmdAdmin:
    """The Admin interface for AMD's GPUs."""

    root: Root

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return prepare(self.root, dry_run)
