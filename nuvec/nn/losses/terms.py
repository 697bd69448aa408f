"""What the losses share: pairing predictions with targets, and weighting and reducing their terms."""

from __future__ import annotations

from nuvec._core.base.dtypes import is_float, promote
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.promotion import rounds_integers, wide_floats
from nuvec.nn.checks import widened


def reduced(losses: Array, reduction: str) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise InvalidValueError("", f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    return losses if reduction == "none" else ops.sum(losses) if reduction == "sum" else ops.mean(losses)


def weighted(losses: Array, weights: ArrayLike | None) -> Array:
    if weights is None:
        return losses
    return losses * wrap(broadcast_into(as_node(weights, losses.dtype, losses.device), losses.shape))


def paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Shapes must be equal: broadcasting (n, 1) against (n,) would give a wrong loss without a sign."""
    predicted = widened(wrap(as_float(predictions)))
    is_typed = hasattr(targets, "dtype")
    wanted = wrap(as_node(targets, None if is_typed else predicted.dtype, predicted.device))
    if predicted.shape != wanted.shape:
        shapes = f"the predictions have shape {predicted.shape}, but the targets have {wanted.shape}"
        raise InvalidValueError("", f"{shapes}; reshape one to match")
    return predicted, widened(wanted) if is_float(wanted.dtype) else wanted.astype(predicted.dtype)


def difference(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """That of `paired` operands. Integers are subtracted before they are rounded."""
    predicted, wanted = paired(predictions, targets)
    if not rounds_integers((predictions, targets), predicted.dtype):
        return predicted - wanted
    first, second = (wrap(node) for node in wide_floats((predictions, targets))[0])
    return (first - second).astype(promote(predicted.dtype, wanted.dtype))
