"""The primitives that build complex numbers and take them apart. Each is linear over the reals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec.base.dtypes import NumpyArray, complex_dtype, is_complex, real_dtype
from nuvec.graph.node import Node, Type, apply
from nuvec.graph.primitive import Applied, Partials, Primitive
from nuvec.primitives.sources import or_zeros, zeros
from nuvec.primitives.views import with_batch


def real(z: Node) -> Node:
    return apply(REAL, (z,), (), z.type.with_dtype(real_dtype(z.dtype))) if is_complex(z.dtype) else z


def imag(z: Node) -> Node:
    return apply(IMAG, (z,), (), z.type.with_dtype(real_dtype(z.dtype))) if is_complex(z.dtype) else zeros(z.type)


def conj(z: Node) -> Node:
    return apply(CONJ, (z,), (), z.type) if is_complex(z.type.dtype) else z


def make_complex(re: Node, im: Node | None = None) -> Node:
    """The parts are both float32 or both float64."""
    return apply(COMPLEX, (re, or_zeros(im, re.type)), (), re.type.with_dtype(complex_dtype(re.dtype)))


def _linear(name: str, build: Callable[..., Node], numpy: Any, transposed: Callable[[Node], Partials]) -> Primitive:
    def jvp(op: Applied, tangents: Partials) -> Node:
        return build(*(or_zeros(tangent, x.type) for tangent, x in zip(tangents, op.inputs, strict=True)))

    return Primitive(
        name,
        numpy=numpy,
        jvp=jvp,
        vjp=lambda op, cotangent, wanted: transposed(cotangent),
        batch=lambda op: build(*with_batch(op)),
    )


def _complex_numpy(result: Type, re: NumpyArray, im: NumpyArray) -> NumpyArray:
    z = np.empty(result.shape, result.dtype)
    z.real, z.imag = re, im
    return z


REAL = _linear("real", real, lambda result, z: z.real, lambda x: [make_complex(x)])
IMAG = _linear("imag", imag, lambda result, z: z.imag, lambda x: [make_complex(zeros(x.type), x)])
CONJ = _linear("conj", conj, np.conjugate, lambda z: [conj(z)])
COMPLEX = _linear("complex", make_complex, _complex_numpy, lambda z: [real(z), imag(z)])
