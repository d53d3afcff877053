from dataclasses import dataclass

from gpunode.base.root import Root
from gpunode.hardware.vendor import Vendor


@dataclass(frozen=True)
class Machine:
    """The host that the agent runs on. The entry points put a real or a simulated one together."""

    root: Root
    vendors: tuple[Vendor, ...]
    simulated: bool = False
