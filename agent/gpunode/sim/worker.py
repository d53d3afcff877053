"""The entry point of the real NVML worker, with the simulated library in place of NVIDIA's."""

from pathlib import Path

import pynvml

from gpunode.sim.host import SimulatedHost
from gpunode.sim.libnvml.library import Library
from gpunode.vendors.nvidia.worker.session import serve


def main(root_directory: str) -> None:
    host = SimulatedHost(Path(root_directory))

    def load_library(name: str) -> Library:
        if not host.faults.library_installed:
            raise OSError(f"{name}: cannot open shared object file")
        return Library(host)

    pynvml.CDLL = load_library
    serve(host.root)
