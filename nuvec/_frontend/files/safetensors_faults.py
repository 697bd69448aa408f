"""Says which tensor made the safetensors library refuse a file. Its own errors seldom do."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any, BinaryIO

from nuvec._frontend.files.safetensors_dtypes import is_known, stored_bytes

METADATA = "__metadata__"


def fault(file: BinaryIO) -> str | None:
    with suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        length = int.from_bytes(file.read(8), "little")
        if (available := os.fstat(file.fileno()).st_size - 8 - length) < 0:
            return "it does not hold a whole header, so it is cut short or no safetensors file"
        entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != METADATA}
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
    if not is_known(code):
        return f"has dtype {code}, which is not supported"
    needed, given = stored_bytes(code, shape), offsets[1] - offsets[0]
    if needed != given:
        return f"is {code} of shape {tuple(shape)}, which takes {needed} bytes, but its range has {given}"
    return None
