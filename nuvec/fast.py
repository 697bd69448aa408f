"""MLX's `fast` functions. They compute what the layers of `nn` do, with the same bits."""

from __future__ import annotations

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import impure_op, op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.ops.promotion import real_only
from nuvec.nn import attention
from nuvec.nn.checks import finite_number, fraction, layer_input
from nuvec.nn.normalization import layer_normalized, rms_normalized
from nuvec.nn.rope import even_dims, positive_base, rotated


def _rows(x: ArrayLike) -> Array:
    rows = wrap(real_only(as_float(x)))
    if not rows.ndim:
        raise InvalidValueError("", "the input needs an axis of features, but is a scalar")
    return rows


def _per_feature(given: ArrayLike | None, name: str, rows: Array) -> Array | None:
    vector = None if given is None else layer_input(given, rows)
    if vector is not None and vector.shape != rows.shape[-1:]:
        raise InvalidValueError("", f"{name} needs shape {rows.shape[-1:]}, as the features have, not {vector.shape}")
    return vector


@op
def rms_norm(x: ArrayLike, weight: ArrayLike | None, eps: float) -> Array:
    """Divides by the root mean square over the last axis, then applies `weight`.

    >>> nv.fast.rms_norm([2.0, -2.0], [1.0, 3.0], eps=0.0)
    array([ 1., -3.], dtype=float32)
    """
    rows = _rows(x)
    return rms_normalized(rows, _per_feature(weight, "weight", rows), fraction(eps, "eps"))


@op
def layer_norm(x: ArrayLike, weight: ArrayLike | None, bias: ArrayLike | None, eps: float) -> Array:
    """Normalizes over the last axis, then applies `weight` and `bias`.

    >>> nv.fast.layer_norm([1.0, 3.0], None, [5.0, 5.0], eps=0.0)
    array([4., 6.], dtype=float32)
    """
    rows = _rows(x)
    factors, shifts = _per_feature(weight, "weight", rows), _per_feature(bias, "bias", rows)
    result = layer_normalized(rows, factors, shifts, fraction(eps, "eps"))
    return result.astype(rows.dtype) if weight is None else result  # as in MLX, a bias alone does not widen it


@op
def rope(
    a: ArrayLike,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: ArrayLike,
    freqs: ArrayLike | None = None,
    positions: ArrayLike | None = None,
) -> Array:
    """Rotary positions, as `nn.RoPE` describes them. Give either `base` or `freqs`, which may be traced.

    >>> nv.fast.rope([[1.0, 0.0]], 2, traditional=False, base=None, scale=1.0, offset=2, freqs=[2.0])
    array([[0.5403023 , 0.84147096]], dtype=float32)
    """
    if (base is None) == (freqs is None):
        raise InvalidValueError("", "exactly one of base and freqs must be None")
    base, scale = positive_base(base) if freqs is None else 1.0, finite_number(scale, "scale")
    return rotated(a, even_dims(dims), bool(traditional), base, scale, offset, freqs, positions)


@impure_op
def scaled_dot_product_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    window_size: int = -1,
    mask: ArrayLike | str | None = None,
    sinks: ArrayLike | None = None,
    force_fused: bool = False,
) -> Array:
    """`nn.scaled_dot_product_attention`, with MLX's name for the `window`, where -1 is none.

    `force_fused` changes nothing, since all forms have the same bits and need memory linear in the tokens.

    >>> zeros, values = nv.zeros((3, 1)), nv.array([[2.0], [4.0], [8.0]])
    >>> nv.fast.scaled_dot_product_attention(zeros, zeros, values, scale=1.0, mask="causal", window_size=2).ravel()
    array([2., 3., 6.], dtype=float32)
    """
    window = None if as_int(window_size, "window_size") == -1 else window_size
    return attention.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, window=window, sinks=sinks)


__all__ = ["layer_norm", "rms_norm", "rope", "scaled_dot_product_attention"]
__dir__ = __all__.copy
