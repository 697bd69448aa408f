"""The checks that `nv.debug.nans()` adds to a compiled program."""

from __future__ import annotations

from nuvec._core.base.dtypes import is_inexact
from nuvec._core.graph.primitive import Partials, Primitive
from nuvec._core.graph.tape import Equation, keep_effect
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import SCATTER
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE


def can_make_nan(prim: Primitive) -> bool:
    """Whether the op computes, rather than moves or picks, its results."""
    computes = bool(prim.scalar or prim.expand or prim.host or prim.kernels) and prim not in (ew.SELECT, ew.BITCAST)
    return computes or prim in (REDUCE, MATMUL, SCATTER) or prim.name == "kernel"


def watch_for_nans(equation: Equation, results: Partials) -> None:
    """Add a check, in program order, after an op that was made inside `nv.debug.nans()`."""
    if equation.origin is None or not can_make_nan(equation.prim):
        return
    for result in results:
        if result is not None and is_inexact(result.dtype):
            re, im = ew.real(result), ew.imag(result)  # it is too late for an op that must be expanded
            valid = ew.bitwise_and(ew.equal(re, re), ew.equal(im, im)) if re is not result else ew.equal(re, re)
            keep_effect(ew.check(valid, valid, valid, equation.origin.nan_failure(equation.name)))
