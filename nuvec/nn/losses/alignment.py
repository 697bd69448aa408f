"""Connectionist temporal classification: the forward algorithm as one `scan`, which `grad` runs backwards."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import int64, is_integer
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.promotion import real_only
from nuvec._frontend.transforms.loops import scan
from nuvec.nn.checks import checked_lengths, widened
from nuvec.nn.losses.terms import reduced

# The log-probabilities of being in the blank before each label or after all, and in each label.
_Paths = tuple[Array, Array]


def _either(a: Array, b: Array) -> Array:
    """`logaddexp`, with no slope where both are impossible."""
    top = wrap(stop_gradient(ops.maximum(a, b)._read()))
    return ops.where(top == -math.inf, -math.inf, top + ops.log(ops.exp(a - top) + ops.exp(b - top)))


def _shifted(x: Array, first: float) -> Array:
    return ops.concat([ops.full((*x.shape[:-1], 1), first, x.dtype, device=x.device), x], -1)


def _ends(what: str, given: ArrayLike | None, most: int, scores: Array) -> Array:
    if given is None:
        return ops.full(scores.shape[:-2], most, int64, device=scores.device)
    return checked_lengths("ctc_loss", what, given, scores.shape[:-2], most, scores)


def _checked_labels(labels: Array, counts: Array, classes: int, blank: int) -> Array:
    """With the blank in place of their padding."""
    is_padding = ops.arange(labels.shape[-1], device=labels.device) >= counts[..., None]
    is_valid = is_padding | ((labels >= 0) & (labels < classes) & (labels != blank))
    problem = "label {} is the blank or no class; to skip padding, pass target_lengths"
    failure = Failure(InvalidIndexError, "ctc_loss", problem, user_line())
    used = ops.where(is_padding | ~is_valid, blank, labels)
    return wrap(ew.check(used._read(), is_valid._read(), labels._read(), failure))


@op
def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Minus the log-probability of all alignments of `targets` (..., labels) to `log_probs` (..., time, classes).

    The batch comes first, where PyTorch has time. The lengths, of shape (...), say where padding starts. The mean is
    of each loss over its target's length. A target that does not fit its input costs infinity, or with `zero_infinity`
    nothing.

    >>> nn.losses.ctc_loss(nv.log([[[0.5, 0.5], [0.5, 0.5]]]), [[1]])  # three of the four paths spell it
    array(0.2876821, dtype=float32)
    """
    scores = widened(wrap(real_only(as_float(log_probs))))
    labels, blank = wrap(as_node(targets, None, scores.device)), as_int(blank, "blank")
    if scores.ndim < 2 or labels.shape[:-1] != scores.shape[:-2] or not labels.ndim:
        wanted = (
            "log_probs must be (..., time, classes) and the padded targets (..., labels), both with the batch first"
        )
        raise InvalidValueError("", f"{wanted}, not {scores.shape} and {labels.shape}")
    if not is_integer(labels.dtype):
        raise InvalidTypeError("", f"needs integer labels, not {labels.dtype}")
    (*batch, steps, classes), size = scores.shape, labels.shape[-1]
    if not 0 <= blank < classes:
        raise InvalidValueError("", f"blank must be one of the {classes} classes, not {blank}")
    ends = _ends("input_lengths", input_lengths, steps, scores)
    counts = _ends("target_lengths", target_lengths, size, scores)
    labels = _checked_labels(labels.astype(int64), counts, classes, blank)
    is_repeat = labels == _shifted(labels, blank)[..., :-1]

    def advance(paths: _Paths, step: tuple[Array, Array, Array]) -> tuple[_Paths, None]:
        (in_blank, in_label), (of_blank, of_label, is_inside) = paths, step
        ready = _either(in_blank, _shifted(in_label, -math.inf))
        entering = ops.where(is_repeat, in_blank[..., :-1], ready[..., :-1])  # a repeat needs a blank before it
        new_blank, new_label = ready + of_blank, _either(in_label, entering) + of_label
        return (ops.where(is_inside, new_blank, in_blank), ops.where(is_inside, new_label, in_label)), None

    by_time = ops.moveaxis(scores, -2, 0)
    is_inside = ops.arange(steps, device=scores.device).reshape(steps, *[1] * (len(batch) + 1)) < ends[..., None]
    rows = by_time[..., blank : blank + 1], ops.take_along_axis(by_time, labels[None], -1), is_inside
    impossible = ops.full(labels.shape, -math.inf, scores.dtype, device=scores.device)
    (in_blank, in_label), _ = scan(advance, (_shifted(impossible, 0), impossible), rows)
    finished = _either(in_blank, _shifted(in_label, -math.inf))
    losses = -ops.take_along_axis(finished, counts[..., None], -1)[..., 0]
    losses = ops.where(losses == math.inf, 0, losses) if zero_infinity else losses
    return reduced(losses / ops.maximum(counts, 1) if reduction == "mean" else losses, reduction)
