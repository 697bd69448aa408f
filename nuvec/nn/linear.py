"""Layers that are one weight array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from nuvec import random
from nuvec._core.base.dtypes import accumulator, int64, is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._core.primitives.views import stop_gradient, transpose
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.selection import index_array
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import float_dtype, layer_input, positive_size, require_features, require_unstacked
from nuvec.nn.init import fan_in_param
from nuvec.nn.module import Module

if TYPE_CHECKING:
    from nuvec.nn.quantized import QuantizedEmbedding, QuantizedLinear

T = TypeVar("T")


@define
class Linear(Module):
    """`x @ weight.T + bias`. The weight is (output_dims, input_dims); both start uniform within 1/sqrt(input_dims).

    >>> nn.Linear(3, 4)(nv.ones((8, 3))).shape
    (8, 4)
    """

    weight: Param
    bias: Param | None

    def __init__(self, input_dims: int, output_dims: int, bias: bool = True, *, dtype: Any = None) -> None:
        with errors_of("Linear"):
            shape = positive_size(output_dims, "output_dims"), positive_size(input_dims, "input_dims")
            dtype = float_dtype(dtype)
        self.weight = fan_in_param(shape, shape[1], dtype)
        self.bias = fan_in_param(shape[:1], shape[1], dtype) if bias else None

    @named_op("Linear")
    def __call__(self, x: ArrayLike) -> Array:
        return affine(x, self.weight, self.bias)

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> QuantizedLinear:
        """`nn.QuantizedLinear.from_linear(self, group_size, bits)`."""
        kind: type[QuantizedLinear] = imported("nuvec.nn.quantized").QuantizedLinear
        return kind.from_linear(self, group_size, bits)


@define
class Bilinear(Module):
    """`x2 @ weight[i] @ x1 + bias[i]` for each output i. The weight is (output_dims, input2_dims, input1_dims).

    >>> nn.Bilinear(2, 3, 4)(nv.ones((8, 2)), nv.ones((8, 3))).shape
    (8, 4)
    """

    weight: Param
    bias: Param | None

    def __init__(
        self, input1_dims: int, input2_dims: int, output_dims: int, bias: bool = True, *, dtype: Any = None
    ) -> None:
        with errors_of("Bilinear"):
            first, second = positive_size(input1_dims, "input1_dims"), positive_size(input2_dims, "input2_dims")
            outputs, dtype = positive_size(output_dims, "output_dims"), float_dtype(dtype)
        self.weight = fan_in_param((outputs, second, first), first, dtype)
        self.bias = fan_in_param((outputs,), first, dtype) if bias else None

    @named_op("Bilinear")
    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Array:
        require_unstacked(self.weight, 3)
        (outputs, second, first), right = self.weight.shape, layer_input(x2, self.weight)
        require_features(right, second)
        left = affine(x1, self.weight.reshape(outputs * second, first))
        result = (left.reshape(*left.shape[:-1], outputs, second) * right[..., None, :]).sum(-1)
        return result if self.bias is None else result + self.bias


@define
class Identity(Module):
    """Returns its input. It ignores its arguments, so that it can stand in for any layer.

    >>> nn.Identity()(nv.ones(2))
    array([1., 1.], dtype=float32)
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __call__(self, x: T) -> T:
        return x


@define
class Embedding(Module):
    """A table of `num_embeddings` vectors, looked up by integer. It starts standard normal.

    The row `padding_idx` starts as zeros, and its lookups give it no gradient.

    >>> nn.Embedding(100, 8)([[5, 7, 5]]).shape
    (1, 3, 8)
    """

    weight: Param
    padding_idx: int | None = field(skip=True, default=None, kw_only=True)

    def __init__(self, num_embeddings: int, dims: int, *, padding_idx: int | None = None, dtype: Any = None) -> None:
        with errors_of("Embedding"):
            shape = positive_size(num_embeddings, "num_embeddings"), positive_size(dims, "dims")
            dtype = float_dtype(dtype)
            if padding_idx is not None and not -shape[0] <= as_int(padding_idx, "padding_idx") < shape[0]:
                raise InvalidValueError("", f"padding_idx {padding_idx} is outside the {shape[0]} rows")
        table = random.normal(shape, accumulator(dtype)).astype(dtype)
        if padding_idx is not None:
            self.padding_idx = int(padding_idx) % shape[0]
            table = table.at[self.padding_idx].set(0)
        self.weight = Param(table)

    @named_op("Embedding")
    def __call__(self, x: ArrayLike) -> Array:
        require_unstacked(self.weight, 2)
        indices = row_indices(x)
        rows = self.weight[indices]
        if self.padding_idx is None:
            return rows
        is_padding = ops.asarray(indices, int64, device=rows.device) % self.weight.shape[0] == self.padding_idx
        return ops.where(is_padding[..., None], wrap(stop_gradient(rows._read())), rows)

    @named_op("Embedding")
    def as_linear(self, x: ArrayLike) -> Array:
        """`x @ weight.T`: the table as an output layer.

        >>> nn.Embedding(100, 8).as_linear(nv.ones(8)).shape
        (100,)
        """
        return affine(x, self.weight)

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> QuantizedEmbedding:
        """`nn.QuantizedEmbedding.from_embedding(self, group_size, bits)`."""
        kind: type[QuantizedEmbedding] = imported("nuvec.nn.quantized").QuantizedEmbedding
        return kind.from_embedding(self, group_size, bits)


def row_indices(x: ArrayLike) -> Array:
    indices: Array = index_array(x)
    if not is_integer(indices.dtype):
        raise InvalidTypeError("", f"needs integer indices, not {indices.dtype}")
    return indices


def affine(x: ArrayLike, weight: Array, bias: Array | None = None) -> Array:
    rows = layer_input(x, weight)
    require_unstacked(weight, 2)
    require_features(rows, weight.shape[1])
    product = rows @ wrap(transpose(as_node(weight), (1, 0)))  # faster than `.T`, which links the view to its base
    return product if bias is None else product + bias
