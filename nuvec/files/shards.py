"""A checkpoint in several safetensors files, with the JSON index that Hugging Face's tools use."""

from __future__ import annotations

import json
import re
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from nuvec.base.errors import FileError
from nuvec.files import safetensors_format
from nuvec.files.contents import VERSION_KEY, Contents, Tensor
from nuvec.files.disk import errors_about
from nuvec.files.staging import part_of, replacing

SUFFIX = ".safetensors.index.json"


def write(index: Path, contents: Contents, max_bytes: int) -> None:
    """New shards never take the names of old ones, so replacing the index switches to all of them at once."""
    stem, groups = index.name[: -len(SUFFIX)], _groups(contents.tensors, max_bytes)
    endings = [f"-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    is_taken = any(index.with_name(stem + ending).exists() for ending in endings)
    start = f"{stem}-{secrets.token_hex(4)}" if is_taken else stem
    shards = {start + ending: group for ending, group in zip(endings, groups, strict=True)}
    metadata = {"total_size": sum(tensor.nbytes for tensor in contents.tensors.values()), **contents.metadata()}
    weight_map = {name: shard for shard, group in shards.items() for name in group}
    with replacing(index, [index.with_name(shard) for shard in _own_shards(index, stem) - shards.keys()]) as new:
        for shard, group in shards.items():
            safetensors_format.write(part_of(new, shard), Contents(group))
        new.write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))


def _groups(tensors: dict[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    groups, size = list[dict[str, Tensor]](), 0
    for name, tensor in tensors.items():
        if not groups or size + tensor.nbytes > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _own_shards(index: Path, stem: str) -> set[str]:
    """The files that we wrote for this index. Those of other tools are never deleted."""
    try:
        metadata, weight_map = _read_index(index)
    except (FileNotFoundError, FileError):
        return set()
    pattern = re.escape(stem) + r"(-[0-9a-f]{8})?-\d+-of-\d+\.safetensors"
    return {shard for shard in weight_map.values() if VERSION_KEY in metadata and re.fullmatch(pattern, shard)}


def _read_index(index: Path) -> tuple[dict[str, Any], dict[str, str]]:
    with suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        found = json.loads(index.read_bytes())
        if all(isinstance(shard, str) for shard in found["weight_map"].values()):
            return dict(found.get("metadata") or {}), found["weight_map"]
    raise FileError("", "it is cut short, damaged or no index: it should be JSON with a 'weight_map'")


def read(index: Path, open_files: ExitStack) -> Contents:
    metadata, weight_map = _read_index(index)
    contents, shards = Contents.from_metadata(metadata), dict[str, dict[str, Tensor]]()
    for name, shard in weight_map.items():
        if shard not in shards:
            parts = PureWindowsPath(shard)  # which knows both kinds of slash
            if parts.anchor or ".." in parts.parts or not shard.isprintable():
                raise FileError("", f"it names the shard {shard!r}, which is not in its folder")
            with errors_about(f"{index}: its shard {shard}", "load"):
                shards[shard] = safetensors_format.read(index.parent / shard, open_files).tensors
        if name not in shards[shard]:
            raise FileError("", f"its shard {shard} lacks tensor '{name}'")
        contents.tensors[name] = shards[shard].pop(name)
    for shard, unlisted in shards.items():
        if unlisted:
            raise FileError("", f"its shard {shard} holds {list(unlisted)}, which it does not list there")
    return contents
