"""The profile and the terms that were last in force, for the next start. See docs/pools.md."""

import json
from dataclasses import asdict, dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path

import dacite

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError, describe
from gpunode.base.files import make_public_directory, write_atomically
from gpunode.base.jsonfile import read_json
from gpunode.base.latest import Latest
from gpunode.base.tasks import in_thread
from gpunode.model import MAX_DEVICES, Problem, Severity
from gpunode.pools.handover import Served

FORMAT = 1
RETRY_INTERVAL = 10


@dataclass(frozen=True)
class Remembered:
    # The last label that named a profile, or that was empty.
    profile_label: str = ""
    served: dict[str, Served] = field(default_factory=dict)


class Memory(Latest[Remembered]):
    def __init__(self, path: Path, board: Board, clock: Clock) -> None:
        self._path = path
        self._board = board
        self._clock = clock
        self._written = self._read()
        super().__init__(self._written)

    async def keep_written(self) -> None:
        while True:
            remembered = await self.changed_from(self._written)
            try:
                await in_thread(partial(self._write, remembered))
            except OSError as error:
                self._report(f"cannot be written: {error.strerror}", "Free or mend the disk.")
                await self._clock.sleep(RETRY_INTERVAL)
            else:
                self._written = remembered
                self._board.report("offers memory")

    def _read(self) -> Remembered:
        try:
            with self._path.open("rb") as file:
                document = read_json(file)
            if document["format"] != FORMAT:
                raise ValueError(f"not of format {FORMAT}")
            remembered = dacite.from_dict(Remembered, document, dacite.Config(cast=[Enum, tuple]))
            if any(e.terms and e.terms.replicas > MAX_DEVICES for e in remembered.served.values()):
                raise ValueError("too many replicas")
            return remembered
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            GpunodeError,
            dacite.DaciteError,
        ) as error:
            self._report(f"cannot be read: {describe(error)[:200]}", "It is written anew.")
        return Remembered()

    def _write(self, remembered: Remembered) -> None:
        make_public_directory(self._path.parent)
        write_atomically(self._path, json.dumps({"format": FORMAT, **asdict(remembered)}) + "\n")

    def _report(self, cause: str, fix: str) -> None:
        seen = f"the last profile and pools are not remembered, since {self._path} {cause}"
        self._board.report("offers memory", Problem("pool.forgetful", Severity.WARNING, seen, fix))
