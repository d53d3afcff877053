"""The host's apt with private lists, sources and pins, so that planning writes nothing there.

The installation runs on the same lists as its plan did, so it cannot meet newer packages.
"""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from gpunode.host import programs
from gpunode.host.apt import sources
from gpunode.host.apt.packages import read_installed
from gpunode.host.apt.pins import render_pins
from gpunode.host.apt.transaction import AptRequest, AptStep, parse_simulation
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

PINS_DIRECTORY = "/etc/apt/preferences.d"
LISTS_DIRECTORY = "/var/lib/apt/lists"

QUERY_TIMEOUT = 300
UPDATE_TIMEOUT = 600
LOCK_TIMEOUT = 600
# For the download, and again for the installation, in which DKMS compiles for each kernel.
INSTALL_TIMEOUT = 3600

UNATTENDED = {
    "DEBIAN_FRONTEND": "noninteractive",
    "APT_LISTBUGS_FRONTEND": "none",
    "APT_LISTCHANGES_FRONTEND": "none",
    "UCF_FORCE_CONFFOLD": "1",
    # needrestart would restart containerd and kubelet.
    "NEEDRESTART_SUSPEND": "1",
    "NEEDRESTART_MODE": "l",
}
# These write to the host, and are about its own lists.
UPDATE_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success", "Post-Invoke-Stats")
INSTALL = (
    *("install", "--yes", "--no-install-recommends", "--allow-downgrades"),
    # Whether a hold may be overridden is for the caller to judge, from the simulation.
    *("--ignore-hold", "--allow-change-held-packages"),
    *("-o", "APT::Get::AutomaticRemove=false", "-o", "APT::Get::Purge=false"),
    *("-o", f"DPkg::Lock::Timeout={LOCK_TIMEOUT}", "-o", "DPkg::Use-Pty=false"),
    *("-o", "DPkg::Options::=--force-confdef", "-o", "DPkg::Options::=--force-confold"),
)


class AptError(GpunodeError):
    pass


class Workspace:
    """Knows only what is installed, until `fetch_lists`."""

    def __init__(self, root: Root, directory: Path, pins_file: str) -> None:
        self._root = root
        self._directory = directory
        self._pins = directory / "preferences.d" / PurePosixPath(pins_file).name
        self.installed = read_installed(root)

        (directory / "root").symlink_to(root.directory)
        # Only APT_CONFIG is read early enough to choose whose settings are read.
        (directory / "first.conf").write_text(f'Dir "{directory}/root/";\n')
        hooks = [f"APT::Update::{hook}" for hook in UPDATE_HOOKS] + ["AptCli::Hooks"]
        (directory / "last.conf").write_text("".join(f"#clear {hook};\n" for hook in hooks))
        for name in ("lists", "lists/partial", "sources.list.d", "preferences.d", "tmp"):
            (directory / name).mkdir()
        # apt downloads as the user _apt.
        for path in (directory, directory / "lists"):
            path.chmod(0o755)
        (directory / "tmp").chmod(0o1777)
        self._link_files(PINS_DIRECTORY, but=pins_file)

    def fetch_lists(self, sources_file: str, text: str) -> str | None:
        """Learn what the repositories offer, as if the host's `sources_file` held `text`.

        Those in `text` must answer. If one of the host's own does not, its last list serves,
        and apt's complaint is returned.
        """
        for name in self._root.names(LISTS_DIRECTORY) or ():
            if (path := self._root.path(f"{LISTS_DIRECTORY}/{name}")).is_file() and name != "lock":
                shutil.copy2(path, self._directory / "lists", follow_symlinks=False)
        update = ("update", "--error-on=any", "--no-list-cleanup")
        if text:
            (self._directory / "sources.list.d" / PurePosixPath(sources_file).name).write_text(text)
            self._apt("use the added repositories", "apt-get", *update, timeout=UPDATE_TIMEOUT)
        self._link_files(sources.DIRECTORY, but=sources_file)
        if self._root.exists(sources.MAIN_FILE):
            (self._directory / "sources.list").symlink_to(self._root.path(sources.MAIN_FILE))
        done = self._run("apt-get", *update, timeout=UPDATE_TIMEOUT)
        return _complaint(done) if done.returncode else None

    def package_names(self) -> list[str]:
        return self._apt("read its lists", "apt-cache", "pkgnames").split()

    def offers(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The versions that the repositories have of each of these packages, newest first."""
        table = self._apt("read its lists", "apt-cache", "madison", *names) if names else ""
        offers: dict[str, list[str]] = {}
        for name, version in re.findall(r"^ *(\S+) \| +(\S+) \| .* Packages$", table, re.M):
            if version not in offers.setdefault(name, []):
                offers[name].append(version)
        return offers

    def simulate(self, order: AptRequest) -> tuple[AptStep, ...]:
        quietly = ("--simulate", "-o", "Dir::Log::Planner=")
        output = self._install("resolve the packages", order, *quietly, timeout=QUERY_TIMEOUT)
        return parse_simulation(output, self.installed.versions)

    def download(self, order: AptRequest) -> None:
        self._install("download the packages", order, "--download-only")

    def install(self, order: AptRequest, may_remove: bool) -> None:
        self._install("install the packages", order, *(() if may_remove else ("--no-remove",)))
        self.installed = read_installed(self._root)

    def hold(self, names: Iterable[str]) -> None:
        self._mark("hold", sorted(set(names) - self.installed.held))

    def release(self, names: Iterable[str]) -> None:
        self._mark("unhold", sorted(self.installed.held.intersection(names)))

    def _mark(self, verb: str, names: Sequence[str]) -> None:
        if names:
            self._apt(f"{verb} the packages", "apt-mark", verb, *names)

    def _install(
        self, purpose: str, order: AptRequest, *options: str, timeout: float = INSTALL_TIMEOUT
    ) -> str:
        self._pins.write_text(render_pins(order.prefer))
        arguments = (*INSTALL, *options, "--", *order.arguments)
        return self._apt(purpose, "apt-get", *arguments, timeout=timeout)

    def _link_files(self, host_directory: str, but: str) -> None:
        """Links, since a copy would lose the mode of a file that holds a password."""
        private = self._directory / PurePosixPath(host_directory).name
        for name in self._root.names(host_directory) or ():
            if (path := f"{host_directory}/{name}") != but:
                (private / name).symlink_to(self._root.path(path))

    def _apt(self, purpose: str, *command: str, timeout: float = QUERY_TIMEOUT) -> str:
        done = self._run(*command, timeout=timeout)
        if done.returncode:
            raise AptError(f"apt cannot {purpose}:\n{_complaint(done)}")
        return done.stdout

    def _run(
        self, program: str, *arguments: str, timeout: float
    ) -> subprocess.CompletedProcess[str]:
        settings = {
            "Dir::State::lists": self._directory / "lists",
            "Dir::Cache::pkgcache": self._directory / "pkgcache.bin",
            "Dir::Cache::srcpkgcache": self._directory / "srcpkgcache.bin",
            "Dir::Etc::sourcelist": self._directory / "sources.list",
            "Dir::Etc::sourceparts": self._directory / "sources.list.d",
            "Dir::Etc::preferencesparts": self._directory / "preferences.d",
        }
        options = [f"--option={name}={value}" for name, value in settings.items()]
        # apt leaves temporary copies of keys behind.
        environment = {**UNATTENDED, "TMPDIR": str(self._directory / "tmp")}
        if not self._root.is_real:
            environment["APT_CONFIG"] = str(self._directory / "first.conf")
            options += [
                f"--option=DPkg::Options::=--root={self._root.directory}",
                f"--option=DPkg::Options::=--log={self._root.path('/var/log/dpkg.log')}",
            ]
        return programs.run(
            self._root,
            program,
            *("--quiet", f"--config-file={self._directory / 'last.conf'}", *options, *arguments),
            timeout=timeout,
            check=False,
            environment=environment,
        )


@contextlib.contextmanager
def open_workspace(root: Root, pins_file: str) -> Iterator[Workspace]:
    """`pins_file` is the caller's own, which each order's preferences stand in for."""
    with tempfile.TemporaryDirectory(prefix="gpunode-apt-") as directory:
        yield Workspace(root, Path(directory), pins_file)


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """apt explains unmet dependencies, and a failed build, on its standard output."""
    explanation = re.findall(
        r"^ .*(?:Depends|Conflicts|Breaks): .*|^(?:Error!|Consult |dpkg: ).*", done.stdout, re.M
    )
    lines = [line.strip() for line in (*explanation, *done.stderr.splitlines()) if line.strip()]
    return "\n".join(f"  {line}" for line in lines[-25:]) or f"  exit status {done.returncode}"
