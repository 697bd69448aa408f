"""NumPy's and MLX's ways to save. They add a missing suffix, and are atomic like `save`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.files import numpy_formats, safetensors_format
from nuvec._frontend.files.contents import Contents
from nuvec._frontend.files.disk import as_path, errors_about
from nuvec._frontend.files.packing import pack
from nuvec._frontend.files.staging import replacing
from nuvec._frontend.ops import asarray
from nuvec._frontend.trees.snapshot import snapshot


def _write(op_name: str, path: Any, suffix: str, write: Callable[[Path, Contents], None], contents: Contents) -> None:
    file = as_path(path, op_name)
    file = file if file.name.lower().endswith(suffix) else Path(f"{file}{suffix}")
    with errors_about(file, op_name), replacing(file) as unfinished:
        write(unfinished, contents)


def _zip(op_name: str, file: Any, args: tuple[ArrayLike, ...], named: dict[str, ArrayLike], compressed: bool) -> None:
    numbered = {f"arr_{number}": x for number, x in enumerate(args)}
    if taken := numbered.keys() & named.keys():
        raise InvalidValueError(op_name, f"the name {min(taken)!r} belongs to a positional array; choose another")
    with errors_of(op_name):
        arrays = snapshot({name: x for name, x in (numbered | named).items() if isinstance(x, Array)}, op_name)
        contents = pack({name: asarray(x) for name, x in (numbered | named | arrays).items()})
    _write(op_name, file, ".npz", partial(numpy_formats.write_npz, compressed=compressed), contents)


def savez(file: str | os.PathLike[str], /, *args: ArrayLike, **named: ArrayLike) -> None:
    """Write arrays to an npz file. Those without a name are called `arr_0`, `arr_1` and so on.

    >>> nv.savez("arrays.npz", nv.ones(2), w=nv.zeros(2))
    >>> sorted(nv.load("arrays.npz"))
    ['arr_0', 'w']
    """
    _zip("savez", file, args, named, False)


def savez_compressed(file: str | os.PathLike[str], /, *args: ArrayLike, **named: ArrayLike) -> None:
    """`savez` with compression.

    >>> nv.savez_compressed("arrays.npz", w=nv.zeros(2))
    >>> nv.load("arrays.npz")["w"]
    array([0., 0.], dtype=float32)
    """
    _zip("savez_compressed", file, args, named, True)


def save_safetensors(file: str | os.PathLike[str], arrays: Any, metadata: Mapping[str, str] | None = None) -> None:
    """Write a dict of arrays, or any tree, to a safetensors file, with strings of your own in its header.

    >>> nv.save_safetensors("w.safetensors", {"w": nv.ones(2)}, {"note": "first"})
    >>> nv.load("w.safetensors", return_metadata=True)[1]["note"]
    'first'
    """
    notes = {} if metadata is None else metadata
    if not isinstance(notes, Mapping) or not all(isinstance(text, str) for text in (*notes, *notes.values())):
        raise InvalidTypeError("save_safetensors", "metadata must be a dict from strings to strings")
    if reserved := [key for key in notes if key.startswith("nuvec.")]:
        raise InvalidValueError("save_safetensors", f"the metadata key {reserved[0]!r} is reserved; rename it")
    with errors_of("save_safetensors"):
        contents = pack(arrays)
    contents.notes = dict(notes)
    _write("save_safetensors", file, ".safetensors", safetensors_format.write, contents)
