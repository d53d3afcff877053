"""Changes a host so that its NVIDIA GPUs work."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpunode.util.root import Root
from gpunode.vendors.nvidia.prepare import prepare


@dataclass(frozen=True)
class NvidiaAdmin:
    """The Admin interface for NVIDIA's GPUs."""

    root: Root

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return prepare(self.root, dry_run)
