"""Kubernetes and etcd, installed once at their locked versions."""

import hashlib
import shutil

from lab.support import CACHE, PROJECT, progress, require, run

LOCK = PROJECT / "requirements/kubernetes.txt"


def kubernetes_binaries():
    lock = LOCK.read_text()
    prefix = CACHE / f"kubernetes-{hashlib.sha256(lock.encode()).hexdigest()[:12]}"
    complete = prefix / "complete"
    if not complete.exists():
        require("micromamba")
        progress("installing Kubernetes and etcd")
        shutil.rmtree(prefix, ignore_errors=True)
        specs = [line for line in lock.splitlines() if not line.startswith("#")]
        options = ["--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--prefix", prefix, *options, *specs, timeout=900)
        complete.touch()
    return prefix / "bin"
