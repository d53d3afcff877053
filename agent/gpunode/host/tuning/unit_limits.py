"""Floors for the open files of systemd units. Containers inherit their runtime's."""

import re
import resource
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from gpunode.host import dropins, units
from gpunode.host.processes import Process
from gpunode.host.tuning.floors import Floors
from gpunode.host.tuning.plan import HEADER, Plan
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

AGENT_UNIT = "gpunode.service"
INFINITY = 2**64 - 1


class Limit(NamedTuple):
    soft: int
    hard: int

    def __str__(self) -> str:
        return ":".join("infinity" if each == INFINITY else str(each) for each in self)

    def raised_to(self, floor: "Limit") -> "Limit":
        return Limit(max(self.soft, floor.soft), max(self.hard, floor.hard))


SYSTEMD_DEFAULT = Limit(1024, 524288)
# What our package's unit has, for the host that is about to get it.
AGENT_LIMIT = Limit(65536, 1048576)


def plan_unit_limits(
    plan: Plan, root: Root, floors: Floors, names: Iterable[str], is_booted: bool
) -> None:
    floor = Limit(floors.open_files, floors.open_files_hard)
    for unit in dict.fromkeys((*names, AGENT_UNIT)):
        found = _configured(root, unit)
        if found is None:
            continue
        limit, deciding_drop_ins = found
        wanted = limit.raised_to(floor)
        if wanted != limit:
            path = f"/etc/systemd/system/{unit}.d/{dropins.name_after(deciding_drop_ins)}"
            plan.files[path] = f"{HEADER}[Service]\nLimitNOFILE={wanted}\n"
        if is_booted:
            _plan_live(plan, root, unit, floor, is_rewritten=_differs(root, plan, unit))


def _configured(root: Root, unit: str) -> tuple[Limit, list[str]] | None:
    """The unit's limit without our file, and the drop-ins that set it. None if it is absent."""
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


def _setting(root: Root, file: str, name: str) -> Limit | None:
    pattern = rf"^\s*{name}\s*=\s*(\d+|infinity)(?::(\d+|infinity))?\s*$"
    values = re.findall(pattern, dropins.text_of(root, file), re.M)
    return (
        Limit(_number(values[-1][0]), _number(values[-1][1] or values[-1][0])) if values else None
    )


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else INFINITY


def _differs(root: Root, plan: Plan, unit: str) -> bool:
    """Whether our drop-in for the unit is about to be written, changed or removed."""
    present = filter(dropins.is_ours, dropins.files(root, f"systemd/system/{unit}.d"))
    wanted = {path: text.strip() for path, text in plan.files.items() if f"/{unit}.d/" in path}
    return wanted != {path: root.read(path) for path in present}


def _plan_live(plan: Plan, root: Root, unit: str, floor: Limit, is_rewritten: bool) -> None:
    shown = units.properties(root, unit, "LimitNOFILESoft", "LimitNOFILE", "MainPID")
    if not shown:
        return
    if is_rewritten or _loaded(shown).raised_to(floor) != _loaded(shown):
        plan.read_backs[f"read back the open files limit of {unit}"] = partial(
            _read_back, root, unit, floor
        )
    pid = int(shown["MainPID"])
    live = _live(root, pid) if pid else None
    # Kubelet sets both of its limits to maxOpenFiles at each start, which is no reason to act.
    is_due = live is not None and (is_rewritten or live.soft < floor.soft)
    if live and is_due and (raised := live.raised_to(floor)) != live:
        step = f"raise the open files limit of the running {unit} to {raised}, with no restart"
        plan.steps[step] = partial(_raise_live, plan, unit, pid, raised)


def _loaded(shown: dict[str, str]) -> Limit:
    return Limit(_number(shown["LimitNOFILESoft"]), _number(shown["LimitNOFILE"]))


def _read_back(root: Root, unit: str, floor: Limit) -> None:
    loaded = _loaded(units.properties(root, unit, "LimitNOFILESoft", "LimitNOFILE"))
    if loaded.raised_to(floor) != loaded:
        raise GpunodeError(
            f"LimitNOFILE of {unit} reads back as {loaded}, below {floor}: "
            f"`systemctl cat {unit}` shows what overrides it"
        )


def _live(root: Root, pid: int) -> Limit | None:
    limits = Process(root, pid).open_files_limits
    return Limit(*limits) if limits else None


def _raise_live(plan: Plan, unit: str, pid: int, limit: Limit) -> None:
    try:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)
    except OSError as error:
        plan.warnings.append(f"{unit} gets its limit at its next start: {describe(error)}.")
