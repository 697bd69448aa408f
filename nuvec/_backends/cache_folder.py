"""Where the kernel cache is, and whether what lies there may be run."""

from __future__ import annotations

import os
import shlex
import stat
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_HAS_MODES = sys.platform != "win32"  # there, `stat` shows neither owners nor access lists


def private_folder() -> Path | None:
    """The cache's folder, made if need be. None if it cannot be made, or if others could put code in it."""
    try:
        if (folder := _location()) is None:
            return None
        _make(folder)
        problem = _problem(folder) if _HAS_MODES else None
    except OSError:
        return None
    if problem is None:
        return folder
    warn_once(
        f"the kernel cache {folder} is not used, so kernels are compiled in every run. It holds machine code, and "
        f"{problem} set NUVEC_CACHE_DIR to a folder that only you can write to."
    )
    return None


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can change the file. Asked of an open file, no renaming can fool it."""
    return not _HAS_MODES or (_has_trusted_owner(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


@lru_cache(64)
def warn_once(message: str) -> None:
    warnings.warn(f"nuvec: {message}", RuntimeWarning, stacklevel=2)


def _location() -> Path | None:
    if chosen := os.environ.get("NUVEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "win32":
        bases = [os.environ.get("LOCALAPPDATA", ""), "~/AppData/Local"]
    elif sys.platform == "darwin":
        bases = ["~/Library/Caches"]
    else:
        bases = [os.environ.get("XDG_CACHE_HOME", ""), "~/.cache"]
    # A container's user may have no home, and then "~" stays as it is.
    return next((Path(base, "nuvec") for base in map(os.path.expanduser, bases) if os.path.isabs(base)), None)


def _make(folder: Path) -> None:
    """Unlike `makedirs`, it gives every new folder the same mode, whatever the umask."""
    if not folder.exists() and folder.parent != folder:
        _make(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            folder.chmod(0o700)


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)


def _problem(folder: Path) -> str | None:
    """The middle of the warning."""
    status = folder.stat()
    is_closed = status.st_uid != os.geteuid() and not os.access(folder, os.R_OK | os.X_OK)  # as after a run with sudo
    if is_closed or not (_has_trusted_owner(status) and _has_trusted_owner(folder.lstat())):
        return "it belongs to another user. Have it deleted, or"
    if status.st_mode & stat.S_ISVTX and not is_trusted(status):
        return "it is a shared folder. Name a new folder inside it:"
    if not is_trusted(status):
        return f"other users can write to it. Run `chmod 700 {shlex.quote(str(folder))}`, or"
    if (parent := _open_parent(folder)) is not None:
        return f"anyone can replace what is in {parent}. Run `chmod +t {shlex.quote(str(parent))}`, or"
    return None


@lru_cache(64)
def _open_parent(folder: Path) -> Path | None:
    """A parent of a team or of another user passes, as clusters and containers have them: each file is checked too."""
    for parent in (*folder.parents, *folder.resolve().parents):
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return parent
    return None
