"""The configuration that containerd's own program makes of its files."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gpunode.host import programs
from gpunode.runtime import tomltext
from gpunode.runtime.containerd.files import (
    CRI_NAMES,
    ConfigFile,
    copy_files,
    cri_table,
    load_files,
)
from gpunode.runtime.summary import Cdi, HandlerSummary, Summary
from gpunode.runtime.textfiles import ConfigError
from gpunode.runtime.trees import Key, Tree, lookup, table_at, with_value
from gpunode.util.root import Root
from gpunode.util.text import version_key

# Within the CRI table.
ENABLE_CDI = ("enable_cdi",)
DEFAULT_HANDLER = ("containerd", "default_runtime_name")
HANDLERS = ("containerd", "runtimes")

RUNC_SHIMS = ("io.containerd.runc.v2", "io.containerd.runc.v1")
FIRST_TO_TAKE_CDI_DEVICES = (1, 7, 2)


@dataclass(frozen=True)
class Effective:
    version: str
    files: list[ConfigFile]
    tree: Tree

    @property
    def release(self) -> tuple[int, ...]:
        return version_key(self.version)

    @property
    def table(self) -> Key:
        return cri_table(3 if self.release >= (2,) else 2)

    @property
    def cri(self) -> Tree:
        """Empty on 1.x while CRI is disabled."""
        return table_at(self.tree, self.table)

    @property
    def cri_enabled(self) -> bool:
        return not set(CRI_NAMES) & set(self.tree.get("disabled_plugins", ()))

    @property
    def cdi_enabled(self) -> bool:
        # The switch came with 1.7, and is to leave 2.x once CDI is always on.
        return bool(self.cri.get("enable_cdi", self.release >= (2,)))

    @property
    def default_handler(self) -> str:
        return str(lookup(self.cri, DEFAULT_HANDLER) or "")

    @property
    def handlers(self) -> dict[str, Tree]:
        return table_at(self.cri, HANDLERS)

    @property
    def summary(self) -> Summary:
        cdi = Cdi.ON if self.cdi_enabled else Cdi.OFF
        return Summary(
            version=self.version,
            cri_enabled=self.cri_enabled,
            cdi=cdi if self.release >= FIRST_TO_TAKE_CDI_DEVICES else Cdi.UNSUPPORTED,
            default_handler=self.default_handler,
            handlers={name: _summarize(table) for name, table in self.handlers.items()},
            tells_cgroup_driver=self.release >= (2,),
        )


@dataclass(frozen=True)
class Containerd:
    root: Root
    program: str
    main_file: str
    timeout: float = programs.TIMEOUT
    # Texts that stand in for those of the host's files in every answer. None is an absent file.
    assumed: Mapping[str, str | None] = field(default_factory=dict)

    @cached_property
    def version(self) -> str:
        said = programs.run(self.root, self.program, "--version", timeout=self.timeout).stdout
        if found := re.search(r"\sv?([0-9]+\.[0-9]+\.[0-9]+)", said):
            return found[1]
        raise programs.ProgramError(f"{self.program} --version names no version: {said[:200]!r}")

    def files(self, instead: Mapping[str, str | None]) -> list[ConfigFile]:
        release = version_key(self.version)
        globs_from_file = release >= (1, 7, 16) or (1, 6, 29) <= release < (1, 7)
        return load_files(self.root, self.main_file, globs_from_file, {**self.assumed, **instead})

    def effective(self, instead: Mapping[str, str | None] | None = None) -> Effective:
        """What it would run with if the files in `instead` had those texts. Changes nothing."""
        files = self.files(instead or {})
        with tempfile.TemporaryDirectory(prefix="gpunode-") as directory:
            copies = copy_files(files, Path(directory))
            command = ("--config", copies[self.main_file], "config", "dump")
            done = programs.run(
                self.root, self.program, *command, timeout=self.timeout, check=False
            )
        if done.returncode:
            reason = _reason(done.stderr, files, copies) or f"exit status {done.returncode}"
            raise ConfigError(f"containerd {self.version} rejects {self.main_file}: {reason}")
        # `imports` names the copies, and what they hold has been merged already.
        tree = with_value(tomltext.parse(done.stdout), ("imports",), None)
        return Effective(self.version, files, tree)


def _summarize(handler: Tree) -> HandlerSummary:
    if handler.get("runtime_type") not in RUNC_SHIMS:
        return HandlerSummary(None, None)
    options = table_at(handler, ("options",))
    driver = "systemd" if options.get("SystemdCgroup") else "cgroupfs"
    return HandlerSummary(str(options.get("BinaryName") or "runc"), driver)


def _reason(stderr: str, files: list[ConfigFile], copies: Mapping[str, Path]) -> str:
    for path, copy in copies.items():
        stderr = stderr.replace(str(copy), path)
    # Some mistakes make it panic, and the trace that follows is of no use to an operator.
    verdict = stderr.rpartition("containerd: ")[2].partition("\ngoroutine ")[0]
    verdict = re.sub(r'time="[^"]*" level=\w+ msg=', "", verdict)
    reason = " ".join(verdict.split())[:500]
    if blamed := re.search(r'msg="Failure unmarshaling TOML".* file=(\S+)', stderr):
        reason += f" (in {blamed[1]})"
    marked = [file.path for file in files if (file.text or "").startswith(tomltext.BOM)]
    if marked and "row 1 column 1:" in reason:
        reason += f"; save {marked[0]} without a byte order mark"
    return reason
