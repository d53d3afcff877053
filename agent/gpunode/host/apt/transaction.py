"""What apt is asked to do, and what it says that would take."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# What running pods depend on.
NODE_SOFTWARE = re.compile(
    r"kube(let|adm)|(moby-)?(containerd(\.io)?|runc|engine)|cri-o(-runc)?|crun|docker(-ce|\.io)"
)


@dataclass(frozen=True)
class AptRequest:
    # None leaves the choice of version to apt.
    install: Mapping[str, str | None]
    remove: frozenset[str]
    # The versions to take of whatever else turns out to be needed.
    prefer: Mapping[str, str]

    @property
    def arguments(self) -> list[str]:
        wanted = [f"{name}={each}" if each else name for name, each in self.install.items()]
        return wanted + [f"{name}-" for name in sorted(self.remove)]


@dataclass(frozen=True)
class AptStep:
    """None stands for a package that is not installed."""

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
    """How far a transaction is taken."""

    dry_run: bool
    download_only: bool = False

    @property
    def downloads(self) -> bool:
        return not self.dry_run

    @property
    def installs(self) -> bool:
        return not self.dry_run and not self.download_only

    def actions(self, steps: tuple[AptStep, ...]) -> list[str]:
        return [f"get ready to {step}" if self.download_only else str(step) for step in steps]


def parse_simulation(output: str, installed: Mapping[str, str]) -> tuple[AptStep, ...]:
    recorder: dict[str, str | None] = dict.fromkeys(re.findall(r"^Remv (\S+)", output, re.M))
    recorder.update(re.findall(r"^(?:Inst|Conf) (\S+) (?:\[\S+\] )?\((\S+)", output, re.M))
    return tuple(AptStep(name, installed.get(name), recorder[name]) for name in sorted(recorder))


def outcome(installed: Mapping[str, str], steps: tuple[AptStep, ...]) -> dict[str, str]:
    """What is installed once the steps are taken."""
    versions = {**installed, **{step.name: step.after for step in steps}}
    return {name: version for name, version in versions.items() if version}
