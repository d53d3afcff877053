"""The one way to load and save the JSON files in which gpunode keeps its state."""

import json
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Generic, TypeVar

import dacite

from gpunode.util.errors import GpunodeError, describe
from gpunode.util.files import make_public_directory, write_atomically

T = TypeVar("T")

MAX_BYTES = 16 * 1024 * 1024
# What json and dacite raise for a document of the wrong shape.
BAD_CONTENT = (
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    dacite.DaciteError,
)


class StateFileError(GpunodeError):
    """A state file exists and cannot be read. `cause` says why, without the path."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} cannot be read: {cause}")
        self.cause = cause


class UnknownFormatError(StateFileError):
    """A state file has a format number that this version does not know."""


@dataclass(frozen=True)
class StateFile(Generic[T]):
    """A JSON file that holds one dataclass.

    The dataclass's fields are the file's keys, and keys that it lacks are ignored. A field that is
    renamed would therefore be lost silently, unless `stored_names` keeps its key as it was.
    """

    path: Path
    content_type: type[T]
    # The value of the "format" key. None for a file without that key.
    format: int | None = 1
    # None keeps the mode of an existing file, and makes a new one readable by all.
    mode: int | None = None
    # Whether a save waits for the disk. Files in /run need not.
    is_durable: bool = True
    # The key in the file for each field that has a different name, at any depth.
    stored_names: Mapping[str, str] = field(default_factory=dict)

    def load(self) -> T | None:
        """Returns the content, or None if there is no file. Raises StateFileError."""
        document = self.read()
        if document is None:
            return None
        with self.decoding():
            config = dacite.Config(cast=[Enum, tuple], convert_key=self._stored_name)
            return dacite.from_dict(self.content_type, document, config)

    def save(self, content: T) -> None:
        """Replaces the file atomically. Raises OSError."""
        self.write(self.encode(content) + "\n")

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def read(self) -> dict[str, Any] | None:
        """Returns the JSON object, or None if there is no file. Raises StateFileError."""
        with self.decoding():
            try:
                status = self.path.stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("not a file")
            if status.st_size > MAX_BYTES:
                raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
            document = json.loads(self.path.read_bytes())
            if not isinstance(document, dict) or (self.format and "format" not in document):
                raise ValueError("not a file that gpunode has written")
        if self.format and document["format"] != self.format:
            raise UnknownFormatError(self.path, f"not of format {self.format}")
        return document

    def write(self, text: str) -> None:
        """Replaces the file atomically with text from `encode`. Raises OSError."""
        make_public_directory(self.path.parent)
        write_atomically(self.path, text, self.mode, self.is_durable)

    def encode(self, content: T, **header: object) -> str:
        """Returns the JSON for the content, with the format and `header` as its first keys."""
        version = {"format": self.format} if self.format else {}
        return json.dumps({**version, **header, **self._fields(content)}, default=self._fields)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Turns an error in reading or decoding the file into StateFileError."""
        try:
            yield
        except (OSError, *BAD_CONTENT) as error:
            raise StateFileError(self.path, describe(error)[:200]) from None

    def _fields(self, value: object) -> dict[str, Any]:
        return {self._stored_name(name): item for name, item in vars(value).items()}

    def _stored_name(self, name: str) -> str:
        return self.stored_names.get(name, name)
