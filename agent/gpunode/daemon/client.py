"""The command line's side of the control socket: one JSON line each way."""

import json
import socket
from typing import Any

from gpunode.base.errors import GpunodeError, describe
from gpunode.base.root import RUNTIME_DIRECTORY, Root

CONTROL_SOCKET = f"{RUNTIME_DIRECTORY}/control.sock"
TIMEOUT = 10
MAX_REASON_LENGTH = 200
MAX_PAUSE_SECONDS = 7 * 24 * 3600


class AgentUnreachableError(GpunodeError):
    pass


def ask_agent(root: Root, command: str, timeout: float = TIMEOUT, **arguments: object) -> Any:
    path = root.path(CONTROL_SOCKET)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(str(path))
            connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline())
    except (OSError, ValueError) as error:
        cause = describe(error) if isinstance(error, OSError) else "it hung up"
        raise AgentUnreachableError(
            f"the agent does not answer at {path}: {cause}\nSee `systemctl status gpunode`."
        ) from None
    if "error" in reply:
        raise GpunodeError(reply["error"])
    return reply["result"]


def is_agent_running(root: Root) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT)
        return connection.connect_ex(str(root.path(CONTROL_SOCKET))) == 0
