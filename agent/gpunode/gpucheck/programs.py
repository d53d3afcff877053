"""Runs a program that calls the driver, and so may not end even when it is killed."""

import subprocess
from collections.abc import Mapping, Sequence
from functools import partial

from gpunode.host import programs
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.util.worker_client import EXIT_GRACE


async def run_program(
    command: Sequence[str],
    deadline: float,
    clock: Clock,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Returns the ended process, whatever its status. Raises ProgramError if it gives none."""
    run = partial(
        programs.run, Root(), *command, timeout=deadline, check=False, environment=environment
    )
    try:
        return await clock.within(deadline + EXIT_GRACE, in_thread(run))
    except TimeoutError:
        raise programs.ProgramError(f"{command[0]} gave no answer in {deadline:g} s") from None
