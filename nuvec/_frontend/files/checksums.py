"""CRC-32s of a file's metadata and tensors. They are by name, so another tool may reorder entries or add its own."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

from nuvec._core.base.dtypes import NumpyArray, uint8
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape
from nuvec._frontend.files.contents import version_in

KEY = "nuvec.crc32"
_SINCE_VERSION = 3


def of_tensor(code: str, shape: Shape, array: NumpyArray) -> int:
    """Of a dense array's bytes, after its dtype's code and its shape, as in `F32[2, 3]`."""
    return zlib.crc32(array.reshape(-1).view(uint8).data, zlib.crc32(f"{code}{list(shape)}".encode()))


def _of_text(text: Any) -> int:
    return zlib.crc32(str(text).encode(errors="replace"))


def recorded(metadata: Mapping[str, str], tensors: Mapping[str, int]) -> str:
    """What to store under `KEY`."""
    return json.dumps({"metadata": {key: _of_text(text) for key, text in metadata.items()}, "tensors": tensors})


def verified(record: Any, metadata: Mapping[str, Any]) -> dict[str, int]:
    """The tensors' checksums in `record`, once the metadata agrees with it. Older and foreign files have none."""
    if record is None and version_in(metadata) < _SINCE_VERSION:
        return {}
    try:
        sums = json.loads(record)
        texts, tensors = dict(sums["metadata"]), dict(sums["tensors"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise mismatch("its checksums are missing or unreadable") from None
    for key, checksum in texts.items():
        if key not in metadata or _of_text(metadata[key]) != checksum:
            raise mismatch(f"its metadata '{key}' does not match its checksum")
    return tensors


def mismatch(problem: str) -> FileError:
    cause = "either the file is damaged, or another tool changed it and kept nuvec's metadata"
    return FileError("", f"{problem}: {cause}; to take it as it is, use nv.load(..., verify=False)")
