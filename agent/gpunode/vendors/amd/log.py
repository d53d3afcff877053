"""Parses the hardware events that amdgpu writes to the kernel's log.

Some of its other lines quote a process's name, which a pod can choose. Each pattern therefore
matches from the start of the line, so that a pod cannot forge an event.
"""

import re

from gpunode.host.pci import ADDRESS
from gpunode.model import HardwareEvent

# Older kernels name the function and not the GPU, and newer ones drop the second "amdgpu".
# A line about a RAS event may begin with that event's number, in braces.
PREFIX = re.compile(
    rf"(?:amdgpu (?P<address>{ADDRESS}): (?:amdgpu: )?|(?=\[drm:amdgpu_job_timedout))"
    r"(?:\[drm[^ \]]*(?: \[amdgpu\])?\] )?(?:\*ERROR\* )?(?:\{[0-9]+\} ?)?"
)
# This is the last line of any failed reset, and the only one if the driver gives up early.
RESET_ENDED_BADLY = re.compile(r"GPU reset end with ret = -?[1-9]")
# If a reset is not possible, the driver stops the jobs of the whole XGMI hive instead.
JOBS_STOPPED = re.compile(r"GPU jobs stop begin!")
EVENTS = {
    "amdgpu.ring_timeout": re.compile(r"ring \S+ timeout\b"),
    "amdgpu.reset": re.compile(r"GPU reset begin!"),
    "amdgpu.reset_failed": re.compile(r"GPU reset\([0-9]+\) failed"),
    "amdgpu.resume_failed": re.compile(r"amdgpu_device_ip_resume failed"),
    "amdgpu.init_failed": re.compile(r"Fatal error during GPU init"),
    "amdgpu.lost": re.compile(r"device lost from bus"),
    "ras.fatal_interrupt": re.compile(
        r"[Uu]ncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\)"
    ),
    "ras.page_limit": re.compile(
        r"Saved bad pages ?\(?[0-9]+\)? reaches threshold|RAS records:[0-9]+ exceed threshold"
    ),
}


def parse_events(message: str) -> list[HardwareEvent]:
    """Returns the hardware events in one message of the kernel's log."""
    if not (prefix := PREFIX.match(message)):
        return []
    address, text = prefix["address"], message[prefix.end() :]
    if address and RESET_ENDED_BADLY.match(text):
        # This event has its own channel, so that it is merged with the "failed" line before it.
        return [HardwareEvent("amdgpu.reset_failed", address, "log text", text)]
    if address and JOBS_STOPPED.match(text):
        return [HardwareEvent("amdgpu.reset_failed", address, "log", text, affects_peers=True)]
    return [
        # A reset is logged for the GPU that asked for it, and covers its whole XGMI hive.
        HardwareEvent(code, address, "log", text, affects_peers=code == "amdgpu.reset")
        for code, pattern in EVENTS.items()
        if pattern.match(text) and (address or code == "amdgpu.ring_timeout")
    ]
