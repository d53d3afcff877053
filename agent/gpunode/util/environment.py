"""The environment that the agent's child processes get."""

import os


def inherited_environment() -> dict[str, str]:
    """Returns our environment without NOTIFY_SOCKET.

    systemd's tools report to that socket, and systemd logs a warning for each child that does.
    """
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
