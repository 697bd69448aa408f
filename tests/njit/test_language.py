"""Each construct that has a derivative. Numba takes long to compile, so one function holds many."""

import math
import random
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import njit, prange
from numba.extending import register_jitable

import nuvec as nv
from njit.differences import Probe

TABLE = np.asfortranarray(np.arange(6.0).reshape(2, 3) / 7)
COLUMNS = np.arange(12.0).reshape(3, 4)[::-1, ::2]
X, A = np.array([0.3, 0.8, 0.55, 0.1, 0.65]), np.array([[2.0, 0.4, -0.3], [0.15, 1.5, 0.6], [3.0, -0.2, 1.7]])


class Spring(NamedTuple):
    stiffness: float
    rest: float


@njit
def scalar_functions(x, _):
    a, b, out = x[0], x[1], []
    out.extend((math.exp(a), math.expm1(a), math.log(a), math.log1p(a), math.log10(a), np.log2(a), np.exp2(a)))
    out.extend((math.sin(a), np.cos(a), math.tan(a), math.asin(a), np.arccos(a), math.atan(a), math.atan2(a, -b)))
    out.extend((math.sinh(a), np.cosh(a), math.tanh(a), math.asinh(a), np.arccosh(1 + a), math.atanh(a), np.cbrt(a)))
    out.extend((math.erf(a), math.erfc(a), math.gamma(a), math.lgamma(-a), math.hypot(a, b), math.copysign(a, -b)))
    out.extend((a**b, a**-3, a**2.5, 2**a, (-a) ** len(x), math.pow(b, 0.5), np.square(a), np.reciprocal(a), +a))
    out.extend((b % a, -b % a, np.fmod(-b, a), b // a * a, math.floor(b * 7) * a, round(b * 7) * a, int(-b * 7) * a))
    out.extend((abs(-a), math.fabs(a - b), np.sign(-a) * b, min(a, b), max(a, b, 0.5), np.maximum(a, b), np.fmin(a, b)))
    out.extend(
        (np.logaddexp(a, b), math.degrees(a), np.deg2rad(a), np.sinc(a), np.sinc(a / 999), np.float64(a) * (a < b))
    )
    n = len(x)
    out.extend((a * (-n // 2), a * (-n % 3), a * n ** (n - 2), a * (n << 2 ^ 3), a * divmod(n, -2)[1], a * (~n & 6)))
    return np.array(out)


@njit
def first_above(x, level):
    for i, value in enumerate(x):
        for k in range(3):
            if value * k > level:
                return value * value, i
    return 0, -1


@njit
def last_below(x, level):
    best, tail = None, None
    for i in range(len(x)):
        if x[i] < level and (best is None or x[i] > best):
            best, tail = x[i], x[i:]
    return best if tail is None else best * tail[0] * len(tail)


@njit
def control_flow(x, a):
    s, count = 0, 0
    for i in range(len(x) - 1, -1, -1):
        if i == 2 or (x[i] < 0.2 and i > 0):
            continue
        elif 0.2 < x[i] < 0.5:
            s -= x[i] * s
        else:
            s += x[i] * x[i - 1]
    else:
        s *= 2
    root = 1.0
    while True:
        step = (root * root - a[0, 0]) / (2 * root)
        root, count = root - step, count + 1
        if count == 5:
            break
    for row in a:
        for u, v in zip(row, x[::2]):  # noqa: B905
            if u < 0:
                break
            last = u * v
            s += last
        else:
            continue
        s *= x[0]
    for u in x:
        once = u * s
        break
    for level in (0.0, 0.6):
        below = last_below(x, level)
        s += x[2] if below is None else below * np.sin(below)
    value, place = first_above(x, 1.0)
    if place < 0:
        raise ValueError("none is above")
    pair = (s, root) if s > root else (root, s)
    return s, root, last, once, value * place, pair[count % 2], first_above(x, 9.0)[0], sum(pair), max(x), min(x)


@njit
def add_into(target, source, scale=2.0, shift=None):
    for i in range(len(target)):
        target[i] += scale * source[i] * source[0]
    if shift is not None:
        target += shift


@njit
def views_and_writes(x, a):
    y, b = x.copy(), a.copy()
    add_into(y, y)
    add_into(y[1:], y[:-1], shift=x[0])
    y[1:] = y[:-1]
    y[::-2] *= b[1]
    b[0], b[:, 2] = b[1] * y[2], y[0]
    b.T[1][-1] = y[-1] ** 2
    b.reshape(-1)[4:6] -= y[:2] * TABLE[:, 1]
    y[1:] += y[:-1]
    turned = b.T
    turned += turned[::-1, ::-1]  # in Fortran's order
    u, v = x[:3], np.zeros(3)
    for _ in range(3):
        u, v = np.sin(u) + v * b[0], u
    y[np.array([0, 2])] = u[1:]
    y[x > 0.6] *= 3.0
    return y, b, u, v, (b[:, None, 0] * x[None, :])[..., 1:3], x[np.argsort(x)[:2]], x[x < 0.6].sum()


@njit
def numpy_functions(x, a):
    v = x[:3]
    products = np.dot(a, v) + v @ a + (a @ a.T)[0] + np.dot(v, v) + np.outer(v, x)[:, 1] + np.trace(a) + np.diag(a)
    numbers = np.array([a.sum(), x.mean(), np.var(x), x.std(), x.prod(), a.max(), np.min(x), x[x.argmax()]])
    made = np.linspace(x[0], 1, 3) * np.arange(3) + np.full(3, x[1]) + np.ones_like(v) * np.eye(3)[1] + a.sum(axis=0)
    chosen = np.where(x > 0.5, x * x, 1.0) + np.clip(x, 0.2, 0.6) + np.roll(x, 2) + np.cumsum(x) * np.cumprod(x)
    joined = np.concatenate((np.diff(x), a.T.ravel(), np.vstack((v, a[0])).flatten()))
    rows = np.array([[x[0], 1.0], [np.round(x[1], 1) * x[2], x[3]]]) * np.repeat(x[:1], 2)
    return rows, products, numbers, made, chosen, joined, np.linalg.norm(x), np.array([u * u for u in x])


@njit
def lists(x, a):
    p, kept, typed = 3 * [0.0], [x[0]], numba.typed.List()
    q = p
    for k in range(4) if x[0] > 0 else range(2):
        new = [u + x[k] * q[0] + 1 for u in p]
        q[1] = new[2] * x[1]
        if k == 1:
            kept = new
        p, q = new, p
        typed.append(q[1])
    kept += p[::-2]
    nested = np.array([[x[i] * a[j, 0] for j in range(3)] for i in range(2)])  # `i` is a closure's variable
    return np.array(kept), sum(q, x[4]), typed.pop() * typed[1], nested


@numba.vectorize(["float64(float64, float64)"])
def divided(x, by):
    return x * by**-1


@numba.vectorize(["int64(float64)"])
def tenths(x):
    return x * 10


@njit
def conversions_and_indices(x, a):
    i, b, small = np.arange(2), a.copy(), np.arange(5).astype(np.uint8)
    b[i, i + 1] = x[:2]
    np.fill_diagonal(b, round(x[0], 1) * x[4])
    converted = divided(x, 2) + tenths(x + 0.013) * x + x * -small + x * np.subtract(small, small[::-1])
    apart = (a * x[:2].copy().reshape(2, 1, 1))[1, :, i]
    sums = np.average(x, weights=x * x), np.nanmean(a), np.linalg.norm(a[0], 1), np.linalg.norm(a[2], np.inf)
    return b[i, i[::-1]], np.cumsum(b, axis=0), converted, apart, COLUMNS * np.atleast_2d(x[:2]), np.array(sums)


@njit
def linear_algebra(x, a):
    s = a @ a.T
    logarithm = np.linalg.slogdet(s)[1]
    return np.linalg.solve(a, x[:3]), np.linalg.inv(a), np.linalg.det(a), logarithm, np.linalg.cholesky(s)


@njit
def searching(x, a):
    grid = np.sort(x)
    return (
        np.interp(a[1], grid, grid**2),
        np.interp(x[0] * 2, grid, x),
        np.median(x),
        np.cross(a[0], a[1]),
        np.convolve(x, a[0]),
        np.trapezoid(x, grid),
    )


@register_jitable
def energy(spring, x):
    return spring.stiffness * (x - spring.rest) ** 2


@numba.vectorize
def softplus(x):
    return x if x > 30 else math.log1p(math.exp(x))


@njit
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@njit
def distinct(indices):
    return len(set(indices))


@njit
def apply_twice(f, *args):
    return f(f(args[0]) * args[1])


@njit(inline="always")
def cube(x):
    return x**3


@njit
def other_functions(x, a):
    def closure(u):
        return u * a[0, 1]

    np.random.seed(3)
    random.seed(4)
    noisy = x * np.random.normal(0, 1, len(x)) + random.random() * x[0]
    stack = [x[0]] * 2
    for u in x:
        stack.append(stack[-1] * u + stack.pop())
        stack.append(u * stack[0])
    counted = factorial(len(x)) * distinct(np.searchsorted(np.arange(3.0), x * 3)) * x[2]
    return (
        energy(Spring(x[0], x[1]), x[2]),
        softplus(x) * 2,
        closure(x[3]),
        apply_twice(cube, x[0], x[1]),
        noisy,
        np.array(stack),
        counted,
    )


@njit(parallel=True, fastmath=True)
def in_parallel(x, a):
    out = np.empty(len(x))
    for i in prange(len(x)):
        out[i] = x[i] * a[i % 3, 0]
    return out


@pytest.mark.parametrize(
    "function",
    [
        scalar_functions,
        control_flow,
        views_and_writes,
        numpy_functions,
        lists,
        pytest.param(
            conversions_and_indices,
            marks=pytest.mark.skipif(numba.version_info.short < (0, 68), reason="it has several index arrays"),
        ),
        linear_algebra,
        searching,
        other_functions,
        in_parallel,
    ],
    ids=lambda function: function.__name__,
)
def test_derivatives_match_finite_differences(function):
    Probe(function, [X, A]).check()


def test_both_styles_of_kernel_need_no_rule():
    @njit
    def fill(x, decay, levels, last):
        for i in range(len(x)):
            levels[i] = decay * levels[i - 1] + x[i] ** 2
        last[()] = levels[-1]

    @njit
    def returning(x, decay):
        levels, last = np.zeros(len(x)), np.zeros(())
        fill(x, decay, levels, last)
        return levels, last[()]

    for op in (nv.kernel(fill, out=lambda x, decay: (x, x[0])), nv.kernel(returning)):
        Probe(returning, [X, 0.7], op=op).check()


def test_arguments_may_be_tuples_functions_strings_and_none():
    @njit
    def model(spring, x, f, mode="plain", weights=None):
        total = energy(spring, f(x))
        if weights is not None:
            total *= weights[0]
        return Spring(total, -total if mode in ("up", "flipped") and mode != "up" and (x > 0) is True else total)

    gradient = nv.grad(lambda spring: model(spring, 2.0, cube, "flipped").rest)(Spring(np.float64(3), np.float64(5)))
    assert (float(gradient.stiffness), float(gradient.rest)) == (-9, 18)


def test_python_floats_are_float64_and_float32_sums_in_float64():
    @njit("float64(float32[:], float64)")
    def total(x, scale):
        s = 0.0
        for value in x:
            s += scale * value
        return s

    x = np.full(1 << 20, 0.1, np.float32)
    by_x, by_scale = nv.grad(total, (0, 1))(x, 1 / 3)
    assert (by_x.dtype, by_scale.dtype) == (nv.float32, nv.float64)
    assert by_x[0] == np.float32(1 / 3)
    np.testing.assert_allclose(by_scale, x.sum(dtype=np.float64), 1e-12)


def test_what_is_left_out_spoils_no_gradient():
    @njit(error_model="numpy")
    def potential(x):
        total, roots = 0.0, np.sqrt(x)
        for i in range(len(x)):
            for j in range(len(x)):
                inverse = 1 / math.sqrt((x[i] - x[j]) ** 2)
                if i != j:
                    total += inverse * x[i]
        return total + roots[1], roots

    x = np.array([0.0, 1.0])
    assert nv.grad(lambda x: potential(x)[0])(x).tolist() == [2.0, 0.5]
    assert nv.jacrev(lambda x: potential(x)[1])(x).tolist() == [[math.inf, 0], [0, 0.5]]
    assert nv.jacfwd(lambda x: potential(x)[1])(x).tolist() == [[math.inf, 0], [0, 0.5]]
    assert math.isnan(nv.grad(lambda x: potential(x)[1][0] ** 2)(x)[0])  # a computed zero is no excuse


@pytest.mark.parametrize("data", [np.ones(200_000), np.ones(8)[::-2]], ids=["large", "strided"])
def test_some_global_arrays_are_read_where_they_are_as_in_numba(data):
    f = njit(lambda x, power=2: data[-1] * x**power)
    assert nv.grad(f)(3.0) == 6
    data[-1] = 2
    assert (f(3.0), nv.grad(f)(3.0)) == (18, 12)


def test_stencils_that_are_long_enough_for_vectors():
    @njit
    def relax(start, rate):
        u, v = start.copy(), start.copy()
        target = u  # in place at first, and then from one to the other
        for step in range(4):
            for i in range(1, len(u) - 1):
                for j in range(1, u.shape[1] - 1):
                    target[i, j] = u[i, j] + rate * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] * u[i, j + 1])
            u, target = (u, v) if step == 0 else (target, u)
        return u + v

    Probe(relax, [np.random.default_rng(0).random((4, 37)), 0.1]).check()
