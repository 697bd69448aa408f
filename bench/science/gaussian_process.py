"""Dense linear algebra above the small sizes."""

import numpy as np

from bench.case import Case


def gaussian_process(points=1000, spelling=1, bits=64):
    """The likelihood and its gradient by the kernel's length, scale and noise. Spelling 2 has `solve` and `slogdet`."""
    by = "cholesky" if spelling == 1 else "slogdet"

    def data(random):
        x = np.sort(random.uniform(0, 10, points))
        return [x, np.sin(x) + 0.1 * random.standard_normal(points), np.eye(points)]

    def loss(xp, solve_lower, x, y, identity, logs):
        length, scale, noise = xp.exp(0.1 * logs)
        covariance = scale * xp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 0.1 * noise * identity
        if by == "slogdet":
            return (y @ xp.linalg.solve(covariance, y) + xp.linalg.slogdet(covariance)[1]) / 2
        root = xp.linalg.cholesky(covariance)
        whitened = solve_lower(root, y)
        return whitened @ whitened / 2 + xp.log(xp.linalg.diagonal(root)).sum()

    def with_nuvec(*data):
        import nuvec as nv

        return nv.compile(nv.value_and_grad(lambda logs: loss(nv, nv.linalg.solve_triangular, *data, logs)))

    def with_jax(*data):
        import jax

        def solve_lower(a, b):
            return jax.scipy.linalg.solve_triangular(a, b, lower=True)

        slope = jax.jit(jax.value_and_grad(lambda logs, *data: loss(jax.numpy, solve_lower, *data, logs)))
        return lambda logs: slope(logs, *data)

    def with_torch(*data, compiles=False):
        import torch

        def solve_lower(a, b):
            return torch.linalg.solve_triangular(a, b[:, None], upper=False)[:, 0]

        forward = torch.compile(loss) if compiles else loss

        def run(logs):
            value = forward(torch, solve_lower, *data, logs := logs.detach().requires_grad_())
            return value.detach(), *torch.autograd.grad(value, logs)

        return run

    compiled = {"torch.compile": lambda *data: with_torch(*data, compiles=True)}
    return Case(
        f"gradient of a Gaussian process's likelihood, {points:,} points, by {by}, float{bits}",
        {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch, **compiled},
        [(3,)],
        flops=points**3 * (1 if by == "cholesky" else 2),
        target=1.5,
        weights=data,
        kind="science",
        dtype=np.dtype(f"float{bits}").type,
        tolerance=1e-8 if bits == 64 else 1e-2,
    )


CASES = [gaussian_process]
OTHER_SIZES = [
    f"gaussian_process:{size}" for size in ("spelling=2", "bits=32", "points=40", "points=200", "points=3000")
]
