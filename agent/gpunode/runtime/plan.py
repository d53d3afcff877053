"""What is asked of a runtime, and the change of files that would bring it about."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpunode.runtime.handler import Handler
from gpunode.runtime.trees import Tree


@dataclass(frozen=True)
class DesiredConfig:
    """CDI and a working CRI go without saying."""

    # With the program's full path. None if it is not installed.
    handler: Handler | None = None
    set_default: bool = False
    # The handler as we last wrote it. Until someone changes it, it follows the one it copies.
    our_copy: Tree | None = None
    # The default handler that ours replaced.
    former_default: str | None = None
    # Whether a configured strategy works only with CDI. Asked only where enabling it does harm.
    needs_cdi: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class RuntimePlan:
    # The new text of each file that changes.
    texts: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The files from which our settings are taken out.
    reverted: tuple[str, ...] = ()
