"""The primitives that build complex numbers and take them apart. Each is linear over the reals."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, complex_dtype, is_complex, real_dtype
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import elementwise_schema
from nuvec._core.primitives.sources import or_zeros, zeros
from nuvec._core.primitives.views import with_batch
from nuvec._core.primitives.zeros import Partial, marked_like, unmarked


def real(z: Node) -> Node:
    return apply(REAL, (z,), (), z.type.with_dtype(real_dtype(z.dtype))) if is_complex(z.dtype) else z


def imag(z: Node) -> Node:
    return apply(IMAG, (z,), (), z.type.with_dtype(real_dtype(z.dtype))) if is_complex(z.dtype) else zeros(z.type)


def conj(z: Node) -> Node:
    return apply(CONJ, (z,), (), z.type) if is_complex(z.type.dtype) else z


def make_complex(re: Node, im: Node | None = None) -> Node:
    """The parts are both float32 or both float64."""
    return apply(COMPLEX, (re, or_zeros(im, re.type)), (), re.type.with_dtype(complex_dtype(re.dtype)))


def as_pairs(z: Node) -> Node:
    """The parts along a new last axis, which is how memory holds them. Only for use in expansions."""
    return z.inputs[0] if z.prim is FROM_PAIRS else apply(AS_PAIRS, (z,), (), real(z).type.with_shape((*z.shape, 2)))


def from_pairs(x: Node) -> Node:
    return apply(FROM_PAIRS, (x,), (), Type(x.shape[:-1], complex_dtype(x.dtype), x.device))


def _linear(name: str, build: Callable[..., Node], numpy: Any, transposed: Callable[[Node], Nodes]) -> Primitive:
    def jvp(op: Applied, tangents: MarkedPartials) -> Partial:
        from nuvec._core.primitives.elementwise import added  # here, since it imports this module

        result = build(*(unmarked(tangent or x.type) for tangent, x in zip(tangents, op.inputs, strict=True)))
        given = [tangent for tangent in tangents if tangent is not None]
        return marked_like(reduce(added, given), result) if op.needs[0] else result

    def vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
        pairs = zip(transposed(unmarked(cotangent)), op.needs, strict=True)
        return [marked_like(cotangent, result) if need else result for result, need in pairs]

    def batch(op: Batched) -> Node:
        return build(*with_batch(op))

    schema = elementwise_schema(build.__name__, *((2, "F") if build is make_complex else (1, "c")), build)
    return Primitive(name, numpy=numpy, jvp=jvp, vjp=vjp, takes_marks=True, batch=batch, schema=schema)


def _complex_numpy(result: Type, re: NumpyArray, im: NumpyArray) -> NumpyArray:
    z = np.empty(result.shape, result.dtype)
    z.real, z.imag = re, im
    return z


REAL = _linear("real", real, lambda result, z: z.real, lambda x: [make_complex(x)])
IMAG = _linear("imag", imag, lambda result, z: z.imag, lambda x: [make_complex(zeros(x.type), x)])
CONJ = _linear("conj", conj, np.conjugate, lambda z: [conj(z)])
COMPLEX = _linear("complex", make_complex, _complex_numpy, lambda z: [real(z), imag(z)])
AS_PAIRS, FROM_PAIRS = Primitive("as_pairs"), Primitive("from_pairs")
