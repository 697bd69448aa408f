"""Takes paths from users, and names the file in errors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nuvec._core.base.errors import Error, FileError, InvalidTypeError, InvalidValueError, OutOfMemoryError


class DiskError(Error, OSError):
    """The operating system could not read or write a file."""


class MissingFileError(DiskError, FileNotFoundError):
    """A file or its folder does not exist."""


class ForbiddenFileError(DiskError, PermissionError):
    """A file may not be read or written."""


def as_path(path: Any, op_name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(
            op_name, f"the first argument must be the file's path or an open binary file, not a {type(path).__name__}"
        )
    text = os.fsdecode(path)
    try:
        if b"\0" in os.fsencode(text):
            raise ValueError("it holds a NUL character")
    except ValueError as error:
        raise InvalidValueError(op_name, f"{text!r} is no path: {error}") from None
    return Path(os.path.expanduser(text))


@contextmanager
def errors_about(path: Path | str, op_name: str) -> Iterator[None]:
    """Names the file in errors that no op has claimed yet."""
    try:
        yield
    except Error as error:
        if error.op_name or not isinstance(error, FileError):
            raise
        raise FileError(op_name, f"{path}: {error.detail}") from error.__cause__
    except OSError as error:
        kinds = {FileNotFoundError: MissingFileError, PermissionError: ForbiddenFileError}
        named = kinds.get(type(error), DiskError)(op_name, f"{path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error
    except MemoryError as error:
        raise OutOfMemoryError(op_name, f"{path}: {str(error) or 'the system refused more memory'}") from None
