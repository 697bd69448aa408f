"""Makes the records of element-wise primitives, and the functions that build their nodes.

Each input of a differentiable op has one chain rule, `(incoming, need, result, *inputs)`. The Jacobian is diagonal, so
the same rule carries tangents forward and cotangents back. On complex numbers a rule is that of a holomorphic function,
and reverse mode conjugates it: a cotangent is the derivative by the real part plus i times that by the imaginary part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import DType, is_complex, is_half
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Batched, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import OpSchema, elementwise_schema
from nuvec._core.primitives.complex_parts import conj, imag, make_complex, real
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import with_batch
from nuvec._core.primitives.zeros import Partial, moved
from nuvec._core.scalar.code import Scalar

ChainRule: TypeAlias = Callable[..., Partial] | None
Builder: TypeAlias = Callable[..., Node]


def primitive(
    name: str, scalar: Callable[..., Scalar] | None, rules: Sequence[ChainRule] = (), **fields: Any
) -> Primitive:
    def chained(rule: Callable[..., Partial], incoming: Partial, need: int, op: Applied) -> Partial:
        # A partial derivative of several steps could overflow a 16-bit float although the result fits.
        if (prim.costly or name == "divide") and is_half(op.out.dtype):
            return rule(moved(ew.widen, incoming), need, *map(ew.widen, [op.out, *op.inputs]))
        return rule(incoming, need, op.out, *op.inputs)

    def jvp(op: Applied, tangents: MarkedPartials) -> Partial | None:
        pairs = zip(rules, tangents, strict=True)
        terms = [chained(rule, tangent, op.needs[0], op) for rule, tangent in pairs if rule and tangent is not None]
        return ew.converted(reduce(ew.added, terms), op.out.dtype) if terms else None

    def vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
        def pulled(rule: Callable[..., Partial], need: int) -> Partial:
            if rule is unchanged:
                return cotangent
            if is_complex(op.out.dtype):
                return moved(conj, chained(rule, moved(conj, cotangent), need, op))
            return chained(rule, cotangent, need, op)

        return [
            ew.converted(pulled(rule, need), x.dtype) if rule and is_wanted else None
            for rule, x, is_wanted, need in zip(rules, op.inputs, wanted, op.needs, strict=True)
        ]

    def batch(op: Batched) -> Node:
        return apply(prim, tuple(with_batch(op)), op.params, op.types[0].stacked(op.size))

    derivatives: dict[str, Any] = {"jvp": jvp, "vjp": vjp, "takes_marks": True} if rules else {}
    prim = Primitive(name, scalar=scalar, batch=batch, **derivatives, **fields)
    return prim


def op(
    name: str,
    scalar: Callable[..., Scalar] | None,
    *rules: ChainRule,
    numpy: Any = None,
    costly: bool = False,
    hazard: int = MULTIPLIES,
    dtype: DType | None = None,
    on_parts: Callable[..., Node | Nodes] | None = None,
    kinds: str = "f",
    inputs: int = 0,
    saved_as: str | OpSchema | None = "",
) -> Builder:
    """The builder of an op's nodes. It is for the real dtypes of `kinds`, and complex ones if it has `on_parts`.

    `on_parts` maps the real and imaginary part of each operand to those of the result, or to a real result. An op
    has as many `inputs` as rules, or one. Graph files hold it under its name, unless `saved_as` is another or None.
    """

    def from_parts(inputs: Nodes) -> Nodes:
        assert on_parts is not None
        result = on_parts(*(part(z) for z in inputs for part in (real, imag)))
        return [result if isinstance(result, Node) else make_complex(*result)]

    def build(*operands: Any) -> Node:
        model = operands[0].type if isinstance(operands[0], Node) else operands[1].type
        prim = on_complex if model.dtype.kind == "c" else on_reals
        if prim is None:
            raise needs_real(model.dtype)
        for operand in operands:
            if not isinstance(operand, Node):
                operands = tuple([x if isinstance(x, Node) else full(model, x) for x in operands])
                break
        return apply(prim, operands, (), model if dtype is None else model.with_dtype(dtype))

    schema = saved_as
    if isinstance(schema, str):
        schema = elementwise_schema(schema or name, inputs or len(rules) or 1, kinds + "c" * bool(on_parts), build)
    shared: dict[str, Any] = {"costly": costly, "hazard": hazard, "schema": schema}
    exact = numpy if numpy in (np.add, np.subtract, np.negative, np.equal, np.not_equal) else None
    on_reals = primitive(name, scalar, rules, numpy=numpy, **shared)
    on_complex = primitive(name, None, rules, numpy=exact, expand=from_parts, **shared) if on_parts else None
    return build


def parts_by(name: str, recipe: Callable[..., tuple[Scalar, Scalar]]) -> Callable[..., Nodes]:
    """An `on_parts` from a recipe that gives both parts. In one kernel, the two share their common steps."""
    real_part = op(name, lambda *parts: recipe(*parts)[0], costly=True, saved_as=None)
    imag_part = op(name, lambda *parts: recipe(*parts)[1], costly=True, saved_as=None)
    return lambda *parts: (real_part(*parts), imag_part(*parts))


def analytic(
    real_recipes: ModuleType,
    complex_recipes: ModuleType,
    name: str,
    slope: Callable[..., Node],
    hazard: int = MULTIPLIES,
) -> Builder:
    """A function of one real or complex number, whose recipes go by its name. `slope` takes `(result, input)`."""
    on_parts = parts_by(name, getattr(complex_recipes, name))
    return op(name, getattr(real_recipes, name), by(slope), costly=True, hazard=hazard, on_parts=on_parts)


def needs_real(dtype: DType) -> InvalidTypeError:
    return InvalidTypeError("", f"needs real numbers, not {dtype}; take nv.real, nv.imag or nv.abs first")


def by(slope: Callable[..., Node], zero_if: Callable[..., Node] | None = None) -> ChainRule:
    """The chain rule of a partial derivative, and where it is a structural zero. Both take `(result, *inputs)`."""

    def rule(incoming: Partial, need: int, *nodes: Node) -> Partial:
        product = ew.chain(incoming, slope(*nodes), need)
        return product if zero_if is None else ew.dropped(zero_if(*nodes), product, need)

    return rule


def unchanged(incoming: Partial, need: int, *nodes: Node) -> Partial:
    return incoming


from nuvec._core.primitives import elementwise as ew  # noqa: E402  # derivatives are made of the ops that are made here
