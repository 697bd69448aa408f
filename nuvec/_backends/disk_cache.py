"""Machine code and bytecode on disk, keyed by content. A damaged or missing entry only costs a recompile.

Processes share the folder without locks. A file's time of change is that of its last use.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import stat
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import ceil_div

_MAGIC = b"nuvec kernel 1\n"
_OUR_NAMES = re.compile(r"[0-9a-f]{40}\.(kernel|partial)")
_DEFAULT_SIZE = "1G"
_BLOCK = 4096  # files take whole blocks of the disk
_KEPT_SHARE = 0.8  # a sweep leaves room, so that the next is far off
_SWEEP_SECONDS, _STALE_SECONDS = 24 * 3600, 600
# The tally has the time of the last sweep and then a byte for each block in use, so that a write need not list the
# folder. Appending is atomic.
_TALLY, _STAMP_BYTES = "nuvec-kernels.tally", 8
_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK"))  # a link or a pipe is no entry
_HAS_MODES = sys.platform != "win32"  # there, `stat` shows neither owners nor access lists


@cache
def package_version(name: str) -> str:
    """A package's version file, read without the cost of importing the package."""
    spec = find_spec(name)
    with suppress(OSError):
        if spec is not None and spec.origin is not None:
            return Path(spec.origin).with_name("_version.py").read_text()
    return ""


def size_limit() -> int:
    text = os.environ.get("NUVEC_CACHE_SIZE", "").strip() or _DEFAULT_SIZE
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.upper(), re.ASCII)
    if found is None:
        wanted = "a number of bytes, or a size such as 500M or 2GiB, or 0 for no cache"
        raise InvalidValueError("NUVEC_CACHE_SIZE", f"must be {wanted}, not {text!r}")
    return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))


def cached_code(key_parts: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The code for `key_parts`, which must cover everything that `build` depends on."""
    capacity = size_limit() // _BLOCK
    if not capacity or (folder := _private_folder()) is None:
        return build()
    key = hashlib.sha256("\0".join(key_parts).encode()).hexdigest()
    path = folder / f"{key[:40]}.kernel"
    stored = _read(path) or b""
    code = stored[len(_MAGIC) + hashlib.sha256().digest_size :]
    if stored == _sealed(key, code):
        with suppress(OSError):
            os.utime(path)
        return code
    code = build()
    sealed = _sealed(key, code)
    if (blocks := _blocks(len(sealed))) <= capacity * _KEPT_SHARE:
        with suppress(OSError):
            _write_atomically(path, sealed)
            if not _tally_allows(folder, blocks, capacity):
                _sweep(folder, capacity)
    return code


def description() -> str:
    if not (limit := size_limit()) or (folder := _private_folder()) is None:
        return "not used" if limit else "turned off by NUVEC_CACHE_SIZE"
    blocks = [_blocks(_size(path)) for path in folder.glob("*.kernel")]
    return f"{folder}, {sum(blocks) * _BLOCK / 2**20:,.1f} of {limit / 2**20:,.0f} MiB, entries: {len(blocks):,}"


def _private_folder() -> Path | None:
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
    _warn_once(
        f"the kernel cache {folder} is not used, so kernels are compiled in every run. It holds machine code, and "
        f"{problem} set NUVEC_CACHE_DIR to a folder that only you can write to."
    )
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can change the file. Asked of an open file, no renaming can fool it."""
    return not _HAS_MODES or (_has_trusted_owner(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


@lru_cache(64)
def _warn_once(message: str) -> None:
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
    if status.st_mode & stat.S_ISVTX and not _is_trusted(status):
        return "it is a shared folder. Name a new folder inside it:"
    if not _is_trusted(status):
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


def _sealed(key: str, code: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + code).digest() + code


def _blocks(size: int) -> int:
    return max(1, ceil_div(size, _BLOCK))


def _opener(path: str, flags: int) -> int:
    return os.open(path, flags | _FLAGS, 0o600)


def _read(path: Path) -> bytes | None:
    with suppress(OSError), open(path, "rb", buffering=0, opener=_opener) as file:
        if _is_trusted(status := os.fstat(file.fileno())):
            return file.read() if stat.S_ISREG(status.st_mode) else None
        problem = f"other users own or can write to files in the kernel cache {path.parent}"
        _warn_once(f"{problem}. Those are not run, but compiled again. Delete its *.kernel files to be rid of them.")
    return None


def _write_atomically(path: Path, content: bytes) -> None:
    """Writers of one entry share a partial name, so the next removes what a killed one left. A mix fails the seal."""
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=_opener) as file:
        try:
            partial.chmod(0o600)
            file.write(content)
            file.close()
            partial.replace(path)
        except BaseException:
            with suppress(OSError):
                file.close()
            partial.unlink(missing_ok=True)
            raise


def _tally_allows(folder: Path, blocks: int, capacity: int) -> bool:
    """Counts a new entry, and says whether the next sweep can wait."""
    with suppress(OSError), open(folder / _TALLY, "a+b", buffering=0, opener=_opener) as file:
        file.write(bytes(blocks))
        used = file.tell() - _STAMP_BYTES
        file.seek(0)
        age = time.time() - int.from_bytes(file.read(_STAMP_BYTES))
        return used <= capacity and abs(age) < _SWEEP_SECONDS
    return False


def _sweep(folder: Path, capacity: int) -> None:
    """Removes stale partial files and, from a full cache, the entries that were used least recently."""
    tally, entries = folder / _TALLY, []
    counted = _size(tally)
    with os.scandir(folder) as listing:
        for item in listing:
            with suppress(OSError):  # another process may be sweeping too
                if _OUR_NAMES.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    status = item.stat(follow_symlinks=False)
                    if item.name.endswith(".kernel"):
                        entries.append((status.st_mtime_ns, _blocks(status.st_size), item.path))
                    elif time.time() - status.st_mtime > _STALE_SECONDS:
                        _remove_if_ours(item.path)
    used = sum(blocks for _, blocks, _ in entries)
    wanted = capacity * _KEPT_SHARE if used > capacity else capacity
    for _, blocks, path in sorted(entries):
        if used <= wanted:
            break
        _remove_if_ours(path)
        used -= blocks
    meanwhile = max(0, _size(tally) - counted)
    _write_atomically(tally, int(time.time()).to_bytes(_STAMP_BYTES) + bytes(used + meanwhile))


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _remove_if_ours(path: str) -> None:
    """The folder may hold the user's own files, so a name is not enough."""
    with suppress(OSError):
        with open(path, "rb", buffering=0, opener=_opener) as file:
            start = file.read(len(_MAGIC))
        if _MAGIC.startswith(start):
            os.unlink(path)
