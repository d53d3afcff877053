"""The entry point of the real sysfs worker, reading the simulated tree."""

from pathlib import Path

from gpunode.sim.tree import SimulatedRoot
from gpunode.vendors.amd.worker import serve


def main(root_directory: str) -> None:
    serve(SimulatedRoot(Path(root_directory)))
