import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.config.metrics import MetricsConfig
from gpunode.config.serving import InjectionConfig, Serving
from gpunode.hardware.amd import kernel, log, offers
from gpunode.hardware.amd.inventory import EMPTY
from gpunode.hardware.amd.labels import described_part, labels
from gpunode.hardware.amd.report import Report, parse_report
from gpunode.hardware.amd.rules import RULES
from gpunode.hardware.amd.source import Source
from gpunode.hardware.child import Child, Stuck, python_command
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


class Amd:
    def __init__(self, root: Root, worker_command: Sequence[str] | None = None) -> None:
        self.root = root
        self.multiplexer = offers.NoMultiplexer()
        self._stuck = Stuck()
        self.worker_command = worker_command or python_command(
            "gpunode.hardware.amd.worker", str(root.directory)
        )

    @property
    def unobserved(self) -> Inventory:
        return EMPTY

    @property
    def rules(self) -> Sequence[Rule]:
        return RULES

    @property
    def reset_command(self) -> str:
        return "amd-smi reset --gpureset --gpu "

    @property
    def plugin_sockets(self) -> str:
        return r"amd\.com_(gpu|[a-z]px_nps[0-9])(\.sock)?"

    def observe(self, services: Services) -> AsyncGenerator[Inventory, None]:
        return Source(self.root, self.worker_command, services, self._stuck).observe()

    def read_log(self, message: str) -> Sequence[Signal]:
        return log.signals(message)

    def holders(self) -> str | None:
        from gpunode.hardware.amd.users import holders

        return holders(self.root)

    def jobs(self) -> str | None:
        from gpunode.hardware.amd.users import jobs

        return jobs(self.root)

    def uses(self, gpus: Sequence[Gpu]) -> Iterable[Use]:
        from gpunode.hardware.amd.users import uses

        return uses(self.root, gpus)

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[Use]:
        return ()  # KFD's files have shown them.

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        steps = {"amd/sysfs.json": partial(self._report_as_json, timeout)}
        return steps if kernel.find_host_gpus(self.root) else {}

    async def report(self, clock: Clock, timeout: float) -> Report:
        """One reading, by a worker of its own."""
        worker = Child(self.worker_command, clock)
        bound = (g.address for g in kernel.find_host_gpus(self.root) if g.driver == kernel.MODULE)
        try:
            return parse_report(await worker.ask(" ".join(bound), timeout))
        finally:
            await worker.stop()

    def stock_units(self, inventory: Inventory, serving: Serving) -> Sequence[Unit]:
        return offers.stock_units(inventory, serving.amd.naming)

    def vet(
        self, inventory: Inventory, units: Sequence[Unit], serving: Serving
    ) -> tuple[Sequence[Unit], Sequence[Problem]]:
        return offers.examine_modes(inventory, units)

    def injection(self, serving: Serving) -> InjectionConfig:
        return InjectionConfig((serving.amd.injection,))

    def kit(self, inventory: Inventory, config: InjectionConfig) -> Kit:
        return offers.find_kit(inventory)

    def stock_edits(self, kit: Kit, config: InjectionConfig, units: Sequence[Unit]) -> Edits:
        return offers.upstream_edits(kit, units)

    def labels(self, inventory: Inventory, given: Circumstances) -> Mapping[str, str]:
        return labels(described_part(inventory, given.units))

    def samples(
        self, inventory: Inventory, config: MetricsConfig, scrape: Scrape
    ) -> Iterable[Samples]:
        from gpunode.hardware.amd.metrics import samples

        return samples(inventory, config.amd_prefix, scrape)

    def warnings(self, config: MetricsConfig) -> Iterable[str]:
        return ()

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return kernel.prepare(self.root, dry_run)

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return kernel.find_gpus(self.root)

    def checks(self, inquiry: Inquiry) -> Sequence[Check]:
        from gpunode.hardware.amd.checks import driver_checks

        return driver_checks(self.root, inquiry)

    def operator_labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        return {}  # Its DaemonSets select by the labels that we set ourselves.

    def _report_as_json(self, timeout: float) -> str:
        return json.dumps(asdict(asyncio.run(self.report(Clock(), timeout))), indent=2)
