"""containerd's effective configuration, as `containerd config dump` reports it."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gpunode.host import programs
from gpunode.runtime.containerd.files import (
    CRI_NAMES,
    ConfigFile,
    copy_files,
    cri_table,
    load_files,
)
from gpunode.runtime.model import CdiState, ConfigSummary, HandlerSummary
from gpunode.runtime.toml_read import (
    BOM,
    ConfigError,
    Key,
    Tree,
    lookup,
    parse,
    table_at,
    with_value,
)
from gpunode.util.root import Root
from gpunode.util.text import version_key

# These keys are relative to the CRI table.
ENABLE_CDI = ("enable_cdi",)
DEFAULT_HANDLER = ("containerd", "default_runtime_name")
HANDLERS = ("containerd", "runtimes")

RUNC_SHIMS = ("io.containerd.runc.v2", "io.containerd.runc.v1")
FIRST_TO_TAKE_CDI_DEVICES = (1, 7, 2)


@dataclass(frozen=True)
class EffectiveConfig:
    """containerd's version, its files, and the tree that it makes of them and its defaults."""

    version: str
    files: list[ConfigFile]
    tree: Tree

    @property
    def release(self) -> tuple[int, ...]:
        return version_key(self.version)

    @property
    def table(self) -> Key:
        """The key of the CRI table in `tree`."""
        return cri_table(3 if self.release >= (2,) else 2)

    @property
    def cri(self) -> Tree:
        """The CRI table. In containerd 1.x it is empty while CRI is disabled."""
        return table_at(self.tree, self.table)

    @property
    def cri_enabled(self) -> bool:
        return not set(CRI_NAMES) & set(self.tree.get("disabled_plugins", ()))

    @property
    def cdi_enabled(self) -> bool:
        # The setting came with 1.7, and is to be removed from 2.x once CDI is always on.
        return bool(self.cri.get("enable_cdi", self.release >= (2,)))

    @property
    def default_handler(self) -> str:
        return str(lookup(self.cri, DEFAULT_HANDLER) or "")

    @property
    def handlers(self) -> dict[str, Tree]:
        return table_at(self.cri, HANDLERS)

    @property
    def summary(self) -> ConfigSummary:
        cdi = CdiState.ON if self.cdi_enabled else CdiState.OFF
        return ConfigSummary(
            version=self.version,
            cri_enabled=self.cri_enabled,
            cdi=cdi if self.release >= FIRST_TO_TAKE_CDI_DEVICES else CdiState.UNSUPPORTED,
            default_handler=self.default_handler,
            handlers={name: _summarize(table) for name, table in self.handlers.items()},
            reports_cgroup_driver=self.release >= (2,),
        )


@dataclass(frozen=True)
class Containerd:
    """A containerd program and its main file. It is run only to print its version or config."""

    root: Root
    program: str
    main_file: str
    timeout: float = programs.TIMEOUT
    # Texts to use in place of the host's files in every query. None stands for an absent file.
    assumed: Mapping[str, str | None] = field(default_factory=dict)

    @cached_property
    def version(self) -> str:
        output = programs.run(self.root, self.program, "--version", timeout=self.timeout).stdout
        if found := re.search(r"\sv?([0-9]+\.[0-9]+\.[0-9]+)", output):
            return found[1]
        raise programs.ProgramError(
            f"{self.program} --version printed no version: {output[:200]!r}"
        )

    def files(self, substitutes: Mapping[str, str | None]) -> list[ConfigFile]:
        release = version_key(self.version)
        globs_from_file = release >= (1, 7, 16) or (1, 6, 29) <= release < (1, 7)
        return load_files(
            self.root, self.main_file, globs_from_file, {**self.assumed, **substitutes}
        )

    def effective(self, substitutes: Mapping[str, str | None] | None = None) -> EffectiveConfig:
        """Returns the configuration with `substitutes` in place of those files. Writes no file."""
        files = self.files(substitutes or {})
        with tempfile.TemporaryDirectory(prefix="gpunode-") as directory:
            copies = copy_files(files, Path(directory))
            command = ("--config", copies[self.main_file], "config", "dump")
            done = programs.run(
                self.root, self.program, *command, timeout=self.timeout, check=False
            )
        if done.returncode:
            reason = _reason(done.stderr, files, copies) or f"exit status {done.returncode}"
            raise ConfigError(f"containerd {self.version} rejects {self.main_file}: {reason}")
        # `imports` names the temporary copies, whose contents are already merged in.
        tree = with_value(parse(done.stdout), ("imports",), None)
        return EffectiveConfig(self.version, files, tree)


def _summarize(handler: Tree) -> HandlerSummary:
    if handler.get("runtime_type") not in RUNC_SHIMS:
        return HandlerSummary(None, None)
    options = table_at(handler, ("options",))
    driver = "systemd" if options.get("SystemdCgroup") else "cgroupfs"
    return HandlerSummary(str(options.get("BinaryName") or "runc"), driver)


def _reason(stderr: str, files: list[ConfigFile], copies: Mapping[str, Path]) -> str:
    """Returns containerd's error message in one line, with the host's paths for the copies'."""
    for path, copy in copies.items():
        stderr = stderr.replace(str(copy), path)
    # Some mistakes make containerd panic, and the stack trace is of no use to a user.
    message = stderr.rpartition("containerd: ")[2].partition("\ngoroutine ")[0]
    message = re.sub(r'time="[^"]*" level=\w+ msg=', "", message)
    reason = " ".join(message.split())[:500]
    if culprit := re.search(r'msg="Failure unmarshaling TOML".* file=(\S+)', stderr):
        reason += f" (in {culprit[1]})"
    with_bom = [file.path for file in files if (file.text or "").startswith(BOM)]
    if with_bom and "row 1 column 1:" in reason:
        reason += f"; save {with_bom[0]} without a byte order mark"
    return reason
