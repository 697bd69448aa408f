"""Layers whose weight is quantised, in MLX's layout, and `quantize`, which puts them into a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from nuvec._core.base.checks import require_callable
from nuvec._core.base.errors import Error, InvalidTypeError, InvalidValueError, TreeError
from nuvec._core.graph.node import NO_VALUE
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.ops.quantization import checked_format
from nuvec._frontend.transforms.compiling.compiled import compile, without_retrace_warning
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import layer_input, require_features, require_unstacked
from nuvec.nn.linear import Embedding, Linear, row_indices
from nuvec.nn.members import members
from nuvec.nn.module import Module

# Compiled, it stores no temporary, and leaves nothing pending that would hold the float weight.
_quantize = without_retrace_warning(compile(ops.quantize))


@define
class QuantizedLayer(Module):
    """Holds the three arrays of `nv.quantize` as frozen `Param`s, so that they can be tied."""

    weight: Param
    scales: Param
    biases: Param
    group_size: int = field(skip=True)
    bits: int = field(skip=True)

    @classmethod
    def _from(cls, layer: Any, kind: type[Linear | Embedding], group_size: int, bits: int) -> Self:
        if not isinstance(layer, kind):
            raise InvalidTypeError(cls.__name__, f"needs an nn.{kind.__name__}, not a {type(layer).__name__}")
        if type(layer).__call__ is not kind.__call__:
            problem = f"it would not compute what {type(layer).__name__}.__call__ does"
            raise InvalidTypeError(cls.__name__, f"{problem}; give that class its own to_quantized")
        new = cls.__new__(cls)
        new._take(layer, group_size, bits)
        return new

    def _take(self, layer: Any, group_size: int, bits: int) -> None:
        with errors_of(type(self).__name__):
            group_size, bits = checked_format(group_size, bits)
        has_value = layer.weight._peek().prim is not NO_VALUE  # a model from `eval_shape` can then take a checkpoint
        parts = (_quantize if has_value else partial(eval_shape, ops.quantize))(layer.weight, group_size, bits)
        self.weight, self.scales, self.biases = (Param(part, frozen=True) for part in parts)
        self.training, self.group_size, self.bits = layer.training, group_size, bits

    def _product(self, x: ArrayLike) -> Array:
        rows = layer_input(x, self.scales)
        require_unstacked(self.weight, 2)
        require_features(rows, self.scales.shape[1] * self.group_size)
        return ops.quantized_matmul(rows, self.weight, self.scales, self.biases, True, self.group_size, self.bits)


@define
class QuantizedLinear(QuantizedLayer):
    """A `Linear` whose weight has `bits` bits, and a scale and a bias for each `group_size` inputs. It starts frozen.

    >>> layer = nn.QuantizedLinear(128, 4)
    >>> layer(nv.ones((8, 128))).shape, layer.weight.shape, layer.scales.shape
    ((8, 4), (4, 16), (4, 2))
    """

    bias: Param | None

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int = 64,
        bits: int = 4,
        *,
        dtype: Any = None,
    ) -> None:
        self._take(Linear(input_dims, output_dims, bias, dtype=dtype).freeze(), group_size, bits)

    def _take(self, layer: Any, group_size: int, bits: int) -> None:
        super()._take(layer, group_size, bits)
        self.bias = layer.bias

    @classmethod
    def from_linear(cls, linear_layer: Linear, group_size: int = 64, bits: int = 4) -> Self:
        """That layer with its weight quantised. The two share their `bias`.

        >>> nn.QuantizedLinear.from_linear(nn.Linear(64, 4), bits=8).weight.shape
        (4, 16)
        """
        return cls._from(linear_layer, Linear, group_size, bits)

    def to_linear(self) -> Linear:
        """A `Linear` with the dequantised weight, in the dtype of the scales. The two share their `bias`.

        >>> nn.QuantizedLinear(64, 4).to_linear().weight.shape
        (4, 64)
        """
        linear = Linear.__new__(Linear)
        linear.weight = Param(ops.dequantize(self.weight, self.scales, self.biases, self.group_size, self.bits))
        linear.training, linear.bias = self.training, self.bias
        return linear

    @named_op("QuantizedLinear")
    def __call__(self, x: ArrayLike) -> Array:
        return self._product(x) if self.bias is None else self._product(x) + self.bias


@define
class QuantizedEmbedding(QuantizedLayer):
    """An `Embedding` whose table is quantised, and frozen. Only the rows that are looked up are dequantised.

    >>> nn.QuantizedEmbedding(100, 64)([[5, 7, 5]]).shape
    (1, 3, 64)
    """

    def __init__(
        self, num_embeddings: int, dims: int, group_size: int = 64, bits: int = 4, *, dtype: Any = None
    ) -> None:
        self._take(Embedding(num_embeddings, dims, dtype=dtype), group_size, bits)

    @classmethod
    def from_embedding(cls, embedding_layer: Embedding, group_size: int = 64, bits: int = 4) -> Self:
        """That layer with its table quantised.

        >>> nn.QuantizedEmbedding.from_embedding(nn.Embedding(100, 64)).weight.shape
        (100, 8)
        """
        return cls._from(embedding_layer, Embedding, group_size, bits)

    @named_op("QuantizedEmbedding")
    def __call__(self, x: ArrayLike) -> Array:
        require_unstacked(self.weight, 2)
        rows = row_indices(x)
        return ops.dequantize(self.weight[rows], self.scales[rows], self.biases[rows], self.group_size, self.bits)

    @named_op("QuantizedEmbedding")
    def as_linear(self, x: ArrayLike) -> Array:
        """The table as an output layer.

        >>> nn.QuantizedEmbedding(100, 64).as_linear(nv.ones(64)).shape
        (100,)
        """
        return self._product(x)


def quantize(
    model: Module,
    group_size: int = 64,
    bits: int = 4,
    class_predicate: Callable[[str, Any], bool | Mapping[str, Any]] | None = None,
) -> None:
    """Replace, in place, each layer that has `to_quantized`, as `Linear` and `Embedding` do. Ties stay ties.

    `class_predicate(path, layer)` chooses among the layers that hold no others. It gives a bool, or a dict with the
    layer's own `group_size` or `bits`. If any layer cannot be quantised, nothing changes.

    >>> model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 10))
    >>> nn.quantize(model, bits=8)
    >>> [type(layer).__name__ for layer in model.layers]
    ['QuantizedEmbedding', 'QuantizedLinear']
    """
    with errors_of("nn.quantize"):
        if not isinstance(model, Module):
            raise InvalidTypeError("", f"needs an nn.Module, not a {type(model).__name__}; nv.quantize takes an array")
        if isinstance(model, Linear | Embedding):
            raise InvalidTypeError("", "replaces the layers inside a model; for one layer, call its to_quantized()")
        if class_predicate is not None:
            require_callable(class_predicate, what="class_predicate")
    old, new = Module.leaf_modules(model), dict[str, Module]()
    for path, layer in old.items():
        if choice := class_predicate(path, layer) if class_predicate else hasattr(layer, "to_quantized"):
            own = choice if isinstance(choice, Mapping) else {}
            new[path] = _quantized(path, layer, {"group_size": group_size, "bits": bits, **own})
    _tie(model, [(path, old[path], layer) for path, layer in new.items()])
    if new:
        Module.update_modules(model, new)


def _quantized(path: str, layer: Any, options: dict[str, Any]) -> Any:
    fix = "leave it out with class_predicate"
    if not hasattr(layer, "to_quantized"):
        raise InvalidTypeError("nn.quantize", f"'{path}', a {type(layer).__name__}, has no to_quantized; {fix}")
    try:
        checked_format(None, None, options.pop("mode", "affine"))  # MLX's configs name it
        return layer.to_quantized(**options)
    except Error as error:
        raise InvalidValueError("nn.quantize", f"'{path}' cannot be quantised ({error.detail}); or {fix}") from None


def _tie(model: Module, changes: list[tuple[str, Any, Any]]) -> None:
    """Gives the new layers one set of arrays where the old ones had one weight."""
    firsts: dict[int, tuple[str, QuantizedLayer]] = {}  # by the id of the float weight
    formats = {}  # by the id of the old layer
    for path, old, new in changes:
        if isinstance(new, QuantizedLayer) and hasattr(old, "weight"):
            _, first = firsts.setdefault(id(old.weight), (path, new))
            new.weight, new.scales, new.biases = first.weight, first.scales, first.biases
            formats[id(old)] = new.group_size, new.bits
    for path, module in Module.named_modules(model):
        for name, value in members(module, path, deep=False):
            if isinstance(value, Param) and id(value) in firsts:
                first_path, first = firsts[id(value)]
                if formats.get(id(module)) != (first.group_size, first.bits):
                    problem = f"'{name}' is tied to the weight of '{first_path}', and would no longer be"
                    raise TreeError("nn.quantize", f"{problem}; let class_predicate treat them alike")
