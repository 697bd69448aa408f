"""Open binary files. They pass through a temporary file, since they may not seek, and some libraries need a path."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nuvec._core.base.errors import FileError

_MAGIC = {b"\x93NUMPY": ".npy", b"GGUF": ".gguf", b"PK\3\4": ".npz", b"PK\5\6": ".npz", b"\x80\x02\x8a\x0a": ".pt"}


def is_stream(item: Any) -> bool:
    return not isinstance(item, str | os.PathLike) and (hasattr(item, "read") or hasattr(item, "write"))


def name_of(stream: Any) -> str:
    name = getattr(stream, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) and name else "the open file"


@contextmanager
def _temporary(stream: Any, mode: str) -> Iterator[Path]:
    try:  # one that is closed, holds text or goes the other way refuses even no bytes
        is_usable = stream.read(0) == b"" if mode == "rb" else not stream.write(b"")
    except (ValueError, TypeError, AttributeError):
        is_usable = False
    if not is_usable:
        raise FileError("", f"it must be open in mode '{mode}'")
    with tempfile.TemporaryDirectory(prefix="nuvec-") as folder:
        yield Path(folder, "stream")


@contextmanager
def copy_of(stream: Any) -> Iterator[Path]:
    with _temporary(stream, "rb") as path:
        with path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        if not path.stat().st_size:
            raise FileError("", "it is empty, or at its end; after writing to it, call seek(0)")
        yield path


@contextmanager
def copied_to(stream: Any) -> Iterator[Path]:
    """Where to write what `stream` then gets."""
    with _temporary(stream, "wb") as path:
        yield path
        with path.open("rb") as copy:
            if isinstance(stream, io.RawIOBase):  # its `write` may take only a part
                buffered = io.BufferedWriter(stream)
                try:
                    shutil.copyfileobj(copy, buffered)
                finally:
                    buffered.detach()
            else:
                shutil.copyfileobj(copy, stream)
        if hasattr(stream, "flush"):  # so that a full disk shows now, and the file can be read by its name
            stream.flush()


def suffix_for(path: Path) -> str:
    """By the file's first bytes. Safetensors has no mark of its own, and PyTorch's zip differs from npz in a member."""
    with path.open("rb") as file:
        start = file.read(8)
    suffix = next((suffix for magic, suffix in _MAGIC.items() if start.startswith(magic)), ".safetensors")
    if suffix == ".npz":
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
            return ".pt" if any(name.endswith("/data.pkl") for name in archive.namelist()) else suffix
    return suffix
