"""Replaces a file, and the files that it names, all at once. What a killed process left is cleared by a later one.

A save works in a hidden folder beside its target, and holds a lock in there for as long as it lives.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NEW, _PARTS, _JOURNAL, _LOCK = "new", "parts", "journal", "lock"
_FOREIGN_SECONDS = 24 * 3600  # on a shared disk, another machine's lock may not show
_TURN_SECONDS = 30  # a save's turn is a few renames, so a lock that lasts longer is another program's


@contextmanager
def replacing(path: Path, obsolete: Callable[[Path], Sequence[Path]] | None = None) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` only once it is whole and on the disk.

    What is written at `part_of(...)` arrives beside it just before, and the files that `obsolete` lists go just
    after. Such saves take turns, so that each lists the files of the very one that it replaces.
    """
    target = Path(os.path.realpath(path))  # a link stays a link
    _sweep(target.parent, os.getpid())
    stage, lock = _new_stage(target.parent)
    try:
        (new := stage / _NEW).touch()
        default_mode = new.stat().st_mode
        yield new
        _seal(new, target.stat().st_mode if target.exists() else default_mode)
        parts = {part: target.with_name(part.name) for part in (stage / _PARTS).glob("*")}
        for part in parts:
            _seal(part, default_mode)
        with _turn(target.parent) if obsolete else nullcontext():
            if obsolete:
                arriving = [(part.name, _signature(part)) for part in parts]
                leaving = [(old.name, _signature(old)) for old in obsolete(target) if old.exists()]
                (stage / _JOURNAL).write_text(json.dumps([arriving, leaving]))
                for part, place in parts.items():
                    os.replace(part, place)
                _sync_folder(target.parent)
            os.replace(new, target)
        _sync_folder(target.parent)
    finally:
        with lock, suppress(OSError):
            _clear(stage)
        with suppress(OSError):  # Windows and NFS keep the lock's file while it is open
            (stage / _LOCK).unlink(missing_ok=True)
            stage.rmdir()


def part_of(new: Path, name: str) -> Path:
    """Where to write a file of this name that `new` refers to."""
    new.with_name(_PARTS).mkdir(exist_ok=True)
    return new.with_name(_PARTS) / name


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Locks the folder itself, where the system can, which leaves no file behind."""
    with ExitStack() as held:
        if sys.platform != "win32":
            with suppress(OSError):  # some disks have no locks
                descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _TURN_SECONDS
                held.callback(os.close, descriptor)
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may keep it open
                        break
                    time.sleep(0.002)
        yield


def _prefix() -> str:
    return f".nuvec-{zlib.crc32(ascii(socket.gethostname()).encode()):08x}-"


def _new_stage(folder: Path) -> tuple[Path, BinaryIO]:
    while True:
        stage = folder / f"{_prefix()}{secrets.token_hex(8)}.partial"
        stage.mkdir(0o777 if sys.platform == "win32" else 0o700)  # on Windows, the file would stay private
        with suppress(FileNotFoundError):  # another process may sweep it away until it is locked
            lock = (stage / _LOCK).open("ab")
            if sys.platform != "win32":
                with suppress(OSError):  # some disks have no locks
                    _lock(lock, wait=True)
            if (stage / _LOCK).exists():
                return stage, lock
            lock.close()


def _lock(file: BinaryIO, *, wait: bool) -> None:
    if sys.platform == "win32":  # where a file that is open cannot be deleted
        file.close()
        os.unlink(file.name)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


@lru_cache(256)
def _sweep(folder: Path, process: int) -> None:
    """Once in each process, since listing a large folder at every save would be slow."""
    stages: list[Path] = []
    with suppress(OSError):
        stages += folder.glob(".nuvec-*.partial")
    for stage in stages:
        with suppress(OSError):
            status = stage.lstat()
            if stage.is_symlink() or (hasattr(os, "geteuid") and status.st_uid != os.geteuid()):
                continue
            is_old = time.time() - status.st_mtime > _FOREIGN_SECONDS
            if is_old or stage.name.startswith(_prefix()):
                _clear_unless_locked(stage, is_old)


def _clear_unless_locked(stage: Path, is_old: bool) -> None:
    with (stage / _LOCK).open("ab") as lock:
        try:
            _lock(lock, wait=False)
        except (BlockingIOError, PermissionError):
            return
        except OSError:  # the disk has no locks
            if not is_old:
                return
        _clear(stage)


def _signature(file: Path) -> list[int]:
    """Tells a file from a later one of the same name."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _clear(stage: Path) -> None:
    """Removes the parts that arrived if the save never took effect, and else the obsolete files."""
    with suppress(FileNotFoundError, ValueError):  # nothing moves before the journal is whole
        arriving, leaving = json.loads((stage / _JOURNAL).read_bytes())
        for name, signature in arriving if (stage / _NEW).exists() else leaving:
            with suppress(OSError):
                if _signature(stage.parent / name) == signature:
                    (stage.parent / name).unlink()
    (stage / _JOURNAL).unlink(missing_ok=True)  # first, since the loss of the new file would change its meaning
    shutil.rmtree(stage, ignore_errors=True)


def _seal(file: Path, mode: int) -> None:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
    with suppress(OSError):  # some disks have no modes
        file.chmod(mode)


def _sync_folder(folder: Path) -> None:
    """The new names reach the disk too, where a folder can be opened."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
