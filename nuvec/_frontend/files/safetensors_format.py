"""The safetensors format. Its library writes files and parses headers, but gives NumPy no 8-bit floats."""

from __future__ import annotations

import json
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._frontend.files import checksums
from nuvec._frontend.files.contents import Contents, listed_in, time_stamp
from nuvec._frontend.files.safetensors_dtypes import code_of, decoded, stored_bytes
from nuvec._frontend.files.safetensors_faults import METADATA, fault

_ORDER, _COMPLEX128 = "nuvec.order", "nuvec.complex128"  # the library sorts tensors, and lacks that dtype


class _Entry(NamedTuple):
    code: str
    shape: Shape
    start: int  # in the file


def write(path: Path, contents: Contents) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if METADATA in contents.tensors:
        raise FileError("", f"the format reserves the name '{METADATA}'; rename that key")
    arrays = {name: np.asarray(tensor.read(), order="C") for name, tensor in contents.tensors.items()}
    ranks = {name: rank for rank, name in enumerate(sorted(arrays))}
    metadata = contents.notes | contents.metadata() | time_stamp()
    metadata[_ORDER] = json.dumps([ranks[name] for name in arrays])
    if paired := [name for name, array in arrays.items() if array.dtype == dtypes.complex128]:
        if full := [name for name in paired if arrays[name].ndim == MAX_AXES]:
            raise FileError("", f"tensor '{full[0]}' needs one axis more than {MAX_AXES}, as complex128; use .npz")
        arrays |= {name: arrays[name][..., None].view(np.float64) for name in paired}
        metadata[_COMPLEX128] = json.dumps(paired)
    sums = {name: checksums.of_tensor(code_of(x.dtype), x.shape, x) for name, x in arrays.items()}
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
        contents.tensors[name] = decoded(name, code, shape, partial(_read_bytes, file, name, entry, sums.get(name)))
    return contents


def _header(path: Path, file: BinaryIO) -> tuple[dict[str, str], dict[str, _Entry]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy", backend="pread") as opened:
            metadata, parts = opened.metadata() or {}, {name: opened.get_slice(name) for name in opened.offset_keys()}
            types = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()}
    except SafetensorError as error:
        raise FileError("", fault(file) or f"it is damaged or no safetensors file ({error})") from error
    start, entries = 8 + int.from_bytes(file.read(8), "little"), {}
    for name, (code, shape) in types.items():  # the library has checked that they follow the header without gaps
        entries[name] = _Entry(code, shape, start)
        start += stored_bytes(code, shape)
    return metadata, entries


def _read_bytes(file: BinaryIO, name: str, entry: _Entry, checksum: int | None) -> NumpyArray:
    """A memory map would count as a second copy, and kill the process if the file shrank."""
    raw = np.empty(stored_bytes(entry.code, entry.shape), np.uint8)
    file.seek(entry.start)
    if file.readinto(raw.data) != raw.size:  # type: ignore[attr-defined]
        raise FileError("", f"it is cut short, within tensor '{name}'")
    if checksum is not None and checksums.of_tensor(entry.code, entry.shape, raw) != checksum:
        raise checksums.mismatch(f"tensor '{name}' does not match its checksum")
    return raw
