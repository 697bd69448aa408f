"""`save` and `load`, and NumPy's and MLX's ways to save."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np

from nuvec._core.base.errors import Error, FileError, InvalidTypeError, InvalidValueError
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.files import (
    gguf_format,
    in_memory,
    numpy_formats,
    safetensors_format,
    shards,
    streams,
    torch_format,
)
from nuvec._frontend.files.contents import Contents
from nuvec._frontend.files.disk import as_path, errors_about
from nuvec._frontend.files.layouts import Layout, in_our_layout, require_layout
from nuvec._frontend.files.packing import pack
from nuvec._frontend.files.renaming import Rename, renamed
from nuvec._frontend.files.staging import replacing
from nuvec._frontend.files.unpacking import Loaded, report_partial_load, unpack, unpack_like
from nuvec._frontend.ops import asarray
from nuvec._frontend.trees.commits import snapshot

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_SHARD_BYTES = 5 * 10**9
_NAMES_IN_A_FOLDER = (f"model{shards.SUFFIX}", "model.safetensors", "model.npz")
_TORCH_NAMES_IN_A_FOLDER = ("pytorch_model.bin", f"pytorch_model{shards.TORCH_SUFFIX}")  # only if it has none of those


class _Format(NamedTuple):
    write: Callable[[Path, Contents], None] | None  # None for shards, and for what is only read
    read: Callable[[Path, ExitStack, bool], Contents]  # the tensors can be read until the stack closes


_NPY = _Format(numpy_formats.write_npy, numpy_formats.read_npy)
_WRITTEN = {
    ".safetensors": _Format(safetensors_format.write, safetensors_format.read),
    ".npz": _Format(numpy_formats.write_npz, numpy_formats.read_npz),
    ".npy": _NPY,
    shards.SUFFIX: _Format(None, shards.read),
}
_TORCH = _Format(None, torch_format.read)
_READ = {
    **_WRITTEN,
    ".gguf": _Format(None, gguf_format.read),
    **dict.fromkeys((".pt", ".pth", ".bin"), _TORCH),
    shards.TORCH_SUFFIX: _Format(None, shards.read),
}


def _format_of(file: Path, formats: dict[str, _Format], op_name: str) -> _Format:
    for suffix, form in formats.items():
        if file.name.lower().endswith(suffix):
            return form
    raise InvalidValueError(op_name, f"{file}: the name must end in one of {', '.join(formats)}")


@contextmanager
def _opened(path: Any, verify: bool) -> Iterator[tuple[Contents, _Format]]:
    if streams.is_stream(path):
        with errors_about(streams.name_of(path), "load"), streams.copy_of(path) as file, ExitStack() as open_files:
            form = _READ[streams.suffix_for(file)]
            yield form.read(file, open_files, verify), form
        return
    with errors_about(file := as_path(path, "load"), "load"):
        file = _newest_in(file) if file.is_dir() else file
    form = _format_of(file, _READ, "load")
    with errors_about(file, "load"), ExitStack() as open_files:
        yield form.read(file, open_files, verify), form


def _newest_in(folder: Path) -> Path:
    """By the times that the files record if all do, since copying changes those on the disk."""
    files = [folder / name for name in _NAMES_IN_A_FOLDER if (folder / name).exists()]
    files = files or [folder / name for name in _TORCH_NAMES_IN_A_FOLDER if (folder / name).exists()]
    if len(files) < 2:
        return files[0] if files else folder / "model.safetensors"
    times = [time for file in files if (time := _saved_at(file)) is not None]
    if len(times) < len(files):
        times = [file.stat().st_mtime_ns for file in files]
    newest = [file for file, time in zip(files, times, strict=True) if time == max(times)]
    if len(newest) > 1:
        raise FileError("", f"{newest[0].name} and {newest[1].name} are equally new; name the one to load")
    return newest[0]


def _saved_at(file: Path) -> int | None:
    if file.name in _TORCH_NAMES_IN_A_FOLDER:  # they record none, and are slow to open
        return None
    with suppress(Error), _opened(file, verify=True) as (contents, _):
        return contents.saved_at
    return None


def save(path: File, tree: Any, *, max_shard_size: int | None = None) -> None:
    """Write a tree's arrays, plain numbers, strings and ties to a .safetensors or .npz file, or one array to .npy.

    A name that ends in .safetensors.index.json gives that index and shards of up to `max_shard_size` bytes (5 GB).
    An existing checkpoint is replaced only once the new one is complete.

    An open binary file gets the format that its name ends in. Without one, an array becomes npy and a tree safetensors.

    >>> nv.save("run.safetensors", {"w": nv.ones(2), "epoch": 3})
    >>> nv.load("run.safetensors")["epoch"]
    3
    """
    if streams.is_stream(path):
        file = Path(streams.name_of(path))
        if not file.name.lower().endswith(tuple(_READ)):
            file = Path("unnamed.npy" if isinstance(tree, Array | np.ndarray) else "unnamed.safetensors")
    else:
        file = as_path(path, "save")
    form = _format_of(file, _WRITTEN, "save")
    with errors_of("save"):
        limit = _SHARD_BYTES if max_shard_size is None else as_int(max_shard_size, "max_shard_size")
        if limit < 1 or (form.write and max_shard_size is not None):
            raise InvalidValueError("", f"max_shard_size must be positive, and needs a name ending in {shards.SUFFIX}")
        contents = pack(tree)
    if form.write is not None:
        _write("save", path, "", form.write, contents)
    elif streams.is_stream(path):
        raise InvalidValueError("save", "shards are several files, so pass the index's path, not an open file")
    else:
        with errors_about(file, "save"):
            shards.write(file, contents, limit)


def _write(op_name: str, path: Any, suffix: str, write: Callable[[Path, Contents], None], contents: Contents) -> None:
    """NumPy and MLX add a missing suffix."""
    if streams.is_stream(path):
        with errors_about(streams.name_of(path), op_name), streams.copied_to(path) as unfinished:
            write(unfinished, contents)
        return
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
    contents.foreign |= {name: True for name, x in named.items() if torch_format.is_tensor(x)}
    _write(op_name, file, ".npz", partial(numpy_formats.write_npz, compressed=compressed), contents)


def savez(file: File, /, *args: ArrayLike, **named: ArrayLike) -> None:
    """Write arrays to an npz file. Those without a name are called `arr_0`, `arr_1` and so on.

    >>> nv.savez("arrays.npz", nv.ones(2), w=nv.zeros(2))
    >>> sorted(nv.load("arrays.npz"))
    ['arr_0', 'w']
    """
    _zip("savez", file, args, named, False)


def savez_compressed(file: File, /, *args: ArrayLike, **named: ArrayLike) -> None:
    """`savez` with compression.

    >>> nv.savez_compressed("arrays.npz", w=nv.zeros(2))
    >>> nv.load("arrays.npz")["w"]
    array([0., 0.], dtype=float32)
    """
    _zip("savez_compressed", file, args, named, True)


def save_safetensors(file: File, arrays: Any, metadata: Mapping[str, str] | None = None) -> None:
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


@overload
def load(
    path: File,
    like: None = None,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename | None = None,
    return_metadata: bool = False,
    verify: bool = True,
) -> Any: ...
@overload
def load(
    path: File,
    like: T,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename | None = None,
    verify: bool = True,
    layout: Layout = None,
) -> T: ...
def load(
    path: File,
    like: Any = None,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename | None = None,
    return_metadata: bool = False,
    verify: bool = True,
    layout: Layout = None,
) -> Any:
    """A file's entries as a dict by path (a lone array as itself), or a new tree with the structure of `like`.

    It reads what `save` writes, .gguf, and PyTorch's .pt, .pth, .bin and .bin.index.json, for which it calls
    `torch.load(weights_only=True)`. An open binary file is read to its end, and its first bytes tell the format.

    With `strict`, an array or number that the file lacks, an entry that `like` has no place for and a dtype that would
    be narrowed are errors. Without it they keep their value, are skipped and are converted. Something must match
    even so, and a `PartialLoadWarning` lists what did not.

    `prefix` takes only the part of the file under that path. `rename` then gives entries new paths, or None to leave
    them out: it is a function of the path, or a dict whose keys also stand for all that lies under them.
    `layout="torch"` then converts PyTorch's weights for the layers in `like`, as `nn.Module.load_weights` describes.

    `return_metadata` gives a pair: the result, and the strings in a safetensors file's header or the values in a
    GGUF file's. A quantised `x.weight` in a GGUF file comes as `x.weight`, `x.scales` and `x.biases`, in groups of 32.
    `verify=False` ignores nuvec's checksums, for a file that another tool has changed.

    >>> nv.save("linear.safetensors", nn.Linear(2, 3))
    >>> sorted(nv.load("linear.safetensors"))
    ['bias', 'weight']
    >>> nv.load("linear.safetensors", like=nn.Linear(2, 3)).weight.shape
    (3, 2)
    """
    require_layout(layout, "load")
    if layout == "torch" and like is None:
        raise InvalidValueError("load", "layout='torch' converts the weights of layers, so pass the model as like=")
    with _opened(path, verify) as (contents, form):
        notes, contents = contents.notes, renamed(contents, prefix, rename)
        if like is not None:
            result, missing, unexpected = unpack_like(in_our_layout(contents, like, layout), like, strict)
            report_partial_load("load", missing, unexpected)
        else:
            entries = unpack(contents)
            if layout is None:
                in_memory.mark_as_foreign(map(entries.get, contents.of_unknown_layout()))
            result = entries.get("", entries) if form in (_NPY, _TORCH) and len(entries) == 1 else entries
        return (result, notes) if return_metadata else result


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or streams.is_stream(source)


def load_arrays(path: File, like: Any, strict: bool, layout: Layout, prefix: str, rename: Rename | None) -> Loaded:
    """`load` of the arrays alone, with the paths that did not match."""
    with _opened(path, verify=True) as (contents, _):
        contents = in_our_layout(renamed(contents, prefix, rename), like, layout)
        return unpack_like(contents, like, strict, arrays_only=True)
