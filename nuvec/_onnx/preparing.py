"""Inlines a tape, drops its dead code, and expands it into the primitives that have a spelling in ONNX."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from nuvec._compiler.simplify import Rebuilder, simplify
from nuvec._core.base.dtypes import float32, is_complex, real_dtype
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import are_alike, plain
from nuvec._core.graph.node import Node, connect
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.complex_parts import AS_PAIRS, COMPLEX, CONJ, FROM_PAIRS, IMAG, REAL
from nuvec._core.primitives.convolution import CONVOLUTION
from nuvec._core.primitives.cumulative import ACCUMULATE
from nuvec._core.primitives.indexing import SCATTER
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.pooling import MAX_POOL
from nuvec._core.primitives.quantization import QUANTIZED_MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sorting import ARGSORT, BISECT, SORT
from nuvec._core.primitives.sources import CONSTANT, TABLE, constant
from nuvec._core.primitives.views import RESHAPE, TRANSPOSE, reshape, transpose
from nuvec._onnx import definitions, layers, linalg
from nuvec._onnx.equivalence import key_of
from nuvec.fft.transforms import FFT
from nuvec.linalg.solutions import ROW_ORDERS
from nuvec.nn.fused_attention import ATTENTION, ATTENTION_GRADIENT
from nuvec.sparse.products import SPARSE_PRODUCT

_MAX_POOLED_AXES = 3  # of ONNX Runtime's
_DEFINITIONS: dict[Any, Callable[..., Nodes] | None] = {
    CONVOLUTION: layers.convolution,
    ATTENTION: layers.attention,
    ATTENTION_GRADIENT: layers.attention_gradient,
    BISECT: definitions.bisect,
    QUANTIZED_MATMUL: definitions.quantized_matmul,
    SPARSE_PRODUCT: definitions.sparse_product,
    FFT: definitions.fft,
    ROW_ORDERS: linalg.row_orders,
    CONJ: lambda inputs: [ew.make_complex(ew.real(*inputs), ew.negative(ew.imag(*inputs)))],
    **dict.fromkeys((SORT, ARGSORT, FIRST_EXTREME, COMPLEX, FROM_PAIRS)),  # these have rules
}


def prepared(tape: Tape) -> Tape:
    return simplify(tape, _ForOnnx)


class _ForOnnx(Rebuilder):
    def key(self, equation: Equation) -> Hashable:
        return key_of(equation.params), key_of(equation.types)  # a hash would fix a trace's sizes

    def definition(self, equation: Equation, inputs: Nodes) -> Callable[..., Nodes | None] | None:
        prim, params = equation.prim, equation.params
        if prim in _DEFINITIONS:
            return _DEFINITIONS[prim]
        if prim.multi:
            return linalg.ROUTINES.get(prim.name) or (None if prim.host or prim.kernels else prim.expand)
        kind = equation.types[0].dtype.kind
        if prim is MAX_POOL and equation.types[0].dtype is float32 and len(params[0]) <= _MAX_POOLED_AXES:
            return None
        if prim is ACCUMULATE and (params[0] != "sum" or kind == "b"):
            return definitions.running
        if prim is REDUCE and params[0] == "prod" and kind in "iu":
            return definitions.integer_product
        if prim.expand is not None and prim is not ACCUMULATE:
            return prim.expand
        if kind != "c":
            return None
        if prim is SCATTER and params[0] == "prod":
            return definitions.scattered_product
        return definitions.complex_matmul if prim is MATMUL else partial(_on_each_part, equation)

    def rewrite(self, equation: Equation, inputs: Nodes) -> Node | None:
        prim, source = equation.prim, inputs[0].prim if inputs else None
        if prim in (REAL, IMAG) and source is COMPLEX:
            return inputs[0].inputs[prim is IMAG]
        if (prim, source) == (AS_PAIRS, FROM_PAIRS):
            return inputs[0].inputs[0]
        if prim is MAX_POOL:
            return layers.max_pool(inputs[0], *equation.params)
        if prim is TRANSPOSE:
            return _transposed(inputs[0], *equation.params)
        if prim is RESHAPE:
            return _reshaped(inputs[0], equation.types[0].shape)
        return connect(TABLE, (), plain(equation.params), equation.types[0]) if prim is TABLE else None


def _transposed(x: Node, axes: Shape) -> Node:
    return transpose(x.inputs[0], [x.params[0][axis] for axis in axes]) if x.prim is TRANSPOSE else transpose(x, axes)


def _reshaped(x: Node, shape: Shape) -> Node:
    """Reshapes between layers would keep a runtime from seeing that their transposes cancel."""
    x = x.inputs[0] if x.prim is RESHAPE else x
    if x.prim is MATMUL and x.ndim == 2 and x.dtype is float32 and x.inputs[0].prim is RESHAPE:
        image, weights = x.inputs[0].inputs[0], x.inputs[1]
        fits = image.ndim == len(shape) and are_alike((*image.shape, shape[-1]), (*shape[:-1], *weights.shape))
        if fits and layers.follows_convolution(image):
            return layers.pointwise(image, _transposed(weights, (1, 0)))
    return reshape(x, shape)


def _on_each_part(equation: Equation, inputs: Nodes, *params: Any) -> Nodes:
    """A complex op that treats both parts alike."""
    part = equation.types[0].with_dtype(real_dtype(equation.types[0].dtype))
    if equation.prim is CONSTANT:
        halves = divmod(plain(params[0]), 1 << 8 * part.dtype.itemsize)
        return [ew.make_complex(*(constant(part, bits) for bits in halves[::-1]))]
    own = equation._replace(types=(part,), params=(part.dtype,) if equation.prim is ew.CAST else params)
    sides = ([take(x) if is_complex(x.dtype) else x for x in inputs] for take in (ew.real, ew.imag))
    return [ew.make_complex(*map(own.bind, sides))]
