"""The transforms along one, two and any number of axes, the one primitive behind them, and their frequencies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import complex_dtype, float64, is_complex, is_float, real_dtype
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Applied, Flags, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import update, window
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import Axes, as_axes, as_dtype, as_int, as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec.fft.stages import by_multiplicity, expand

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_OPPOSITE_KIND = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}


def transform(x: Node, kind: str, axes: tuple[int, ...], length: int, norm: str) -> Node:
    """`axes` count from the end, so a batch changes nothing. `length` is that of the signal along the last of them."""
    shape = list(x.shape)
    shape[axes[-1]] = length // 2 + 1 if kind == "rfft" else length
    dtype = real_dtype(x.dtype) if kind == "irfft" else complex_dtype(x.dtype)
    return apply(FFT, (x,), (kind, axes, length, norm), Type(tuple(shape), dtype, x.device))


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    kind, axes, length, norm = op.params
    if kind == "rfft":
        cotangent = by_multiplicity(cotangent, axes[-1], length, 0.5)
    pulled = transform(cotangent, _OPPOSITE_KIND[kind], axes, length, _OPPOSITE_NORM[norm])
    return [by_multiplicity(pulled, axes[-1], length, 2) if kind == "irfft" else pulled]


def _read_fft(fields: Fields, x: Node) -> Node:
    kind, size = fields.choice("kind", ("fft", "ifft", "rfft", "irfft")), fields.integer("length", 1)
    require_dtype(x.dtype, "F" if kind == "rfft" else "c")
    axes = fields.integers("axes", None, -x.ndim, -1)
    require(axes and all(x.shape[axis] for axis in axes), "it needs axes, and none may be empty")
    require(axes[-1] not in axes[:-1] or kind in ("fft", "ifft"), "'axes' has its last axis twice")
    require(
        x.shape[axes[-1]] == (size // 2 + 1 if kind == "irfft" else size), f"shape {x.shape} does not fit its length"
    )
    return transform(x, kind, axes, size, fields.choice("norm", _OPPOSITE_NORM))


# It is linear, and its adjoint is the transform the other way.
FFT = Primitive(
    "fft",
    expand=expand,
    jvp=lambda op, tangents: transform(tangents[0], *op.params),
    vjp=_vjp,
    batch=lambda op: transform(op.inputs[0], *op.params),
    costly=True,
    schema=OpSchema("fft", 1, _read_fft, "kind axes length norm"),
)


Sizes: TypeAlias = Sequence[int] | None
Norm: TypeAlias = str | None


def resized(x: Node, shape: Sequence[int]) -> Node:
    """Cut or padded with zeros at the end of each axis."""
    starts, steps = (0,) * x.ndim, (1,) * x.ndim
    kept = window(x, starts, steps, tuple(map(min, x.shape, as_shape(shape))))
    return update(zeros(x.type.with_shape(shape)), kept, starts, steps)


def _checked_norm(norm: Norm) -> str:
    if norm not in (None, *_OPPOSITE_NORM):
        raise InvalidValueError("", f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm or "backward"


def _along(kind: str, x: ArrayLike, n: int | None, axis: int, norm: Norm) -> Array:
    if n is not None and as_int(n, "n") < 1:
        raise InvalidValueError("", f"a transform needs at least one point, not n={n}")
    return _over(kind, x, None if n is None else [n], [axis], norm)


def _over(kind: str, x: ArrayLike, s: Sizes, axes: Axes, norm: Norm) -> Array:
    source, scaling = as_float(x), _checked_norm(norm)
    node = ew.widen(source)
    if kind == "rfft" and is_complex(node.dtype):
        raise InvalidTypeError("", f"needs real input, not {node.dtype}; take its real part, or use fft")
    node = node if kind == "rfft" else ew.cast(node, complex_dtype(node.dtype))
    sizes = None if s is None else as_ints(s, "each size")
    chosen = as_axes(range(-len(sizes), 0) if axes is None and sizes is not None else axes, node.ndim)
    if (sizes is not None and len(sizes) != len(chosen)) or (not chosen and "r" in kind):
        raise InvalidValueError("", f"needs at least one axis and a size for each, not axes {chosen} and sizes {s}")
    if not chosen:
        return wrap(node)
    shape, last = list(node.shape), chosen[-1]
    if kind == "irfft" and sizes is None:
        shape[last] = 2 * (shape[last] - 1)
    for axis, size in zip(chosen, sizes or (), strict=False):
        shape[axis] = shape[axis] if size == -1 else size
    if min(shape[axis] for axis in chosen) < 1:
        points = tuple(shape[axis] for axis in chosen)
        raise InvalidValueError("", f"a transform needs at least one point, not {points} for shape {node.shape}")
    length = shape[last]
    shape[last] = length // 2 + 1 if kind == "irfft" else length
    result = transform(resized(node, shape), kind, tuple(axis - node.ndim for axis in chosen), length, scaling)
    return wrap(ew.cast(result, real_dtype(source.dtype)) if kind == "irfft" else result)


@op
def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `n` points.

    `norm` says which direction is divided by `n`: "backward" (the inverse), "forward", or "ortho" (both, by its root).

    >>> nv.fft.fft([1.0, 1.0, 1.0, 1.0]).real
    array([4., 0., 0., 0.], dtype=float32)
    """
    return _along("fft", a, n, axis, norm)


@op
def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`.

    >>> nv.fft.ifft([4.0, 0.0, 0.0, 0.0]).real
    array([1., 1., 1., 1.], dtype=float32)
    """
    return _along("ifft", a, n, axis, norm)


@op
def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """`fft` of real input: the `n // 2 + 1` terms whose frequencies are not negative.

    >>> nv.fft.rfft([1.0, 0.0, -1.0, 0.0]).real
    array([0., 2., 0.], dtype=float32)
    """
    return _along("rfft", a, n, axis, norm)


@op
def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`. The result has `n` points, by default an even number.

    >>> nv.fft.irfft([4.0, 0.0, 0.0])
    array([1., 1., 1., 1.], dtype=float32)
    """
    return _along("irfft", a, n, axis, norm)


@op
def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The real spectrum, of `n` points, of a Hermitian signal that is given by its first half.

    >>> nv.fft.hfft([1.0, 0.0, 0.0])
    array([1., 1., 1., 1.], dtype=float32)
    """
    return irfft(ops.conj(a), n, axis, _OPPOSITE_NORM[_checked_norm(norm)])


@op
def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`.

    >>> nv.fft.ihfft(nv.ones(8)).shape
    (5,)
    """
    return ops.conj(rfft(a, n, axis, _OPPOSITE_NORM[_checked_norm(norm)]))


@op
def fftn(a: ArrayLike, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Array:
    """`fft` along each of `axes` with the sizes `s`. The axes default to all, or to the last `len(s)`.

    >>> nv.fft.fftn(nv.ones((2, 3, 4)), s=(8, 8)).shape
    (2, 8, 8)
    """
    return _over("fft", a, s, axes, norm)


@op
def ifftn(a: ArrayLike, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Array:
    """The inverse of `fftn`.

    >>> nv.fft.ifftn(nv.ones((2, 3, 4)), axes=(0, 1)).shape
    (2, 3, 4)
    """
    return _over("ifft", a, s, axes, norm)


@op
def rfftn(a: ArrayLike, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Array:
    """`fftn` of real input. The last of `axes` is halved, as in `rfft`.

    >>> nv.fft.rfftn(nv.ones((2, 3, 8))).shape
    (2, 3, 5)
    """
    return _over("rfft", a, s, axes, norm)


@op
def irfftn(a: ArrayLike, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Array:
    """The inverse of `rfftn`. `s` are the sizes of the result.

    >>> nv.fft.irfftn(nv.ones((2, 3, 5))).shape
    (2, 3, 8)
    """
    return _over("irfft", a, s, axes, norm)


@op
def fft2(a: ArrayLike, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = "backward") -> Array:
    """`fftn` over the last two axes.

    >>> nv.fft.fft2(nv.ones((2, 2))).real
    array([[4., 0.],
           [0., 0.]], dtype=float32)
    """
    return fftn(a, s, axes, norm)


@op
def ifft2(a: ArrayLike, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `fft2`.

    >>> nv.fft.ifft2([[4.0, 0.0], [0.0, 0.0]]).real
    array([[1., 1.],
           [1., 1.]], dtype=float32)
    """
    return ifftn(a, s, axes, norm)


@op
def rfft2(a: ArrayLike, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = "backward") -> Array:
    """`rfftn` over the last two axes.

    >>> nv.fft.rfft2(nv.ones((8, 8))).shape
    (8, 5)
    """
    return rfftn(a, s, axes, norm)


@op
def irfft2(a: ArrayLike, s: Sizes = None, axes: Axes = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `rfft2`.

    >>> nv.fft.irfft2(nv.ones((8, 5)), s=(8, 9)).shape
    (8, 9)
    """
    return irfftn(a, s, axes, norm)


def _frequencies(n: int, d: ArrayLike, dtype: Any, device: Device | None, *, halved: bool) -> Array:
    count, result = as_int(n, "n"), as_dtype(dtype)
    if count < 1:
        raise InvalidValueError("", f"needs at least one point, not n={n}")
    if not is_float(result):
        raise InvalidTypeError("", f"frequencies need a real float type, not {result}")
    steps = ops.arange(count // 2 + 1 if halved else count, device=device)
    steps = steps if halved else ops.where(steps < (count + 1) // 2, steps, steps - count)
    return (steps.astype(float64) / (count * wrap(as_node(d, float64, steps.device)))).astype(result)


@op
def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Device | None = None) -> Array:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart.

    >>> nv.fft.fftfreq(4, 0.25)
    array([ 0.,  1., -2., -1.], dtype=float32)
    """
    return _frequencies(n, d, dtype, device, halved=False)


@op
def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Device | None = None) -> Array:
    """The frequency of each term of `rfft`.

    >>> nv.fft.rfftfreq(4, 0.25)
    array([0., 1., 2.], dtype=float32)
    """
    return _frequencies(n, d, dtype, device, halved=True)


def _rolled_halfway(x: ArrayLike, axes: Axes, sign: int) -> Array:
    values = wrap(as_node(x))
    for axis in as_axes(axes, values.ndim):
        values = ops.roll(values, sign * (values.shape[axis] // 2), axis)
    return values


@op
def fftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """Moves frequency zero to the middle of `axes`, by default all.

    >>> nv.fft.fftshift([0, 1, 2, -2, -1])
    array([-2, -1,  0,  1,  2], dtype=int64)
    """
    return _rolled_halfway(x, axes, 1)


@op
def ifftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """The inverse of `fftshift`.

    >>> nv.fft.ifftshift([-2, -1, 0, 1, 2])
    array([ 0,  1,  2, -2, -1], dtype=int64)
    """
    return _rolled_halfway(x, axes, -1)
