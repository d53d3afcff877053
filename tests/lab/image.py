"""Builds the VM's disk with mmdebstrap, once for each recipe."""

import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from lab.binaries import LOCK, conda_binaries, kubernetes_binaries
from lab.support import CACHE, LabError, progress, require, run

HERE = Path(__file__).parent
POD_IMAGE = "lab.invalid/busybox:1"
OLDEST_KUBELET = "/srv/kubelet-oldest"
OLDEST_LOCK = LOCK.with_name("kubelet-oldest.txt")
PACKAGES = (
    "systemd,systemd-sysv,udev,dbus,kmod,procps,iproute2,openssh-server,sudo,python3,python3-apt,"
    "containerd,runc,iptables,busybox-static,linux-image-amd64,initramfs-tools,zstd,"
    "systemd-resolved"
)


def image(suite):
    """The directory that holds `disk`, `kernel`, `initrd` and the ssh key `id`."""
    directory = CACHE / f"image-{suite}-{recipe_digest()}"
    if not directory.exists():
        if os.geteuid():
            raise LabError("building the VM's image needs root")
        require("mmdebstrap", "mke2fs", "dpkg-scanpackages", "ssh-keygen")
        progress(f"building the {suite} image, which takes a few minutes and is then cached")
        CACHE.mkdir(parents=True, exist_ok=True)
        for outdated in CACHE.glob(f"image-{suite}-*"):
            shutil.rmtree(outdated)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(suite, Path(scratch)).rename(directory)
    return directory


def recipe_digest():
    guest_files = sorted(path for path in (HERE / "guest").rglob("*") if path.is_file())
    recipe = [Path(__file__), HERE / "customize.sh", LOCK, OLDEST_LOCK, *guest_files]
    return hashlib.sha256(b"".join(path.read_bytes() for path in recipe)).hexdigest()[:12]


def debian_mirror():
    """The mirror that this machine's own apt uses."""
    query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = [os.environ.get("GPUNODE_LAB_MIRROR"), *run("apt-get", *query).stdout.split()]
    if not any(mirrors):
        raise LabError("apt knows no Debian mirror: run apt-get update or set GPUNODE_LAB_MIRROR")
    return next(filter(None, mirrors))


def build(suite, scratch):
    files, root, result = scratch / "files", scratch / "root", scratch / "result"
    result.mkdir()
    shutil.copytree(HERE / "guest", files)
    (files / "srv").mkdir()
    (files / "usr/bin").mkdir()
    for program in ("kubelet", "kubeadm"):
        shutil.copy(kubernetes_binaries() / program, files / "usr/bin")
    shutil.copy(conda_binaries(OLDEST_LOCK.stem) / "kubelet", files / OLDEST_KUBELET[1:])
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", result / "id")
    shutil.copy(result / "id.pub", files / "srv")

    # In its own mount namespace, so that a failed build leaves nothing mounted under `scratch`.
    run(
        *("unshare", "--mount", "mmdebstrap", "--variant=apt", f"--include={PACKAGES}"),
        f"--customize-hook='{HERE}/customize.sh' \"$1\" '{files}'",
        *(suite, root, debian_mirror()),
        timeout=1800,
    )
    (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/srv/packages ./\n")
    busybox = {"bin/busybox": (root / "bin/busybox").read_bytes()}
    (root / "srv/pod-image.tar").write_bytes(image_archive(POD_IMAGE, busybox))
    shutil.copy(next(root.glob("boot/vmlinuz-*")), result / "kernel")
    shutil.copy(next(root.glob("boot/initrd.img-*")), result / "initrd")
    run("mke2fs", "-q", "-t", "ext4", "-d", root, result / "disk", "8G", timeout=600)
    return result


def image_archive(name, files, environment=()):
    """A docker-archive. With its busybox it sleeps by default, so it serves as pause image too."""
    layer = tar(files)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["/bin/busybox", "sleep", "2147483647"], "Env": [*environment]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    return tar(
        {
            "layer.tar": layer,
            "config.json": json.dumps(config).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }
    )


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
