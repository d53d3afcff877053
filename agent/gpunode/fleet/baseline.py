"""Records the agent's status before a rollout, so that the node can be verified against it.

This runs on the host.
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from gpunode.util.errors import GpunodeError
from gpunode.util.files import write_atomically
from gpunode.util.root import RUNTIME_DIRECTORY, Root

ANSWER_SECONDS = 60
RETRY_INTERVAL = 1

# What `gpunode status --json` prints. It is empty where no agent runs.
AgentStatus = dict[str, Any]


def current_status(ask: Callable[[], AgentStatus], is_running: Callable[[], bool]) -> AgentStatus:
    """Returns the agent's status, which is empty if the agent is stopped or not installed.

    An agent that is only busy must not pass for a stopped one, so this waits for it.
    """
    deadline = time.monotonic() + ANSWER_SECONDS
    while True:
        with contextlib.suppress(GpunodeError):
            return ask()
        if not is_running():
            return {}
        if time.monotonic() >= deadline:
            raise GpunodeError(
                "the agent is running, but does not answer. "
                "Restart it or stop it, and run this again."
            )
        time.sleep(RETRY_INTERVAL)


def save_baseline(root: Root, job: str, status: AgentStatus) -> None:
    """Saves the status until the next boot. A host that has no agent yet is left untouched."""
    if root.exists(RUNTIME_DIRECTORY):
        write_atomically(root.path(_file(job)), json.dumps(status) if status else "", durable=False)


def saved_baseline(root: Root, job: str) -> AgentStatus:
    """Returns the status that the rollout's earlier run saved, which is empty if there is none."""
    # An empty file means that no agent ran, which is why this is not a StateFile.
    try:
        status = json.loads(root.read(_file(job)) or "{}")
    except ValueError:
        status = None
    if not isinstance(status, dict):
        raise GpunodeError(f"{_file(job)} is damaged. Delete it, and run this again.")
    return status


def _file(job: str) -> str:
    return f"{RUNTIME_DIRECTORY}/before-{job}.json"
