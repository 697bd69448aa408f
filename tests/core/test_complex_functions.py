"""The element-wise functions of complex numbers, against NumPy in wider precision and the standard's special cases."""

import numpy as np
import pytest

import nuvec as nv

INF, NAN, PI = np.inf, np.nan, np.pi
SIZE = 1 << 12
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_widths = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def joined(real, imag, dtype=None):
    z = np.empty(np.shape(real), dtype or np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


def wide_expm1(z):
    x, y = z.real, z.imag
    return joined(
        np.where(abs(x) < 1, np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2, np.exp(z).real - 1), np.exp(z).imag
    )


def wide_log1p(z):
    x, y = z.real, z.imag
    size = np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, np.log(z + 1).real)
    return joined(size, np.arctan2(y, 1 + x))


# These follow C99 in NumPy, special values included.
C99 = {name: getattr(np, name) for name in ["sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"]}
C99 |= {name: getattr(np, name) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]}
# The parts of these may cancel, so only the whole is accurate.
OTHERS = {"expm1": wide_expm1, "log1p": wide_log1p, "log2": np.log2, "log10": np.log10, "sign": lambda z: z / abs(z)}


def run(name, *inputs):
    """Every call has one length, so that each function compiles once per dtype."""
    return np.asarray(getattr(nv, name)(*(nv.array(np.resize(z, 8 * SIZE)) for z in inputs)))[: inputs[0].size]


def points(dtype):
    """Ordinary ones, any scale, near the axes, the unit circle and the branch points, and where exp overflows."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def scaled(low, high):
        return rng.choice([-1, 1], SIZE) * 2 ** rng.uniform(low, high, SIZE)

    whole = (info.minexp - info.nmant, info.maxexp - 0.01)
    angle, top = rng.uniform(-PI, PI, SIZE), np.log(info.max)
    near = [scaled(0, 0) + scaled(-60, 0), scaled(whole[0], 0)]
    pairs = [
        rng.normal(0, 2, (2, SIZE)),
        (scaled(*whole), scaled(*whole)),
        (scaled(-40, 40), scaled(-40, 40)),
        (np.cos(angle) * 1.0001, np.sin(angle) * 1.0001),
        near,
        near[::-1],
        (scaled(0, 0) * rng.uniform(top - 2, 2 * top, SIZE), scaled(whole[0], 2)),
    ]
    return np.concatenate([joined(*pair, dtype) for pair in pairs])


def parts(z):
    return np.stack([z.real, z.imag], -1)


def assert_accurate(actual, exact, z, epsilons, *, each_part):
    info, want = np.finfo(actual.dtype), parts(exact.astype(actual.dtype))
    size = abs(parts(exact)) if each_part else abs(exact)[:, None]
    good = (abs(parts(actual) - parts(exact)) <= epsilons * info.eps * (size + info.tiny)) | (parts(actual) == want)
    at = good.all(-1).argmin()
    assert good.all(), f"{z[at]!r} gave {actual[at]!r}, not {exact[at]!r}"


@both_widths
@pytest.mark.parametrize("name", C99 | OTHERS)
def test_accuracy(name, dtype):
    z = points(dtype)
    assert_accurate(run(name, z), (C99 | OTHERS)[name](z.astype(np.clongdouble)), z, 5, each_part=name in C99)


@both_widths
@pytest.mark.parametrize("name", C99)
def test_special_values_and_both_sides_of_each_cut(name, dtype):
    values = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, INF, -INF, NAN]
    z = joined(*np.meshgrid(values, values), dtype).ravel()
    actual, want = parts(run(name, z)), parts(C99[name](z))
    # Beside an operand that is not finite, the standard leaves most signs of zeros and infinities open.
    is_open = np.isnan(z) if name[0] == "a" or name in ("sqrt", "log") else ~np.isfinite(z)
    good = np.isclose(abs(actual), abs(want), 1e-6, 0, equal_nan=True)
    good &= (
        (np.signbit(actual) == np.signbit(want)) | np.isnan(want) | is_open[:, None] & ((want == 0) | np.isinf(want))
    )
    wrong = ~good.all(-1)
    assert not wrong.any(), list(zip(z[wrong], actual[wrong], want[wrong], strict=True))


@both_widths
def test_special_values_of_the_rest(dtype):
    cases = {
        "expm1": [
            (0, 0, 0, 0),
            (-0.0, 0, 0, 0),
            (1, INF, NAN, NAN),
            (INF, 0, INF, 0),
            (-INF, 2, -1, 0),
            (INF, 2, -INF, INF),
            (-INF, INF, -1, 0),
            (-INF, NAN, -1, 0),
            (INF, NAN, INF, NAN),
            (NAN, 0, NAN, 0),
        ],
        "log1p": [
            (-1, 0, -INF, 0),
            (1, INF, INF, PI / 2),
            (1, NAN, NAN, NAN),
            (-INF, 1, INF, PI),
            (INF, 1, INF, 0),
            (-INF, INF, INF, 0.75 * PI),
            (INF, NAN, INF, NAN),
            (NAN, INF, INF, NAN),
        ],
        "sign": [(0, 0, 0, 0), (NAN, 1, NAN, NAN), (INF, NAN, NAN, NAN), (-INF, 1, -1, 0)],
        "abs": [(INF, NAN, INF, 0), (NAN, -INF, INF, 0), (0, -3, 3, 0), (NAN, 1, NAN, 0)],
    }
    for name, rows in cases.items():
        x, y, *want = np.array(rows).T
        np.testing.assert_allclose(parts(run(name, joined(x, y, dtype))).T, want, 1e-6, err_msg=name)


@both_widths
def test_power(dtype):
    rng = np.random.default_rng(0)
    z, w = (joined(*rng.normal(0, 2, (2, SIZE)), dtype) for _ in range(2))
    limit = 1 if dtype is np.complex64 else 40  # the error of log(z) is magnified by w
    assert_accurate(run("power", z, w), z.astype(np.clongdouble) ** w, z, limit, each_part=False)
    z, w, want = np.array([(0, 0, 1), (0, 2, 0), (0, 2 + 1j, 0), (NAN, 0, 1), (1, 3j, 1)], dtype).T
    np.testing.assert_array_equal(run("power", z, w), want)
    assert (nv.array(1 + 2j, dtype) ** 5).item() == (1 + 2j) ** 5


@pytest.mark.parametrize("name", ["sqrt", "log", "asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_derivatives_on_a_cut_belong_to_the_side_that_the_zero_picks(name):
    on_axis = joined([2, 2, -2, -2, 0.5, 0.5], [0.0, -0.0] * 3, np.complex128)
    along = 1j if name in ("atan", "asinh") else 1
    z = joined(on_axis.imag, on_axis.real) if along == 1j else on_axis
    beside = joined(*(np.where(part == 0, np.copysign(1e-30, part), part) for part in (z.real, z.imag)))
    want = (C99[name](beside + 1e-6 * along) - C99[name](beside - 1e-6 * along)) / (2e-6 * along)
    np.testing.assert_allclose(nv.jvp(getattr(nv, name), (nv.array(z),), (nv.ones_like(z),))[1], want, 1e-8)


@pytest.mark.parametrize("name", [*C99, "expm1", "log1p", "log2", "log10"])
def test_derivatives_are_holomorphic(name):
    z, turn = points(np.complex128)[:SIZE], np.exp(0.7j)
    oracle, wide, step = (C99 | OTHERS)[name], z.astype(np.clongdouble), 1e-6
    want = (oracle(wide + step * turn) - oracle(wide - step * turn)) / (2 * step)
    z = nv.array(np.resize(z, 8 * SIZE))
    got = nv.jvp(getattr(nv, name), (z,), (nv.full_like(z, turn),))[1]
    np.testing.assert_allclose(np.asarray(got)[:SIZE], want.astype(np.complex128), 1e-6, 1e-8)


def test_the_sign_of_any_complex_zero_is_positive_zero():
    zeros = np.array([complex(re, im) for re in (0.0, -0.0) for im in (0.0, -0.0)])
    assert np.asarray(nv.sign(zeros)).tobytes() == bytes(zeros.nbytes)
