"""NumPy's formats: npy for one array, and npz, a zip of those. Object arrays, which need pickle, are refused."""

from __future__ import annotations

import encodings.cp437  # noqa: F401 (zipfile would import it late, where a fork does not wait)
import json
import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import attrs
import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray, canonical, is_bfloat16
from nuvec._core.base.errors import Error, FileError, InvalidTypeError
from nuvec._frontend.files.contents import VERSION_KEY, Contents, Tensor

_METADATA = "__nuvec__.json"
_VERSION_PREFIX = f"{VERSION_KEY}=".encode()
_FOREIGN = b"nuvec.foreign"
_UNNAMED_HALF = np.dtype("V2")  # how NumPy and MLX store bfloat16
_MAX_NAME_BYTES = 0xFFFF


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except MemoryError as error:
        raise MemoryError(f"{what} is damaged or does not fit in memory") from error
    except Exception as error:  # on damaged input, zipfile, zlib and NumPy's parser raise a dozen unrelated types
        raise FileError("", f"{what} cannot be read: {error}") from error


def _tensor(file: IO[bytes], name: str) -> Tensor:
    """Only the header is read yet."""
    what = f"tensor '{name}'" if name else "its array"
    try:
        with _reading(what):
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, stored = header(file)
    except Error as error:
        return Tensor.unreadable(error)
    try:
        dtype = canonical("bfloat16" if stored == _UNNAMED_HALF else stored)
    except InvalidTypeError:
        return Tensor.unsupported(name, stored)
    return Tensor(shape, dtype, partial(_read_array, file, what, dtype))


def _read_array(file: IO[bytes], what: str, dtype: DType) -> NumpyArray:
    with _reading(what):
        file.seek(0)
        array: NumpyArray = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # reaching the end also makes a zip compare its checksum
            raise FileError("", f"{what} has more bytes than its shape {array.shape} takes")
    return array.view(dtype) if is_bfloat16(dtype) else array


def _write_array(file: IO[bytes], tensor: Tensor) -> None:
    array = tensor.read()
    np.lib.format.write_array(
        file, array.view(_UNNAMED_HALF) if is_bfloat16(tensor.dtype) else array, allow_pickle=False
    )


def write_npy(path: Path, contents: Contents) -> None:
    if list(contents.tensors) != [""] or contents.values or contents.enums:
        raise FileError("", "an npy file holds one array and no tree; use .safetensors or .npz")
    with path.open("wb") as file:
        _write_array(file, contents.tensors[""])


def read_npy(path: Path, open_files: ExitStack, verify: bool) -> Contents:
    return Contents({"": _tensor(open_files.enter_context(path.open("rb")), "")})


def write_npz(path: Path, contents: Contents, compressed: bool = False) -> None:
    metadata = attrs.evolve(contents, foreign={}).metadata()
    with zipfile.ZipFile(path, "w") as archive:
        # With the version and the marks in comments, NumPy sees a tree of nothing but arrays as just those.
        archive.comment = _VERSION_PREFIX + metadata.pop(VERSION_KEY).encode()
        if metadata:
            archive.writestr(zipfile.ZipInfo(_METADATA), json.dumps(metadata))
        for name, tensor in contents.tensors.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.comment = _FOREIGN if name in contents.foreign else b""
            member.compress_type = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
            if member.filename != f"{name}.npy" or not name.isprintable() or len(name.encode()) + 4 > _MAX_NAME_BYTES:
                raise FileError("", f"a zip cannot hold the name {name!r}; rename that key, or use .safetensors")
            with archive.open(member, "w", force_zip64=True) as stream:
                _write_array(stream, tensor)


def read_npz(path: Path, open_files: ExitStack, verify: bool) -> Contents:
    """A zip has checksums of its own, which every tool that rewrites one keeps right."""
    file = open_files.enter_context(path.open("rb"))
    with _reading("its zip directory"):
        archive = open_files.enter_context(zipfile.ZipFile(file))
        # zipfile accepts a comment that is cut short, and a directory whose damage hides members.
        file.seek(-len(archive.comment) - 12, os.SEEK_END)
        count, comment_bytes = struct.unpack("<H8xH", file.read(12))
        if comment_bytes != len(archive.comment) or count not in (len(archive.infolist()), 0xFFFF):
            raise FileError("", "its end is cut off or damaged")
        with _reading("its metadata"):
            metadata = json.loads(archive.read(_METADATA)) if _METADATA in archive.namelist() else {}
            if archive.comment.startswith(_VERSION_PREFIX):
                metadata[VERSION_KEY] = archive.comment.removeprefix(_VERSION_PREFIX).decode()
        contents = Contents.from_metadata(metadata)
        for member in archive.namelist():
            if member != _METADATA:
                name = member.removesuffix(".npy")
                if name in contents.tensors:
                    raise FileError("", f"it holds tensor '{name}' twice")
                if archive.getinfo(member).comment == _FOREIGN:
                    contents.foreign[name] = True
                with _reading(f"tensor '{name}'"):
                    contents.tensors[name] = _tensor(open_files.enter_context(archive.open(member)), name)
    return contents
