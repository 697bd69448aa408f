"""The entries of the factorisations, norms, losses and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nuvec._core.base.dtypes import DType, complex_dtype, int32, int64, real_dtype
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.primitives.cross_entropy import CROSS_ENTROPY, cross_entropy
from nuvec._frontend.arrays.array import wrap
from nuvec.autograd.saved.fields import Fields, require
from nuvec.autograd.saved.vocabulary import entry, require_alike, require_kind, require_type
from nuvec.fft.primitive import FFT, OPPOSITE_NORM, transform
from nuvec.linalg import factors, least_squares, roots, spectral, systems
from nuvec.linalg.length import LENGTH, length
from nuvec.linalg.records import bind

Cores: TypeAlias = Sequence[tuple[Shape, DType]]  # the results for one matrix


def _matrix(a: Node, *, square: bool) -> tuple[int, int]:
    require_kind(a.dtype, "Fc")
    require(a.ndim >= 2 and (not square or a.shape[-1] == a.shape[-2]), f"it does not take shape {a.shape}")
    return a.shape[-2], a.shape[-1]


def _bound(prim: Primitive, inputs: Nodes, params: tuple[Any, ...], cores: Cores) -> Nodes:
    return [x._read() for x in bind(prim, list(map(wrap, inputs)), params, *cores)]


def _of_one_matrix(
    name: str, prim: Primitive, cores: Callable[..., Cores], option: str = "", *, square: bool = True
) -> None:
    """`cores` takes the rows, the columns, the dtype and the option, which is a flag."""

    @entry(name, prim, 1, f"_ {option}")
    def build(fields: Fields, a: Node) -> Nodes:
        options = [fields.flag(option)] if option else []
        return _bound(prim, [a], (name, *options), cores(*_matrix(a, square=square), a.dtype, *options))


def _svd_cores(m: int, n: int, dtype: DType, full: bool) -> Cores:
    rank = min(m, n)
    return [((m, m if full else rank), dtype), ((rank,), real_dtype(dtype)), ((n if full else rank, n), dtype)]


def _lu_cores(m: int, n: int, dtype: DType) -> Cores:
    return [((m, n), dtype), ((min(m, n),), int32), ((m,), int32), ((m,), int32)]


_of_one_matrix("cholesky", factors.CHOLESKY, lambda m, n, t: [((m, n), t)])
_of_one_matrix("lu", factors.LU, _lu_cores, square=False)
_of_one_matrix("inv", systems.INV, lambda m, n, t: [((m, n), t)])
_of_one_matrix("det", systems.DET, lambda m, n, t: [((), t)])
_of_one_matrix("slogdet", systems.SLOGDET, lambda m, n, t: [((), t), ((), real_dtype(t))])
_of_one_matrix("cofactors", systems.COFACTORS, lambda m, n, t: [((m, n), t)])
_of_one_matrix("eigh", spectral.EIGH, lambda m, n, t, v: [((n,), real_dtype(t)), ((n, n), t)][: 1 + v], "vectors")
_of_one_matrix(
    "eig", spectral.EIG, lambda m, n, t, v: [((n,) * r, complex_dtype(t)) for r in (1, 2)][: 1 + v], "vectors"
)
_of_one_matrix("svd", spectral.SVD, _svd_cores, "full", square=False)
_of_one_matrix("svdvals", spectral.SVDVALS, lambda m, n, t: [((min(m, n),), real_dtype(t))], square=False)


@entry("qr", factors.QR, 1, "_ mode")
def _qr(fields: Fields, a: Node) -> Nodes:
    (rows, columns), mode = _matrix(a, square=False), fields.choice("mode", ("reduced", "complete"))
    inner = rows if mode == "complete" else min(rows, columns)
    return _bound(factors.QR, [a], ("qr", mode), [((rows, inner), a.dtype), ((inner, columns), a.dtype)])


def _require_right_side(a: Node, b: Node) -> None:
    require(b.ndim == a.ndim, f"shapes {a.shape} and {b.shape} make no system")
    require_type(b, a.type.with_shape((*a.shape[:-1], b.shape[-1])))


@entry("solve", systems.SOLVE, 2, "_ part")
def _solve(fields: Fields, a: Node, b: Node) -> Nodes:
    _matrix(a, square=True)
    _require_right_side(a, b)
    part = fields.choice("part", ("all", "lower", "upper"))
    return _bound(systems.SOLVE, [a, b], ("solve", part), [(b.shape[-2:], b.dtype)])


@entry("least_squares", least_squares.LEAST_SQUARES, range(2, 4), "_")
def _least_squares(fields: Fields, a: Node, rtol: Node, *b: Node) -> Nodes:
    rows, columns = _matrix(a, square=False)
    require_type(rtol, a.type.with_shape(a.shape[:-2]).with_dtype(real_dtype(a.dtype)))
    if b:
        _require_right_side(a, b[0])
    core = (columns, b[0].shape[-1] if b else rows)
    return _bound(least_squares.LEAST_SQUARES, [a, rtol, *b], ("lstsq",), [(core, a.dtype)])


@entry("cofactor_slope", systems.COFACTOR_SLOPE, 2, "_")
def _cofactor_slope(fields: Fields, a: Node, direction: Node) -> Nodes:
    require_type(direction, a.type)
    return _bound(systems.COFACTOR_SLOPE, [a, direction], ("det",), [(_matrix(a, square=True), a.dtype)])


@entry("symmetric_root", roots.ROOT, 1, "_")
def _symmetric_root(fields: Fields, a: Node) -> Nodes:
    require_kind(a.dtype, "F")
    return _bound(roots.ROOT, [a], ("symmetric_root",), [(_matrix(a, square=True), a.dtype)])


@entry("sylvester", roots.SYLVESTER, 2, "_")
def _sylvester(fields: Fields, root: Node, b: Node) -> Nodes:
    require_alike([root, b], "F")
    return _bound(roots.SYLVESTER, [root, b], ("symmetric_root",), [(_matrix(b, square=True), b.dtype)])


@entry("norm", LENGTH, 1, "axes")
def _norm(fields: Fields, x: Node) -> Node:
    require_kind(x.dtype, "F")
    return length(x, fields.axes("axes", x.ndim))


@entry("cross_entropy", CROSS_ENTROPY, 2)
def _cross_entropy(fields: Fields, logits: Node, labels: Node) -> Node:
    require_kind(logits.dtype, "F")
    require(logits.ndim and logits.shape[-1], f"shape {logits.shape} has no classes")
    require_type(labels, logits.type.with_shape(logits.shape[:-1]).with_dtype(int64))
    return cross_entropy(logits, labels)


@entry("fft", FFT, 1, "kind axes length norm")
def _fft(fields: Fields, x: Node) -> Node:
    kind, size = fields.choice("kind", ("fft", "ifft", "rfft", "irfft")), fields.integer("length", 1)
    require_kind(x.dtype, "F" if kind == "rfft" else "c")
    axes = fields.integers("axes", None, -x.ndim, -1)
    require(axes and all(x.shape[axis] for axis in axes), "it needs axes, and none may be empty")
    require(axes[-1] not in axes[:-1] or kind in ("fft", "ifft"), "'axes' has its last axis twice")
    require(
        x.shape[axes[-1]] == (size // 2 + 1 if kind == "irfft" else size), f"shape {x.shape} does not fit its length"
    )
    return transform(x, kind, axes, size, fields.choice("norm", OPPOSITE_NORM))
