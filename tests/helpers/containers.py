"""A scratch host with Debian's real driver libraries and a real containerd."""

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from helpers.clock import ManualClock
from helpers.hosts import profile
from helpers.injection import PreparedHost
from lab import cuda_images, driver
from lab.runtime import Runtime, runc_program

SANDBOX = cuda_images.image_name("python")


class ContainerHost(PreparedHost):
    """Computes Allocate responses for a simulated host, and starts containers from them."""

    def __init__(self, root, runc, series):
        self.profile = replace(profile("h100x8"), driver_version=driver.driver_version())
        super().__init__(root, ManualClock(), self.profile)
        for path, source in driver.driver_files().items():
            self.host.root.path(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, self.host.root.path(path), follow_symlinks=False)
        self.runtime = Runtime(root, SANDBOX, runc_program(runc), series)

    def load(self, archive, names):
        """Imports the named images from an archive into containerd."""
        (self.root / "images.tar").write_bytes(archive)
        self.runtime.load(self.root / "images.tar", names)
        (self.root / "images.tar").unlink()

    def response_via(self, kind, **injection):
        """Rereads the host, and returns the `cdi` or `direct` Allocate response for GPU 0."""
        self.supports_cdi = kind == "cdi"
        self.restart()
        return self.response_for(0, injection=injection)

    def start(self, image, response, **options):
        return self.runtime.start(cuda_images.image_name(image), response, **options)


@contextlib.contextmanager
def container_host(images, runc="1.1", series="1.7"):
    """Yields a ContainerHost that has these images. `series` is containerd's release series."""
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp") as directory:
        host = ContainerHost(Path(directory), runc, series)
        try:
            kinds = ["python", *images]
            host.load(cuda_images.archive(kinds), [*map(cuda_images.image_name, kinds)])
            yield host
        finally:
            host.runtime.stop()
