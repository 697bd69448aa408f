"""The one primitive behind every Fourier transform. It is linear, and its adjoint is the transform the other way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nuvec._backends.host_memory import allocate
from nuvec._core.base.dtypes import NumpyArray, complex_dtype, float32, real_dtype
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Applied, Flags, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import positions_along
from nuvec._core.primitives.sources import full

OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_OPPOSITE_KIND = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
_MAX_SHORT_LENGTH = 32


def transform(x: Node, kind: str, axes: tuple[int, ...], length: int, norm: str) -> Node:
    """`axes` count from the end, so a batch changes nothing. `length` is that of the signal along the last of them."""
    shape = list(x.shape)
    shape[axes[-1]] = length // 2 + 1 if kind == "rfft" else length
    dtype = real_dtype(x.dtype) if kind == "irfft" else complex_dtype(x.dtype)
    return apply(FFT, (x,), (kind, axes, length, norm), Type(tuple(shape), dtype, x.device))


def _along_axis(x: NumpyArray, kind: str, axis: int, length: int, norm: str, out: NumpyArray) -> NumpyArray:
    function = getattr(imported("numpy.fft"), kind)
    is_unscaled = norm == ("forward" if kind.startswith("i") else "backward")
    if is_unscaled and real_dtype(x.dtype) is float32 and (length > _MAX_SHORT_LENGTH or length.bit_count() == 1):
        # NumPy takes an unscaled transform in double precision, five times slower. Short ones stay exact on integers.
        function(x, length, axis, OPPOSITE_NORM[norm], out)
        scaled = out.view(float32)
        scaled *= length
    else:
        function(x, length, axis, norm, out)
    return out


def _on_host(
    types: Sequence[Type], x: NumpyArray, kind: str, axes: tuple[int, ...], length: int, norm: str
) -> list[NumpyArray]:
    out = allocate(types[0].shape, types[0].dtype)
    with np.errstate(all="ignore"):
        if kind == "irfft":
            spectrum = allocate(x.shape, x.dtype) if axes[1:] else x
            for axis in axes[:-1]:
                x = _along_axis(x, "ifft", axis, x.shape[axis], norm, spectrum)
        _along_axis(x, kind, axes[-1], length, norm, out)
        for axis in axes[:-1] if kind != "irfft" else ():
            _along_axis(out, kind.removeprefix("r"), axis, out.shape[axis], norm, out)
    return [out]


def _by_multiplicity(half: Node, axis: int, length: int, factor: float) -> Node:
    """Scales those terms of half a spectrum that stand for two, because their mirror image is left out."""
    places = positions_along(half.ndim + axis, half.shape, half.device)
    is_paired = ew.bitwise_and(ew.less(0, places), ew.less(places, (length + 1) // 2))
    weights = ew.select(is_paired, full(half.type.with_dtype(real_dtype(half.dtype)), factor), 1)
    return ew.make_complex(ew.multiply(ew.real(half), weights), ew.multiply(ew.imag(half), weights))


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    kind, axes, length, norm = op.params
    if kind == "rfft":
        cotangent = _by_multiplicity(cotangent, axes[-1], length, 0.5)
    pulled = transform(cotangent, _OPPOSITE_KIND[kind], axes, length, OPPOSITE_NORM[norm])
    return [_by_multiplicity(pulled, axes[-1], length, 2) if kind == "irfft" else pulled]


def _read_fft(fields: Fields, x: Node) -> Node:
    kind, size = fields.choice("kind", ("fft", "ifft", "rfft", "irfft")), fields.integer("length", 1)
    require_dtype(x.dtype, "F" if kind == "rfft" else "c")
    axes = fields.integers("axes", None, -x.ndim, -1)
    require(axes and all(x.shape[axis] for axis in axes), "it needs axes, and none may be empty")
    require(axes[-1] not in axes[:-1] or kind in ("fft", "ifft"), "'axes' has its last axis twice")
    require(
        x.shape[axes[-1]] == (size // 2 + 1 if kind == "irfft" else size), f"shape {x.shape} does not fit its length"
    )
    return transform(x, kind, axes, size, fields.choice("norm", OPPOSITE_NORM))


FFT = Primitive(
    "fft",
    host=_on_host,
    jvp=lambda op, tangents: transform(tangents[0], *op.params),
    vjp=_vjp,
    batch=lambda op: transform(op.inputs[0], *op.params),
    costly=True,
    schema=OpSchema("fft", 1, _read_fft, "kind axes length norm"),
)
