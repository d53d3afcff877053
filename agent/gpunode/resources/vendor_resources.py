"""Groups one vendor's advertised devices into resources, once the host is ready for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.model import (
    MAX_DEVICES,
    Device,
    DriverState,
    Gpu,
    Inventory,
    Problem,
    Resource,
    Severity,
    Sharing,
    problem_ids,
)
from gpunode.resources.mps import MpsManager, with_sharing_edits
from gpunode.util.clock import Clock
from gpunode.vendors.interface import MpsControl

NO_MPS = "its vendor has no MPS, so share it by time-slicing or partitions"


@dataclass(frozen=True)
class VendorResources:
    """One vendor's part of the snapshot."""

    resources: Sequence[Resource]
    problems: Sequence[Problem]
    # Whether a resource is left out because its MPS daemons have not been checked yet.
    is_preparing: bool
    # Whether an MPS daemon that the config does not want is kept until its pods have ended.
    awaits_pods: bool


class ResourceGrouper:
    """Builds one vendor's resources, and has an MPS daemon run for each GPU that needs one."""

    def __init__(
        self, control: MpsControl | None, clock: Clock, is_allocated: Callable[[str], bool]
    ) -> None:
        self.mps = MpsManager(control, clock) if control else None
        self._control = control
        self._is_allocated = is_allocated
        self._listed: set[str] = set()

    def group(
        self,
        inventory: Inventory,
        advertised: Sequence[Device],
        host_problems: Sequence[Problem],
        is_standby: bool,
    ) -> VendorResources:
        """Returns the resources. A fault among `host_problems` withdraws every device.

        With `is_standby`, another plugin advertises the GPUs, so no daemon is started for them.
        """
        problems = list(host_problems)
        host_fault = next(
            (problem for problem in problems if problem.severity is Severity.FAULT), None
        )
        gpus = {gpu.id: gpu for gpu in inventory.gpus}
        awaits_pods = self._want_daemons(
            inventory.driver.state, gpus, () if is_standby else advertised
        )

        by_name: dict[str, list[Device]] = {}
        unready = set()
        for device in advertised:
            assert device.config
            mps_problem = self._mps_problem(device, gpus[device.gpu_id])
            problems += [mps_problem] if mps_problem else []
            fault = device.fault or host_fault or mps_problem
            if not fault and not is_standby and _uses_mps(device) and not self._is_ready(device):
                unready.add(device.config.resource)
            else:
                listed = with_sharing_edits(replace(device, fault=fault), self._control)
                by_name.setdefault(device.config.resource, []).append(listed)
        # A resource's first device list must be complete, or kubelet fails the pods that it admits
        # again. So a resource with an unready device waits, unless it is listed already.
        unready -= self._listed
        resources = [
            Resource(name, inventory, tuple(devices))
            for name, devices in by_name.items()
            if name not in unready
        ]
        problems += [_too_many(resource) for resource in resources if resource.total > MAX_DEVICES]
        resources = [resource for resource in resources if resource.total <= MAX_DEVICES]
        self._listed = set() if is_standby else {resource.name for resource in resources}
        return VendorResources(resources, problems, bool(unready), awaits_pods)

    def _want_daemons(
        self, state: DriverState, gpus: Mapping[str, Gpu], advertised: Sequence[Device]
    ) -> bool:
        """Tells the MPS manager which daemons should run. One that a pod uses is never stopped.

        Returns whether a daemon stays for that reason alone.
        """
        if not self.mps or state is DriverState.STARTING:
            return False
        wanted = {
            device.gpu_id: None if device.fault else device.config.replicas
            for device in advertised
            if state is not DriverState.PAUSED and device.config and _uses_mps(device)
            if not self._refusal(gpus[device.gpu_id], device.config.replicas)
        }
        unwanted = self.mps.started - wanted.keys()
        in_use = [gpu_id for gpu_id in unwanted if self._is_allocated(gpu_id)]
        self.mps.want(gpus, dict.fromkeys(in_use) | wanted)
        return bool(in_use)

    def _refusal(self, gpu: Gpu, replicas: int) -> str | None:
        return self._control.refusal(gpu, replicas) if self._control else NO_MPS

    def _is_ready(self, device: Device) -> bool:
        config = device.config
        return bool(self.mps and config and self.mps.is_checked(device.gpu_id, config.replicas))

    def _mps_problem(self, device: Device, gpu: Gpu) -> Problem | None:
        """Returns why MPS keeps this device from being Healthy, if it does."""
        if device.config and _uses_mps(device):
            if reason := self._refusal(gpu, device.config.replicas):
                seen = f"GPU {gpu.index} cannot be shared through MPS: {reason}"
                fix = "Change the pool that selects this GPU."
                return Problem(problem_ids.MPS_REFUSED, Severity.FAULT, seen, fix)
            return self.mps.fault(gpu.id) if self.mps and not device.fault else None
        if self.mps and gpu.id in self.mps.started:
            seen = f"GPU {gpu.index} takes no new pods until its MPS daemon has stopped"
            fix = "Wait: gpunode stops the daemon once its pods have ended."
            stopping = Problem(problem_ids.MPS_STOPPING, Severity.WARNING, seen, fix)
            return self.mps.fault(gpu.id) or stopping
        return None


def _uses_mps(device: Device) -> bool:
    return bool(device.config and device.config.sharing is Sharing.MPS)


def _too_many(resource: Resource) -> Problem:
    seen = f"{resource.name} would have {resource.total} devices, and the limit is {MAX_DEVICES}"
    fix = "Lower `replicas` in its pool."
    return Problem(problem_ids.POOL_TOO_LARGE, Severity.FAULT, seen, fix)
