"""NumPy's formats: npy for one array, and npz, a zip of those. Object arrays, which need pickle, are refused."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from nuvec.base.dtypes import NumpyArray, canonical, is_bfloat16
from nuvec.base.errors import FileError, InvalidTypeError
from nuvec.files.contents import VERSION_KEY, Contents, Tensor

_METADATA = "__nuvec__.json"
_VERSION_PREFIX = f"{VERSION_KEY}=".encode()
_UNNAMED_HALF = np.dtype("V2")  # how NumPy and MLX store bfloat16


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


def _read_array(file: IO[bytes], what: str) -> Tensor:
    with _reading(what):
        array: NumpyArray = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # reaching the end also makes a zip compare its checksum
            raise FileError("", f"{what} has more bytes than its shape {array.shape} takes")
    if array.dtype == _UNNAMED_HALF:
        array = array.view(canonical("bfloat16"))
    try:
        return Tensor(array.shape, canonical(array.dtype), lambda: array)
    except InvalidTypeError:
        raise FileError("", f"{what} has dtype {array.dtype}, which is not supported") from None


def _write_array(file: IO[bytes], tensor: Tensor) -> None:
    array = tensor.read()
    np.lib.format.write_array(
        file, array.view(_UNNAMED_HALF) if is_bfloat16(tensor.dtype) else array, allow_pickle=False
    )


def write_npy(path: Path, contents: Contents) -> None:
    if list(contents.tensors) != [""]:
        raise FileError("", "an npy file holds one array and no tree; use .safetensors or .npz")
    with path.open("wb") as file:
        _write_array(file, contents.tensors[""])


def read_npy(path: Path, open_files: ExitStack) -> Contents:
    return Contents({"": _read_array(open_files.enter_context(path.open("rb")), "its array")})


def write_npz(path: Path, contents: Contents, compressed: bool = False) -> None:
    metadata = contents.metadata()
    with zipfile.ZipFile(path, "w") as archive:
        # With the version in the comment, NumPy sees a tree of nothing but arrays as just those.
        archive.comment = _VERSION_PREFIX + metadata.pop(VERSION_KEY).encode()
        if metadata:
            archive.writestr(zipfile.ZipInfo(_METADATA), json.dumps(metadata))
        for name, tensor in contents.tensors.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.compress_type = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
            if member.filename != f"{name}.npy" or not name.isprintable():
                raise FileError("", f"a zip cannot hold the name {name!r}; rename that key, or use .safetensors")
            with archive.open(member, "w", force_zip64=True) as stream:
                _write_array(stream, tensor)


def read_npz(path: Path, open_files: ExitStack) -> Contents:
    file = open_files.enter_context(path.open("rb"))
    with _reading("its zip directory"), zipfile.ZipFile(file) as archive:
        file.seek(-len(archive.comment) - 2, os.SEEK_END)  # zipfile accepts a comment that is cut short
        if int.from_bytes(file.read(2), "little") != len(archive.comment):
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
                with _reading(f"tensor '{name}'"), archive.open(member) as stream:
                    contents.tensors[name] = _read_array(stream, f"tensor '{name}'")
    return contents
