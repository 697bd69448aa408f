"""Element-wise functions, their operators, and casts."""

import operator

import numpy as np
from scipy import special

import nuvec as nv
from op_table.row import ALL, BOOL, FLOATS, INTEGERS, NUMBERS, Row, every_combination, ones, special_values

MATRIX = (3, 5)
FORMS = {
    1: [[MATRIX], [(0, 3)], [()]],
    2: [[MATRIX, MATRIX], [(0, 3), (3,)], [(), ()], [(3, 1), (5,)]],
    3: [[MATRIX] * 3, [(0, 3), (3,), ()], [(), (), ()], [(3, 1), (5,), ()]],
}
LARGE = [(64,), (70_001,), (129, 67)]
BITS = {"dtypes": BOOL + INTEGERS, "refused": FLOATS}
SIGNED = {"dtypes": NUMBERS, "refused": BOOL}
SHIFTS = {"dtypes": INTEGERS, "refused": BOOL + FLOATS}
STEP = {"is_smooth": False}
ROUNDED = {"floating": True, "tolerance": 4}


def pointwise(name, count, reference, function=None, **options):
    function = function or getattr(nv, name)
    dtype = options.get("dtypes", ALL)[-1]
    invalid = [(lambda: function(*["text"] * count), TypeError)] if " " not in name else []
    if count > 1:
        invalid.append((lambda: function(*[ones(2 + n, dtype=dtype) for n in range(count)]), ValueError))
    defaults = {
        "forms": FORMS[count],
        "large": [[shape] * count for shape in LARGE],
        "special": lambda dtype: every_combination(dtype, count),
        "invalid": invalid,
    }
    return Row(name, function, reference, **(defaults | options))


def unary(name, reference=None, function=None, **options):
    return pointwise(name, 1, reference or getattr(np, name), function, **options)


def binary(name, reference=None, function=None, **options):
    return pointwise(name, 2, reference or getattr(np, name), function, **options)


def power(base, exponent):
    if exponent.dtype.kind != "i":
        return np.power(base, exponent)
    # NumPy refuses negative powers of integers; nuvec truncates the true result.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, whole).astype(base.dtype)


def floor_divide(a, b):
    """With an infinite operand the standard gives the true quotient, unlike NumPy."""
    floored = np.floor_divide(a, b)
    return np.where(np.isinf(a) | np.isinf(b), a / b, floored) if floored.dtype.kind == "f" else floored


def saturated(x, dtype):
    x = x.real if dtype.kind in "iuf" else x
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0 if v != v else int(min(max(v, low), high)) for v in x.ravel().tolist()]
    return np.array(values, dtype).reshape(x.shape)


def cast_row(dtype):
    return unary(
        f"astype {dtype}",
        lambda x: saturated(x, dtype),
        lambda x: nv.astype(x, dtype),
        result=dtype,
        is_smooth=dtype is nv.float64,
        invalid=[(lambda: nv.astype(ones(2), "text"), TypeError)],
    )


def rounding(name):
    return unary(name, lambda x: getattr(np, name)(x) if x.dtype.kind in "fc" else x)


def with_number(name, function, **options):
    """An operator with a Python number, which is spelt the same for NumPy."""
    return unary(name, function, function, **({"dtypes": NUMBERS} | options))


def rounded(x, decimals):
    """Python's `round` is exact, where NumPy's overflows and takes integers through floats."""
    if x.dtype.kind == "c":
        return rounded(x.real, decimals) + 1j * rounded(x.imag, decimals)
    values = [round(v, decimals) for v in x.ravel().tolist()]
    wrapped = np.array(values) if x.dtype.kind == "f" else np.array([v % 2**64 for v in values], np.uint64)
    return wrapped.astype(x.dtype).reshape(x.shape)


def closeness(name, **keywords):
    function, reference = getattr(nv, name.split()[0]), getattr(np, name.split()[0])
    invalid = {"invalid": ()} if function is nv.array_equal else {}
    return binary(
        name, lambda a, b: reference(a, b, **keywords), lambda a, b: function(a, b, **keywords), **STEP, **invalid
    )


ROWS = [
    binary("add"),
    binary("subtract", **SIGNED),
    binary("multiply"),
    binary("divide", floating=True, domain=(0.5, 3)),
    binary("floor_divide", floor_divide, tolerance=1, **STEP),
    binary("remainder", domain=(0.5, 3)),
    binary("power", power, domain=(0.5, 3), tolerance=4),
    binary("maximum", tolerance=0.1),
    binary("minimum", tolerance=0.1),
    binary("logaddexp", domain=(0, 3), **ROUNDED),
    *(binary(name, **STEP) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")),
    *(binary(name, **STEP) for name in ("logical_and", "logical_or", "logical_xor")),
    *(binary(name, **BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    closeness("isclose"),
    closeness("isclose loosely", rtol=0.25, atol=0.5, equal_nan=True),
    closeness("allclose"),
    closeness("allclose loosely", atol=100),
    closeness("array_equal"),
    unary("array_equal to itself", lambda x: np.array_equal(x, x, True), lambda x: nv.array_equal(x, x, True), **STEP),
    binary("left_shift", **SHIFTS),
    binary("right_shift", **SHIFTS),
    unary("negative", **SIGNED),
    unary("positive", **SIGNED),
    unary("sign", **SIGNED),
    unary("abs"),
    unary("square"),
    unary("reciprocal", floating=True, domain=(0.5, 3)),
    unary("sqrt", floating=True, domain=(0.5, 3)),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), domain=(0.5, 3), **ROUNDED),
    *(unary(name, **ROUNDED) for name in ("exp", "expm1", "tanh")),
    *(unary(name, rounds_integers=False, **ROUNDED) for name in ("sin", "cos")),
    *(unary(name, domain=(0.5, 3), **ROUNDED) for name in ("log", "log1p", "log2", "log10")),
    unary("sigmoid", special.expit, **ROUNDED),
    unary("erf", special.erf, **ROUNDED),
    unary("erfinv", special.erfinv, domain=(-0.9, 0.9), **ROUNDED),
    *map(rounding, ("floor", "ceil", "trunc", "round")),
    unary("round to tenths", lambda x: rounded(x, 1), lambda x: nv.round(x, 1), dtypes=FLOATS, tolerance=1, large=()),
    unary("round to tens", lambda x: rounded(x, -1), lambda x: nv.round(x, -1), dtypes=NUMBERS, tolerance=1),
    *(unary(name, **STEP) for name in ("isnan", "isinf", "isfinite", "logical_not")),
    unary("bitwise_invert", np.invert, **BITS),
    pointwise("where", 3, np.where, forms=[[np.arange(15).reshape(MATRIX) % 3 == 0, MATRIX, MATRIX], *FORMS[3]]),
    pointwise("clip", 3, lambda x, low, high: np.minimum(np.maximum(x, low), high), tolerance=0.1),
    unary("clip to numbers", lambda x: np.clip(x, 1, 2), lambda x: nv.clip(x, 1, 2), dtypes=NUMBERS),
    unary(
        "clip to wider bounds",
        lambda x: np.clip(x, 1, 2**63),
        lambda x: nv.clip(x, np.int64(1), np.uint64(2**63)),
        dtypes=(nv.int8, nv.float32),
        large=(),
    ),
    unary("stop_gradient", lambda x: x, invalid=(), **STEP),
    with_number("subtract from a number", lambda x: 3 - x),
    with_number("multiply by a number", lambda x: x * 3),
    with_number("divide by a number", lambda x: x / 7, floating=True),
    unary(
        "floor_divide by a number", lambda x: floor_divide(x, 3), lambda x: x // 3, dtypes=NUMBERS, tolerance=1, **STEP
    ),
    with_number("remainder by a number", lambda x: x % 3),
    with_number("power 0", lambda x: x**0),
    with_number("power 3", lambda x: x**3, tolerance=2),
    unary(
        "power 0.5",
        lambda x: np.where(x == -np.inf, np.inf, np.sqrt(x) + 0),
        lambda x: x**0.5,
        dtypes=NUMBERS,
        floating=True,
        domain=(0.5, 3),
    ),
    with_number("power -1", lambda x: x**-1, dtypes=FLOATS, domain=(0.5, 3)),
    with_number("power of 2", lambda x: 2**x, dtypes=FLOATS, tolerance=4),
    with_number("less than a number beyond the dtype", lambda x: x < 300, **STEP),
    Row(
        "less across signs",
        nv.less,
        np.less,
        [(special_values(nv.int64)[:, None], special_values(nv.uint64))],
        dtypes=(nv.uint64,),
    ),
    binary("add in place", operator.add, lambda x, y: operator.iadd(x.copy(), y), forms=FORMS[2][:3], invalid=()),
    *map(cast_row, ALL),
]
