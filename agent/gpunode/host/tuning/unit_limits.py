"""Plans the limits on open files of systemd units. Containers inherit their runtime's limit."""

import re
import resource
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from gpunode.host import dropins, systemd
from gpunode.host.processes import Process
from gpunode.host.tuning.plan import HEADER, MinimumLimits, TuningPlan
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

AGENT_UNIT = "gpunode.service"
INFINITY = 2**64 - 1


class OpenFilesLimit(NamedTuple):
    """A soft and a hard limit, which print as systemd's LimitNOFILE."""

    soft: int
    hard: int

    def __str__(self) -> str:
        return ":".join("infinity" if value == INFINITY else str(value) for value in self)

    def raised_to(self, minimum: "OpenFilesLimit") -> "OpenFilesLimit":
        return OpenFilesLimit(max(self.soft, minimum.soft), max(self.hard, minimum.hard))


SYSTEMD_DEFAULT = OpenFilesLimit(1024, 524288)
# The limit in our package's unit, which is assumed until the package is installed.
AGENT_LIMIT = OpenFilesLimit(65536, 1048576)


def plan_unit_limits(
    plan: TuningPlan, root: Root, floors: MinimumLimits, names: Iterable[str], is_booted: bool
) -> None:
    """Plans a drop-in for each unit whose limit is too low, and raises its running process's."""
    minimum = OpenFilesLimit(floors.open_files, floors.open_files_hard)
    for unit in dict.fromkeys((*names, AGENT_UNIT)):
        found = _configured(root, unit)
        if found is None:
            continue
        limit, deciding_drop_ins = found
        wanted = limit.raised_to(minimum)
        if wanted != limit:
            path = f"/etc/systemd/system/{unit}.d/{dropins.name_after(deciding_drop_ins)}"
            plan.files[path] = f"{HEADER}[Service]\nLimitNOFILE={wanted}\n"
        if is_booted:
            _plan_live(plan, root, unit, minimum, is_rewritten=_differs(root, plan, unit))


def _configured(root: Root, unit: str) -> tuple[OpenFilesLimit, list[str]] | None:
    """Returns the unit's limit without our drop-in, and the other drop-ins that set it.

    Returns None if the unit is not installed.
    """
    places = (f"{prefix}/systemd/system/{unit}" for prefix in dropins.PREFIXES)
    fragment = next((place for place in places if root.exists(root.resolve(place))), None)
    if fragment is None:
        return (AGENT_LIMIT, []) if unit == AGENT_UNIT else None

    manager_files = ["/etc/systemd/system.conf", *dropins.files(root, "systemd/system.conf.d")]
    defaults = (_setting(root, file, "DefaultLimitNOFILE") for file in manager_files)
    drop_ins = dropins.files(root, f"systemd/system/{unit}.d", "systemd/system/service.d")
    others = [file for file in drop_ins if not dropins.is_ours(file)]
    own = {file: _setting(root, file, "LimitNOFILE") for file in (fragment, *others)}
    limits = [SYSTEMD_DEFAULT, *filter(None, (*defaults, *own.values()))]
    return limits[-1], [file for file in others if own[file]]


def _setting(root: Root, file: str, name: str) -> OpenFilesLimit | None:
    pattern = rf"^\s*{name}\s*=\s*(\d+|infinity)(?::(\d+|infinity))?\s*$"
    values = re.findall(pattern, dropins.text_of(root, file), re.M)
    if not values:
        return None
    soft, hard = values[-1]
    return OpenFilesLimit(_number(soft), _number(hard or soft))


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else INFINITY


def _differs(root: Root, plan: TuningPlan, unit: str) -> bool:
    """Whether our drop-in for the unit is about to be written, changed or removed."""
    present = filter(dropins.is_ours, dropins.files(root, f"systemd/system/{unit}.d"))
    wanted = {path: text.strip() for path, text in plan.files.items() if f"/{unit}.d/" in path}
    return wanted != {path: root.read(path) for path in present}


def _plan_live(
    plan: TuningPlan, root: Root, unit: str, minimum: OpenFilesLimit, is_rewritten: bool
) -> None:
    properties = systemd.properties(root, unit, "LimitNOFILESoft", "LimitNOFILE", "MainPID")
    if not properties:
        return
    if is_rewritten or _loaded(properties).raised_to(minimum) != _loaded(properties):
        plan.checks_after_reload[f"read back the open files limit of {unit}"] = partial(
            _read_back, root, unit, minimum
        )
    pid = int(properties["MainPID"])
    live = _live(root, pid) if pid else None
    # Kubelet sets both of its limits to maxOpenFiles at each start, so a low hard limit alone is no
    # reason to act.
    is_due = live is not None and (is_rewritten or live.soft < minimum.soft)
    if live and is_due and (raised := live.raised_to(minimum)) != live:
        step = f"raise the open files limit of the running {unit} to {raised}, with no restart"
        plan.steps[step] = partial(_raise_live, plan, unit, pid, raised)


def _loaded(properties: dict[str, str]) -> OpenFilesLimit:
    """Returns the limit that systemd has loaded for the unit's next start."""
    return OpenFilesLimit(
        _number(properties["LimitNOFILESoft"]), _number(properties["LimitNOFILE"])
    )


def _read_back(root: Root, unit: str, minimum: OpenFilesLimit) -> None:
    loaded = _loaded(systemd.properties(root, unit, "LimitNOFILESoft", "LimitNOFILE"))
    if loaded.raised_to(minimum) != loaded:
        raise GpunodeError(
            f"LimitNOFILE of {unit} reads back as {loaded}, below {minimum}: "
            f"`systemctl cat {unit}` shows what overrides it"
        )


def _live(root: Root, pid: int) -> OpenFilesLimit | None:
    limits = Process(root, pid).open_files_limits
    return OpenFilesLimit(*limits) if limits else None


def _raise_live(plan: TuningPlan, unit: str, pid: int, limit: OpenFilesLimit) -> None:
    try:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)
    except OSError as error:
        plan.warnings.append(f"{unit} gets its limit at its next start: {describe(error)}.")
