"""Delays a restart of the agent while kubelet is starting, since the leases end with the agent."""

import logging
from functools import partial

from gpunode.host import systemd
from gpunode.host.programs import ProgramError
from gpunode.kubelet.discovery import find_kubelet
from gpunode.model import Status
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread

log = logging.getLogger(__name__)


async def until_kubelet_has_started(root: Root, statuses: StatusStore) -> None:
    """Waits until a starting kubelet no longer needs the admission hold.

    It does not wait for a kubelet that is stopped. systemd starts that after the next agent.
    """
    if _needs_hold(statuses.value) and await in_thread(partial(_is_kubelet_running, root)):
        await statuses.until(lambda status: not _needs_hold(status))


def _needs_hold(status: Status) -> bool:
    # `is_active` turns true only when the holder has reported kubelet's exit, which can take a
    # second. The end of kubelet's connections shows the same thing earlier.
    return status.hold.is_active or (status.hold.has_holder and not status.connected_resources)


def _is_kubelet_running(root: Root) -> bool:
    """Returns whether kubelet has a process, or systemd has just started its unit."""
    kubelet = find_kubelet(root)
    if kubelet.pid or not kubelet.unit:
        return bool(kubelet.pid)
    # A unit is active as soon as systemd has forked, before the process has become kubelet.
    try:
        return systemd.is_active(root, kubelet.unit)
    except ProgramError as error:
        log.warning("cannot tell whether kubelet is starting, so the restart waits: %s", error)
        return True
