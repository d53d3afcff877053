"""Runs the host's apt with private package lists, sources and pins in a temporary directory.

Planning therefore writes nothing to the host. The installation uses the same package lists as its
plan did, so it cannot pick up packages that were published in between.
"""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from gpunode.host import programs
from gpunode.host.apt import sources
from gpunode.host.apt.packages import read_installed
from gpunode.host.apt.transaction import AptRequest, AptStep, parse_simulation
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

PINS_DIRECTORY = "/etc/apt/preferences.d"
LISTS_DIRECTORY = "/var/lib/apt/lists"
# These names stand in for a caller that has no such file. They are never written to the host.
NO_PINS_FILE = f"{PINS_DIRECTORY}/gpunode-none.pref"
NO_SOURCES_FILE = f"{sources.DIRECTORY}/gpunode-none.sources"
# With a priority above 1000, apt prefers the pinned version even to a newer one that is installed.
PIN_PRIORITY = 1001

QUERY_TIMEOUT = 300
UPDATE_TIMEOUT = 600
LOCK_TIMEOUT = 600
# This applies to the download, and again to the installation, where DKMS builds for each kernel.
INSTALL_TIMEOUT = 3600

UNATTENDED_ENVIRONMENT = {
    "DEBIAN_FRONTEND": "noninteractive",
    "APT_LISTBUGS_FRONTEND": "none",
    "APT_LISTCHANGES_FRONTEND": "none",
    "UCF_FORCE_CONFFOLD": "1",
    # Otherwise needrestart would restart containerd and kubelet.
    "NEEDRESTART_SUSPEND": "1",
    "NEEDRESTART_MODE": "l",
}
# These hooks are disabled, because they write to the host and concern only the host's own lists.
UPDATE_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success", "Post-Invoke-Stats")
INSTALL_ARGUMENTS = (
    *("install", "--yes", "--no-install-recommends", "--allow-downgrades"),
    # The caller decides from the simulation whether an apt hold may be overridden.
    *("--ignore-hold", "--allow-change-held-packages"),
    *("-o", "APT::Get::AutomaticRemove=false", "-o", "APT::Get::Purge=false"),
    *("-o", f"DPkg::Lock::Timeout={LOCK_TIMEOUT}", "-o", "DPkg::Use-Pty=false"),
    *("-o", "DPkg::Options::=--force-confdef", "-o", "DPkg::Options::=--force-confold"),
)


class AptError(GpunodeError):
    """An apt command failed. The message includes apt's own explanation."""


class AptWorkspace:
    """A private view of the host's apt. Until `update`, it knows only the installed packages."""

    def __init__(self, root: Root, directory: Path, pins_file: str) -> None:
        self._root = root
        self._directory = directory
        self._pins_path = directory / "preferences.d" / PurePosixPath(pins_file).name
        self.installed = read_installed(root)

        (directory / "root").symlink_to(root.directory)
        # For a root other than /, first.conf makes apt read that root's settings. It is passed in
        # APT_CONFIG, since apt reads every other source of options too late for that.
        (directory / "first.conf").write_text(f'Dir "{directory}/root/";\n')
        hooks = [f"APT::Update::{hook}" for hook in UPDATE_HOOKS] + ["AptCli::Hooks"]
        (directory / "last.conf").write_text("".join(f"#clear {hook};\n" for hook in hooks))
        for name in ("lists", "lists/partial", "sources.list.d", "preferences.d", "tmp"):
            (directory / name).mkdir()
        # apt downloads as the user _apt, which needs access to these directories.
        for path in (directory, directory / "lists"):
            path.chmod(0o755)
        (directory / "tmp").chmod(0o1777)
        self._symlink_files(PINS_DIRECTORY, excluded=pins_file)

    def update(self, sources_file: str = NO_SOURCES_FILE, text: str = "") -> str | None:
        """Runs `apt-get update` as if the host's `sources_file` contained `text`.

        Raises AptError if a repository in `text` fails. If one of the host's own repositories
        fails, its last package list is used, and apt's error output is returned.
        """
        for name in self._root.names(LISTS_DIRECTORY) or ():
            if (path := self._root.path(f"{LISTS_DIRECTORY}/{name}")).is_file() and name != "lock":
                shutil.copy2(path, self._directory / "lists", follow_symlinks=False)
        update = ("update", "--error-on=any", "--no-list-cleanup")
        if text:
            (self._directory / "sources.list.d" / PurePosixPath(sources_file).name).write_text(text)
            self._apt("use the added repositories", "apt-get", *update, timeout=UPDATE_TIMEOUT)
        self._symlink_files(sources.DIRECTORY, excluded=sources_file)
        if self._root.exists(sources.MAIN_FILE):
            (self._directory / "sources.list").symlink_to(self._root.path(sources.MAIN_FILE))
        result = self._run("apt-get", *update, timeout=UPDATE_TIMEOUT)
        return _error_output(result) if result.returncode else None

    def package_names(self) -> list[str]:
        return self._apt("read its package lists", "apt-cache", "pkgnames").split()

    def available_versions(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Returns the versions that the repositories have of these packages, newest first."""
        table = self._apt("read its package lists", "apt-cache", "madison", *names) if names else ""
        available: dict[str, list[str]] = {}
        for name, version in re.findall(r"^ *(\S+) \| +(\S+) \| .* Packages$", table, re.M):
            if version not in available.setdefault(name, []):
                available[name].append(version)
        return available

    def simulate(self, request: AptRequest) -> tuple[AptStep, ...]:
        """Returns the steps that apt would take. Raises AptError if apt finds no solution."""
        options = ("--simulate", "-o", "Dir::Log::Planner=")
        output = self._install("resolve the packages", request, *options, timeout=QUERY_TIMEOUT)
        return parse_simulation(output, self.installed.versions)

    def download(self, request: AptRequest) -> None:
        self._install("download the packages", request, "--download-only")

    def install(self, request: AptRequest, may_remove: bool) -> None:
        self._install("install the packages", request, *(() if may_remove else ("--no-remove",)))
        self.installed = read_installed(self._root)

    def hold(self, names: Iterable[str]) -> None:
        self._mark("hold", sorted(set(names) - self.installed.held))

    def unhold(self, names: Iterable[str]) -> None:
        self._mark("unhold", sorted(self.installed.held.intersection(names)))

    def _mark(self, verb: str, names: Sequence[str]) -> None:
        if names:
            self._apt(f"{verb} the packages", "apt-mark", verb, *names)

    def _install(
        self, purpose: str, request: AptRequest, *options: str, timeout: float = INSTALL_TIMEOUT
    ) -> str:
        self._pins_path.write_text(render_pins(request.pins))
        arguments = (*INSTALL_ARGUMENTS, *options, "--", *request.arguments)
        return self._apt(purpose, "apt-get", *arguments, timeout=timeout)

    def _symlink_files(self, host_directory: str, excluded: str) -> None:
        """Symlinks the files of a host directory into the private directory of the same name.

        A copy would lose the restrictive mode of a file that holds a password.
        """
        private = self._directory / PurePosixPath(host_directory).name
        for name in self._root.names(host_directory) or ():
            if (path := f"{host_directory}/{name}") != excluded:
                (private / name).symlink_to(self._root.path(path))

    def _apt(self, purpose: str, *command: str, timeout: float = QUERY_TIMEOUT) -> str:
        result = self._run(*command, timeout=timeout)
        if result.returncode:
            raise AptError(f"apt could not {purpose}:\n{_error_output(result)}")
        return result.stdout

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
        # apt leaves temporary copies of keys behind, so TMPDIR is deleted with the workspace.
        environment = {**UNATTENDED_ENVIRONMENT, "TMPDIR": str(self._directory / "tmp")}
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
def open_workspace(root: Root, pins_file: str = NO_PINS_FILE) -> Iterator[AptWorkspace]:
    """Yields a temporary workspace, in which each request's pins replace the host's `pins_file`."""
    with tempfile.TemporaryDirectory(prefix="gpunode-apt-") as directory:
        yield AptWorkspace(root, Path(directory), pins_file)


def render_pins(versions: Mapping[str, str]) -> str:
    """Returns an apt preferences file that pins each package to its version."""
    return "\n".join(
        f"Package: {name}\nPin: version {version}\nPin-Priority: {PIN_PRIORITY}\n"
        for name, version in sorted(versions.items())
    )


def pinned_names(text: str) -> frozenset[str]:
    """Returns the packages in a file that `render_pins` produced."""
    return frozenset(re.findall(r"^Package: (\S+)$", text, re.M))


def _error_output(result: subprocess.CompletedProcess[str]) -> str:
    """Returns the lines that explain why apt failed, indented.

    apt prints unmet dependencies and a failed DKMS build on its standard output, so those lines
    are included with its standard error.
    """
    explanation = re.findall(
        r"^ .*(?:Depends|Conflicts|Breaks): .*|^(?:Error!|Consult |dpkg: ).*", result.stdout, re.M
    )
    lines = [line.strip() for line in (*explanation, *result.stderr.splitlines()) if line.strip()]
    return "\n".join(f"  {line}" for line in lines[-25:]) or f"  exit status {result.returncode}"
