"""Lists the checks of every stage, and runs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpunode.config.settings import Config
from gpunode.doctor import agent, bus, kubelet, limits, node, report, usage
from gpunode.doctor.daemonsets import DaemonSet
from gpunode.doctor.runner import run_checks
from gpunode.kubelet.discovery import find_kubelet
from gpunode.model import Check, CheckOptions, Fact, Problem, Stage
from gpunode.runtime.checks import RuntimeRequirements, examine_runtime
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor
from gpunode.vendors.registry import container_toolkit, injection_configs

# A long timeout is meant for NVML, and should not be spent on an API server that is down.
MAX_API_TIMEOUT = 15
# The runtime's check runs this many programs, one after another, which share its timeout.
RUNTIME_PROGRAMS = 3


@dataclass(frozen=True)
class Doctor:
    """One run of the doctor on a host."""

    root: Root
    vendors: Sequence[Vendor]
    config: Config
    options: CheckOptions
    # Returns the agent's answer to a request, or None if it gives none.
    ask: Callable[[str], Any]
    is_agent_running: Callable[[], bool]
    # Require CDI even if no injection strategy needs it.
    requires_cdi: bool = False
    daemonsets: Sequence[DaemonSet] | None = None
    # Why the config file was refused, in which case `config` holds the defaults.
    config_error: str | None = None

    def diagnose(self, timeout: float) -> dict[str, Any]:
        """Runs every check, and returns the report that `gpunode doctor --json` prints."""
        statuses: list[Any] = []
        results = run_checks(self._checks(statuses.append), timeout)
        for status in filter(None, statuses):
            results += agent.further_problems(status, results)
        if not self.options.is_passive and self.is_agent_running():
            results = list(map(agent.as_unresponsive, results))
        if self.config_error is not None:
            results.insert(0, agent.invalid_config(self.config_error))
        return report.describe(self.root, results, self.options.simulated)

    def _checks(self, keep_status: Callable[[Any], None]) -> list[Check]:
        root, vendors, options = self.root, self.vendors, self.options

        def examine_agent() -> Iterator[Fact | Problem]:
            keep_status(status := self.ask("status"))
            return agent.examine(root, vendors, status)

        def examine_kubelet() -> Iterator[Fact | Problem]:
            sockets = {vendor.name: vendor.devices.plugin_sockets for vendor in vendors}
            return kubelet.examine(root, find_kubelet(root), sockets)

        def examine_node() -> Iterator[Fact | Problem]:
            timeout = min(options.timeout, MAX_API_TIMEOUT)
            return node.examine(root, self.config.node, vendors, self.daemonsets, self.ask, timeout)

        passive = [
            Check(Stage.PCI, "the PCI bus", partial(bus.examine, vendors, options.expected_gpus)),
            *(check for vendor in vendors for check in vendor.diagnostics.checks(options)),
            Check(Stage.MODULE, "the other modules", partial(limits.examine_boot_modules, root)),
            Check(Stage.LIMITS, "the limits", partial(limits.examine_settings, root)),
            Check(Stage.LIMITS, "what processes have open", partial(usage.examine, root)),
            Check(Stage.RUNTIME, "the container runtime", self._examine_runtime),
            Check(Stage.KUBELET, "kubelet", examine_kubelet),
        ]
        active = [
            Check(Stage.AGENT, "the agent", examine_agent),
            Check(Stage.NODE, "the Node", examine_node),
        ]
        return passive if options.is_passive else passive + active

    def _examine_runtime(self) -> Iterator[Fact | Problem]:
        toolkit = container_toolkit(self.root)
        injections = injection_configs(self.vendors, self.config)
        requirements = RuntimeRequirements(
            self.requires_cdi or any(injection.needs_cdi for injection in injections),
            toolkit.handler,
            any(injection.needs_toolkit for injection in injections),
            toolkit.obeys_visible_devices,
        )
        timeout = self.options.timeout / RUNTIME_PROGRAMS
        return examine_runtime(self.root, find_kubelet(self.root), requirements, timeout)
