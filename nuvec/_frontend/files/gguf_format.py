"""llama.cpp's GGUF format. The `gguf` library parses the header, and quantised blocks become MLX's affine layout."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray, canonical, float16, uint32
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape
from nuvec._core.base.lazy import imported
from nuvec._frontend.files.contents import Contents, Tensor

_PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_GROUP_SIZE = 32
_BLOCKS_AT_ONCE = 1 << 14  # so that the file's form of a tensor is never whole in memory


class _Quantized(NamedTuple):
    bits: int
    zero: int | None  # the code that stands for 0, or None if each block has its own bias

    @property
    def block(self) -> np.dtype[Any]:
        codes = ("codes", "u1", _GROUP_SIZE * self.bits // 8)
        return np.dtype([("scale", "<f2"), ("bias", "<f2"), codes] if self.zero is None else [("scale", "<f2"), codes])

    def words(self, blocks: NumpyArray) -> NumpyArray:
        codes: NumpyArray = np.ascontiguousarray(blocks["codes"])
        if self.bits == 8:
            return np.asarray(codes ^ 128).view(uint32)  # they are signed
        # Byte i holds codes i and i + 16, and must hold codes 2i and 2i + 1.
        pairs = codes.view(np.uint16)
        halves = [(x & 0xF | x >> 4 & 0xF0).astype(np.uint8) for x in (pairs, pairs >> 4)]
        return np.stack([half.view(uint32) for half in halves], 1)

    def scales(self, blocks: NumpyArray) -> NumpyArray:
        return blocks["scale"]

    def biases(self, blocks: NumpyArray) -> NumpyArray:
        if self.zero is None:
            return blocks["bias"]
        with np.errstate(over="raise"):  # a product with a power of two is exact otherwise
            return np.asarray(blocks["scale"] * np.float16(-self.zero))


_QUANTIZED = {"Q8_0": _Quantized(8, 128), "Q4_0": _Quantized(4, 8), "Q4_1": _Quantized(4, None)}


def read(path: Path, open_files: ExitStack, verify: bool) -> Contents:
    file = open_files.enter_context(path.open("rb"))
    notes, entries = _header(file)
    if notes.get("split.count", 1) > 1:
        raise FileError("", f"it is one of {notes['split.count']} parts; join them with llama-gguf-split --merge")
    contents = Contents(notes=notes)
    for name, code, shape, start in entries:
        for part, tensor in _tensors(file, name, code, shape, start).items():
            if contents.tensors.setdefault(part, tensor) is not tensor:
                raise FileError("", f"'{part}' is the name of a tensor, and of a part of a quantised one")
    return contents


def _header(file: BinaryIO) -> tuple[dict[str, Any], list[tuple[str, str, Shape, int]]]:
    """The metadata, and each tensor's name, type, shape and place in the file."""
    try:
        gguf = imported("gguf")
    except ModuleNotFoundError:
        raise FileError("", "reading GGUF needs the gguf library: pip install gguf") from None

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Takes a list at once. The library makes arrays for each item: seconds and 200 MB for a vocabulary."""
            if kind == gguf.GGUFValueType.ARRAY:
                item, count = struct.unpack_from("<IQ", self.data, start)
                types = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item)]
                if item == gguf.GGUFValueType.STRING:
                    items, end = _strings(memoryview(self.data), start + 12, count)
                    return end - start, items, range(count), types
                if item in self.gguf_scalar_to_np:
                    numbers = self._get(start + 12, self.gguf_scalar_to_np[item], count)
                    return 12 + numbers.nbytes, [numbers], [0], types
            return super()._get_field_parts(start, kind)

    if file.read(6) == b"GGUF\0\0":
        raise FileError("", "it is big-endian; convert it with gguf-convert-endian")
    try:
        reader = Reader(file)
        notes = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise FileError("", f"it is cut short, damaged or no GGUF file ({error})") from error
    return notes, [(x.name, x.tensor_type.name, tuple(x.shape.tolist()[::-1]), x.data_offset) for x in reader.tensors]


def _strings(data: memoryview, start: int, count: int) -> tuple[list[memoryview], int]:
    items = []
    for _ in range(count):
        end = start + 8 + struct.unpack_from("<Q", data, start)[0]
        items.append(data[start + 8 : end])
        start = end
    return items, start


def _tensors(file: BinaryIO, name: str, code: str, shape: Shape, start: int) -> dict[str, Tensor]:
    if code in _PLAIN:
        dtype = canonical(_PLAIN[code])
        return {name: Tensor(shape, dtype, lambda: _items(file, name, start, prod(shape), dtype).reshape(shape))}
    if code not in _QUANTIZED:
        known = ", ".join([*_PLAIN, *_QUANTIZED])
        problem = f"tensor '{name}' has type {code}, which is not supported; use a file with only {known}"
        return {name: Tensor.unreadable(FileError("", problem))}
    form, groups = _QUANTIZED[code], (*shape[:-1], shape[-1] // _GROUP_SIZE)

    def converted(convert: Callable[[NumpyArray], NumpyArray], result_shape: Shape, dtype: DType) -> NumpyArray:
        result, count = np.empty(result_shape, dtype), prod(groups)
        for first in range(0, count, _BLOCKS_AT_ONCE):
            size = min(_BLOCKS_AT_ONCE, count - first)
            blocks = _items(file, name, start + first * form.block.itemsize, size, form.block)
            try:
                result.reshape(count, -1)[first : first + size] = convert(blocks).reshape(size, -1)
            except FloatingPointError:
                raise FileError("", f"tensor '{name}' has a scale whose bias is too large for float16") from None
        return result

    stem = name.removesuffix(".weight")
    parts = {
        name: (form.words, (*shape[:-1], groups[-1] * form.bits), uint32),
        f"{stem}.scales": (form.scales, groups, float16),
        f"{stem}.biases": (form.biases, groups, float16),
    }
    return {part: Tensor(how[1], how[2], partial(converted, *how)) for part, how in parts.items()}


def _items(file: BinaryIO, name: str, start: int, count: int, dtype: np.dtype[Any]) -> NumpyArray:
    """The library's memory map would count as a second copy, and kill the process if the file shrank."""
    raw = np.empty(count * dtype.itemsize, np.uint8)
    file.seek(start)
    if file.readinto(raw.data) != raw.size:  # type: ignore[attr-defined]
        raise FileError("", f"it is cut short, within tensor '{name}'")
    return raw.view(dtype)
