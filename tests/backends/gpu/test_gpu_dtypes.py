"""Halves, complex numbers and ops that go through the host have the CPU's bits."""

import numpy as np
import pytest

import nuvec as nv
from gpu.shapes import arguments
from gpu.targets import GPU, assert_as_on_cpu, on_gpu


@pytest.mark.parametrize("name", ["float16", "bfloat16", "complex64", "complex128"])
@on_gpu
def test_a_gradient_in_a_dtype_that_kernels_do_not_know(name):
    def loss(a, b):
        return nv.abs(nv.exp(a[::-1] @ b.T / 3)[nv.arange(3) % 2]).sum()

    def f(a, b):
        a, b = ((x + 1j * x * x if "complex" in name else x).astype(name) for x in (a, b))
        return nv.value_and_grad(loss, (0, 1))(a, b), a.T

    assert_as_on_cpu(f, *arguments([(2, 4), (3, 4)]), uncompiled=name == "complex64")


@on_gpu
def test_lapack_and_fft_in_a_loop():
    def loss(a):
        def step(carry, _):
            return carry + nv.linalg.solve(a, carry), nv.linalg.det(carry)

        last, determinants = nv.scan(step, a, None, length=2)
        return nv.abs(nv.fft.rfft(last)).sum() + determinants.sum()

    assert_as_on_cpu(nv.value_and_grad(loss), *arguments([(3, 3)]), uncompiled=False)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        nv.linalg.inv(nv.zeros((2, 2), device=GPU)).eval()


@on_gpu
def test_a_sparse_product_with_a_long_row():
    indices, indptr = np.arange(17_000) % 3, np.array([0, 1, 17_000])

    def loss(data, x, indices=indices):
        return nv.sum((nv.sparse.csr_array((data, indices, indptr), shape=(2, 3)) @ x) ** 2)

    assert_as_on_cpu(nv.value_and_grad(loss, (0, 1)), *arguments([(17_000,), (3,)]), uncompiled=False)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        loss(nv.ones(17_000, device=GPU), nv.ones(3, device=GPU), indices + 1).eval()


@on_gpu
def test_fourier_transforms_in_stages():
    def f(x):
        return nv.fft.irfft2(nv.fft.rfft2(x)), nv.fft.ifft(x[0], 101)

    assert_as_on_cpu(f, *arguments([(7, 120)]), uncompiled=False)


@on_gpu
def test_large_factorisations_run_on_the_host():
    def f(x):
        a = x[:, None] * x + nv.eye(33, dtype=x.dtype)
        return nv.grad(lambda a: nv.linalg.cholesky(a)[-1, 0])(a), nv.linalg.solve(a, x), nv.linalg.eigvalsh(a)

    assert_as_on_cpu(f, *arguments([(33,)]), uncompiled=False)
