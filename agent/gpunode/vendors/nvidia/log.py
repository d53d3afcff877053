"""Parses the Xids and other errors that NVIDIA's driver writes to the kernel log.

A line may quote a process's name, which any pod can choose. To prevent forged errors, each pattern
is anchored at the start of the line, and any text that is searched for later in the line is longer
than the 15 characters that a process's name can have.
"""

import re

from gpunode.model import HardwareEvent
from gpunode.vendors.nvidia.probes import RECOVERY_CODES

SLOT = r"(?P<slot>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.(?P<function>[0-7]))?"
XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{SLOT}(?: GPU-I:(?P<instance>[0-9]{{1,9}}))?[^)]*\): "
    r"(?P<number>[0-9]{1,9})(?:, *(?P<rest>.*))?$"
)
PROCESS = re.compile(r"pid=(?:(?P<pid>[0-9]+)|'?<unknown>'?), (?:name=(?P<name>.{0,15}?), )?")
NVLINK_FATAL = re.compile(r"\bFatal\s+XC[0-9]\s+i[0-9]\s+Link\b")
LINK_DOWN = re.compile(
    r"\bNETIR_LINK_(?:EVT|DOWN)\s+Fatal\s+XC[0-9]\s+i[0-9]\s+Link\s+-?[0-9]+\s+"
    r"\(0x(?P<interrupt>[0-9a-fA-F]{8}) 0x0{8}\b"
)
RECOVERY = re.compile(r"recovery action changed from 0x\w+ \(.*?\) to 0x([0-9a-f]{1,8})")
SXID = re.compile(
    rf"nvidia-nvswitch[0-9]+: SXid \(PCI:{SLOT}\): (?P<number>[0-9]{{1,9}}), "
    r"(?:(?P<fatal>Fatal)|Non-fatal),"
)
OFF_THE_BUS = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{SLOT}\b.* fallen off the bus")
INIT_FAILED = re.compile(rf"NVRM: GPU {SLOT}: RmInitAdapter failed")
NVLINK_5_XIDS = range(144, 151)
LINK_DOWN_XID = 149
# The driver logs these as fatal, but the action in NVIDIA's Xid catalogue is to ignore them.
IGNORED_LINK_DOWN_SUBCODES = (38, 40)
RECOVERY_XID = 154


def parse_events(message: str) -> list[HardwareEvent]:
    """Returns the hardware events in one message of the kernel log."""
    if xid := XID.match(message):
        return _xid_events(xid)
    if sxid := SXID.match(message):
        switch = _address(sxid) if sxid["fatal"] else None
        return [HardwareEvent(f"sxid.{int(sxid['number'])}", None, "log", message, switch=switch)]
    if lost := OFF_THE_BUS.match(message):
        # This line usually accompanies Xid 79. The deduplicator counts equal events from different
        # channels once, so this line gets a channel of its own.
        return [HardwareEvent("xid.79", _address(lost), "log text")]
    if failed := INIT_FAILED.match(message):
        return [
            HardwareEvent("gpu.init_failed", _address(failed), "log", message.rpartition(": ")[2])
        ]
    return []


def _xid_events(xid: re.Match[str]) -> list[HardwareEvent]:
    number, detail, process = int(xid["number"]), xid["rest"] or "", None
    if prefix := PROCESS.match(detail):
        detail = detail[prefix.end() :]
        process = prefix["pid"] and f"{prefix['name'] or 'process'} (pid {prefix['pid']})"
    instance = int(xid["instance"]) if xid["instance"] else None
    found = [HardwareEvent(f"xid.{number}", _address(xid), "log", detail, process, instance)]
    # For these Xids, the text carries information that the number alone does not.
    if (
        number in NVLINK_5_XIDS
        and NVLINK_FATAL.search(detail)
        and not _is_harmless_link_down(number, detail)
    ):
        found.append(HardwareEvent("nvlink.fatal", _address(xid), "log", f"Xid {number}, {detail}"))
    if number == RECOVERY_XID and (action := RECOVERY.search(detail)):
        code = RECOVERY_CODES.get(int(action[1], 16))
        found += [HardwareEvent(code, _address(xid), "log")] if code else []
    return found


def _is_harmless_link_down(number: int, detail: str) -> bool:
    """Returns whether this is a link-down event whose subcode needs no reset."""
    if number != LINK_DOWN_XID or not (event := LINK_DOWN.search(detail)):
        return False
    interrupt = int(event["interrupt"], 16)
    # NVIDIA's Xid catalogue has two layouts of this value, for older and for newer drivers.
    is_link_down = interrupt & 0x3FF == 0x1C6 or interrupt & 0x7F == 0x11
    return is_link_down and (interrupt >> 20 & 0x3F) in IGNORED_LINK_DOWN_SUBCODES


def _address(match: re.Match[str]) -> str:
    """Returns the PCI address as sysfs writes it. An Xid omits the function, which is then 0."""
    domain, _, rest = match["slot"].lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}.{match['function'] or 0}"
