"""Losses that measure a distance or a margin."""

from __future__ import annotations

from nuvec import linalg
from nuvec._core.base.dtypes import is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.views import broadcast_into
from nuvec._core.scalar.float_tools import LOG_2, LOG_2PI
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axes
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.reductions import leading_power
from nuvec.nn.activations import relu
from nuvec.nn.checks import finite_number
from nuvec.nn.losses.terms import difference, paired, reduced

__all__ = [
    "cosine_similarity_loss", "gaussian_nll_loss", "hinge_loss", "huber_loss", "l1_loss", "log_cosh_loss",
    "margin_ranking_loss", "mse_loss", "smooth_l1_loss", "triplet_loss",
]  # fmt: skip

_STRAIGHT_FROM = 20  # where log(cosh(x)) is abs(x) - log(2) to the last bit


@op
def mse_loss(predictions: ArrayLike, targets: ArrayLike, reduction: str = "mean") -> Array:
    """The squared error; for complex numbers, its squared magnitude.

    >>> nn.losses.mse_loss([1.0, 2.0], [1.0, 4.0])
    array(2., dtype=float32)
    """
    error = difference(predictions, targets)
    return reduced(ops.real(error * ops.conj(error)) if is_complex(error.dtype) else error * error, reduction)


@op
def l1_loss(predictions: ArrayLike, targets: ArrayLike, reduction: str = "mean") -> Array:
    """The absolute error.

    >>> nn.losses.l1_loss([1.0, 2.0], [1.0, 4.0])
    array(1., dtype=float32)
    """
    return reduced(ops.abs(difference(predictions, targets)), reduction)


@op
def smooth_l1_loss(predictions: ArrayLike, targets: ArrayLike, beta: float = 1.0, reduction: str = "mean") -> Array:
    """`huber_loss` with `delta=beta`, divided by `beta`; `l1_loss` for a `beta` of 0.

    >>> nn.losses.smooth_l1_loss([1.0, 4.0], [0.0, 0.0], beta=2.0, reduction="none")
    array([0.25, 3.  ], dtype=float32)
    """
    if finite_number(beta, "beta") < 0:
        raise InvalidValueError("", f"beta must be at least 0, not {beta}")
    if beta == 0:
        return l1_loss(predictions, targets, reduction)
    error = difference(predictions, targets)
    size = ops.abs(error)
    return reduced(ops.where(size < beta, 0.5 * error * (error / beta), size - 0.5 * beta), reduction)


@op
def huber_loss(inputs: ArrayLike, targets: ArrayLike, delta: float = 1.0, reduction: str = "mean") -> Array:
    """Half the squared error up to an error of `delta`, and a line beyond.

    >>> nn.losses.huber_loss([0.5, 4.0], [0.0, 0.0], reduction="none")
    array([0.125, 3.5  ], dtype=float32)
    """
    if finite_number(delta, "delta") <= 0:
        raise InvalidValueError("", f"delta must be above 0, not {delta}")
    error = difference(inputs, targets)
    size = ops.abs(error)
    return reduced(ops.where(size < delta, 0.5 * ops.square(error), delta * (size - 0.5 * delta)), reduction)


@op
def log_cosh_loss(inputs: ArrayLike, targets: ArrayLike, reduction: str = "mean") -> Array:
    """`log(cosh(error))` without overflow.

    >>> nn.losses.log_cosh_loss([100.0], [0.0])
    array(99.306854, dtype=float32)
    """
    error = difference(inputs, targets)
    size, curve = ops.abs(error), ops.log1p(2 * ops.square(ops.sinh(0.5 * error)))
    return reduced(ops.where(size < _STRAIGHT_FROM, curve, size - LOG_2), reduction)


@op
def gaussian_nll_loss(
    inputs: ArrayLike,
    targets: ArrayLike,
    vars: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """Minus the log density of normals with means `inputs` and variances of at least `eps`; its constant if `full`.

    >>> nn.losses.gaussian_nll_loss([0.0], [2.0], vars=[1.0])
    array(2., dtype=float32)
    """
    error = difference(inputs, targets)
    variance = ops.maximum(wrap(broadcast_into(as_node(vars, error.dtype, error.device), error.shape)), eps)
    distance = error / ops.sqrt(variance)  # the square of the error itself could overflow
    losses = 0.5 * ops.log(variance) + 0.5 * distance * distance
    return reduced(losses + 0.5 * LOG_2PI if full else losses, reduction)


@op
def hinge_loss(inputs: ArrayLike, targets: ArrayLike, reduction: str = "mean") -> Array:
    """`max(0, 1 - inputs * targets)`, for targets of 1 and -1.

    >>> nn.losses.hinge_loss([0.5, 2.0], [1.0, 1.0], reduction="none")
    array([0.5, 0. ], dtype=float32)
    """
    return reduced(relu(1 - ops.multiply(*paired(inputs, targets))), reduction)


@op
def margin_ranking_loss(
    inputs1: ArrayLike, inputs2: ArrayLike, targets: ArrayLike, margin: float = 0.0, reduction: str = "mean"
) -> Array:
    """`max(0, margin - targets * (inputs1 - inputs2))`. A target is 1 where the first should be larger, else -1.

    >>> nn.losses.margin_ranking_loss([1.0, 1.0], [3.0, 3.0], [1.0, -1.0], reduction="none")
    array([2., 0.], dtype=float32)
    """
    lead = difference(inputs1, inputs2)
    return reduced(relu(ops.subtract(margin, ops.multiply(*paired(lead, targets)))), reduction)


@op
def triplet_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: int = -1,
    p: float = 2,
    margin: float = 1.0,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin + d(anchors, positives) - d(anchors, negatives))`. `d(a, b)` is the p-norm of `a - b + eps`.

    >>> nn.losses.triplet_loss([[0.0, 0.0]], [[3.0, 4.0]], [[0.0, 2.0]], eps=0.0)
    array(4., dtype=float32)
    """
    near, far = (
        linalg.vector_norm(difference(anchors, others).add(eps), axis=axis, ord=p) for others in (positives, negatives)
    )
    return reduced(relu(ops.add(margin, near) - far), reduction)


@op
def cosine_similarity_loss(
    x1: ArrayLike, x2: ArrayLike, axis: int = 1, eps: float = 1e-8, reduction: str = "mean"
) -> Array:
    """The cosine of the angle between vectors along `axis`, each with a norm of at least `eps`. It is not negated.

    >>> nn.losses.cosine_similarity_loss([[3.0, 4.0]], [[1.0, 0.0]])
    array(0.6, dtype=float32)
    """

    def direction(x: Array) -> Array:
        scale = wrap(leading_power(x._read(), as_axes(axis, x.ndim)))
        x = x / scale
        return x / ops.maximum(linalg.vector_norm(x, axis=axis, keepdims=True), ops.divide(eps, scale))

    return reduced(ops.sum(ops.multiply(*map(direction, paired(x1, x2))), axis), reduction)
