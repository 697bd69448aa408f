"""Chooses how each launch is vectorised and shared between threads, and lists its arguments."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from nuvec.backends.cpu.frame import Call
from nuvec.backends.cpu.interleaving import find_strands
from nuvec.backends.cpu.loader import routine
from nuvec.backends.cpu.passes import Level, split_passes
from nuvec.backends.cpu.serial_kernels import serial_module
from nuvec.backends.cpu.target import target
from nuvec.backends.cpu.unrolling import unrolled
from nuvec.backends.cpu.vector_kernels import Shaping, scratch_bytes, vector_module
from nuvec.compiler.language import Buffer, Kernel, Launch, Stride
from nuvec.scalar.orders import LANES

_PIECE = 2048  # elements of a long row that make one task
_TILE = 64
_COLUMN_PIECE_BYTES = 1024
_NARROW_BYTES = 512
_CACHED_BYTES = 1 << 21
_HEAVY_INSTRUCTIONS = 16  # such a body has long dependency chains, which two vectors at once overlap
_LONG_INSTRUCTIONS = 200  # but this one would run out of registers


def launch_call(launch: Launch, address: Callable[[Buffer, int], int]) -> Call:
    if _shuffles() and launch.kernel.mode != "serial":
        launch = unrolled(launch, target().vector_bytes // _element_bytes(launch.kernel))
    kernel, extents = launch.kernel, launch.extents
    args = list(extents)
    for (buffer, strides, offset), access in zip(launch.operands, kernel.accesses, strict=True):
        args.append(offset if buffer is None else address(buffer, offset))
        args += strides[:-1] if access.moves_outer else ()
        args += strides[-1:] if access.inner is Stride.ANY else ()
    if kernel.mode == "serial":
        nanoseconds = extents[0] * launch.trips * len(kernel.code) * 0.3
        return Call(routine(serial_module, kernel), args, extents[0], nanoseconds, polls="loop" in launch.ops)
    shaping = _shaping(launch)
    tasks = prod(extents[: -2 if kernel.mode == "columns" else -1]) * (
        -(-extents[-1] // (shaping.piece or extents[-1]))
    )
    code = routine(vector_module, kernel, shaping)
    return Call(code, args, 1 if kernel.mode == "ordered" else tasks, _time(launch), scratch_bytes(kernel, extents[-1]))


def _shuffles() -> bool:
    """Whether elements that lie a few apart can be moved by masked vectors."""
    return target().has("avx2")


def _element_bytes(kernel: Kernel) -> int:
    """The size of the elements that most of the work is on."""
    levels = split_passes(kernel).levels
    dtypes = [instr.dtype for instr, level in zip(kernel.code, levels, strict=True) if level is Level.ELEMENT]
    floats = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"]
    return max([4, *(floats or (instr.dtype.itemsize for instr in kernel.code if instr.op == "store"))])


def _shaping(launch: Launch) -> Shaping:
    kernel, length = launch.kernel, launch.extents[-1]
    if length == 1 or kernel.ordered_axes == kernel.rank:
        return Shaping(0, has_body=True, has_tail=False, piece=0)
    native = target().vector_bytes // _element_bytes(kernel)
    lanes, piece, is_tiled = native, 0, False
    strands = find_strands(launch) if _shuffles() else ()
    interleaves = any(strand and strand.step > 1 for strand in strands)
    is_long = interleaves or len(kernel.code) > _LONG_INSTRUCTIONS
    if kernel.mode == "rows":
        while lanes < min(length, LANES, native if is_long else 4 * native):
            lanes *= 2
    elif kernel.mode == "columns":
        piece = _COLUMN_PIECE_BYTES // _element_bytes(kernel)
    elif kernel.mode == "map":
        is_tiled = length > 8 * _TILE and any(o.strides[-2:-1] == (1,) and o.strides[-1] > 1 for o in launch.operands)
        piece = _TILE if is_tiled else _PIECE if kernel.rank == 1 or length > 2 * _PIECE else 0
        if len(kernel.code) > _HEAVY_INSTRUCTIONS and length >= 16 * native and not is_long:
            lanes *= 2
    has_tail = length % lanes != 0
    streamed = sum(a.dtype.itemsize for a in kernel.accesses if a.dtype and a.inner is Stride.UNIT)
    masks_are_free = target().has("avx512bw") and not interleaves
    return Shaping(
        lanes,
        has_body=not has_tail or (length > lanes and not masks_are_free),
        has_tail=has_tail,
        piece=piece,
        is_short=kernel.mode == "rows" and length <= lanes < LANES,
        prefetches=streamed * prod(launch.extents) > _CACHED_BYTES and kernel.mode in ("map", "rows") and not is_tiled,
        is_tiled=is_tiled,
        is_narrow=kernel.mode == "columns" and length * _element_bytes(kernel) <= _NARROW_BYTES,
        strands=strands,
    )


def _time(launch: Launch) -> float:
    """Rough nanoseconds on one core."""
    kernel = launch.kernel
    per_vector = 0.25 * len(kernel.code)
    per_vector += sum({Stride.ZERO: 0, Stride.UNIT: 1, Stride.ANY: 8}[a.inner] for a in kernel.accesses if a.dtype)
    vectors = -(-launch.extents[-1] * _element_bytes(kernel) // target().vector_bytes)
    return prod(launch.extents[:-1]) * (vectors * per_vector + 3)
