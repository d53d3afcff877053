"""What apt is asked to do, and the steps that apt says this would take."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# Running pods depend on these packages: kubelet, kubeadm and the container runtimes.
NODE_SOFTWARE = re.compile(
    r"kube(let|adm)|(moby-)?(containerd(\.io)?|runc|engine)|cri-o(-runc)?|crun|docker(-ce|\.io)"
)


@dataclass(frozen=True)
class AptRequest:
    """The packages to install and to remove in one run of `apt-get install`."""

    # The version of each package to install. None leaves the choice of version to apt.
    install: Mapping[str, str | None]
    remove: frozenset[str] = frozenset()
    # The version that apt must take of any other package that it turns out to need.
    pins: Mapping[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        """The request as arguments of `apt-get install`, where a trailing hyphen means removal."""
        wanted = [
            f"{name}={version}" if version else name for name, version in self.install.items()
        ]
        return wanted + [f"{name}-" for name in sorted(self.remove)]


@dataclass(frozen=True)
class AptStep:
    """The change to one package's version in a transaction. None means not installed."""

    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if self.before is None:
            return f"install {self.name} {self.after}"
        if self.after is None:
            return f"remove {self.name} {self.before}"
        if self.before == self.after:
            return f"finish installing {self.name} {self.after}"
        return f"change {self.name} from {self.before} to {self.after}"


@dataclass(frozen=True)
class InstallMode:
    """Whether a transaction is only planned, only downloaded, or installed."""

    dry_run: bool
    download_only: bool = False

    @property
    def downloads(self) -> bool:
        return not self.dry_run

    @property
    def installs(self) -> bool:
        return not self.dry_run and not self.download_only

    def actions(self, steps: tuple[AptStep, ...]) -> list[str]:
        """Returns the steps as actions for `Changes`. A download only prepares each step."""
        return [f"prepare to {step}" if self.download_only else str(step) for step in steps]


def parse_simulation(output: str, installed: Mapping[str, str]) -> tuple[AptStep, ...]:
    """Returns the steps in the output of `apt-get --simulate`, sorted by package name."""
    after: dict[str, str | None] = dict.fromkeys(re.findall(r"^Remv (\S+)", output, re.M))
    after.update(re.findall(r"^(?:Inst|Conf) (\S+) (?:\[\S+\] )?\((\S+)", output, re.M))
    return tuple(AptStep(name, installed.get(name), after[name]) for name in sorted(after))


def installed_after(installed: Mapping[str, str], steps: tuple[AptStep, ...]) -> dict[str, str]:
    """Returns the version of each package that is installed once the steps have been taken."""
    versions = {**installed, **{step.name: step.after for step in steps}}
    return {name: version for name, version in versions.items() if version}
