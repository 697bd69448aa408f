"""`save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from nuvec._core.base.errors import Error, FileError, InvalidValueError
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.files import numpy_formats, safetensors_format, shards
from nuvec._frontend.files.contents import Contents
from nuvec._frontend.files.disk import as_path, errors_about
from nuvec._frontend.files.packing import pack
from nuvec._frontend.files.partial import report_partial_load
from nuvec._frontend.files.renaming import Rename, renamed
from nuvec._frontend.files.staging import replacing
from nuvec._frontend.files.unpacking import Loaded, unpack, unpack_like

T = TypeVar("T")

_SHARD_BYTES = 5 * 10**9
_NAMES_IN_A_FOLDER = (f"model{shards.SUFFIX}", "model.safetensors", "model.npz")


class _Format(NamedTuple):
    write: Callable[[Path, Contents], None] | None  # None for shards
    read: Callable[[Path, ExitStack, bool], Contents]  # the tensors can be read until the stack closes


_NPY = _Format(numpy_formats.write_npy, numpy_formats.read_npy)
_FORMATS = {
    ".safetensors": _Format(safetensors_format.write, safetensors_format.read),
    ".npz": _Format(numpy_formats.write_npz, numpy_formats.read_npz),
    ".npy": _NPY,
    shards.SUFFIX: _Format(None, shards.read),
}


def _format_of(file: Path, op_name: str) -> _Format:
    for suffix, form in _FORMATS.items():
        if file.name.lower().endswith(suffix):
            return form
    raise InvalidValueError(op_name, f"{file}: the name must end in one of {', '.join(_FORMATS)}")


def _file_to_load(path: Any) -> tuple[Path, _Format]:
    with errors_about(file := as_path(path, "load"), "load"):
        file = _newest_in(file) if file.is_dir() else file
    return file, _format_of(file, "load")


def _newest_in(folder: Path) -> Path:
    """By the times that the files record if all do, since copying changes those on the disk."""
    files = [folder / name for name in _NAMES_IN_A_FOLDER if (folder / name).exists()]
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
    with suppress(Error, OSError), ExitStack() as open_files:
        return _format_of(file, "load").read(file, open_files, True).saved_at
    return None


def save(path: str | os.PathLike[str], tree: Any, *, max_shard_size: int | None = None) -> None:
    """Write a tree's arrays, plain numbers, strings and ties to a .safetensors or .npz file, or one array to .npy.

    A name that ends in .safetensors.index.json gives that index and shards of up to `max_shard_size` bytes (5 GB).
    An existing checkpoint is replaced only once the new one is complete.

    >>> nv.save("run.safetensors", {"w": nv.ones(2), "epoch": 3})
    >>> nv.load("run.safetensors")["epoch"]
    3
    """
    form = _format_of(file := as_path(path, "save"), "save")
    with errors_of("save"):
        limit = _SHARD_BYTES if max_shard_size is None else as_int(max_shard_size, "max_shard_size")
        if limit < 1 or (form.write and max_shard_size is not None):
            raise InvalidValueError("", f"max_shard_size must be positive, and needs a name ending in {shards.SUFFIX}")
        contents = pack(tree)
    with errors_about(file, "save"):
        if form.write is None:
            shards.write(file, contents, limit)
        else:
            with replacing(file) as partial:
                form.write(partial, contents)


@overload
def load(
    path: str | os.PathLike[str],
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
    path: str | os.PathLike[str],
    like: T,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename | None = None,
    verify: bool = True,
) -> T: ...
def load(
    path: str | os.PathLike[str],
    like: Any = None,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename | None = None,
    return_metadata: bool = False,
    verify: bool = True,
) -> Any:
    """A file's entries as a dict by path (the array itself for .npy), or a new tree with the structure of `like`.

    With `strict`, an array or number that the file lacks, an entry that `like` has no place for and a dtype that would
    be narrowed are errors. Without it they keep their value, are skipped and are converted. Something must match
    even so, and a `PartialLoadWarning` lists what did not.

    `prefix` takes only the part of the file under that path. `rename` then gives entries new paths, or None to leave
    them out: it is a function of the path, or a dict whose keys also stand for all that lies under them.

    `return_metadata` gives a pair: the result, and the strings in a safetensors file's header.
    `verify=False` ignores nuvec's checksums, for a file that another tool has changed.

    >>> nv.save("linear.safetensors", nn.Linear(2, 3))
    >>> sorted(nv.load("linear.safetensors"))
    ['bias', 'weight']
    >>> nv.load("linear.safetensors", like=nn.Linear(2, 3)).weight.shape
    (3, 2)
    """
    file, form = _file_to_load(path)
    with errors_about(file, "load"), ExitStack() as open_files:
        contents = form.read(file, open_files, verify)
        notes = contents.notes
        if prefix or rename is not None:
            contents = renamed(contents, prefix, rename)
        if like is not None:
            result, missing, unexpected = unpack_like(contents, like, strict)
            report_partial_load("load", missing, unexpected)
        else:
            entries = unpack(contents)
            result = entries.get("", entries) if form is _NPY else entries
        return (result, notes) if return_metadata else result


def load_arrays(path: str | os.PathLike[str], like: Any, strict: bool) -> Loaded:
    """`load` of the arrays alone, with the paths that did not match."""
    file, form = _file_to_load(path)
    with errors_about(file, "load"), ExitStack() as open_files:
        return unpack_like(form.read(file, open_files, True), like, strict, arrays_only=True)
