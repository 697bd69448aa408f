"""A checkpoint in several files, with the JSON index that Hugging Face's tools use."""

from __future__ import annotations

import json
import re
import secrets
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import Error, FileError
from nuvec._frontend.files import checksums, safetensors_format, torch_format
from nuvec._frontend.files.contents import VERSION_KEY, Contents, Tensor, time_stamp
from nuvec._frontend.files.disk import errors_about
from nuvec._frontend.files.staging import part_of, replacing

SUFFIX, TORCH_SUFFIX = ".safetensors.index.json", ".bin.index.json"
_MAX_OPEN = 100  # an open shard outlives a save that deletes it, but a process may have as few as 256 open files


class _Index(NamedTuple):
    metadata: dict[str, Any]
    weight_map: dict[str, str]
    checksums: Any


def write(index: Path, contents: Contents, max_bytes: int) -> None:
    """Each save gives its shards new names, so replacing the index switches to all of them at once."""
    start, groups = f"{index.name[: -len(SUFFIX)]}-{secrets.token_hex(8)}", _groups(contents.tensors, max_bytes)
    shards = {f"{start}-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    metadata = contents.metadata() | time_stamp()
    document = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in contents.tensors.values()), **metadata},
        "weight_map": {name: shard for shard, group in shards.items() for name in group},
        checksums.KEY: checksums.recorded(metadata, {}),  # outside the metadata, so that its loss shows
    }
    with replacing(index, _obsolete_shards) as new:
        for shard, group in shards.items():
            safetensors_format.write(part_of(new, shard), Contents(group))
        new.write_text(json.dumps(document, indent=2))


def _groups(tensors: dict[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    groups, size = list[dict[str, Tensor]](), 0
    for name, tensor in tensors.items():
        if not groups or size + tensor.nbytes > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _obsolete_shards(index: Path) -> list[Path]:
    """Those that we wrote for this index, unless a copy of it needs them. Those of other tools are never deleted."""
    try:
        old = _read_index(index)
    except (FileNotFoundError, FileError):
        return []
    stems = r"[^/\\]*-[0-9a-f]{16}|" + re.escape(index.name[: -len(SUFFIX)]) + "(-[0-9a-f]{8})?"  # or version 2's
    pattern = re.compile(rf"({stems})-\d+-of-\d+\.safetensors")
    shards = set(filter(pattern.fullmatch, old.weight_map.values())) if VERSION_KEY in old.metadata else set()
    for other in index.parent.iterdir():
        if other.name.lower().endswith(SUFFIX) and other.is_file() and other.resolve() != index:
            with suppress(OSError, FileError):
                shards -= set(_read_index(other).weight_map.values())
    return [index.with_name(shard) for shard in shards]


def _read_index(index: Path) -> _Index:
    with suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        found = json.loads(index.read_bytes())
        if all(isinstance(shard, str) for shard in found["weight_map"].values()):
            return _Index(dict(found.get("metadata") or {}), found["weight_map"], found.get(checksums.KEY))
    raise FileError("", "it is cut short, damaged or no index: it should be JSON with a 'weight_map'")


def read(index: Path, open_files: ExitStack, verify: bool) -> Contents:
    found = _read_index(index)
    contents, listed = Contents.from_metadata(found.metadata), dict[str, list[str]]()
    if verify:
        checksums.verified(found.checksums, found.metadata)
    for name, shard in found.weight_map.items():
        listed.setdefault(shard, []).append(name)
    tensors: dict[str, Tensor] = {}
    for number, (shard, names) in enumerate(listed.items()):
        if Path(shard).anchor or ".." in Path(shard).parts or "\0" in shard:
            raise FileError("", f"it names the shard {shard!r}, which is not in its folder")
        with ExitStack() as briefly:
            try:
                held = _read_shard(index, shard, open_files if number < _MAX_OPEN else briefly, verify)
            except Error as error:
                if _read_index(index).weight_map != found.weight_map:  # a save has just replaced these shards
                    open_files.close()
                    return read(index, open_files, verify)
                tensors |= dict.fromkeys(names, Tensor.unreadable(error))
                continue
        if lacking := [name for name in names if name not in held]:
            raise FileError("", f"its shard {shard} lacks tensor '{lacking[0]}'")
        if unlisted := [name for name in held if found.weight_map.get(name) != shard]:
            raise FileError("", f"its shard {shard} holds {unlisted}, which it does not list there")
        for name, tensor in held.items():
            reopened = partial(_reopened, index, shard, name, verify)
            tensors[name] = tensor if number < _MAX_OPEN else tensor._replace(read=reopened)
    contents.tensors = {name: tensors[name] for name in found.weight_map}
    return contents


def _read_shard(index: Path, shard: str, open_files: ExitStack, verify: bool) -> dict[str, Tensor]:
    with errors_about(f"{index}: its shard {shard}", "load"):
        # Shards lie beside the file that a link leads to, but in Hugging Face's cache beside the link.
        folder = index.parent if (index.parent / shard).exists() else index.resolve().parent
        form = torch_format if index.name.lower().endswith(TORCH_SUFFIX) else safetensors_format
        contents: Contents = form.read(folder / shard, open_files, verify)
        return contents.tensors


def _reopened(index: Path, shard: str, name: str, verify: bool) -> NumpyArray:
    with ExitStack() as open_files:
        return _read_shard(index, shard, open_files, verify)[name].read()
