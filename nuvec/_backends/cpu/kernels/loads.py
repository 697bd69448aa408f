"""Vector loads along strided and ragged axes, and the transposing of what they give."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import BYTES, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.target import target
from nuvec._core.base.dtypes import DType, int8

CACHE_LINE, RUN_BYTES = 64, 16


def lane_count(element: str) -> int:
    return target().vector_bytes // BYTES[element]


def has_masked_loads() -> bool:
    """Without them a masked load takes a branch per lane, which inner loops must avoid."""
    return target().has("avx")


def has_free_masks() -> bool:
    """Before AVX-512, a masked move costs up to ten plain ones on AMD, and a branch per lane for narrow elements."""
    return target().has("avx512bw")


def prefetch_once(place: Value) -> None:
    """For weights that stream past. On AMD the hint keeps them out of L3, so they do not evict the interpreter's data.

    On Intel it would also bypass L2, whose prefetcher a core needs to reach its bandwidth.
    """
    place.prefetch(locality=0 if target().cpu.startswith("znver") else 3)


def clamped_offsets(count: Value, stride: Value, slots: int) -> list[Value]:
    """Byte offsets of `slots` rows. Slots past `count` repeat the last row, so edges need no code of their own."""
    return [stride.like(0), *((count - 1).min(slot) * stride for slot in range(1, slots))]


def load_strided(pointer: Value, offsets: Sequence[Value], element: str) -> Value:
    """One lane from each offset. Scalar loads beat the gather instruction on many CPUs."""
    fn, lanes = pointer.fn, len(offsets)
    vector = fn.const(0, element, lanes)
    for lane, offset in enumerate(offsets):
        vector = fn.assign(f"insertelement {vector}, {(pointer + offset).load(element)}, i32 {lane}", element, lanes)
    return vector


def load_run(pointer: Value, offsets: Sequence[Value], dtype: DType, is_float16: bool = False) -> list[Value]:
    """The elements in the 16 bytes at each offset, with a lane for each offset.

    Narrow ones are transposed inside their words, but for float16, which hardware widens from whole vectors.
    """
    element = scalar_ops.memory_type(dtype)
    word = element if BYTES[element] >= 4 or (is_float16 and len(offsets) >= 8) else "i32"
    words = load_words(pointer, offsets, word)
    if word == element:
        return words
    if dtype is int8:
        return [(_at_top(each, byte) >> 24).convert("trunc", element) for each in words for byte in range(4)]
    return [(each >> shift).convert("trunc", element) for each in words for shift in range(0, 32, 8 * BYTES[element])]


def _at_top(words: Value, byte: int) -> Value:
    """By a shuffle, since the shift that spreads the sign keeps the shifters busy."""
    picks = [start + byte for start in range(0, 4 * words.lanes, 4) for _ in range(4)]
    return words if byte == 3 else fenced(words.reinterpret("i8").shuffle(picks).reinterpret("i32"))


def fenced(words: Value) -> Value:
    """The same 32-bit integers, through which LLVM cannot see."""
    return words.reinterpret("float").intrinsic("arithmetic.fence").reinterpret("i32")


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, or squares of 16 bytes side by side. Each shuffle is one instruction."""
    vectors, lanes = list(rows), rows[0].lanes
    group = min(lanes, 16 // BYTES[rows[0].element])  # lanes in 128 bits, inside which shuffles are cheapest
    zipped = [
        [start + half + lane // 2 + lane % 2 * lanes for start in range(0, lanes, group) for lane in range(group)]
        for half in (0, group // 2)
    ]
    unzipped = [
        [start + lane for start in range(first, 2 * lanes, 2 * group) for lane in range(group)] for first in (0, group)
    ]
    distance = group // 2
    while distance:
        _exchange(vectors, distance, zipped)
        distance //= 2
    distance = group
    while distance < len(rows):
        _exchange(vectors, distance, unzipped)
        distance *= 2
    return vectors


def load_words(pointer: Value, offsets: Sequence[Value], element: str) -> list[Value]:
    """The elements in the 16 bytes at each offset, with a lane for each offset. No shuffle crosses 128 bits."""
    count = RUN_BYTES // BYTES[element]
    if len(offsets) < count:
        return [load_strided(pointer.at(at, element), offsets, element) for at in range(count)]
    return transpose_runs([(pointer + offset).load(element, count) for offset in offsets])


def transpose_runs(runs: Sequence[Value]) -> list[Value]:
    """A vector for each element of these runs of 16 bytes, with a lane for each run."""
    count = runs[0].lanes
    while len(runs) > count:
        pairs = [(runs[at], runs[at + count]) for at in range(len(runs)) if not at & count]
        runs = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return transpose(runs)


def load_square(pointer: Value, offsets: Sequence[Value], element: str) -> list[Value]:
    """As many elements at each offset as there are offsets, transposed."""
    starts = range(0, len(offsets) * BYTES[element], RUN_BYTES)
    return [vector for start in starts for vector in load_words(pointer + start, offsets, element)]


def _exchange(vectors: list[Value], distance: int, picks: Sequence[Sequence[int]]) -> None:
    for low in range(len(vectors)):
        if not low & distance:
            first, second = vectors[low], vectors[low + distance]
            vectors[low], vectors[low + distance] = (first.shuffle(pick, second) for pick in picks)


def load_along(pointer: Value, stride: Value, known: int | None, dtype: DType, mask: Value) -> Value:
    element = scalar_ops.memory_type(dtype)
    if known == -1:
        return scalar_ops.load_backwards(pointer, dtype, mask.lanes, mask)
    places = pointer if known else pointer.at(pointer.fn.constants(range(mask.lanes)) * stride, element)
    return places.load(element, mask.lanes, mask)
