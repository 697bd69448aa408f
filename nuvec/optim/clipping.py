"""Gradient clipping."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from nuvec import tree
from nuvec._core.base.dtypes import float32, float64, is_inexact, promote
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.ops.squares import nan_if_infinite, times_both, wide_sum_of_squares
from nuvec._frontend.trees.flat import Flat
from nuvec.optim.leaves import is_trained
from nuvec.optim.optimizer import as_reals, euclidean_norm, from_reals, scalar_for

T = TypeVar("T")

_TINY = 2.0**-100  # a smaller scale is applied in two factors, each of which float32 holds


def _check_limit(op_name: str, what: str, limit: Any) -> None:
    if not isinstance(limit, Array) and not (isinstance(limit, numbers.Real | np.ndarray) and float(limit) >= 0):
        raise InvalidValueError(op_name, f"{what} must be at least 0, not {limit!r}")


def _on_floats(change: Callable[[Array], Array], grads: T) -> T:
    def changed(leaf: ArrayLike) -> Array:
        value = ops.asarray(leaf)
        is_kept = value.is_failed() or not is_inexact(value.dtype)
        return value if is_kept else from_reals(change(as_reals(value)), value)

    return tree.map(changed, grads)


def _joint_norm(grads: list[Array]) -> Array:
    """In float64, since the norm of float32 gradients may lie beyond float32."""
    squares = [wide_sum_of_squares(x) for x in grads if x.dtype == float32]
    norms = [ops.sqrt(reduce(ops.add, squares))] if squares else []
    norms += [euclidean_norm(x) for x in grads if x.dtype == float64]
    return norms[0] if len(norms) == 1 else euclidean_norm(ops.stack(norms))


def clip_grad_norm(grads: T, max_norm: ArrayLike) -> tuple[T, Array]:
    """The gradients, scaled so that their joint Euclidean norm is at most `max_norm`, and the norm that they had.

    Frozen `Param`s and plain arrays inside modules are never trained, so their gradients do not count towards the norm.

    >>> clipped, norm = optim.clip_grad_norm({"w": nv.array([3.0, 4.0])}, 1.0)
    >>> clipped["w"].round(3), norm
    (array([0.6, 0.8], dtype=float32), array(5., dtype=float32))
    """
    _check_limit("clip_grad_norm", "max_norm", max_norm)
    flat = Flat(grads, "clip_grad_norm")
    pairs = zip(flat.leaves, flat.in_module, strict=True)
    if failed := [leaf for leaf in flat.leaves if isinstance(leaf, Array) and leaf.is_failed()]:
        return tree.map(lambda _: failed[0].copy(), grads), failed[0].copy()
    counted = [as_reals(ops.asarray(leaf)) for leaf, in_module in pairs if is_trained(leaf, in_module)]
    norm = _joint_norm(counted or [ops.zeros(())])
    limit = scalar_for(norm, max_norm)
    margin = 1e-6 * ops.minimum(norm, 1)  # PyTorch's, but no more than that share of a small norm
    fits = norm <= limit
    scale = ops.where(fits, 1, limit / ops.where(fits, 1, nan_if_infinite(norm + margin)))
    first = ops.where(scale < _TINY, scalar_for(scale, _TINY), 1)
    second = scale / first
    clipped = _on_floats(lambda grad: times_both(grad, scalar_for(grad, first), scalar_for(grad, second)), grads)
    return clipped, norm.astype(reduce(promote, (x.dtype for x in counted), float32))


def clip_grad_value(grads: T, max_value: ArrayLike) -> T:
    """The gradients, with each element clipped to between `-max_value` and `max_value`.

    >>> optim.clip_grad_value(nv.array([-3.0, 0.5]), 1.0)
    array([-1. ,  0.5], dtype=float32)
    """
    _check_limit("clip_grad_value", "max_value", max_value)
    return _on_floats(lambda grad: ops.clip(grad, -scalar_for(grad, max_value), scalar_for(grad, max_value)), grads)
