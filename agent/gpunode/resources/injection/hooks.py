"""Turns a command line into a CDI hook that can never prevent a container from starting."""

from collections.abc import Sequence
from typing import Any

DEADLINE = 10
# A hook runs as root on the host. If its environment is missing or empty, older runc gives it the
# container's, with which an image could make it load a library (as in CVE-2025-23266).
ENVIRONMENT = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
# A runtime fails the container if a hook is missing, fails or exceeds CDI's own `timeout`. So the
# hook is the shell, which no package removal takes away, and it always succeeds. The runtime also
# waits for the hook's output to close, which a stuck child would keep open, so the output is
# discarded. `timeout` kills the whole process group, so that nothing of the hook is left in the
# running container.
GUARD = (
    'exec >/dev/null 2>&1; timeout -s KILL "$0" "$@" || timeout -s KILL 1 logger -t gpunode-hook'
    ' -p warning "A container starts without the CDI hook $HOOK: $1 ended with status $?."; exit 0'
)


def guarded(name: str, command: Sequence[str]) -> dict[str, Any]:
    """Returns the hook's entry for a CDI spec. The command reaches the shell only as arguments."""
    return {
        "hookName": "createContainer",
        "path": "/bin/sh",
        "args": ["sh", "-c", GUARD, str(DEADLINE), *command],
        "env": [*ENVIRONMENT, f"HOOK={name}"],
    }
