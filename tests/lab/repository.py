"""Flat apt repositories of dummy packages, related to one another as NVIDIA's real ones are."""

import hashlib
import io
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

OLD_DRIVER, NEW_DRIVER = "550.90.07", "550.163.01"
OLD_TOOLKIT, NEW_TOOLKIT = "1.17.8", "1.18.0"
# Like Debian 12's, it is at no driver's version.
PERSISTENCED = "550.54.14-1"


@dataclass
class Package:
    name: str
    version: str
    depends: str = ""
    fields: dict = field(default_factory=dict)
    scripts: dict = field(default_factory=dict)

    @property
    def control(self):
        fields = {
            "Package": self.name,
            "Version": self.version,
            "Architecture": "all",
            "Maintainer": "gpunode's lab <lab@lab.invalid>",
            "Depends": self.depends,
            **self.fields,
            "Description": "a dummy for tests",
        }
        return "".join(f"{name}: {value}\n" for name, value in fields.items() if value)


def build_driver_repository(directory, kernel_release):
    """Two drivers under Debian's names, with Fabric Manager, two toolkits and a kernel's headers.

    apt knows it as `file:DIRECTORY ./`. Each package installs only its version, as
    /usr/share/gpunode-lab/NAME.
    """
    return publish(
        directory,
        *(*debian_driver(OLD_DRIVER), fabric_manager(OLD_DRIVER)),
        *(*debian_driver(NEW_DRIVER), fabric_manager(NEW_DRIVER)),
        *(*toolkit(OLD_TOOLKIT), *toolkit(NEW_TOOLKIT)),
        Package("nvidia-persistenced", PERSISTENCED, "libnvidia-cfg1"),
        Package("dkms", "3.0.10-8"),
        Package(f"linux-headers-{kernel_release}", "1.0-1"),
    )


def debian_driver(version):
    return _in_step(
        f"{version}-1",
        {
            "nvidia-kernel-dkms": "dkms, firmware-nvidia-gsp=, nvidia-kernel-support=",
            "nvidia-open-kernel-dkms": "dkms, firmware-nvidia-gsp=, nvidia-open-kernel-support=",
            "nvidia-kernel-support": "nvidia-alternative=",
            "nvidia-open-kernel-support": "nvidia-alternative=",
            "firmware-nvidia-gsp": "",
            "nvidia-alternative": "",
            "libcuda1": "nvidia-alternative=, libnvidia-ptxjitcompiler1=",
            "libnvidia-cfg1": "nvidia-alternative=",
            "libnvidia-ml1": "nvidia-alternative=",
            "libnvidia-nvvm4": "",
            "libnvidia-ptxjitcompiler1": "",
            "nvidia-smi": "libnvidia-ml1=",
        },
    )


def ubuntu_driver(version):
    """Each name has the branch in it, and conflicts with its like from any other branch."""
    tag = f"{version.partition('.')[0]}-server"
    packages = _in_step(
        f"{version}-0ubuntu1",
        {
            f"nvidia-dkms-{tag}": "dkms",
            f"nvidia-dkms-{tag}-open": "dkms",
            f"nvidia-headless-{tag}": f"nvidia-dkms-{tag}=, libnvidia-compute-{tag}=",
            f"nvidia-headless-{tag}-open": f"nvidia-dkms-{tag}-open=, libnvidia-compute-{tag}=",
            f"libnvidia-compute-{tag}": "",
            f"nvidia-utils-{tag}": f"libnvidia-compute-{tag}=",
        },
    )
    for package in packages:
        kind = package.name.partition(f"-{tag}")[0] + "-any"
        package.fields = {"Provides": kind, "Conflicts": kind}
    return packages


def fabric_manager(version):
    return Package(f"nvidia-fabricmanager-{version.partition('.')[0]}", f"{version}-1")


def toolkit(version):
    return _in_step(
        f"{version}-1",
        {
            "nvidia-container-toolkit": (
                "nvidia-container-toolkit-base=, libnvidia-container-tools="
            ),
            "nvidia-container-toolkit-base": "",
            "libnvidia-container-tools": "libnvidia-container1=",
            "libnvidia-container1": "",
        },
    )


def publish(directory, *packages):
    """Add packages to a repository, replacing any of the same name and version."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    index = directory / "Packages"
    stanzas = index.read_text().split("\n\n")[:-1] if index.exists() else []
    for package in packages:
        name, content = f"{package.name}_{package.version}_all.deb", _deb(package)
        (directory / name).write_bytes(content)
        stanzas = [stanza for stanza in stanzas if f"Filename: ./{name}\n" not in stanza]
        stanzas.append(
            f"{package.control}Filename: ./{name}\nSize: {len(content)}\n"
            f"SHA256: {hashlib.sha256(content).hexdigest()}"
        )
    index.write_text("".join(f"{stanza}\n\n" for stanza in stanzas))
    return directory


def _in_step(version, dependencies):
    """Packages of one version. An = after a dependency stands for that version."""
    return [
        Package(name, version, depends.replace("=", f" (= {version})"))
        for name, depends in dependencies.items()
    ]


def _deb(package):
    """Written here, since a run of dpkg-deb for each would take most of the tests' time."""
    marker = {f"usr/share/gpunode-lab/{package.name}": f"{package.version}\n"}
    members = {
        "debian-binary": b"2.0\n",
        "control.tar": _tar({"control": package.control, **package.scripts}),
        "data.tar": _tar({"usr": None, "usr/share": None, "usr/share/gpunode-lab": None, **marker}),
    }
    # Every size is even, so ar needs no padding.
    return b"!<arch>\n" + b"".join(
        f"{name:16}{0:<12}{0:<6}{0:<6}{100644:<8}{len(content):<10}`\n".encode() + content
        for name, content in members.items()
    )


def _tar(files):
    """None stands for a directory."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, text in files.items():
            member, content = tarfile.TarInfo(f"./{name}"), (text or "").encode()
            member.type = tarfile.DIRTYPE if text is None else tarfile.REGTYPE
            member.mode = 0o755 if text is None or text.startswith("#!") else 0o644
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
