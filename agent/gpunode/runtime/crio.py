"""CRI-O, which has CDI always on, and takes handlers from a directory of drop-ins."""

import re
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.runtime import tomltext
from gpunode.runtime.discovery import Runtime
from gpunode.runtime.plan import DesiredConfig, RuntimePlan
from gpunode.runtime.summary import Cdi, HandlerSummary, Summary
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.runtime.trees import Key, Tree, leaves, lookup, table_at, with_value
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key

DROP_INS = "/etc/crio/crio.conf.d"
DROP_IN = f"{DROP_INS}/99-gpunode.conf"
DEFAULT_HANDLER = ("crio", "runtime", "default_runtime")
HANDLERS = ("crio", "runtime", "runtimes")
# These belong to the program of the handler that ours is copied from.
NOT_COPIED = ("runtime_root", "runtime_config_path", "inherit_default_runtime")


@dataclass(frozen=True)
class Crio:
    root: Root
    runtime: Runtime
    timeout: float = programs.TIMEOUT

    def summary(self) -> Summary:
        return self._summary(read_config(self.root, DROP_IN))

    def missing_monitor(self) -> str | None:
        """The `monitor_path` of a handler in our drop-in, if there is no such program."""
        ours = tomltext.parse(read_config(self.root, DROP_IN) or "")
        paths = (lookup(table, ("monitor_path",)) for table in table_at(ours, HANDLERS).values())
        return next((str(p) for p in paths if p and not programs.find(self.root, str(p))), None)

    def _summary(self, ours: str | None) -> Summary:
        program = self.runtime.program or "crio"
        said = programs.run(self.root, program, "--version", timeout=self.timeout).stdout
        found = re.search(r"[0-9]+\.[0-9]+\.[0-9]+", said)
        version = found[0] if found else "of unknown version"
        tree = self._merged(ours)
        driver = str(lookup(tree, ("crio", "runtime", "cgroup_manager")) or "systemd")
        built_in = "crun" if version_key(version) >= (1, 31) else "runc"
        default = str(lookup(tree, DEFAULT_HANDLER) or built_in)
        handlers = {
            name: HandlerSummary(str(lookup(table, ("runtime_path",)) or name), driver)
            for name, table in {default: {}, **table_at(tree, HANDLERS)}.items()
        }
        return Summary(version, True, Cdi.ON, default, handlers, version_key(version) >= (1, 28))

    def plan(self, wishes: DesiredConfig) -> RuntimePlan:
        if (handler := wishes.handler) is None:
            return RuntimePlan()
        old = read_config(self.root, DROP_IN)
        tree = self._merged(old)
        default = self.summary().default_handler
        settings: dict[Key, object] = {}
        if wishes.set_default and default != handler.name:
            settings[DEFAULT_HANDLER] = handler.name
        key: Key = (*HANDLERS, handler.name)
        present = lookup(tree, key)
        # Our copy follows its model, whose conmon an upgrade of CRI-O may have moved.
        if present is None or present == wishes.our_copy:
            # A copy, for the sake of monitor_path: without it CRI-O may not find conmon.
            if default == handler.name:
                default = self._summary(None).default_handler
            model = table_at(tree, (*HANDLERS, default))
            copy = {name: value for name, value in model.items() if name not in NOT_COPIED}
            copy |= {"runtime_path": handler.program, "runtime_type": "oci"}
            if copy != present:
                settings[key] = copy

        text = old or ""
        for key, value in settings.items():
            text = tomltext.assign(text, key, value)
        after = self._merged(text)
        if lost := [key for key, value in settings.items() if lookup(after, key) != value]:
            names = listed(map(tomltext.spell, lost))
            raise ConfigError(f"a file after {DROP_IN} overrides {names}")
        return RuntimePlan({DROP_IN: text} if settings else {})

    def _merged(self, ours: str | None) -> Tree:
        paths = {DROP_IN, *(f"{DROP_INS}/{name}" for name in self.root.names(DROP_INS) or ())}
        tree: Tree = {}
        for path in (self.runtime.config, *sorted(paths)):
            if self.root.path(path).is_dir():
                continue
            text = ours if path == DROP_IN else read_config(self.root, path)
            try:
                values = tomltext.parse(text or "")
            except tomltext.TomlError as error:
                raise ConfigError(f"{path}: {error}") from None
            for key, value in leaves(values):
                tree = with_value(tree, key, value)
        return tree
