"""Matrix functions: the exponential, the square root and the logarithm.

One primitive stands for a function and all its derivatives: each further input is a direction to differentiate along.
The method is differentiated in forward mode, so nothing depends on gaps between eigenvalues, and no step is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import factorial, prod
from typing import Any

import numpy as np

from nuvec._core.graph.schema import require_alike
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import jvp
from nuvec._frontend.transforms.loops import while_loop
from nuvec._frontend.transforms.mapping import vmap
from nuvec.linalg.matrices import adjoint, as_matrices, doubled, identity_like, narrowed
from nuvec.linalg.records import Saved, Use, blamed, like_last, routine
from nuvec.linalg.repeats import refusing
from nuvec.linalg.solutions import inverse, solution
from nuvec.linalg.spectral import EIGH

_TAYLOR_DEGREES = {4: 12, 8: 20}  # by the bytes of a real number; exact to rounding up to a norm of 1
_MAX_STEPS, _CLOSE, _STEPS_WHEN_CLOSE = 64, 0.01, 3  # each step squares the distance from the root
_ROOT_TOLERANCE = 1e-10
_NEAR_IDENTITY = 0.25
_GAUSS = (  # the positive half of the rule with eight points
    (0.1834346424956498, 0.362683783378362),
    (0.525532409916329, 0.31370664587788727),
    (0.7966664774136267, 0.22238103445337448),
    (0.9602898564975363, 0.10122853629037626),
)
_ROUNDINGS = 16
_NO_RESULT = (
    "the matrix has an eigenvalue that is zero or negative, or nearly so; for negative ones of a Hermitian matrix, "
    "pass it as complex"
)


def _norm(a: Array) -> Array:
    """A bound on the eigenvalues. It only steers the methods."""
    return ops.max(ops.sum(abs(wrap(stop_gradient(a._read()))), -1))


def _exponential(a: Array) -> Array:
    """Taylor's series of a scaled matrix, four terms at a time, and then squarings.

    A diagonal element is held as its distance from 1 while that is the smaller number. So slow modes keep their
    digits through the many squarings that fast ones need.
    """
    identity, norm = identity_like(a), _norm(a)
    scale = ops.where(ops.isfinite(norm), ops.exp2(-ops.ceil(ops.log2(ops.maximum(norm, 1)))), np.nan)
    first, degree = a * scale, _TAYLOR_DEGREES[norm.dtype.itemsize]
    second = first @ first
    powers, x = (first, second, second @ first, second @ second), None
    for start in reversed(range(0, degree, 4)):
        terms = [power * (1 / factorial(k)) for k, power in enumerate(powers, start + 1)][::-1]
        x = sum(terms[1:], terms[0] if x is None else powers[-1] @ x + terms[0])

    def square(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, ones, scale = state
        kept = ops.where(ops.real(ops.diagonal(x)) < -0.5, 0, ones)
        x = x + identity * (ones - kept)
        return x @ x + (kept[:, None] + kept) * x, kept, 2 * scale

    x, ones, _ = while_loop(lambda state: state[2] < 1, square, (x, ops.ones_like(ops.real(a[0])), scale))
    return x + identity * ones  # type: ignore[no-any-return]


def _root(a: Array) -> Array:
    """Denman and Beavers's iteration, on the root and its inverse. It gives NaN unless its result is right."""
    identity, scale = identity_like(a), ops.sqrt(_norm(a))

    def distance(pair: Array) -> Array:
        return _norm(pair[1] @ pair[0] - identity)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        pair, steps_left = state
        inverses, is_far = inverse(pair, "")[::-1], distance(pair) > _CLOSE
        balance = ops.where(is_far, ops.sqrt(_norm(inverses) / _norm(pair)), 1)
        steps_left = ops.where(is_far, steps_left, ops.minimum(steps_left, _STEPS_WHEN_CLOSE))
        return (pair * balance + inverses / balance) / 2, steps_left - 1

    start = ops.stack([a / scale / scale, identity]), ops.full_like(scale, _MAX_STEPS)
    pair = while_loop(lambda state: state[1] > 0, step, start)[0]
    root = pair[0] * scale
    is_right = (distance(pair) <= _CLOSE) & (_norm(root @ root - a) < _ROOT_TOLERANCE * _norm(root) ** 2)
    return root * ops.where(is_right, ops.ones_like(scale), np.nan)  # type: ignore[no-any-return]


def _logarithm(a: Array) -> Array:
    """Roots lead to `I + x` near the identity, whose logarithm is the integral of `x / (I + t x)` from 0 to 1."""
    identity = identity_like(a)
    near, scale = while_loop(
        lambda state: (_norm(state[0] - identity) > _NEAR_IDENTITY) & ops.isfinite(state[1]),
        lambda state: (_root(state[0]), 2 * state[1]),
        (a, ops.ones_like(_norm(a))),
    )
    x, points = near - identity, [((1 + sign * node) / 2, weight / 2) for node, weight in _GAUSS for sign in (-1, 1)]
    quotients = solution(ops.stack([identity + t * x for t, _ in points]), x, "")
    return sum(y * weight for y, (_, weight) in zip(quotients, points, strict=True)) * scale  # type: ignore[no-any-return]


def _by_eigenvalues(kind: str, epsilon: float, a: Array, *direction: Array) -> Array:
    """Of a Hermitian matrix. The derivative scales each entry in the eigenvectors' basis by a divided difference."""
    values, vectors = EIGH("", [(a + adjoint(a)) / 2], True)
    is_rounding = (values < 0) & (values >= -_ROUNDINGS * epsilon * ops.max(abs(values)))
    values = ops.where(is_rounding, 0, values)
    found = (ops.sqrt if kind == "sqrtm" else ops.log)(values.astype(a.dtype))
    found = ops.where(ops.isfinite(found), found, np.nan)
    if not direction:
        return (vectors * found) @ adjoint(vectors)
    slopes, gaps = 1 / (found[:, None] + found), values[:, None] - values
    if kind == "logm":
        differences = ops.where(2 * abs(gaps) < abs(values), ops.log1p(gaps / values), found[:, None] - found)
        slopes = ops.where((gaps == 0) & ops.isfinite(found), 1 / values, differences / gaps)
    return vectors @ (slopes * (adjoint(vectors) @ direction[0] @ vectors)) @ adjoint(vectors)


def _derivative(method: Callable[[Array], Array], a: Array, *directions: Array) -> Array:
    if not directions:
        return method(a)
    return jvp(lambda x: _derivative(method, x, *directions[1:]), (a,), directions[:1])[1]  # type: ignore[no-any-return]


def _of_one_matrix(kind: str, *inputs: Array) -> Array:
    if kind == "expm":
        return _derivative(_exponential, *inputs)
    a, epsilon = inputs[0], float(np.finfo(inputs[0].dtype).eps)
    iterate = partial(_derivative, _root if kind == "sqrtm" else _logarithm)
    if len(inputs) > 2:
        return iterate(*map(doubled, inputs))
    is_hermitian = _norm(a - adjoint(a)) <= _ROUNDINGS * epsilon * _norm(a)
    return cond(is_hermitian, partial(_by_eigenvalues, kind, epsilon), iterate, *map(doubled, inputs))  # type: ignore[no-any-return]


def _composed(name: str, *arguments: Any) -> Sequence[Array]:
    *inputs, kind = arguments
    if not (a := inputs[0]).size:
        return [a]
    method, batch = partial(_of_one_matrix, kind), a.shape[:-2]
    x = vmap(method)(*(y.reshape(prod(batch), *a.shape[-2:]) for y in inputs)) if batch else method(*inputs)
    x = x.reshape(a.shape)
    if name and kind != "expm" and len(inputs) == 1:
        x = refusing(x, ops.all(ops.isfinite(a), (-2, -1), keepdims=True) & ops.isnan(x), name, _NO_RESULT)
    return [x]


def _with(use: Use, inputs: Sequence[Array], number: int, direction: Array) -> Array:
    """The derivative by an input: it is linear in each direction, and a change of the matrix is one more."""
    others = [x for place, x in enumerate(inputs) if place != number or not place]
    return FUNCTION(use.name, [*others, direction], *use.options)[0]


def _jvp(use: Use, *tangents: Array | None) -> Sequence[Array]:
    terms = [_with(use, use.inputs, number, x) for number, x in enumerate(tangents) if x is not None]
    return [sum(terms[1:], terms[0])]


def _vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    return [_with(use, [*map(adjoint, use.inputs)], number, cotangent) for number in range(len(use.inputs))]


_SAVED = Saved(True, "function", ("expm", "sqrtm", "logm"), range(1, 8), lambda *inputs: require_alike(inputs, "Fc"))
FUNCTION = routine("matrix_function", None, lambda a, *rest: like_last(a), _jvp, _vjp, composed=_composed, saved=_SAVED)


def _applied(kind: str, x: ArrayLike, throw: bool = True) -> Array:
    a, dtype = as_matrices(x, square=True)
    return narrowed(FUNCTION(blamed(kind, throw), [a], kind)[0], dtype)


@op
def expm(a: ArrayLike) -> Array:
    """The matrix exponential. Its derivatives are right at every matrix, defective ones too.

    >>> nv.linalg.expm([[0.0, 2.0], [0.0, 0.0]])
    array([[1., 2.],
           [0., 1.]], dtype=float32)
    """
    return _applied("expm", a)


@op
def sqrtm(a: ArrayLike, *, throw: bool = True) -> Array:
    """The principal square root, in the dtype of `a`.

    Only a Hermitian matrix may have eigenvalues of zero, or negative ones if its dtype is complex. Any other such
    matrix raises `LinAlgError`, or gives NaN without `throw`. A matrix that is not Hermitian takes an iteration, which
    may fail if it is nearly singular. So do all second derivatives, which are NaN where it fails.

    >>> nv.linalg.sqrtm([[4.0, 5.0], [0.0, 9.0]])
    array([[2., 1.],
           [0., 3.]], dtype=float32)
    """
    return _applied("sqrtm", a, throw)


@op
def logm(a: ArrayLike, *, throw: bool = True) -> Array:
    """The principal logarithm, in the dtype of `a`. It takes the matrices that `sqrtm` takes, but for singular ones.

    >>> nv.linalg.logm([[1.0, 2.0], [0.0, 1.0]])
    array([[0., 2.],
           [0., 0.]], dtype=float32)
    """
    return _applied("logm", a, throw)
