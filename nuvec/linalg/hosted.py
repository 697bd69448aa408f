"""What runs on the host: NumPy's LAPACK on stacks of matrices, on a set number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.forks import register_at_fork
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Type
from nuvec.linalg.lapack import LinAlgError

_BLOCK = 32  # rows or columns that are worked on between two matrix products
_MAX_BATCH_AXES = 24  # more are merged, since parts of NumPy stop at 32
_BELOW = np.tri(_BLOCK, k=-1, dtype=bool)


@cache
def _libraries() -> list[Any]:
    return list(imported("threadpoolctl").ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, count: int) -> None:
    """Since 3.8, threadpoolctl's plain setter heeds only the first thread that called it, and ignores the others."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


class _ThreadLimit:
    """A library's thread count belongs to the whole process, so the last call to leave gives it back."""

    def __init__(self) -> None:
        self.count = 1
        self.reset()

    def reset(self) -> None:
        self._lock, self._callers = threading.Lock(), set[int]()  # unlike a count, this heals after Ctrl-C
        self._before: dict[Any, int] = {}

    def __enter__(self) -> None:
        with self._lock:
            for library in _libraries():
                if (found := library.get_num_threads()) != self.count:
                    self._before.setdefault(library, found)
                    _set_threads(library, self.count)
            self._callers.add(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers.discard(threading.get_ident())
            while self._before and not self._callers:
                _set_threads(*self._before.popitem())


_limit = _ThreadLimit()
register_at_fork(after_in_child=_limit.reset)


def as_host_rule(function: Callable[..., Sequence[NumpyArray]], problem: str) -> Callable[..., list[NumpyArray]]:
    """The `host` field of a primitive whose params are the public op's name and then the options of `function`."""

    def host(types: Sequence[Type], *arguments: Any) -> list[NumpyArray]:
        if not any(array_type.size for array_type in types):
            return [np.empty(array_type.shape, array_type.dtype) for array_type in types]
        arrays = [np.asarray(x, order="C") for x in arguments if isinstance(x, np.ndarray)]
        name, *options = arguments[len(arrays) :]
        if len(batch := arrays[0].shape[:-2]) > _MAX_BATCH_AXES:
            arrays = [x.reshape(prod(batch), *x.shape[len(batch) :]) if x.ndim else x for x in arrays]
        with _limit, np.errstate(all="ignore"):
            try:
                results = function(*arrays, *options)
            except np.linalg.LinAlgError:
                raise LinAlgError(name, f"a matrix of shape {arrays[0].shape[-2:]} {problem}") from None
            pairs = zip(results, types, strict=True)
            return [np.asarray(x, array_type.dtype, order="C").reshape(array_type.shape) for x, array_type in pairs]

    return host


def _on_finite(function: Callable[..., Sequence[NumpyArray]], a: NumpyArray, *options: Any) -> Sequence[NumpyArray]:
    """A matrix that holds NaN or an infinity gives NaN. LAPACK never sees it, since its iterations might not end."""
    if np.isfinite(a).all():
        return function(a, *options)
    finite = np.asarray(np.isfinite(a).all((-2, -1)))
    results = function(np.where(finite[..., None, None], a, np.eye(*a.shape[-2:], dtype=a.dtype)), *options)
    return [np.where(finite.reshape(finite.shape + (1,) * (x.ndim - finite.ndim)), x, np.nan) for x in results]


def _on_lower(function: Callable[..., Sequence[NumpyArray]], a: NumpyArray, *options: Any) -> Sequence[NumpyArray]:
    return function(a, *options) if np.isfinite(a).all() else _on_finite(function, np.tril(a), *options)


cholesky = partial(_on_lower, lambda a: [np.linalg.cholesky(a)])
eigh = partial(_on_lower, lambda a, vectors: np.linalg.eigh(a) if vectors else [np.linalg.eigvalsh(a)])
eig = partial(_on_finite, lambda a, vectors: np.linalg.eig(a) if vectors else [np.linalg.eigvals(a)])
svd = partial(_on_finite, lambda a, full: np.linalg.svd(a, full))
svdvals = partial(_on_finite, lambda a: [np.linalg.svdvals(a)])


def _doubled(a: NumpyArray) -> NumpyArray:
    return a.astype(np.result_type(a.dtype, np.float64), copy=False)


def _adjoint(a: NumpyArray) -> NumpyArray:
    return a.mT.conj()


def least_squares(a: NumpyArray, rtol: NumpyArray, b: NumpyArray | None = None) -> Sequence[NumpyArray]:
    """`pinv(a)`, or its product with `b`, for which applying the factors in turn is more accurate."""
    u, s, vh = svd(_doubled(a), False)
    inverses = np.where(s <= rtol[..., None] * s[..., :1], 0, 1 / s)[..., None]
    return [_adjoint(vh) @ (inverses * (_adjoint(u) if b is None else _adjoint(u) @ b))]


def _substitute_back(upper: NumpyArray, x: NumpyArray) -> None:
    """Solves in place. NumPy has no such routine, but on a small upper triangle its `solve` swaps no rows."""
    if (size := upper.shape[-1]) <= _BLOCK:
        x[...] = np.linalg.solve(np.where(_BELOW[:size, :size], 0, upper), x)
        return
    half = size // 2
    _substitute_back(upper[..., half:, half:], x[..., half:, :])
    x[..., :half, :] -= upper[..., :half, half:] @ x[..., half:, :]
    _substitute_back(upper[..., :half, :half], x[..., :half, :])


def _substitute_forward(lower: NumpyArray, x: NumpyArray) -> None:
    if lower.shape[-1] <= _BLOCK:
        _substitute_back(lower[..., ::-1, ::-1], x[..., ::-1, :])
        return
    half = lower.shape[-1] // 2
    _substitute_forward(lower[..., :half, :half], x[..., :half, :])
    x[..., half:, :] -= lower[..., half:, :half] @ x[..., :half, :]
    _substitute_forward(lower[..., half:, half:], x[..., half:, :])


def solve(a: NumpyArray, b: NumpyArray, part: str) -> Sequence[NumpyArray]:
    if part == "all":
        return [np.linalg.solve(a, b)]
    x = b.copy()
    (_substitute_back if part == "upper" else _substitute_forward)(a, x)
    return [x]


def lu(a: NumpyArray) -> Sequence[NumpyArray]:
    """Both factors in one matrix, LAPACK's pivots from 0, the place that each row went to, and the inverse of that."""
    *batch, rows, columns = a.shape
    count, steps = int(np.prod(batch)), min(rows, columns)
    work, each = a.reshape(count, rows, columns).copy(), np.arange(count)
    pivots, order = np.empty((count, steps), np.intp), np.tile(np.arange(rows), (count, 1))
    for start in range(0, steps, _BLOCK):
        stop = min(start + _BLOCK, steps)
        for j in range(start, stop):
            column = work[:, j:, j]
            column -= (work[:, j:, start:j] @ work[:, start:j, j, None])[..., 0]
            pivots[:, j] = pivot = j + (abs(column.real) + abs(column.imag)).argmax(-1)
            for table in (work, order):
                table[each, pivot], table[:, j] = table[:, j].copy(), table[each, pivot]
            column[:, 1:] /= np.where(column[:, :1] == 0, 1, column[:, :1])
            work[:, j, j + 1 :] -= (work[:, j, None, start:j] @ work[:, start:j, j + 1 :])[:, 0]
        work[:, stop:, stop:] -= work[:, stop:, start:stop] @ work[:, start:stop, stop:]
    order = order.reshape(*batch, rows)
    return [work.reshape(a.shape), pivots.reshape(*batch, steps), order.argsort(), order]


def _products_of_others(s: NumpyArray) -> NumpyArray:
    """Along the last axis, without dividing."""
    before, after = np.ones_like(s), np.ones_like(s)
    before[..., 1:], after[..., :-1] = np.cumprod(s[..., :-1], -1), np.cumprod(s[..., :0:-1], -1)[..., ::-1]
    return np.asarray(before * after)


def cofactors_by_svd(a: NumpyArray, direction: NumpyArray | None = None) -> Sequence[NumpyArray]:
    """The cofactors of a product are the product of the cofactors, and those of a diagonal matrix are plain."""
    u, s, vh = svd(_doubled(a), False)
    identity = np.eye(a.shape[-1], dtype=bool)
    if direction is None:
        middle = identity * _products_of_others(s)[..., None]
    else:
        turned = _adjoint(u) @ direction @ _adjoint(vh)
        without_pair = np.where(identity, 0, _products_of_others(np.where(identity, 1, s[..., None, :])))
        middle = identity * (without_pair @ np.linalg.diagonal(turned)[..., None]) - without_pair * turned.mT
    return [np.linalg.det(u @ vh)[..., None, None] * (u.conj() @ middle @ vh.conj())]


def cofactors(a: NumpyArray) -> Sequence[NumpyArray]:
    """The gradient of the determinant. The inverse gives it accurately for all but exactly singular matrices."""
    a = _doubled(a)
    determinants = np.linalg.det(a)
    regular = np.asarray(abs(determinants) >= np.finfo(a.dtype).tiny)
    invertible = np.where(regular[..., None, None], a, np.eye(a.shape[-1]))
    result = determinants[..., None, None] * np.linalg.inv(invertible).mT
    if (rest := ~(regular & np.isfinite(result).all((-2, -1)))).any():
        result[rest] = cofactors_by_svd(a[rest])[0]
    return [result]
