"""The safetensors format, through its library."""

from __future__ import annotations

import json
import math
import os
import re
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nuvec.base import dtypes
from nuvec.base.dtypes import DType, NumpyArray
from nuvec.base.errors import FileError
from nuvec.files.contents import Contents, Tensor, listed_in

_METADATA = "__metadata__"
_ORDER, _COMPLEX128 = "nuvec.order", "nuvec.complex128"  # the library sorts tensors, and lacks that dtype
_DTYPES = {
    "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype.name
    for dtype in dtypes.IN_NUMPY
} | {"BF16": "bfloat16"}


def write(path: Path, contents: Contents) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if _METADATA in contents.tensors:
        raise FileError("", f"the format reserves the name '{_METADATA}'; rename that key")
    arrays = {name: np.asarray(tensor.read(), order="C") for name, tensor in contents.tensors.items()}
    ranks = {name: rank for rank, name in enumerate(sorted(arrays))}
    metadata = (
        {"format": "pt"} | contents.notes | contents.metadata() | {_ORDER: json.dumps([ranks[name] for name in arrays])}
    )
    if paired := [name for name, array in arrays.items() if array.dtype == dtypes.complex128]:
        arrays |= {name: arrays[name][..., None].view(np.float64) for name in paired}
        metadata[_COMPLEX128] = json.dumps(paired)
    try:
        save_file(arrays, path, metadata)
    except (SafetensorError, UnicodeError) as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise FileError("", f"it cannot be written: {error}") from error


def read(path: Path, open_files: ExitStack) -> Contents:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # the library reports every reason for failing here as a missing file
    try:
        # A memory map would count as a second copy, and kill the process if the file shrank.
        file = open_files.enter_context(safe_open(path, "numpy", backend="pread"))
    except SafetensorError as error:
        raise FileError("", _fault(path) or f"it is damaged or no safetensors file ({error})") from error
    metadata, names = file.metadata() or {}, file.offset_keys()
    contents, paired = Contents.from_metadata(metadata), set(listed_in(metadata, _COMPLEX128, str))
    contents.notes = {key: text for key, text in metadata.items() if not key.startswith("nuvec.")}
    order = listed_in(metadata, _ORDER, int)
    if sorted(order) == list(range(len(names))):  # else another tool has added or dropped tensors
        names = list(map(sorted(names).__getitem__, order))

    def elements(name: str, shape: tuple[int, ...], dtype: DType) -> NumpyArray:
        try:
            array: NumpyArray = file.get_tensor(name).reshape(-1)
            return (array.view(np.uint8) != 0 if dtype is dtypes.bool_ else array.view(dtype)).reshape(shape)
        except (SafetensorError, ValueError, OverflowError) as error:
            raise FileError("", f"tensor '{name}' cannot be read in shape {shape}: {error}") from error

    for name in names:
        part = file.get_slice(name)
        code, shape = part.get_dtype(), tuple(part.get_shape())
        if name in paired and (code, shape[-1:]) == ("F64", (2,)):
            code, shape = "C128", shape[:-1]
        if code not in _DTYPES:
            raise FileError("", f"tensor '{name}' has dtype {code}, which is not supported")
        dtype = dtypes.canonical(_DTYPES[code])
        contents.tensors[name] = Tensor(shape, dtype, partial(elements, name, shape, dtype))
    return contents


def _fault(path: Path) -> str | None:
    """Which tensor made the library refuse a file. Its own errors seldom say."""
    with path.open("rb") as file, suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        length = int.from_bytes(file.read(8), "little")
        if (available := os.fstat(file.fileno()).st_size - 8 - length) < 0:
            return "it does not hold a whole header, so it is cut short or no safetensors file"
        entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != _METADATA}
        for name, entry in entries.items():
            if problem := _entry_fault(entry):
                return f"tensor '{name}' {problem}"
        end = 0
        for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in entries.items()):
            if start != end:
                return f"tensor '{name}' starts at byte {start} of the data, but should start at {end}"
            if (end := stop) > available:
                return f"it is cut short: tensor '{name}' ends at byte {stop} of the data, of {available}"
        if end < available:
            return f"it has {available - end} bytes that belong to no tensor"
    return None


def _entry_fault(entry: dict[str, Any]) -> str | None:
    code, shape, offsets = (entry.get(key, [None]) for key in ("dtype", "shape", "data_offsets"))
    if len(offsets) != 2 or not all(type(size) is int and 0 <= size < 2**64 for size in (*shape, *offsets)):
        return "lacks a valid shape or byte range"
    if code not in _DTYPES:
        return f"has dtype {code}, which is not supported"
    needed, given = math.prod(shape) * dtypes.canonical(_DTYPES[code]).itemsize, offsets[1] - offsets[0]
    if needed != given:
        return f"is {code} of shape {tuple(shape)}, which takes {needed} bytes, but its range has {given}"
    return None
