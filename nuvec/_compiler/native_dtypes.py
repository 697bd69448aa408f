"""Rewrites a tape so that it has only native dtypes. No back end knows 16-bit floats or complex numbers.

A 16-bit float becomes its bit pattern, and is float32 while an op computes with it. A complex array becomes two real
ones. Where others see it (inputs, outputs, calls to the host), it is one real array with a last axis of two parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any, TypeAlias

import attrs
import numpy as np

from nuvec._compiler.simplify import simplify
from nuvec._core.base.dtypes import DType, NumpyArray, accumulator, is_complex, is_half, is_native, real_dtype, uint16
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.layout import Layout
from nuvec._core.control.foreign import CALLBACK
from nuvec._core.control.loop import Loop, build_loop, loop_of, sub_tapes, trip_count
from nuvec._core.control.user_kernel import USER_KERNEL
from nuvec._core.graph.node import Node, Type, apply, connect, outputs
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Equation, Tape, keep_effect, trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.complex_parts import AS_PAIRS, COMPLEX, CONJ, FROM_PAIRS, IMAG, REAL
from nuvec._core.primitives.indexing import SCATTER, gather, scatter
from nuvec._core.primitives.matmul import MATMUL, matmul
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import RESHAPE, TRANSPOSE, concat, expand, reshape, slice_axis, transpose, window
from nuvec._core.scalar import arithmetic, halves
from nuvec._core.scalar.code import Scalar
from nuvec._core.walks.activity import on_behalf_of

Parts: TypeAlias = tuple[Node, ...]  # one node, or the real and the imaginary one


def with_native_dtypes(tape: Tape) -> Tape:
    """Takes and gives a simplified tape. The inputs and outputs keep their bytes, and get their `stored_type`."""
    if _is_native(tape):
        return tape

    def replay(inputs: list[Node]) -> Nodes:
        rewriter = _Rewriter()
        return list(map(rewriter.joined, rewriter.replay(tape, map(rewriter.split, inputs, tape.input_types))))

    return simplify(trace("compile", list(map(stored_type, tape.input_types)), replay).tape)


def stored_type(array_type: Type) -> Type:
    part = _part_types([array_type])[0]
    return part.with_shape((*array_type.shape, 2)) if is_complex(array_type.dtype) else part


def stored_layout(layout: Layout, dtype: DType) -> Layout:
    if not is_complex(dtype):
        return layout
    return Layout((*layout.shape, 2), (*(2 * stride for stride in layout.strides), 1), 2 * layout.offset)


def _is_native(tape: Tape) -> bool:
    inner = (sub for equation in tape.equations if equation.prim.multi for sub in sub_tapes(equation.params))
    return all(is_native(array_type.dtype) for array_type in tape.types) and all(map(_is_native, inner))


def _part_types(types: Iterable[Type]) -> list[Type]:
    return [
        array_type.with_dtype(uint16 if is_half(array_type.dtype) else real_dtype(array_type.dtype))
        for array_type in types
        for _ in range(1 + is_complex(array_type.dtype))
    ]


def _flat(values: Iterable[Parts]) -> list[Node]:
    return [node for parts in values for node in parts]


def _grouped(nodes: Iterable[Node], types: Iterable[Type]) -> list[Parts]:
    source = iter(nodes)
    return [tuple(islice(source, 1 + is_complex(array_type.dtype))) for array_type in types]


def _bound(equation: Equation, inputs: Nodes, types: Iterable[Type], **changes: Any) -> list[Node]:
    """The checks for NaN are in the tape by now, so the origin is dropped."""
    node = equation._replace(types=tuple(types), origin=None, **changes).bind(inputs)
    if equation.effect:
        keep_effect(node)
    return outputs(node)


class _Rewriter:
    def __init__(self) -> None:
        self._whole: dict[Parts, Node] = {}

    def split(self, stored: Node, array_type: Type) -> Parts:
        if not is_complex(array_type.dtype):
            return (stored,)
        parts = tuple(reshape(slice_axis(stored, len(array_type.shape), n, n + 1), array_type.shape) for n in range(2))
        self._whole[parts] = stored
        return parts

    def joined(self, parts: Parts) -> Node:
        if len(parts) == 1:
            return parts[0]
        return self._whole.get(parts) or concat([expand(part, part.ndim) for part in parts], parts[0].ndim)

    def replay(self, tape: Tape, inputs: Iterable[Parts]) -> list[Parts]:
        values = list(inputs)
        for equation in tape.equations:
            operands, types = ([of[variable] for variable in equation.inputs] for of in (values, tape.types))
            with on_behalf_of(equation):
                values += self._results(equation, operands, types)  # type: ignore[arg-type]
        return [values[variable] for variable in tape.outputs]

    def _results(self, equation: Equation, operands: Sequence[Parts], types: Sequence[Type]) -> list[Parts]:
        prim, dtypes = equation.prim, [array_type.dtype for array_type in (*types, *equation.types)]
        if prim.multi and not (prim.host or prim.kernels or prim in (CALLBACK, USER_KERNEL)):
            params = tuple(map(_native_body, equation.params))
            return _grouped(
                _bound(equation, _flat(operands), _part_types(equation.types), params=params), equation.types
            )
        if all(map(is_native, dtypes)):
            return [(node,) for node in _bound(equation, _flat(operands), equation.types)]
        if not prim.kernels and (prim.host or prim.multi):
            stored = _bound(
                _calling_out(equation, types), list(map(self.joined, operands)), map(stored_type, equation.types)
            )
            return list(map(self.split, stored, equation.types))
        if prim is AS_PAIRS:
            return [(self.joined(operands[0]),)]
        if prim is FROM_PAIRS:
            return [self.split(operands[0][0], equation.types[0])]
        if prim is MATMUL and is_complex(dtypes[0]):
            return [self._matmul(operands[0], operands[1], *equation.params)]
        if prim is RESHAPE and operands[0] in self._whole:
            whole = reshape(self._whole[operands[0]], stored_type(equation.types[0]).shape)
            return [self.split(whole, equation.types[0])]
        if any(map(is_complex, dtypes)):
            return [_complex_op(equation, operands)]
        return [(node,) for node in _half_op(equation, _flat(operands), dtypes[: len(types)])]

    def _matmul(self, a: Parts, b: Parts, fast: bool) -> Parts:
        """All four products of parts come from one real product, with twice the rows and twice the columns."""
        rank, shape = a[0].ndim, (*a[0].shape[:-1], b[0].shape[-1])
        (rows, row_step), (columns, column_step) = self._doubled(a, rank - 2), self._doubled(b, rank - 1)
        products, steps = matmul(rows, columns, fast), (*(1,) * (rank - 2), row_step, column_step)

        def product(i: int, j: int) -> Node:
            starts = (i if row_step == 2 else i * shape[-2], j if column_step == 2 else j * shape[-1])
            return window(products, (*(0,) * (rank - 2), *starts), steps, shape)

        return ew.subtract(product(0, 0), product(1, 1)), ew.add(product(0, 1), product(1, 0))

    def _doubled(self, parts: Parts, axis: int) -> tuple[Node, int]:
        """Both parts along one axis, and the step of each: 2 if they alternate, as they do in memory, or else 1."""
        first = parts[0]
        if all(part.prim is TRANSPOSE and part.params == first.params for part in parts):
            (axes,) = first.params
            doubled, step = self._doubled(tuple(part.inputs[0] for part in parts), axes[axis])
            return transpose(doubled, axes), step
        if axis == first.ndim - 1 and parts in self._whole:
            return reshape(self._whole[parts], (*first.shape[:-1], 2 * first.shape[-1])), 2
        return concat(parts, axis), 1


def _native_body(param: Any) -> Any:
    """A loop or a branch that takes and gives the parts of its arrays one by one."""
    if isinstance(param, Loop):
        consts, carries, _ = (len(_part_types(types)) for types in param.parts(param.body.input_types))
        return param._replace(body=_native_body(param.body), consts=consts, carries=carries)
    types = param.input_types
    return trace("compile", _part_types(types), lambda xs: _flat(_Rewriter().replay(param, _grouped(xs, types)))).tape


def _calling_out(equation: Equation, input_types: Sequence[Type]) -> Equation:
    """The op on stored arrays, whose Python or Numba code still sees the true dtypes."""

    def true(values: Sequence[NumpyArray]) -> list[NumpyArray]:
        return [x.reshape(-1).view(t.dtype).reshape(t.shape) for x, t in zip(values, input_types, strict=True)]

    def host(stored_types: Sequence[Type], *values: NumpyArray) -> list[NumpyArray]:
        assert equation.prim.host is not None
        results = equation.prim.host(equation.types, *true(values), *equation.params)
        return [
            np.ascontiguousarray(result, array_type.dtype).reshape(-1).view(stored.dtype).reshape(stored.shape)
            for result, array_type, stored in zip(results, equation.types, stored_types, strict=True)
        ]

    if equation.prim is CALLBACK:
        return equation._replace(params=(lambda *values: equation.params[0](*true(values)),))
    if equation.prim is USER_KERNEL:
        return equation._replace(params=(equation.params[0], *input_types, *equation.types))
    return equation._replace(prim=attrs.evolve(equation.prim, host=host, expand=None), params=())


def _half_op(equation: Equation, inputs: Nodes, dtypes: Sequence[DType]) -> list[Node]:
    prim, params, patterns = equation.prim, equation.params, _part_types(equation.types)
    if prim is ew.BITCAST:
        return [inputs[0] if inputs[0].dtype is patterns[0].dtype else ew.bitcast(inputs[0], patterns[0].dtype)]
    if prim in (ew.CAST, ew.SATURATE):
        return [_converted(inputs[0], dtypes[0], params[0])]
    if prim.scalar is not None and prim not in (ew.SELECT, ew.CHECK):
        return _bound(equation, inputs, patterns, prim=_on_patterns(prim, tuple(dtypes), equation.types[0].dtype))
    if not ((prim.kernels and prim.widens) or prim in (REDUCE, MATMUL) or (prim is SCATTER and params[0] != "set")):
        return _bound(equation, inputs, patterns)
    if prim is SCATTER and inputs[2].type.size == 1:  # widening all of the target would make a loop of these quadratic
        (x, values, *indices), (kind, axes) = inputs, params
        step = _on_patterns(_COMBINE, tuple(dtypes[:2]), dtypes[0])
        return [scatter("set", x, apply(step, (gather(x, indices, axes), values), (kind,), values.type), indices, axes)]
    wide = [_converted(x, dtype, accumulator(dtype)) for x, dtype in zip(inputs, dtypes, strict=True)]
    results = _bound(equation, wide, [t.with_dtype(accumulator(t.dtype)) for t in equation.types])
    return [_converted(x, x.dtype, array_type.dtype) for x, array_type in zip(results, equation.types, strict=True)]


def _converted(x: Node, source: DType, target: DType) -> Node:
    return x if source is target else apply(_CONVERT, (x,), (source, target), stored_type(x.type.with_dtype(target)))


def _convert(x: Scalar, source: DType, target: DType) -> Scalar:
    value = halves.widened(x, source) if is_half(source) else x
    return halves.narrowed(value, target) if is_half(target) else arithmetic.convert(value, target)


_CONVERT = Primitive("astype", scalar=_convert)
_COMBINE = Primitive("scatter", scalar=lambda a, b, kind: arithmetic.combine(kind, a, b))


@cache
def _on_patterns(prim: Primitive, dtypes: Sequence[DType], result: DType) -> Primitive:
    """One op that widens, computes and rounds, so that no float32 array can come to be stored between the three."""

    def scalar(*args: Any) -> Scalar:
        assert prim.scalar is not None
        wide = [halves.widened(x, dtype) if is_half(dtype) else x for x, dtype in zip(args, dtypes, strict=False)]
        value = prim.scalar(*wide, *args[len(wide) :])
        return halves.narrowed(value, result) if is_half(result) else value

    return Primitive(prim.name, scalar=scalar, costly=prim.costly)


def _complex_op(equation: Equation, operands: Sequence[Parts]) -> Parts:
    """Element-wise arithmetic has been expanded by now. What is not named here treats both parts alike."""
    prim, params, part = equation.prim, equation.params, _part_types(equation.types)[0]
    if prim in _ON_PARTS:
        return _ON_PARTS[prim](*_flat(operands))
    if prim is CONSTANT:
        imag_bits, real_bits = divmod(params[0], 1 << 8 * part.dtype.itemsize)
        return tuple(connect(CONSTANT, (), (bits,), part) for bits in (real_bits, imag_bits))
    if prim is ew.CAST:
        return tuple(ew.cast(x, part.dtype) for x in operands[0])
    if prim is SCATTER and params[0] == "prod":
        return _scattered_product(operands[0], operands[1], _flat(operands[2:]), params[1])
    if prim.kernels or (prim is SCATTER and params[0] in ("max", "min")):
        raise InvalidTypeError(equation.name, "needs real numbers; take nv.real, nv.imag or nv.abs first")
    return tuple(_bound(equation, [parts[side] for parts in operands], [part])[0] for side in (0, -1))


_ON_PARTS: dict[Primitive, Callable[..., Parts]] = {
    REAL: lambda re, im: (re,),
    IMAG: lambda re, im: (im,),
    CONJ: lambda re, im: (re, ew.negative(im)),
    COMPLEX: lambda re, im: (re, im),
}


def _scattered_product(x: Parts, values: Parts, indices: Nodes, axes: Sequence[int]) -> Parts:
    """A loop over the indices, because a scatter combines one real number at a time."""
    count, rank = indices[0].type.size, indices[0].ndim

    def step(consts: Nodes, targets: Nodes, row: Nodes) -> Nodes:
        factor, place = row[:2], row[2:]
        product = ew.complex_product(ew.multiply, *(gather(target, place, axes) for target in targets), *factor)
        return [scatter("set", target, new, place, axes) for target, new in zip(targets, product, strict=True)]

    rows = [reshape(node, (count, *node.shape[rank:])) for node in (*values, *indices)]
    return tuple(outputs(build_loop(loop_of(count), trip_count(count, x[0].device), [], x, rows, step)))
