"""Decides which of a GPU's readings are bad, given what its record remembers.

A link is compared with its baseline, which is the best value that it has had. A bad reading is
ignored if a user has waived it, or if a harmless event explains (excuses) it.
"""

from collections.abc import Mapping
from dataclasses import replace

from gpunode.health.ledger import GpuRecord
from gpunode.health.rules import HealthContext
from gpunode.model import Gpu, HardwareEvent, LinkReading

# An event excuses whatever this many polls after it read.
EXCUSED_POLLS = 2
# An event triggers polls at once, and the driver may update its error count only after those.
LATE_READING_SECONDS = 60
MAX_UNMATCHED_EVENTS = 16

# For each rule's code, what is wrong, or None for a clean reading. Unknown readings are left out.
Probes = Mapping[str, str | None]


def bad_readings(probes: Probes) -> dict[str, str]:
    """Returns the detail of each reading that is not clean, by its code."""
    return {code: detail for code, detail in probes.items() if detail is not None}


def evaluate_readings(
    record: GpuRecord, gpu: Gpu, check_links: bool, context: HealthContext
) -> tuple[GpuRecord, Probes]:
    """Returns the record with its baselines, waivers and excuses updated, and what still counts."""
    baseline = dict(record.baseline)
    probes = dict(gpu.probes)
    for code, link in gpu.links.items():
        if not link.may_be_idle and not link.is_off:
            baseline[code] = max(link.value, baseline.get(code, 0))
        if check_links:
            probes |= _evaluate_link(code, link, baseline.get(code), code in record.waived)
    record = _match_events_to_readings(record, probes, context) if probes else record
    waived = tuple(code for code in record.waived if _needs_waiver(code, gpu, check_links))
    # These readings are left out instead of marked clean, so that a harmless event ends no fault.
    for code, detail in bad_readings(probes).items():
        if (code in waived and code not in gpu.links) or record.excused.get(code) == detail:
            del probes[code]
    return replace(record, baseline=baseline, waived=waived), probes


def remember_event(record: GpuRecord, event: HardwareEvent, context: HealthContext) -> GpuRecord:
    """Returns the record with a note of the event, if a rule lets it excuse a later reading."""
    if event.code not in context.rules.excusing_events:
        return record
    new_times = [context.now - event.seconds_ago] * min(event.count, MAX_UNMATCHED_EVENTS)
    times = (*record.unmatched_events.get(event.code, ()), *new_times)[-MAX_UNMATCHED_EVENTS:]
    return replace(record, unmatched_events={**record.unmatched_events, event.code: times})


def _evaluate_link(code: str, link: LinkReading, best: int | None, is_waived: bool) -> Probes:
    """Returns the link's reading, which is empty if the link may only be saving power.

    A waiver accepts a link that is below its expected value, but not one that gets worse.
    """
    expected = None if is_waived else link.expected
    limits = [limit for limit in (best, expected) if limit is not None]
    if link.is_off or (limits and link.value >= max(limits)):
        return {code: None}
    if link.may_be_idle:
        return {}
    if best is not None and link.value < best:
        return {code: f"{link.value}, down from {best}"}
    return {code: f"{link.value} of {expected}"}


def _needs_waiver(code: str, gpu: Gpu, check_links: bool) -> bool:
    """Returns whether the bad reading that a user has waived may still be there."""
    if link := gpu.links.get(code):
        return not check_links or link.is_off or link.value < (link.expected or 0)
    return gpu.probes.get(code, "") is not None


def _match_events_to_readings(
    record: GpuRecord, probes: Probes, context: HealthContext
) -> GpuRecord:
    """Returns the record with `excused` set to the readings that recent events explain.

    An event explains what the next polls read. If they show nothing new, it explains one new value
    within LATE_READING_SECONDS, and no later one.
    """
    unmatched = {
        code: [at for at in times if context.now - at <= LATE_READING_SECONDS]
        for code, times in record.unmatched_events.items()
    }
    excused = {code: old for code, old in record.excused.items() if probes.get(code, old) == old}
    for code, detail in bad_readings(probes).items():
        event_code = context.rules[code].excused_by or ""
        has_event = event_code in record.recent_events or unmatched.get(event_code)
        if has_event and code not in excused:
            excused[code] = detail
            unmatched[event_code] = unmatched.get(event_code, [])[1:]
    recent = {code: polls - 1 for code, polls in record.recent_events.items() if polls > 1}
    remaining = {code: tuple(times) for code, times in unmatched.items() if times}
    return replace(record, recent_events=recent, unmatched_events=remaining, excused=excused)
