"""Replacing a file all at once, and naming the file in errors."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nuvec.base.errors import Error, FileError


class DiskError(Error, OSError):
    """The operating system could not read or write a file."""


class MissingFileError(DiskError, FileNotFoundError):
    """A file or its folder does not exist."""


class ForbiddenFileError(DiskError, PermissionError):
    """A file may not be read or written."""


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".nuvec-{secrets.token_hex(8)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = (target if target.exists() else partial).stat().st_mode
        _set_mode(partial, 0o600)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        _set_mode(partial, mode)
        os.replace(partial, target)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # the new name reaches the disk too, where a folder can be opened
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some disks have no modes
        path.chmod(mode)
