"""Programs from conda-forge, installed once at their locked versions."""

import hashlib

from lab.support import PROJECT, cached, require, run

LOCK = PROJECT / "requirements/kubernetes.txt"


def kubernetes_binaries():
    return conda_binaries(LOCK.stem)


def conda_binaries(name):
    lock = (PROJECT / f"requirements/{name}.txt").read_text()

    def install(prefix):
        require("micromamba")
        specs = [line for line in lock.splitlines() if not line.startswith("#")]
        options = ["--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--prefix", prefix, *options, *specs, timeout=900)

    return cached(f"{name}-{hashlib.sha256(lock.encode()).hexdigest()[:12]}", install) / "bin"
