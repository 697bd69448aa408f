"""Trigonometry, special functions, the parts of floats and of complex numbers. Accuracy has tests of its own."""

import numpy as np
from scipy import special

import nuvec as nv
from op_table.elementwise import STEP, binary, unary
from op_table.row import FLOATS, ones

# Integers become floats before any of these ops sees them, and the other element-wise rows try large shapes.
FEW = {"dtypes": FLOATS, "large": ()}
CLOSE = FEW | {"tolerance": 4}
DOUBLE = {"dtypes": (nv.float64,), "large": ()}  # the result depends on the dtype, and references get float64
SOME_INTEGERS = {"dtypes": (nv.int32, nv.uint8, *FLOATS), "large": ()}
INSIDE, POSITIVE = {"domain": (-0.9, 0.9)}, {"domain": (1.2, 3)}


def lgamma(x):
    """SciPy overflows on subnormals, and gives -inf for -inf."""
    return np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), np.where(np.isinf(x), np.inf, special.gammaln(x)))


ROWS = [
    *(unary(name, **CLOSE) for name in ("exp2", "atan", "sinh", "cosh", "asinh", "cbrt", "degrees", "radians")),
    unary("tan", rounds_integers=False, **INSIDE, **CLOSE),
    *(unary(name, **INSIDE, **CLOSE) for name in ("asin", "acos", "atanh")),
    unary("acosh", **POSITIVE, **CLOSE),
    binary("atan2", **CLOSE),
    binary("hypot", **CLOSE),
    unary("sinc", lambda x: np.sinc(np.where(np.isinf(x), x, np.clip(x, -1e300, 1e300))), cancels=True, **CLOSE),
    unary("erfc", special.erfc, **CLOSE),
    unary("lgamma", lgamma, cancels=True, **POSITIVE, **CLOSE),
    unary("digamma", special.digamma, cancels=True, **POSITIVE, **CLOSE),
    unary(
        "polygamma 1",
        lambda x: special.polygamma(1, x),
        lambda x: nv.polygamma(1, x),
        special=lambda dtype: (np.array([0, -1, -1.5, 1e-4, 200, np.inf, np.nan], dtype),),
        invalid=[(lambda: nv.polygamma(-1, ones(2)), ValueError), (lambda: nv.polygamma(0.5, ones(2)), TypeError)],
        **POSITIVE,
        **CLOSE,
    ),
    unary("fabs", **FEW),
    binary("copysign", **FEW),
    binary("heaviside", **FEW),
    *(unary(name, **FEW, **STEP) for name in ("signbit", "isposinf", "isneginf", "rint")),
    binary("nextafter", **DOUBLE),
    unary("nan_to_num", **DOUBLE),
    unary(
        "nan_to_num with values",
        lambda x: np.nan_to_num(x, nan=1, posinf=2, neginf=3),
        lambda x: nv.nan_to_num(x, 1, 2, 3),
        invalid=[(lambda: nv.nan_to_num(ones(2), ones(3)), ValueError)],
        **SOME_INTEGERS,
    ),
    binary("fmod", domain=(0.5, 3), **SOME_INTEGERS),
    binary("divmod", dtypes=(nv.int32,), large=()),
    *(binary(name, tolerance=0.1, **SOME_INTEGERS) for name in ("fmax", "fmin")),
    *(unary(name, **SOME_INTEGERS) for name in ("real", "imag", "conj")),
    unary("angle", **CLOSE),
]
