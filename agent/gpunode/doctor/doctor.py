"""Puts the checks of the whole chain together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpunode.config.settings import Config
from gpunode.doctor import agent, bus, kubelet, limits, node, usage
from gpunode.doctor.daemonsets import DaemonSet
from gpunode.doctor.runner import run_checks
from gpunode.kubelet.discovery import find_kubelet
from gpunode.model import Check, CheckOptions, Fact, Problem, Stage
from gpunode.runtime.checks import RuntimeRequirements, examine_runtime
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

# A long time-out is meant for NVML, not for an API server that is down.
MAX_API_TIMEOUT = 15
# How many the runtime's check runs, one after another.
RUNTIME_PROGRAMS = 3


@dataclass(frozen=True)
class Doctor:
    root: Root
    vendors: Sequence[Vendor]
    config: Config
    options: CheckOptions
    runtime_needs: RuntimeRequirements
    daemonsets: Sequence[DaemonSet] | None
    # The agent's answer to a command, or None if it gives none.
    ask: Callable[[str], Any]

    def run(self, timeout: float) -> list[Fact | Problem]:
        statuses: list[Any] = []
        results = run_checks(self._checks(statuses.append), timeout)
        for status in filter(None, statuses):
            results += agent.further_problems(status, results)
        return results

    def _checks(self, keep_status: Callable[[Any], None]) -> list[Check]:
        root, vendors, options = self.root, self.vendors, self.options

        def examine_agent() -> Iterator[Fact | Problem]:
            keep_status(status := self.ask("status"))
            return agent.examine(root, status)

        def examine_kubelet() -> Iterator[Fact | Problem]:
            sockets = {vendor.name: vendor.devices.plugin_sockets for vendor in vendors}
            return kubelet.examine(root, find_kubelet(root), sockets)

        def examine_node() -> Iterator[Fact | Problem]:
            timeout = min(options.timeout, MAX_API_TIMEOUT)
            return node.examine(root, self.config.node, vendors, self.daemonsets, self.ask, timeout)

        of_host = [
            Check(Stage.PCI, "the PCI bus", partial(bus.examine, vendors, options.expected_gpus)),
            *(check for vendor in vendors for check in vendor.diagnostics.checks(options)),
            Check(Stage.MODULE, "the other modules", partial(limits.examine_boot_modules, root)),
            Check(Stage.LIMITS, "the limits", partial(limits.examine_settings, root)),
            Check(Stage.LIMITS, "what processes hold open", partial(usage.examine, root)),
            Check(Stage.RUNTIME, "the container runtime", self._examine_runtime),
            Check(Stage.KUBELET, "kubelet", examine_kubelet),
        ]
        asking = [
            Check(Stage.AGENT, "the agent", examine_agent),
            Check(Stage.NODE, "the Node", examine_node),
        ]
        return of_host if options.is_passive else of_host + asking

    def _examine_runtime(self) -> Iterator[Fact | Problem]:
        timeout = self.options.timeout / RUNTIME_PROGRAMS
        return examine_runtime(self.root, find_kubelet(self.root), self.runtime_needs, timeout)
