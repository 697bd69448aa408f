"""The safetensors format. Its library writes files and parses headers, but gives NumPy no 8-bit floats."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape
from nuvec._core.base.lazy import imported
from nuvec._core.base.limits import MAX_AXES
from nuvec._frontend.files import checksums
from nuvec._frontend.files.contents import Contents, Tensor, listed_in, time_stamp

_METADATA = "__metadata__"
_ORDER, _COMPLEX128 = "nuvec.order", "nuvec.complex128"  # the library sorts tensors, and lacks that dtype
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _Entry(NamedTuple):
    code: str
    shape: Shape
    start: int  # in the file


def _code_of(dtype: DType) -> str:
    if dtypes.is_bfloat16(dtype):
        return "BF16"
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


_NAMES = {_code_of(dtype): dtype.name for dtype in dtypes.IN_NUMPY} | {"BF16": "bfloat16"}


def _stored_bytes(code: str, shape: Shape) -> int:
    """Each code but BOOL has its width in bits as its first number."""
    return math.prod(shape) * int(re.findall(r"\d+", f"{code} 8")[0]) // 8


def _decoded(name: str, code: str, shape: Shape, read_bytes: Callable[[], NumpyArray]) -> Tensor:
    def shaped(elements: NumpyArray) -> NumpyArray:
        try:
            return elements.reshape(shape)
        except (ValueError, OverflowError) as error:
            raise FileError("", f"tensor '{name}' cannot be read in shape {shape}: {error}") from error

    if code in _FLOAT8:
        values = np.arange(256, dtype=np.uint8).view(getattr(imported("ml_dtypes"), _FLOAT8[code])).astype(np.float32)
        halves = ("bfloat16",) if code == "F8_E8M0" else ("bfloat16", "float16")
        return Tensor(shape, dtypes.float32, lambda: shaped(values[read_bytes()]), also_fits=halves)
    if code not in _NAMES:
        return Tensor.unsupported(name, code)
    dtype = dtypes.canonical(_NAMES[code])
    return Tensor(shape, dtype, lambda: shaped(read_bytes() != 0 if code == "BOOL" else read_bytes().view(dtype)))


def write(path: Path, contents: Contents) -> None:
    if _METADATA in contents.tensors:
        raise FileError("", f"the format reserves the name '{_METADATA}'; rename that key")
    arrays = {name: np.asarray(tensor.read(), order="C") for name, tensor in contents.tensors.items()}
    ranks = {name: rank for rank, name in enumerate(sorted(arrays))}
    metadata = contents.notes | contents.metadata() | time_stamp()
    metadata[_ORDER] = json.dumps([ranks[name] for name in arrays])
    if paired := [name for name, array in arrays.items() if array.dtype == dtypes.complex128]:
        if full := [name for name in paired if arrays[name].ndim == MAX_AXES]:
            raise FileError("", f"tensor '{full[0]}' needs one axis more than {MAX_AXES}, as complex128; use .npz")
        arrays |= {name: arrays[name][..., None].view(np.float64) for name in paired}
        metadata[_COMPLEX128] = json.dumps(paired)
    sums = {name: checksums.of_tensor(_code_of(x.dtype), x.shape, x) for name, x in arrays.items()}
    try:
        save_file(arrays, path, {"format": "pt", **metadata, checksums.KEY: checksums.recorded(metadata, sums)})
    except (SafetensorError, UnicodeError) as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise FileError("", f"it cannot be written: {error}") from error


def read(path: Path, open_files: ExitStack, verify: bool) -> Contents:
    file = open_files.enter_context(path.open("rb"))
    metadata, entries = _header(path, file)
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # a save replaced it before the library opened it
        return read(path, open_files, verify)
    contents, paired = Contents.from_metadata(metadata), set(listed_in(metadata, _COMPLEX128, str))
    contents.notes = {key: text for key, text in metadata.items() if not key.startswith("nuvec.")}
    sums = checksums.verified(metadata.get(checksums.KEY), metadata) if verify else {}
    # Damage can change a name. Only a tool can add or drop a tensor and leave a valid file.
    if (lost := sums.keys() - entries.keys()) and (new := entries.keys() - sums.keys()):
        raise checksums.mismatch(f"it holds tensor '{min(new)}', and not '{min(lost)}', which has a checksum")
    names, order = list(entries), listed_in(metadata, _ORDER, int)
    if sorted(order) == list(range(len(names))):
        names = list(map(sorted(names).__getitem__, order))
    for name in names:
        code, shape, _ = entry = entries[name]
        if name in paired and (code, shape[-1:]) == ("F64", (2,)):
            code, shape = "C128", shape[:-1]
        contents.tensors[name] = _decoded(name, code, shape, partial(_read_bytes, file, name, entry, sums.get(name)))
    return contents


def _header(path: Path, file: BinaryIO) -> tuple[dict[str, str], dict[str, _Entry]]:
    try:
        with safe_open(path, "numpy", backend="pread") as opened:
            metadata, parts = opened.metadata() or {}, {name: opened.get_slice(name) for name in opened.offset_keys()}
            types = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()}
    except SafetensorError as error:
        raise FileError("", f"it is cut short, damaged or no safetensors file ({error})") from error
    start, entries = 8 + int.from_bytes(file.read(8), "little"), {}
    for name, (code, shape) in types.items():  # the library has checked that they follow the header without gaps
        entries[name] = _Entry(code, shape, start)
        start += _stored_bytes(code, shape)
    return metadata, entries


def _read_bytes(file: BinaryIO, name: str, entry: _Entry, checksum: int | None) -> NumpyArray:
    """A memory map would count as a second copy, and kill the process if the file shrank."""
    raw = np.empty(_stored_bytes(entry.code, entry.shape), np.uint8)
    file.seek(entry.start)
    if file.readinto(raw.data) != raw.size:  # type: ignore[attr-defined]
        raise FileError("", f"it is cut short, within tensor '{name}'")
    if checksum is not None and checksums.of_tensor(entry.code, entry.shape, raw) != checksum:
        raise checksums.mismatch(f"tensor '{name}' does not match its checksum")
    return raw
