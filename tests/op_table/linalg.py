"""Factorisations, solutions and Fourier transforms."""

from functools import partial

import numpy as np
import scipy.linalg

import nuvec as nv
from op_table.row import FLOATS, Row, ones

SQUARE = [[(2, 3, 3)], [(0, 3, 3)]]
TALL, WIDE = [[(2, 4, 3)], [(0, 4, 3)]], [[(2, 3)], [(0, 2, 3)]]
SYSTEMS = [[(3, 3), (3, 2)], [(2, 3, 3), (3,)], [(3, 3), (2, 3, 1)], [(3, 3), (3, 0)]]
SHIFT = 9 * np.eye(3, dtype=np.int8)  # makes a matrix well conditioned and positive definite


def with_nan(dtype):
    return (np.full((1, 3, 3), np.nan, dtype),)


def row(name, forms, reference=None, *, around=lambda f: f, module="linalg", bad=((3,),), more=(), **options):
    """`around` adapts both the op and its reference. `bad` are shapes that it refuses, and `more` other bad calls."""
    op = name.split()[0]
    function, reference = getattr(getattr(nv, module), op), reference or getattr(getattr(np, module), op)
    invalid = [(lambda: around(function)(*(ones(*shape) for shape in bad)), ValueError)] if bad else []
    options = {"dtypes": FLOATS, "tolerance": 200, "cancels": True, "invalid": [*invalid, *more]} | options
    return Row(f"{module}.{name}", around(function), around(reference), forms, **options)


def given(*args, **options):
    return lambda f: lambda *arrays: f(*arrays, *args, **options)


def is_failed(x):
    """Such an array has no shape or dtype for an adapter to ask for."""
    return isinstance(x, nv.Array) and x.is_failed()


def real_size(x, like):
    return x if is_failed(x) else abs(x).astype(like.real.dtype)


def shifted(*args):
    return lambda f: lambda a, *rest: f(a + SHIFT if not is_failed(a) and a.shape[-2:] == (3, 3) else a, *rest, *args)


def magnitudes(*args):
    """Signs and phases of vectors are arbitrary."""
    return lambda f: lambda a: [real_size(x, a) for x in f(a, *args)]


def lu(a):
    places, lower, upper = scipy.linalg.lu(a, p_indices=True)
    return places.astype(np.int32), lower, upper


def lstsq(a, b):
    x, residuals, rank, s = np.linalg.lstsq(a, b)
    return x, residuals, np.int64(rank), s


def inverse_of_lower(a):
    return np.linalg.inv(np.tril(a))


def factored(factor):
    """The op takes what the factorisation of that name gives, from its own library."""

    def around(f):
        library = scipy.linalg if f.__module__.startswith("scipy") else nv.linalg
        return shifted()(lambda a, b: f(getattr(library, factor)(a), b))

    return around


def lower_factor(f):
    return f if f is np.linalg.cholesky else lambda a: f(a, True)[0]


def tridiagonal(dl, d, du, b):
    return np.linalg.solve(np.diag(dl, -1) + np.diag(d) + np.diag(du, 1), b)


def stft(x, n_fft):
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, n_fft // 2, "reflect"), n_fft)
    return (np.fft.fft if np.iscomplexobj(x) else np.fft.rfft)(frames[:: n_fft // 4]).T


def istft(spectra):
    frames = np.fft.irfft(spectra.T)
    total, count = np.zeros((2, 8 + 2 * (len(frames) - 1)))
    for number, frame in enumerate(frames):
        total[2 * number : 2 * number + 8] += frame
        count[2 * number : 2 * number + 8] += 1
    return (total / count)[4:-4]


def frequencies(f):
    if f.__module__.startswith("numpy"):
        return lambda like: f(5, 0.25)
    return lambda like: f(5, 0.25, dtype=like.dtype) if like.ndim < 2 else f(0)


def fourier(name, forms=([(2, 3, 4)], [(0, 3, 5)]), reference=None, bad=((),), **options):
    return row(name, forms, reference, module="fft", bad=bad, **{"tolerance": 32} | options)


not_square = partial(row, bad=[(2, 3)])

ROWS = [
    row("solve", SYSTEMS, around=shifted(), bad=[(3, 3), (2,)]),
    row("solve_triangular", SYSTEMS, lambda a, b: np.linalg.solve(np.tril(a), b), around=shifted(), bad=[(2, 3), (2,)]),
    row("lu_solve", SYSTEMS[:1], scipy.linalg.lu_solve, around=factored("lu_factor"), bad=[(3, 3), (2,)]),
    row("cho_solve", SYSTEMS[:1], scipy.linalg.cho_solve, around=factored("cho_factor"), bad=[(3, 3), (2,)]),
    not_square("cho_factor", SQUARE, np.linalg.cholesky, around=lambda f: shifted()(lower_factor(f))),
    row("solve_tridiagonal", [[(3,), (4,), (3,), (4, 2)]], tridiagonal, bad=[(2,), (4,), (3,), (4,)]),
    not_square("inv", SQUARE, around=shifted(), special=with_nan),
    not_square("tri_inv", SQUARE, inverse_of_lower, around=shifted()),
    not_square("cholesky_inv", SQUARE, lambda a: inverse_of_lower(a).mT.conj() @ inverse_of_lower(a), around=shifted()),
    not_square("cholesky", SQUARE, around=shifted()),
    not_square("det", [*SQUARE, [(0, 0)]], special=with_nan),
    not_square("slogdet", SQUARE, dtypes=(nv.int32, nv.float64), floating=True),
    not_square("expm", [[(3, 3)]], scipy.linalg.expm, dtypes=(nv.float64,), tolerance=2000),
    not_square("sqrtm", [[(3, 3)]], scipy.linalg.sqrtm, around=shifted(), dtypes=(nv.float64,)),
    # Its second derivative is slow to compile, and is among the long tests.
    not_square("logm", [[(3, 3)]], scipy.linalg.logm, around=shifted(), dtypes=(nv.float64,), is_smooth=False),
    row("block_diag", [[(2, 3), (2,), ()]], scipy.linalg.block_diag, bad=[(2, 1, 1), (3, 1, 1)], dtypes=(nv.float64,)),
    row("toeplitz", [[(3,), (4,)], [(3,)]], scipy.linalg.toeplitz, bad=[(2, 1), (3, 1)], dtypes=(nv.float64,)),
    not_square("matrix_power", SQUARE, around=given(5), dtypes=(nv.int32, nv.float64)),
    not_square("matrix_power negative", SQUARE, around=shifted(-2)),
    row("tensorinv", [[(4, 2, 2)]], around=given(1)),
    row("tensorsolve", [[(2, 2, 4), (2, 2)]], bad=[(2, 3), (2,)]),
    row("qr", TALL, more=[(lambda: nv.linalg.qr(ones(2, 2), "raw"), ValueError)]),
    row("qr of wide matrices", WIDE, around=given("complete")),
    row("lu", TALL[:1], lu),
    row("lu_factor", [[(3, 3)], [(2, 4)]], scipy.linalg.lu_factor),
    not_square("eigh", SQUARE, around=magnitudes("U"), more=[(lambda: nv.linalg.eigh(ones(2, 2), "X"), ValueError)]),
    not_square("eigvalsh", SQUARE),
    not_square("eig", SQUARE[:1], around=magnitudes()),
    not_square("eigvals", SQUARE, around=lambda f: lambda a: real_size(f(a), a)),
    row("svd", TALL, around=magnitudes(False)),
    row("svdvals", WIDE),
    row("pinv", WIDE),
    row("lstsq", [[(4, 2), (4,)], [(2, 3), (2, 2)]], lstsq, bad=[(3, 2), (2,)]),
    row("matrix_rank", [*TALL, [(3,)]], special=lambda dtype: (np.ones((3, 3), dtype),), bad=(), is_smooth=False),
    row("cond", TALL),
    not_square("cond p=1", SQUARE[:1], around=given(1), special=lambda dtype: (np.ones((2, 3, 3), dtype),)),
    *(row(f"matrix_norm ord={order}", WIDE[:1], around=given(ord=order), bad=()) for order in (2, "nuc")),
    row("cross", [[(3, 2), (3, 1)]], around=given(axis=-2), bad=[(4, 1), (4, 1)], dtypes=(nv.float64,)),
    row("diagonal", TALL, around=given(offset=-1), bad=()),
    row("trace", TALL, around=given(offset=1), bad=()),
    row("multi_dot", [[(3,), (3, 4), (4, 2)]], around=lambda f: lambda *arrays: f(arrays), bad=[(2, 3), (2, 3)]),
    *(fourier(name, special=with_nan) for name in ("fft", "irfft", "rfft2")),
    *(fourier(name) for name in ("ifft", "rfft", "hfft", "ihfft", "fft2", "ifft2", "irfft2")),
    *(fourier(name, around=given((3, 5), (2, 1), "ortho"), bad=()) for name in ("fftn", "ifftn", "rfftn", "irfftn")),
    *(fourier(name, [[(3, 4)], [(0, 3)]], bad=(), tolerance=0) for name in ("fftshift", "ifftshift")),
    *(fourier(name, [[(1,)]], around=frequencies, bad=[(1, 1)], is_smooth=False) for name in ("fftfreq", "rfftfreq")),
    fourier("stft", [[(13,)]], stft, around=given(8)),
    fourier("istft", [[(5, 4)]], istft, bad=[(5, 0)]),
]
