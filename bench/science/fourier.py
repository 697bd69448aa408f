"""Fourier transforms."""

import numpy as np

from bench.case import Case


def spectral_steps(size=256, axes=2, steps=20, bits=32):
    """Diffusion in Fourier space, and a reaction in real space."""
    shape, suffix = (size,) * axes, {1: "", 2: "2"}.get(axes, "n")

    def damping(_):
        waves = np.meshgrid(*[np.fft.fftfreq(size)] * (axes - 1), np.fft.rfftfreq(size), indexing="ij")
        return [np.exp(-sum(np.square(waves)))]

    def step(xp, factors, u):
        return xp.fft.irfftn(xp.fft.rfftn(u + 0.01 * (u - u * u * u)) * factors, shape)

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
        f"{steps} steps of rfft{suffix} and irfft{suffix} on {' x '.join(map(str, shape))}, float{bits}",
        {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch},
        [shape],
        flops=steps * 4 * size**axes * np.log2(size**axes),
        target=1.25,
        weights=damping,
        kind="science",
        dtype=np.dtype(f"float{bits}").type,
    )


def _transform(name, batch, size, bits):
    def draw(rng):
        parts = rng.standard_normal((batch, size, 2), f"float{bits}")
        return [parts[..., 0] if name == "rfft" else parts.view(f"complex{2 * bits}")[..., 0]]

    def with_nuvec():
        import nuvec as nv

        return nv.compile(getattr(nv.fft, name))

    def with_jax():
        import jax

        return jax.jit(getattr(jax.numpy.fft, name))

    def with_torch():
        import torch

        return getattr(torch.fft, name)

    return Case(
        f"{name} of {batch:,} x {size:,}, float{bits}",
        {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch},
        draw,
        flops=(2 if name == "rfft" else 4) * batch * size * np.log2(size),
        kind="science",
        dtype=np.dtype(f"float{bits}").type,
    )


def fft(batch=1, size=2**20, bits=32):
    return _transform("fft", batch, size, bits)


def rfft(batch=1000, size=1024, bits=32):
    return _transform("rfft", batch, size, bits)


CASES = [spectral_steps, fft, rfft]
OTHER_SIZES = [
    *(f"spectral_steps:{sizes}" for sizes in ("size=360", "size=225", "bits=64", "size=64,axes=3", "size=1024,axes=1")),
    *(f"fft:{sizes}" for sizes in ("size=100000,bits=64", "size=10007", "batch=20000,size=16", "batch=100,size=4096")),
    "fft:batch=100,size=1009",
    "rfft:batch=1000,size=375",
    "rfft:batch=1,size=1000000",
]
