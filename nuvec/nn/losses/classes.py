"""Losses for predictions of classes, as logits or probabilities."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nuvec import ops
from nuvec.arrays.arguments import as_axis, as_int
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_float, as_node
from nuvec.base.dtypes import int64, is_float, is_integer
from nuvec.base.errors import Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec.nn.checks import fraction, widened
from nuvec.nn.losses.terms import paired, reduced, weighted
from nuvec.primitives import elementwise as ew
from nuvec.primitives.views import stop_gradient

_LOG_FLOOR = -100.0  # keeps the loss of a certain, wrong probability finite


def _checked(name: str, value: Array, targets: Any, labels: Array, classes: int, ignore_index: int | None) -> Array:
    """`value`, which has an element for each label, and fails when it is computed if a label is no class."""
    template = f"label {{}} is outside the classes 0 to {classes - 1}; to skip a label, pass it as ignore_index"
    if isinstance(targets, np.ndarray):  # host data can be checked at the call
        outside = targets[((targets < 0) | (targets >= classes)) & (targets != ignore_index)]
        if outside.size:
            raise Failure(InvalidIndexError, name, template, None).error(outside[0])
    is_valid = (labels >= 0) & (labels < classes)
    if ignore_index is not None:
        is_valid |= labels == ignore_index
    failure = Failure(InvalidIndexError, name, template, user_line())
    return wrap(ew.check(value._read(), is_valid._read(), labels._read(), failure))


def _at_labels(scores: Array, labels: Array) -> Array:
    # A mask rather than a gather: it and its derivative fuse into the row kernel.
    is_label = ops.arange(scores.shape[-1], device=scores.device) == ops.expand_dims(labels, -1)
    return ops.sum(ops.where(is_label, scores, 0), -1)


def _reduced_over_kept(losses: Array, labels: Array, ignore_index: int | None, reduction: str) -> Array:
    if ignore_index is None:
        return reduced(losses, reduction)
    is_kept = labels != ignore_index
    losses = ops.where(is_kept, losses, 0)
    return ops.sum(losses) / ops.maximum(ops.sum(is_kept), 1) if reduction == "mean" else reduced(losses, reduction)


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
) -> Array:
    """The cross entropy of `softmax(logits)` along `axis`, for integer labels or for probabilities.

    `weights` scale each example's loss. Labels equal to `ignore_index` add nothing and do not count towards the mean;
    any other label outside the classes raises `IndexError`.

    >>> nn.losses.cross_entropy([[0.0, 0.0], [0.0, 0.0]], [0, 1])
    array(0.6931472, dtype=float32)
    """
    scores = widened(wrap(as_float(logits)))
    given, axis = wrap(as_node(targets, None, scores.device)), as_axis(axis, scores.ndim)
    share = fraction(label_smoothing, "label_smoothing")
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    _check_targets(scores, given, axis, ignore_index)
    scores = ops.moveaxis(scores, axis, -1)
    shifted = scores - ops.max(wrap(stop_gradient(scores._read())), -1, keepdims=True)
    total, classes = ops.sum(ops.exp(shifted), -1), scores.shape[-1]
    if is_float(given.dtype):
        chances, log_total = ops.moveaxis(given, axis, -1), ops.log(total)
        surprise = ops.expand_dims(log_total, -1) - shifted
        losses = ops.sum(chances * ops.where((chances == 0) & (surprise == math.inf), 0, surprise), -1)
    else:
        given = given.astype(int64)
        # Both the loss and its gradient need the total, so with the check there neither can skip it.
        log_total = ops.log(_checked("cross_entropy", total, targets, given, classes, ignore_index))
        losses = log_total - _at_labels(shifted, given)
    if share:
        losses = (1 - share) * losses + share * (log_total - ops.mean(shifted, -1))
    return _reduced_over_kept(weighted(losses, weights), given, ignore_index, reduction)


@op
def nll_loss(
    inputs: ArrayLike, targets: ArrayLike, axis: int = -1, reduction: str = "mean", *, ignore_index: int | None = None
) -> Array:
    """Minus the log-probability that `inputs` gives each label. Labels are treated as in `cross_entropy`.

    >>> nn.losses.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [1, 0], reduction="none")
    array([2., 3.], dtype=float32)
    """
    scores = widened(wrap(as_float(inputs)))
    labels, axis = wrap(as_node(targets, None, scores.device)), as_axis(axis, scores.ndim)
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    if not is_integer(labels.dtype):
        raise InvalidTypeError("", f"needs integer labels, not {labels.dtype}")
    _check_targets(scores, labels, axis, ignore_index)
    labels = labels.astype(int64)
    # The gradient needs only the labels, so the check goes on them.
    labels = _checked("nll_loss", labels, targets, labels, scores.shape[axis], ignore_index)
    return _reduced_over_kept(-_at_labels(ops.moveaxis(scores, axis, -1), labels), labels, ignore_index, reduction)


def _check_targets(scores: Array, targets: Array, axis: int, ignore_index: int | None) -> None:
    rows = scores.shape[:axis] + scores.shape[axis + 1 :]
    if targets.shape == (scores.shape if is_float(targets.dtype) else rows) and targets.dtype.kind != "b":
        if ignore_index is not None and not is_integer(targets.dtype):
            raise InvalidValueError("", "ignore_index needs integer labels, not probabilities")
        return
    kind = InvalidTypeError if targets.shape in (rows, scores.shape) else InvalidValueError
    wanted = f"integer labels of shape {rows} or float probabilities of shape {scores.shape}"
    raise kind("", f"logits of shape {scores.shape} need {wanted}, not {targets.dtype} of shape {targets.shape}")


@op
def binary_cross_entropy(
    inputs: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    with_logits: bool = True,
    reduction: str = "mean",
) -> Array:
    """The cross entropy of yes-or-no predictions: logits, or probabilities with `with_logits=False`.

    >>> nn.losses.binary_cross_entropy([0.0], [1.0])
    array(0.6931472, dtype=float32)
    """
    x, wanted = paired(inputs, targets)
    if with_logits:
        losses = ops.logaddexp(x, 0) - x * wanted
    else:
        log_yes = ops.maximum(ops.where(x == 0, _LOG_FLOOR, ops.log(x)), _LOG_FLOOR)
        log_no = ops.where(x == 1, _LOG_FLOOR, ops.log1p(-x))
        losses = (wanted - 1) * log_no - wanted * log_yes
    return reduced(weighted(losses, weights), reduction)


@op
def kl_div_loss(inputs: ArrayLike, targets: ArrayLike, axis: int = -1, reduction: str = "mean") -> Array:
    """The Kullback-Leibler divergence of `targets` from `inputs`. Both are log-probabilities along `axis`.

    >>> nn.losses.kl_div_loss(nv.log([0.5, 0.5]), nv.log([1.0, 0.0]))
    array(0.6931472, dtype=float32)
    """
    predicted, wanted = paired(inputs, targets)
    never = wanted == -math.inf
    terms = ops.exp(wanted) * (ops.where(never, 0, wanted) - ops.where(never, 0, predicted))
    return reduced(ops.sum(terms, axis), reduction)
