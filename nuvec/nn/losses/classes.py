"""Losses for predictions of classes, as logits or probabilities."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import float_info, int64, is_float, is_integer
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.sizes import deferred
from nuvec._core.primitives import cross_entropy as fused
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axis, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.promotion import real_only
from nuvec.nn.checks import fraction, widened
from nuvec.nn.losses.terms import paired, reduced, weighted

_LOG_OF_ZERO = -100.0  # as in PyTorch, which keeps the loss of a certain, wrong probability finite


def _checked(name: str, targets: Any, labels: Array, classes: int, ignore_index: int | None) -> Array:
    """The labels as int64. They fail when they are computed if one is no class."""
    labels = labels.astype(int64)
    problem = "label {{}} is outside the classes 0 to {}; to skip a label, pass it as ignore_index"
    template = deferred(problem.format, classes - 1)
    if isinstance(targets, np.ndarray):  # host data can be checked at the call
        outside = targets[((targets < 0) | (targets >= classes)) & (targets != ignore_index)]
        if outside.size:
            raise Failure(InvalidIndexError, name, template, None).error(outside[0])
    is_valid = (labels >= 0) & (labels < classes)
    if ignore_index is not None:
        is_valid |= labels == ignore_index
    failure = Failure(InvalidIndexError, name, template, user_line())
    return wrap(ew.check(labels._read(), is_valid._read(), labels._read(), failure))


def _expected(chance: Array, cost: Array) -> Array:
    """`chance * cost`, where what never happens costs nothing."""
    return chance * ops.where((chance == 0) & (cost == math.inf), 0, cost)


def _per_class(class_weights: ArrayLike | None, scores: Array, axis: int) -> Array | None:
    if class_weights is None:
        return None
    vector, wanted = wrap(as_node(class_weights, scores.dtype, scores.device)), (scores.shape[axis],)
    if vector.shape != wanted:
        raise InvalidValueError("", f"class_weights needs shape {wanted}, one for each class, not {vector.shape}")
    return vector


def _of_labels(by_class: Array | None, labels: Array) -> Array | None:
    return None if by_class is None else by_class.at[labels].get(mode="clip")  # an ignored label may be no class


def _reduced_over_kept(
    losses: Array, labels: Array, ignore_index: int | None, reduction: str, shares: Array | None
) -> Array:
    """In the mean, each kept label counts for its share, or else once."""
    if ignore_index is not None:
        is_kept = labels != ignore_index
        losses, shares = ops.where(is_kept, losses, 0), is_kept if shares is None else ops.where(is_kept, shares, 0)
    if shares is None or reduction != "mean":
        return reduced(losses, reduction)
    total = ops.sum(shares)
    return ops.sum(losses) / ops.where(total == 0, 1, total)


@op
def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    *,
    ignore_index: int | None = None,
    class_weights: ArrayLike | None = None,
) -> Array:
    """The cross entropy of `softmax(logits)` along `axis`, for integer labels or for probabilities.

    `weights` scale each example's loss. Labels equal to `ignore_index` add nothing and do not count towards the mean;
    any other label outside the classes raises `IndexError`. `class_weights` is PyTorch's `weight`: it scales each
    class's term, and the mean over labels divides by the sum of their weights.

    >>> nn.losses.cross_entropy([[0.0, 0.0], [0.0, 0.0]], [0, 1])
    array(0.6931472, dtype=float32)
    """
    scores = widened(wrap(real_only(as_float(logits))))
    given, axis = wrap(as_node(targets, None, scores.device)), as_axis(axis, scores.ndim)
    share = fraction(label_smoothing, "label_smoothing")
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    _check_targets(scores, given, axis, ignore_index)
    by_class, scores = _per_class(class_weights, scores, axis), ops.moveaxis(scores, axis, -1)
    if is_float(given.dtype):
        chances = widened(ops.moveaxis(given, axis, -1))
        chances = (1 - share) * chances + share / scores.shape[-1] if share else chances
        losses = ops.sum(_expected(weighted(chances, by_class), -ops.log_softmax(scores)), -1)
        return reduced(weighted(losses, weights), reduction)
    given = _checked("cross_entropy", targets, given, scores.shape[-1], ignore_index)
    shares = _of_labels(by_class, given)
    losses = weighted(wrap(fused.cross_entropy(scores._read(), given._read())), shares)
    if share:
        costs = -ops.log_softmax(scores)
        on_average = ops.mean(costs if by_class is None else _expected(by_class, costs), -1)
        losses = (1 - share) * losses + share * on_average if share < 1 else on_average
    return _reduced_over_kept(weighted(losses, weights), given, ignore_index, reduction, shares)


@op
def nll_loss(
    inputs: ArrayLike,
    targets: ArrayLike,
    axis: int = -1,
    reduction: str = "mean",
    *,
    ignore_index: int | None = None,
    class_weights: ArrayLike | None = None,
) -> Array:
    """Minus the log-probability that `inputs` gives each label. Labels and their weights are as in `cross_entropy`.

    >>> nn.losses.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [1, 0], reduction="none")
    array([2., 3.], dtype=float32)
    """
    scores = widened(wrap(as_float(inputs)))
    labels, axis = wrap(as_node(targets, None, scores.device)), as_axis(axis, scores.ndim)
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    if not is_integer(labels.dtype):
        raise InvalidTypeError("", f"needs integer labels, not {labels.dtype}")
    _check_targets(scores, labels, axis, ignore_index)
    labels = _checked("nll_loss", targets, labels, scores.shape[axis], ignore_index)
    # A mask rather than a gather: it and its derivative fuse into the row kernel.
    is_label = ops.arange(scores.shape[axis], device=scores.device) == ops.expand_dims(labels, -1)
    losses = -ops.sum(ops.where(is_label, ops.moveaxis(scores, axis, -1), 0), -1)
    shares = _of_labels(_per_class(class_weights, scores, axis), labels)
    return _reduced_over_kept(weighted(losses, shares), labels, ignore_index, reduction, shares)


def _check_targets(scores: Array, targets: Array, axis: int, ignore_index: int | None) -> None:
    rows = scores.shape[:axis] + scores.shape[axis + 1 :]
    if targets.shape == (scores.shape if is_float(targets.dtype) else rows) and targets.dtype.kind != "b":
        if ignore_index is not None and not is_integer(targets.dtype):
            raise InvalidValueError("", "ignore_index needs integer labels, not probabilities")
        return
    cls = InvalidTypeError if targets.shape in (rows, scores.shape) else InvalidValueError
    wanted = f"integer labels of shape {rows} or float probabilities of shape {scores.shape}"
    raise cls("", f"logits of shape {scores.shape} need {wanted}, not {targets.dtype} of shape {targets.shape}")


@op
def binary_cross_entropy(
    inputs: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    with_logits: bool = True,
    reduction: str = "mean",
    *,
    pos_weight: ArrayLike | None = None,
) -> Array:
    """The cross entropy of yes-or-no predictions: logits, or probabilities with `with_logits=False`.

    As in PyTorch, a probability of exactly 0 for what happened costs 100. `pos_weight` scales the term of the positive
    targets, and is broadcast like `weights`, so a vector has one for each class.

    >>> nn.losses.binary_cross_entropy([0.0], [1.0])
    array(0.6931472, dtype=float32)
    """
    x, wanted = paired(inputs, targets)
    positive = weighted(wanted, pos_weight)
    if with_logits:
        # Both terms are positive, so nothing cancels. Unlike `abs`, the `where` has a slope at 0.
        size, miss = ops.where(x > 0, x, -x), ops.where(x > 0, 1 - wanted, positive)
        both = None if pos_weight is None else 1 - wanted + positive
        losses = weighted(ops.log1p(ops.exp(-size)), both) + _expected(miss, size)
    else:
        log_yes = ops.where(x == 0, _LOG_OF_ZERO, ops.log(x))
        # The slope 1 / x of a subnormal overflows, and must not meet a target of 0.
        is_idle = (wanted == 0) & (x < float(float_info(x.dtype).tiny))
        log_yes = ops.where(is_idle, wrap(stop_gradient(log_yes._read())), log_yes)
        log_no = ops.where(x == 1, _LOG_OF_ZERO, ops.log1p(-x))
        losses = (wanted - 1) * log_no - positive * log_yes
    return reduced(weighted(losses, weights), reduction)


@op
def kl_div_loss(inputs: ArrayLike, targets: ArrayLike, axis: int = -1, reduction: str = "mean") -> Array:
    """The Kullback-Leibler divergence of `targets` from `inputs`. Both are log-probabilities along `axis`.

    >>> nn.losses.kl_div_loss(nv.log([0.5, 0.5]), nv.log([1.0, 0.0]))
    array(0.6931472, dtype=float32)
    """
    predicted, wanted = paired(inputs, targets)
    never = wanted == -math.inf
    surprise = ops.where(never, 0, wanted) - ops.where(never, 0, predicted)
    chance = ops.exp(wanted)
    terms = ops.where((chance == 0) & (surprise == math.inf), math.inf, chance * surprise)  # the chance underflowed
    return reduced(ops.sum(terms, axis), reduction)
