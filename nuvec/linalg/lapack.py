"""What is left to SciPy's LAPACK: large QR, eigenvalues and singular values, and complex matrices.

These functions build the calls for one matrix, which compiled code then makes without Python. LAPACK stores matrices by
columns, so what goes in and comes out is transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import DType, complex128, float64, int32, is_complex, real_dtype
from nuvec._core.base.errors import Error, InvalidValueError, TooLargeError
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._core.graph.primitive import Primitive
from nuvec._core.primitives.complex_parts import make_complex
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of

_CALLER = "nuvec._backends.cpu.kernels.lapack"
_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_LARGEST_INTEGER = (1 << 31) - 1

# params: (the routine's name, its arguments). See `_CALLER`.
LAPACK = Primitive("lapack", multi=True, kernels="lapack", has_dense_inputs=True, overwrites=True)


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or an iteration did not converge.

    It is raised when the result is evaluated.

    >>> try:
    ...     nv.linalg.inv(nv.zeros((2, 2))).eval()
    ... except nv.linalg.LinAlgError as error:
    ...     print(error.op_name)
    inv
    """


def set_num_threads(n: int) -> None:
    """Let LAPACK use `n` threads from now on, instead of one. The last bits of its results may then change.

    The limit is put on SciPy's BLAS only while a call runs, but in that time it holds for all Python threads.

    >>> nv.linalg.set_num_threads(1)
    """
    with errors_of("linalg.set_num_threads"):
        if as_int(n, "the number of threads") < 1:
            raise InvalidValueError("", f"the number of threads must be at least 1, not {n}")
    imported(_CALLER).set_threads(int(n))


class Outcome(NamedTuple):
    """For one matrix. A failure raises, unless the op is not to throw. Then, or if spoiled, the results are NaN."""

    results: Sequence[Array]
    is_failed: Array | None = None
    is_spoiled: Array | None = None


class _Workspace(NamedTuple):
    """Stands for two arguments: an array, and its length, which the routine is asked for."""

    dtype: DType


def _out(dtype: DType, *shape: int) -> Type:
    return Type(shape, dtype, CPU)


def _call(routine: str, a: Array, *arguments: str | int | Array | Type | _Workspace) -> tuple[list[Array], Array]:
    """Gives what became of `a` and the outputs, which are passed as their types, and then whether it failed."""
    name, types, words = _PREFIXES[a.dtype.name] + routine, [a._type], []
    inputs = [a, *(x for x in arguments if isinstance(x, Array) and x is not a)]
    for x in _with_workspace(name, [*arguments, _out(int32)]):
        if isinstance(x, Type):
            words.append(~(len(inputs) + len(types) - 1))
            types.append(x)
        else:
            words.append(~[y is x for y in inputs].index(True) if isinstance(x, Array) else x)
    nodes = [(ops.stack([ops.real(x), ops.imag(x)], -1) if is_complex(x.dtype) else x)._read() for x in inputs]
    stored = [_out(real_dtype(t.dtype), *t.shape, 2) if is_complex(t.dtype) else t for t in types]
    found = zip(map(wrap, outputs(apply_multi(LAPACK, nodes, (name, tuple(words)), stored))), types, strict=True)
    *results, info = (_complex(x[..., 0], x[..., 1]) if is_complex(t.dtype) else x for x, t in found)
    return results, info != 0


def _with_workspace(name: str, arguments: Sequence[Any]) -> Iterator[Any]:
    """With letters as integers too. Given a length of -1, a routine only writes the length that it wants."""
    words = [ord(x) if isinstance(x, str) else x for x in arguments]
    passed: list[Any] = []
    _require_countable(*(x for x in words if isinstance(x, int)))
    answers = {place: np.zeros(1, x.dtype) for place, x in enumerate(words) if isinstance(x, _Workspace)}
    for place, x in enumerate(words):
        passed += [answers[place], np.array(-1)] if place in answers else [np.array(x if isinstance(x, int) else 0)]
    if answers:
        imported(_CALLER).call_now(name, passed)
    for place, x in enumerate(words):
        if isinstance(x, _Workspace):
            length = max(1, ceil(answers[place].real.item() * (1 + 2**-20)))  # it may have been rounded to float32
            yield _out(x.dtype, length)
            yield min(length, _LARGEST_INTEGER)
        else:
            yield x


def _require_countable(*counts: int) -> None:
    if max(counts) > _LARGEST_INTEGER:
        raise TooLargeError("linalg", "the matrix is too large for LAPACK, which counts with 32 bits")


def _complex(real: Array, imag: Array) -> Array:
    return wrap(make_complex(real._read(), imag._read()))


def _on_finite(*, is_lower: bool = False) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """The method gets the transpose in double precision, but never NaN or infinities, on which it might not end."""

    def decorate(method: Callable[..., Outcome]) -> Callable[..., Outcome]:
        @wraps(method)
        def guarded(a: Array, *options: Any) -> Outcome:
            read = ops.tril(a) if is_lower else a
            is_finite, dtype = ops.all(ops.isfinite(read)), complex128 if is_complex(a.dtype) else float64
            results, is_failed, _ = method(ops.where(is_finite, read, 0).astype(dtype).mT, *options)
            return Outcome(results, is_failed & is_finite, ~is_finite)

        return guarded

    return decorate


@_on_finite(is_lower=True)
def cholesky(a: Array) -> Outcome:
    (lower,), is_failed = _call("potrf", a, "L", len(a), a, len(a))
    return Outcome([lower.mT], is_failed)


def lu(a: Array) -> Outcome:
    (m, n), a = a.shape, a.mT
    (packed, pivots), _ = _call("getrf", a, m, n, a, m, _out(int32, min(m, n)))
    return Outcome([packed.mT, pivots - 1])


def solve(a: Array, b: Array, part: str) -> Outcome:
    (n, count), b = b.shape, b.mT
    triangle, diagonal = "U" if "upper" in part else "L", "U" if "unit" in part else "N"
    (x,), is_failed = _call("trtrs", b, triangle, "N", diagonal, n, count, a.mT, n, b, n)
    return Outcome([x.mT], is_failed)


def qr(a: Array, mode: str) -> Outcome:
    (m, n), a, work = a.shape, a.mT, _Workspace(a.dtype)
    rank, inner = min(m, n), m if mode == "complete" else min(m, n)
    (packed, scales, _), _ = _call("geqrf", a, m, n, a, m, _out(a.dtype, rank), work)
    q = ops.pad(packed[:rank], ((0, inner - rank), (0, 0)))
    (q, _), _ = _call("ungqr" if is_complex(a.dtype) else "orgqr", q, m, inner, rank, q, m, scales, work)
    return Outcome([q.mT, ops.triu(packed.mT[:inner])])


@_on_finite(is_lower=True)
def eigh(a: Array, has_vectors: bool) -> Outcome:
    n, routine = len(a), "heevd" if is_complex(a.dtype) else "syevd"
    _require_countable(3 * n * n * has_vectors)
    work = map(_Workspace, dict.fromkeys([a.dtype, float64, int32]))
    (vectors, values, *_), is_failed = _call(routine, a, "NV"[has_vectors], "L", n, a, n, _out(float64, n), *work)
    return Outcome([values, vectors.mT][: 1 + has_vectors], is_failed)


@_on_finite()
def svd(a: Array, is_full: bool | None = None) -> Outcome:
    """Only the values, if `is_full` is None."""
    (n, m), rank, has_vectors = a.shape, min(a.shape), is_full is not None
    job, left, right = ("A", m, n) if is_full else ("S", rank, rank) if has_vectors else ("N", 0, 0)
    real_work = rank * (max(5 * rank + 5, 2 * (m + n) + 1) if has_vectors else 7)
    _require_countable(7 * rank * rank * has_vectors, real_work * is_complex(a.dtype))
    results = _out(float64, rank), _out(a.dtype, left, m), m, _out(a.dtype, n, right), max(right, 1)
    work: list[Any] = [_Workspace(a.dtype), *[_out(float64, real_work)] * is_complex(a.dtype), _out(int32, 8 * rank)]
    (_, s, u, vh, *_), is_failed = _call("gesdd", a, job, m, n, a, m, *results, *work)
    return Outcome([u.mT, s, vh.mT] if has_vectors else [s], is_failed)


@_on_finite()
def eig(a: Array, has_vectors: bool) -> Outcome:
    n, work = len(a), _Workspace(a.dtype)
    start, values = ("N", "NV"[has_vectors], n, a, n), _out(a.dtype, n)
    rest = _out(a.dtype, 0), 1, _out(a.dtype, n * has_vectors, n), n, work
    if is_complex(a.dtype):
        (_, w, _, rows, *_), is_failed = _call("geev", a, *start, values, *rest, _out(float64, 2 * n))
        return Outcome([w, rows.mT][: 1 + has_vectors], is_failed)
    (_, real, imag, _, rows, _), is_failed = _call("geev", a, *start, values, values, *rest)
    if not has_vectors:
        return Outcome([_complex(real, imag)], is_failed)
    # A conjugate pair shares two rows: the real part, and the imaginary part of the first.
    is_first, is_second = imag[:, None] > 0, imag[:, None] < 0
    of_real = ops.where(is_second, ops.roll(rows, 1, 0), rows)
    of_imag = ops.where(is_first, ops.roll(rows, -1, 0), ops.where(is_second, -rows, 0))
    return Outcome([_complex(real, imag), _complex(of_real, of_imag).mT], is_failed)
