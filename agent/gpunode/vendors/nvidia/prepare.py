"""The privileged work at boot. Loading NVIDIA's modules creates no device nodes by itself."""

from collections.abc import Iterator

from gpunode.host import devices, modules, pci
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, vgpu


def prepare(root: Root, dry_run: bool) -> Iterator[str]:
    """Loads the modules, creates the device nodes and their symlinks, and yields each change."""
    gpus = pci.find_gpus(root, kernel.PCI_VENDOR) or ()
    if not kernel.is_loaded(root) and all(gpu.is_passed_through for gpu in gpus):
        return
    if not dry_run:
        vgpu.save_config_spaces(root, (gpu.address for gpu in gpus if not gpu.is_passed_through))
    # The GPUs' nodes are created before UVM is loaded, so that NVML works even if UVM fails to
    # load.
    done: set[str] = set()
    steps = {kernel.MODULE: kernel.is_loaded, kernel.UVM_MODULE: kernel.is_uvm_loaded}
    for module, is_loaded in steps.items():
        if not is_loaded(root):
            if not dry_run:
                modules.load(root, module)
            yield f"load the module {module}"
        for change in _create_nodes(root, dry_run):
            if change not in done:
                done.add(change)
                yield change

    if not dry_run and (missing := kernel.missing_nodes(root, _minors(root))):
        cause = "/proc/devices does not give their numbers"
        if kernel.node_access(root) is None:
            cause = "the module's option NVreg_ModifyDeviceFiles=0 leaves that to you"
        raise GpunodeError(f"did not create {', '.join(sorted(missing))}: {cause}")


def _minors(root: Root) -> list[int]:
    addresses = root.names(f"{kernel.PROC}/gpus") or []
    minors = (kernel.gpu_information(root, address).minor for address in addresses)
    return [minor for minor in minors if minor is not None]


def _create_nodes(root: Root, dry_run: bool) -> Iterator[str]:
    wanted = kernel.wanted_nodes(root, _minors(root))
    numbers = kernel.existing_nodes(root)

    if access := kernel.node_access(root):
        for path, number in wanted.items():
            if number is not None and numbers.get(path) != number:
                if not dry_run:
                    devices.create_node(root, path, number, access)
                numbers[path] = number
                yield f"create {path}"

    for path, number in numbers.items():
        if not devices.has_symlink(root, number):
            if not dry_run:
                devices.create_symlink(root, path, number)
            yield f"link {devices.symlink_path(number)} to {path}"
