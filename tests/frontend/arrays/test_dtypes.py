"""16-bit floats and complex numbers: rounding, promotion, control flow, gradients and questions about dtypes."""

import itertools
from fractions import Fraction

import numba
import numpy as np
import pytest
from helpers import assert_same, run_python
from ways import both_ways

import nuvec as nv
from nuvec._core.base.dtypes import ALL

HALVES = [nv.float16, nv.bfloat16]
each_half = pytest.mark.parametrize("half", HALVES, ids=str)


def complex_noise(*shape, seed=0, dtype=np.complex128):
    return (np.random.default_rng(seed).standard_normal((*shape, 2)) @ [1, 1j]).astype(dtype)


def every_value(half):
    return np.arange(1 << 16, dtype=np.uint16).view(half)


def neighbours(half):
    """Each positive finite value with the next one, as float64, and the one of them whose last bit is clear."""
    values = every_value(half)[: int(np.array(np.inf, half).view(np.uint16))].astype(np.float64)
    low, high = values[:-1], values[1:]
    return low, high, np.where(np.arange(len(low)) % 2, high, low)


@each_half
def test_every_half_widens_exactly_and_comes_back(half):
    values = every_value(half)
    wide = nv.array(values).astype(nv.float32)
    with np.errstate(invalid="ignore"):
        assert_same(wide, nv.array(values.astype(np.float32)))
        assert_same(wide.astype(half), nv.array(values))


@each_half
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_floats_round_once_to_nearest_even(half, source):
    low, high, even = neighbours(half)
    tie = ((low + high) / 2).astype(source)
    for given, want in [(tie, even), (np.nextafter(tie, source(0)), low), (np.nextafter(tie, source(np.inf)), high)]:
        assert_same(nv.array(-given).astype(half), nv.array(-want.astype(half)))
        assert_same(nv.array(given[::997]).astype(half), nv.array(want[::997].astype(half)))
        assert nv.array(given[::997].tolist(), half).tolist() == want[::997].tolist()
        assert nv.array(given[5000].item(), half).item() == want[5000]


@pytest.mark.parametrize("source", [np.int32, np.int64, np.uint64])
def test_integers_round_once_to_bfloat16(source):
    top = np.iinfo(source).max // 2 + 1
    step, sign = top >> 7, -1 if np.iinfo(source).min else 1
    given = sign * np.array([top + step // 2 + offset for offset in (-1, 0, 1)], source)
    assert nv.array(given).astype(nv.bfloat16).tolist() == [sign * top, sign * top, sign * (top + step)]


def test_float16_has_the_same_bits_without_the_cpus_conversions():
    source = """
        import numpy as np, nuvec as nv
        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        singles = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1, 4095])).view(np.float32)
        with np.errstate(all="ignore"):
            for x, dtype in [(halves, np.float32), (singles, np.float16)]:
                got, want = np.asarray(nv.array(x).astype(dtype)), x.astype(dtype)
                print(np.array_equal(got, want, equal_nan=True), (np.signbit(got) == np.signbit(x)).all())
    """
    assert run_python(source, NUMBA_CPU_NAME="generic").split() == ["True"] * 4


@each_half
@both_ways
def test_every_op_rounds_and_keeps_subnormals(half, way):
    x = every_value(half)
    y = np.random.default_rng(0).permutation(x)
    with np.errstate(all="ignore"):
        assert_same(way(lambda x, y: (x * y + x) / y - 0.1)(x, y), nv.array((x * y + x) / y - half.type(0.1)))


@each_half
@both_ways
def test_halves_add_up_in_float32(half, way):
    def totals(x):
        places = nv.zeros(x.size, nv.int64)
        spread = x.reshape(5, 3, -1)
        scattered = nv.zeros(1, half).at[places].add(x)[0]
        return x.sum(), x @ x, scattered, nv.cumsum(x)[-1], spread.sum((0, 2))[0], (x * 100).mean()

    want = [np.array(total, np.float64).astype(half) for total in (15360, 15360, 15360, 15360, 5120, 100)]
    assert_same(way(totals)(np.ones(15360, half)), tuple(map(nv.array, want)))


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        (nv.float16, nv.bfloat16, nv.float32),
        (nv.bfloat16, nv.float64, nv.float64),
        (nv.int64, nv.float16, nv.float16),
        (nv.bool, nv.bfloat16, nv.bfloat16),
        (nv.int64, nv.complex64, nv.complex64),
        (nv.bfloat16, nv.complex64, nv.complex64),
        (nv.float64, nv.complex64, nv.complex128),
        (nv.uint8, nv.int8, nv.int16),
        (nv.bfloat16, 0.1, nv.bfloat16),
        (nv.complex64, 0.1, nv.complex64),
        (nv.float16, 1j, nv.complex64),
        (nv.float64, 1j, nv.complex128),
        (nv.int64, 1j, nv.complex64),
    ],
)
def test_promotion(a, b, want):
    x, y = nv.ones(2, a), nv.ones(2, b) if isinstance(b, np.dtype) else b
    assert (x + y).dtype is (y * x).dtype is nv.result_type(a, b) is nv.result_type(y, x) is want


def test_python_numbers_follow_the_default_dtype():
    assert nv.array([1, 2j]).dtype is nv.complex64
    with nv.default_dtype(nv.float64):
        assert nv.array(1j).dtype is nv.zeros(2, complex).dtype is nv.complex128
    with nv.default_dtype(nv.bfloat16):
        assert nv.array(0.5).dtype is (nv.arange(3) / 2).dtype is nv.random.normal((2,)).dtype is nv.bfloat16
    for call in (lambda: nv.set_default_dtype(nv.complex64), lambda: nv.array([1j], nv.float32)):
        with pytest.raises(TypeError, match="complex"):
            call()


def test_ml_dtypes_is_imported_only_for_bfloat16():
    source = """
        import sys, nuvec as nv
        nv.compile(nv.grad(lambda x: nv.sum(x * x)))(nv.ones(3, nv.float16)).tolist(), nv.load, nv.nn.Linear
        print("ml_dtypes" in sys.modules, nv.ones(3, "bfloat16").dtype is nv.bfloat16)
    """
    assert run_python(source).split() == ["False", "True"]


def test_questions_about_dtypes():
    for dtype in (nv.float16, nv.float32, nv.complex128):
        ours, theirs = nv.finfo(nv.zeros(1, dtype)), np.finfo(dtype)
        assert all(getattr(ours, name) == getattr(theirs, name) for name in ours._fields)
        assert type(ours.eps) is float
    assert (nv.finfo(nv.bfloat16).eps, nv.finfo(nv.bfloat16).bits) == (2**-7, 16)
    assert nv.iinfo(nv.int8)[1:] == (8, 127, -128)
    for a, b in itertools.product(set(ALL) - {nv.bfloat16}, repeat=2):
        assert nv.can_cast(a, b) == np.can_cast(a, b)
    assert {dtype for dtype in ALL if nv.can_cast(dtype, nv.bfloat16)} == {nv.bool, nv.int8, nv.uint8, nv.bfloat16}
    assert nv.promote_types("float16", nv.bfloat16) is nv.float32
    assert nv.isdtype(nv.bfloat16, ("bool", "real floating")) and not nv.isdtype(nv.bool, ("numeric", nv.int8))
    assert nv.issubdtype(nv.bfloat16, nv.inexact) and nv.issubdtype(nv.floating, nv.number)
    assert not nv.issubdtype(nv.bfloat16, nv.float16) and not nv.issubdtype(nv.bool, nv.integer)
    for call in (lambda: nv.finfo(nv.int8), lambda: nv.iinfo(nv.bool), lambda: nv.isdtype(nv.int8, "whole")):
        with pytest.raises(nv.Error):
            call()


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_division_neither_overflows_nor_underflows(dtype):
    info = np.finfo(dtype)
    sizes = [float(info.smallest_subnormal) * 64, float(info.tiny), 1, float(info.max) / 4.5]
    cases = [(s * p, s * q) for s in sizes for p, q in [(4 + 3j, 3 - 4j), (1 - 4j, 4 + 4j), (4j, 1)]]
    cases += [(sizes[-1] * (4 + 3j), 3 + 2j), (1e-10 + 2e-10j, sizes[1] * (1 + 3j))]
    x, y = np.array(cases, dtype).T
    for got, top, bottom in zip(nv.divide(x, y).tolist(), x.tolist(), y.tolist(), strict=True):
        a, b, c, d = map(Fraction, (top.real, top.imag, bottom.real, bottom.imag))
        want = complex((a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d))
        assert abs(got - want) <= 2 * float(info.eps) * abs(want)
    edges = nv.divide(np.array([1 - 1j, 1 + 1j], dtype), np.array([0, np.inf], dtype))
    assert edges.tolist() == [complex(np.inf, -np.inf), 0]


@both_ways
def test_complex_products_in_every_layout(way):
    a, b = complex_noise(2, 20, 20, seed=1), complex_noise(20, 20, seed=2)

    def products(a, b):
        return a @ b, a[0].T @ b.T, (a * 2) @ a[::-1], a[0] @ b[:, 3], b[3] @ a, a[:, :, :1] @ b[:1]

    results = way(products)(a, b)
    for got, want in zip(results, products(a, b), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12)
    assert_same([results[3], nv.matmul(a[1, 7], b)], [results[0][0, :, 3], results[0][1, 7]])


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.complex64], ids=str)
@pytest.mark.parametrize("width", [2, 40])
def test_loops_and_branches_equal_python(dtype, width):
    rows = complex_noise(4, width)
    rows = nv.array((rows if dtype.kind == "c" else rows.real).astype(dtype))

    def step(state, row):
        total, count = state
        total = nv.cond(count % 2 == 0, lambda: total * row + rows[0], lambda: total - row)
        return (total, count + 1), total

    state, history = (rows[1], nv.array(0)), []
    for row in rows:
        state, y = step(state, row)
        history.append(y)
    assert_same(nv.compile(lambda: nv.scan(step, (rows[1], 0), rows))(), (state, nv.stack(history)))
    doubled = nv.while_loop(lambda s: s[1] < 3, lambda s: (s[0] + s[0], s[1] + 1), (rows, 0))[0]
    assert_same(doubled, rows * 8)


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.complex64], ids=str)
def test_callbacks_see_the_true_dtype(dtype):
    seen = []

    @nv.compile
    def f(x):
        nv.debug.callback(lambda *values: seen.extend(values), x + 1, x[0])
        return x

    f(nv.array([1, 2], dtype))
    assert [(x.dtype, x.tolist()) for x in seen] == [(dtype, [2, 3]), (dtype, 1)]


def test_a_users_kernel_takes_complex_arrays():
    turn = nv.kernel(numba.njit(lambda z: z * 1j))
    z = complex_noise(5)
    np.testing.assert_array_equal(nv.compile(lambda z: turn(z + z) + 1)(z), (z + z) * 1j + 1)


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.complex64], ids=str)
@both_ways
def test_the_first_nan_is_found(dtype, way):
    with nv.debug.nans(), pytest.raises(nv.Error, match=r"divide.*first NaN"):
        way(lambda x: (x / x) + 1)(np.zeros(3, dtype)).eval()


def test_the_gradient_is_the_direction_of_steepest_ascent():
    z, w = complex_noise(3), complex_noise(3, seed=1)
    np.testing.assert_allclose(nv.grad(lambda z: nv.sum(nv.real(z * nv.conj(z))))(z), 2 * z)
    np.testing.assert_allclose(nv.grad(lambda z: nv.real(z @ w))(z), w.conj())
    np.testing.assert_allclose(nv.grad(lambda x: nv.imag(nv.sum(x * w)))(z.real), w.imag)
    np.testing.assert_allclose(nv.jvp(lambda z: z * z, [z], [w])[1], 2 * z * w)
    np.testing.assert_allclose(nv.vjp(lambda z: z * z, z)[1](w)[0], (2 * z).conj() * w)
    assert nv.grad(lambda z: nv.imag(z))(1 + 2j).item() == 1j
    with pytest.raises(TypeError, match=r"nv\.real"):
        nv.grad(nv.sum)(z)


def test_complex_derivatives_pass_through_control_flow():
    def f(z, rows):
        def step(total, row):
            return nv.cond(nv.real(row[0]) > 0, lambda: total * row, lambda: nv.conj(total) / row), None

        return nv.checkpoint(lambda z: z * z)(nv.scan(step, z, rows)[0])

    nv.testing.check_gradients(f, complex_noise(2), complex_noise(3, 2, seed=1))


def test_check_gradients_finds_a_missing_conjugate():
    square = nv.custom_function(lambda z: z * z)
    square.vjp(lambda z, cotangent, result: 2 * z * cotangent)
    with pytest.raises(nv.testing.GradientError):
        nv.testing.check_gradients(square, complex_noise(3), order=1, modes="reverse")


@pytest.mark.parametrize("jacobian", [nv.jacfwd, nv.jacrev])
def test_both_modes_give_one_complex_jacobian(jacobian):
    z = complex_noise(3)
    np.testing.assert_allclose(jacobian(lambda z: z * z)(z), np.diag(2 * z))
    np.testing.assert_allclose(jacobian(lambda x: x * z)(z.real), np.diag(z))
    np.testing.assert_allclose(jacobian(lambda z: nv.real(z * z))(z), np.diag(2 * z.conj()))


@each_half
def test_half_gradients_keep_their_dtype(half):
    x, w = (np.random.default_rng(seed).standard_normal((8, 8)).astype(half) for seed in range(2))

    def loss(w, x):
        return nv.mean(nv.tanh(x @ w) ** 2)

    got, want = nv.compile(nv.grad(loss))(w, x), nv.grad(loss)(w.astype(float), x.astype(float))
    assert_same(got, nv.grad(loss)(nv.array(w), nv.array(x)))
    assert got.dtype is half
    np.testing.assert_allclose(got.astype(nv.float64), want, atol=nv.finfo(half).eps / 4)


@each_half
def test_a_loop_adds_up_gradients_in_float32(half):
    def loss(w):
        return nv.scan(lambda _, i: (None, w[i] + w[1] + w.sum()), None, nv.zeros(4096, nv.int64))[1].sum()

    assert_same(nv.grad(loss)(nv.zeros(3, half)), nv.array([8192, 8192, 4096], half))


def test_a_partial_derivative_may_exceed_float16():
    gradient = nv.grad(lambda x: nv.log(x) * 2**-10)(nv.array(2.0**-20, nv.float16))
    assert gradient.item() == 2**10


def test_odeint_follows_a_complex_state():
    times = np.array([0.0, 1.0])
    path = nv.odeint(lambda y, t: 2j * y, np.ones(2), times)
    np.testing.assert_allclose(path[:, 0], np.exp(2j * times), rtol=1e-7)


@pytest.mark.parametrize(
    "store",
    [
        lambda x, z: nv.dynamic_update_slice(x, z, [0]),
        lambda x, z: nv.insert(x, 0, z),
        lambda x, z: nv.pad(x, 1, constant_values=z[0]),
        lambda x, z: nv.full_like(x, z[0]),
        lambda x, z: nv.sum(x, initial=z[0]),
        lambda x, z: nv.interp(z, x, x),
        lambda x, z: nv.tree.assign([x], [z]),
        lambda x, z: nv.jvp(nv.sin, [x], [z]),
        lambda x, z: nv.optim.SGD(0.1).update([x], [z]),
    ],
)
def test_only_astype_drops_an_imaginary_part(store):
    x, z = nv.arange(2.0), nv.array([1 + 2j, 3j])
    with pytest.raises(nv.Error, match="complex"):
        store(x, z)
    assert z.astype(x.dtype).tolist() == [1, 0]


def test_slopes_and_integrals_of_float16_overflow_only_if_the_result_does():
    assert_same(nv.gradient(np.float16([-6e4, 0, 6e4])), np.float16([6e4] * 3))
    assert_same(nv.trapezoid(np.float16([6e4, 6e4]), dx=0.5), np.float16(3e4))
