"""Fourier transforms against SciPy's, in every way that one is cut into stages."""

import mpmath
import numpy as np
import pytest
import scipy.fft
from helpers import assert_same, noise

import nuvec as nv
from nuvec._backends import cache
from nuvec._kernels import fft as kernels
from nuvec.fft import tables

NAMES = "fft", "ifft", "rfft", "irfft"


def signal(name, shape, dtype=np.float32):
    x = noise(*shape, dtype=dtype)
    return x if name.startswith("rfft") else (x + 1j * noise(*shape, seed=1, dtype=dtype)).eval()


def assert_accurate(name, x, *args):
    """Over all terms, the error is not much above that of SciPy in the same precision."""
    reference, values = getattr(scipy.fft, name), np.asarray(x)
    exact = reference(values * np.longdouble(1), *args)
    ours, theirs = np.asarray(getattr(nv.fft, name)(x, *args)), reference(values, *args)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    floor = np.finfo(ours.dtype).eps * np.linalg.norm(exact) * (1 if exact.dtype != ours.dtype else 4)
    assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(theirs - exact) + floor, (name, x.shape, args)


@pytest.mark.parametrize("length", [1, 2, 16, 45, 154, 202, 1024, 1800, 3**8, 2**13])
def test_accuracy(length):
    for name in NAMES:
        for shape, axis in [((length,), 0), ((17, length), 1), ((length, 17), 0)]:
            assert_accurate(name, signal(name, shape), length, axis)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_at_many_lengths(dtype):
    for length in [*range(1, 131), 97 * 89, 10_007, 2 * 10_007, 5**7, 2**18]:
        for name in NAMES:
            for shape, axis in [((length,), 0), ((2, length, 9), 1)]:
                assert_accurate(name, signal(name, shape, dtype), length, axis)


def test_a_few_interleaved_lines():
    for name in NAMES:
        for length in (10, 128):
            assert_accurate(name, signal(name, (5, length, 3)), length, 1)


def test_double_precision_over_three_axes():
    for name in NAMES:
        assert_accurate(f"{name}n", signal(name, (6, 20, 32), np.float64), (6, 20, 32), (0, 1, 2), "ortho")
    assert_accurate("rfft", signal("rfft", (10_000,), np.float64))


@pytest.mark.parametrize("length", [128, 154, 1800])
def test_a_line_has_the_same_bits_alone_and_in_a_batch(length, restore_threads):
    """Alone it takes two stages, and in a batch one."""
    for name in NAMES:
        transform, lines = getattr(nv.fft, name), signal(name, (19, length))
        lines[3, 5] = np.nan
        want = nv.stack([transform(line, length) for line in lines]).eval()
        assert_same(transform(lines.T, length, 0).T, want)
        nv.set_num_threads(3)
        assert_same(nv.compile(transform)(lines, length), want)


@pytest.mark.parametrize("length", [6, 7, 128])
def test_irfft_ignores_the_imaginary_parts_that_no_real_signal_has(length):
    spectrum = np.array(signal("irfft", (length // 2 + 1,)))
    want = nv.fft.irfft(spectrum, length)
    spectrum.imag[[0, -1 if length % 2 == 0 else 0]] = np.nan
    assert_same(nv.fft.irfft(spectrum, length), want)


def test_rfft_has_a_real_mean_and_no_early_overflow():
    assert nv.fft.rfft(noise(101))[0].imag.item() == 0
    assert nv.fft.rfft([2.0**127, 0, 0, 0]).tolist() == [2.0**127] * 3


def test_a_loop_of_transforms_never_returns_to_python():
    def diffuse(u):
        return nv.scan(lambda u, _: (nv.fft.irfft2(nv.fft.rfft2(u) / 2), None), u, None, length=3)[0]

    u = noise(16, 16)
    np.testing.assert_allclose(nv.compile(diffuse)(u), u / 8, atol=1e-6)
    assert "on the host" not in nv.compile(diffuse).explain(u).partition("kernels:")[2]


@pytest.mark.parametrize(("length", "error"), [(360, 0), (100_003, 2**-53)])
def test_roots_of_unity(length, error):
    steps = range(0, length, 1 + length // 400)
    with mpmath.workdps(40):
        angles = [mpmath.mpf(k * k % (2 * length)) / length for k in steps]
        want = [[float(mpmath.cospi(x)), float(mpmath.sinpi(x))] for x in angles]
    np.testing.assert_allclose(tables.chirp(length, True)[steps], want, rtol=0, atol=error)


def test_tables_count_in_the_cache_of_programs():
    nv.fft.fft(signal("fft", (2**18,))).eval()
    assert max(entry.size for entry in cache.entries.values()) > cache.LARGE_ENTRY


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.long)])
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_the_width_of_vectors_changes_no_bit(vector_bytes, dtype, monkeypatch):
    def f(x):
        return nv.fft.irfft2(nv.fft.rfft2(x)), nv.fft.fft(x.ravel())

    x, jobs = noise(32, 64, dtype=dtype), kernels.jobs
    want = nv.compile(f)(x)
    monkeypatch.setattr(kernels, "jobs", lambda step, _: jobs(step, vector_bytes))
    assert_same(nv.compile(f)(x), want)
