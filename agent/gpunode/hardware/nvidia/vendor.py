from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.config.metrics import MetricsConfig
from gpunode.config.serving import InjectionConfig, Serving
from gpunode.hardware.child import Stuck, python_command
from gpunode.hardware.nvidia import fields, log, offers
from gpunode.hardware.nvidia.inventory import EMPTY
from gpunode.hardware.nvidia.kernel import find_gpus, is_loaded
from gpunode.hardware.nvidia.kit import find_kit
from gpunode.hardware.nvidia.labels import labels, operator_labels
from gpunode.hardware.nvidia.metrics import samples
from gpunode.hardware.nvidia.mps import Mps
from gpunode.hardware.nvidia.prepare import prepare
from gpunode.hardware.nvidia.rules import RULES
from gpunode.hardware.nvidia.source import Source
from gpunode.hardware.nvidia.strategies import upstream_edits
from gpunode.hardware.vendor import Circumstances, Services
from gpunode.model import (
    Check,
    Edits,
    Gpu,
    Inquiry,
    Inventory,
    Kit,
    PciDevice,
    Problem,
    Rule,
    Samples,
    Scrape,
    Signal,
    Unit,
    Use,
)


class Nvidia:
    def __init__(self, root: Root, worker_command: Sequence[str] | None = None) -> None:
        self.root = root
        self.multiplexer = Mps(root)
        # Kept here, so that no pause or restart of the source lifts the cap.
        self._stuck = Stuck()
        self.worker_command = worker_command or python_command(
            "gpunode.hardware.nvidia.worker.session", str(root.directory)
        )

    @property
    def unobserved(self) -> Inventory:
        return EMPTY

    @property
    def rules(self) -> Sequence[Rule]:
        return RULES

    @property
    def reset_command(self) -> str:
        return "nvidia-smi --gpu-reset --id="

    @property
    def plugin_sockets(self) -> str:
        # NVIDIA's own, and GKE's. Not nvidia.com_*, which are network cards.
        return r"nvidia(-.+|GPU.*)?\.sock"

    def observe(self, services: Services) -> AsyncGenerator[Inventory, None]:
        return Source(self.root, self.worker_command, services, self._stuck).observe()

    def read_log(self, message: str) -> Sequence[Signal]:
        return log.signals(message)

    def holders(self) -> str | None:
        from gpunode.hardware.nvidia.users import holders

        return holders(self.root)

    def jobs(self) -> str | None:
        from gpunode.hardware.nvidia.users import jobs

        return jobs(self.root)

    def uses(self, gpus: Sequence[Gpu]) -> Iterable[Use]:
        from gpunode.hardware.nvidia.users import uses

        return uses(self.root, gpus)

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[Use]:
        from gpunode.hardware.nvidia.users import contexts

        return await contexts(self.root, self.worker_command, clock, timeout)

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        from gpunode.hardware.nvidia.evidence import steps

        is_elsewhere = self.pci_gpus() == () and not is_loaded(self.root)
        return {} if is_elsewhere else steps(self.root, self.worker_command, timeout)

    def stock_units(self, inventory: Inventory, serving: Serving) -> Sequence[Unit]:
        return offers.stock_units(inventory, serving.mig_strategy)

    def vet(
        self, inventory: Inventory, units: Sequence[Unit], serving: Serving
    ) -> tuple[Sequence[Unit], Sequence[Problem]]:
        return offers.examine_partitions(inventory, units, serving.mig_strategy)

    def injection(self, serving: Serving) -> InjectionConfig:
        return serving.injection

    def kit(self, inventory: Inventory, config: InjectionConfig) -> Kit:
        return find_kit(self.root, inventory, config)

    def stock_edits(self, kit: Kit, config: InjectionConfig, units: Sequence[Unit]) -> Edits:
        return upstream_edits(kit, config, units)

    def labels(self, inventory: Inventory, given: Circumstances) -> Mapping[str, str]:
        return labels(inventory, given)

    def samples(
        self, inventory: Inventory, config: MetricsConfig, scrape: Scrape
    ) -> Iterable[Samples]:
        return samples(inventory, config.dcgm, scrape)

    def warnings(self, config: MetricsConfig) -> Iterable[str]:
        return fields.warnings(config.dcgm)

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return prepare(self.root, dry_run)

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return find_gpus(self.root)

    def checks(self, inquiry: Inquiry) -> Sequence[Check]:
        from gpunode.hardware.nvidia.checks import driver_checks

        return driver_checks(self.root, self.worker_command, inquiry)

    def operator_labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        return operator_labels(labels)
