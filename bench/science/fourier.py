"""Fourier transforms."""

import numpy as np

from bench.case import Case


def spectral_steps(size=256, steps=20, bits=32):
    """Diffusion in Fourier space, and a reaction in real space."""

    def damping(_):
        waves = np.fft.fftfreq(size)[:, None] ** 2 + np.fft.rfftfreq(size) ** 2
        return [np.exp(-waves)]

    def step(xp, factors, u):
        return xp.fft.irfft2(xp.fft.rfft2(u + 0.01 * (u - u * u * u)) * factors, (size, size))

    def with_nuvec(factors):
        import nuvec as nv

        return nv.compile(lambda u: nv.scan(lambda u, _: (step(nv, factors, u), None), u, None, length=steps)[0])

    def with_jax(factors):
        import jax

        return jax.jit(lambda u: jax.lax.scan(lambda u, _: (step(jax.numpy, factors, u), None), u, length=steps)[0])

    def with_torch(factors):
        import torch

        def run(u):
            for _ in range(steps):
                u = step(torch, factors, u)
            return u

        return run

    return Case(
        f"{steps} steps of rfft2 and irfft2 on {size} x {size}, float{bits}",
        {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch},
        [(size, size)],
        flops=steps * 4 * size**2 * np.log2(size**2),
        target=1.25,
        weights=damping,
        kind="science",
        dtype=np.dtype(f"float{bits}").type,
    )


CASES = [spectral_steps]
OTHER_SIZES = ["spectral_steps:size=360", "spectral_steps:bits=64"]
