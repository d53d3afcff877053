"""Reads and configures CRI-O, which always has CDI on and takes handlers from drop-in files."""

import re
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.runtime import toml_edit
from gpunode.runtime.discovery import Runtime
from gpunode.runtime.model import (
    CdiState,
    ConfigSummary,
    DesiredConfig,
    HandlerSummary,
    RuntimePlan,
)
from gpunode.runtime.toml_read import (
    ConfigError,
    Key,
    Tree,
    dotted,
    errors_in,
    leaves,
    lookup,
    parse,
    read_config,
    table_at,
    with_value,
)
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key

DROP_INS = "/etc/crio/crio.conf.d"
DROP_IN = f"{DROP_INS}/99-gpunode.conf"
DEFAULT_HANDLER = ("crio", "runtime", "default_runtime")
HANDLERS = ("crio", "runtime", "runtimes")
# These keys are specific to the program of the handler that ours is copied from.
NOT_COPIED = ("runtime_root", "runtime_config_path", "inherit_default_runtime")


@dataclass(frozen=True)
class Crio:
    """The host's CRI-O installation."""

    root: Root
    runtime: Runtime
    timeout: float = programs.TIMEOUT

    def summary(self) -> ConfigSummary:
        return self._summary(read_config(self.root, DROP_IN))

    def missing_monitor(self) -> str | None:
        """Returns a `monitor_path` in our drop-in whose program does not exist, if there is one."""
        ours = parse(read_config(self.root, DROP_IN) or "")
        paths = (lookup(table, ("monitor_path",)) for table in table_at(ours, HANDLERS).values())
        return next(
            (str(path) for path in paths if path and not programs.find(self.root, str(path))), None
        )

    def _summary(self, drop_in_text: str | None) -> ConfigSummary:
        program = self.runtime.program or "crio"
        output = programs.run(self.root, program, "--version", timeout=self.timeout).stdout
        found = re.search(r"[0-9]+\.[0-9]+\.[0-9]+", output)
        version = found[0] if found else "of unknown version"
        tree = self._merged(drop_in_text)
        driver = str(lookup(tree, ("crio", "runtime", "cgroup_manager")) or "systemd")
        built_in = "crun" if version_key(version) >= (1, 31) else "runc"
        default = str(lookup(tree, DEFAULT_HANDLER) or built_in)
        handlers = {
            name: HandlerSummary(str(lookup(table, ("runtime_path",)) or name), driver)
            for name, table in {default: {}, **table_at(tree, HANDLERS)}.items()
        }
        return ConfigSummary(
            version, True, CdiState.ON, default, handlers, version_key(version) >= (1, 28)
        )

    def plan(self, desired: DesiredConfig) -> RuntimePlan:
        """Returns the change to our drop-in. Raises if a later file would override it."""
        if (handler := desired.handler) is None:
            return RuntimePlan()
        old = read_config(self.root, DROP_IN)
        tree = self._merged(old)
        default = self.summary().default_handler
        settings: dict[Key, object] = {}
        if desired.set_default and default != handler.name:
            settings[DEFAULT_HANDLER] = handler.name
        key: Key = (*HANDLERS, handler.name)
        present = lookup(tree, key)
        # Our handler is kept in step with its source, since an upgrade may have moved conmon.
        if present is None or present == desired.written_handler:
            # The handler is a copy, because CRI-O may not find conmon without monitor_path.
            if default == handler.name:
                default = self._summary(None).default_handler
            source = table_at(tree, (*HANDLERS, default))
            copy = {name: value for name, value in source.items() if name not in NOT_COPIED}
            copy |= {"runtime_path": handler.program, "runtime_type": "oci"}
            if copy != present:
                settings[key] = copy

        text = old or ""
        for key, value in settings.items():
            text = toml_edit.assign(text, key, value)
        after = self._merged(text)
        if lost := [key for key, value in settings.items() if lookup(after, key) != value]:
            names = listed(map(dotted, lost))
            raise ConfigError(f"a file after {DROP_IN} overrides {names}")
        return RuntimePlan({DROP_IN: text} if settings else {})

    def _merged(self, drop_in_text: str | None) -> Tree:
        """Returns all of CRI-O's files merged in order, with this text as our drop-in."""
        paths = {DROP_IN, *(f"{DROP_INS}/{name}" for name in self.root.names(DROP_INS) or ())}
        tree: Tree = {}
        for path in (self.runtime.config, *sorted(paths)):
            if self.root.path(path).is_dir():
                continue
            text = drop_in_text if path == DROP_IN else read_config(self.root, path)
            with errors_in(path):
                values = parse(text or "")
            for key, value in leaves(values):
                tree = with_value(tree, key, value)
        return tree
