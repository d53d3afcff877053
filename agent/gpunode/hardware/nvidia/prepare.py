"""The privileged boot work. Loading NVIDIA's modules creates no device nodes by itself."""

from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.hardware import pci
from gpunode.hardware.nvidia import kernel
from gpunode.host import devices, modules


def prepare(root: Root, dry_run: bool) -> Iterator[str]:
    gpus = pci.find_gpus(root, kernel.PCI_VENDOR) or ()
    if not kernel.is_loaded(root) and all(map(pci.is_passed_through, gpus)):
        return
    # The GPUs' nodes are made before UVM is tried, so that NVML works even if UVM will not load.
    done: set[str] = set()
    for module in (kernel.MODULE, kernel.UVM_MODULE):
        if not modules.is_loaded(root, module):
            if not dry_run:
                modules.load(root, module)
            yield f"load the module {module}"
        for change in _create_nodes(root, dry_run):
            if change not in done:
                done.add(change)
                yield change


def _create_nodes(root: Root, dry_run: bool) -> Iterator[str]:
    addresses = root.names(f"{kernel.PROC}/gpus") or []
    minors = (kernel.gpu_information(root, address).minor for address in addresses)
    wanted = kernel.wanted_nodes(root, (minor for minor in minors if minor is not None))
    numbers = kernel.existing_nodes(root)

    if access := kernel.node_access(root):
        for path, number in wanted.items():
            if number is not None and numbers.get(path) != number:
                if not dry_run:
                    devices.create_node(root, path, number, access)
                numbers[path] = number
                yield f"create {path}"

    for path, number in numbers.items():
        if not devices.is_in_place(root, devices.link_path(number), number):
            if not dry_run:
                devices.create_link(root, path, number)
            yield f"link {devices.link_path(number)} to {path}"
