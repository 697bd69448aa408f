"""Linear algebra on small matrices, in loops and in batches."""

import numpy as np

from bench.case import Case


def kalman(state=4, observed=2, steps=1000):
    """The gradient of the negative log likelihood, by the model's four matrices."""

    def model(random):
        turn = 0.95 * np.linalg.qr(random.standard_normal((state, state))).Q
        return [turn, random.standard_normal((observed, state)), 0.1 * np.eye(state), 0.5 * np.eye(observed)]

    def loss(xp, scan, matrices, ys):
        a, h, q, r = matrices

        def step(carry, y):
            mean, covariance = a @ carry[0], a @ carry[1] @ a.T + q
            miss, spread = y - h @ mean, h @ covariance @ h.T + r
            gain, root = xp.linalg.solve(spread, h @ covariance).T, xp.linalg.cholesky((spread + spread.T) / 2)
            term = miss @ xp.linalg.solve(spread, miss) / 2 + xp.log(xp.diagonal(root)).sum()
            return (mean + gain @ miss, covariance - gain @ spread @ gain.T), term

        return scan(step, (xp.zeros(state, dtype=a.dtype), xp.eye(state, dtype=a.dtype)), ys)[1].sum()

    def with_nuvec(*matrices):
        import nuvec as nv

        slope = nv.compile(nv.grad(lambda matrices, ys: loss(nv, nv.scan, matrices, ys)))
        return lambda ys: slope(matrices, ys)

    def with_jax(*matrices):
        import jax

        slope = jax.jit(jax.grad(lambda matrices, ys: loss(jax.numpy, jax.lax.scan, matrices, ys)))
        return lambda ys: slope(matrices, ys)

    def with_torch(*matrices):
        import torch

        def scan(step, carry, ys):
            terms = []
            for y in ys:
                carry, term = step(carry, y)
                terms.append(term)
            return carry, torch.stack(terms)

        matrices = [x.requires_grad_() for x in matrices]
        return lambda ys: torch.autograd.grad(loss(torch, scan, matrices, ys), matrices)

    title = f"Gradient of a Kalman filter's likelihood: state {state}, {observed} observed, {steps:,} steps"
    peers = {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch}
    return Case(title, peers, [(steps, observed)], target=10, weights=model, kind="science", dtype=np.float64)


def _batch(name, use, size, count, target=None, sides=()):
    """`use(linalg, a, *sides)` on positive definite matrices."""

    def inputs(random):
        a = random.standard_normal((count, size, size))
        return [a @ a.mT + np.eye(size), *(random.standard_normal((count, *shape)) for shape in sides)]

    def with_nuvec():
        import nuvec as nv

        return nv.compile(lambda *arrays: use(nv.linalg, *arrays))

    def with_jax():
        import jax

        return jax.jit(lambda *arrays: use(jax.numpy.linalg, *arrays))

    def with_torch():
        import torch

        return lambda *arrays: use(torch.linalg, *arrays)

    peers = {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch}
    return Case(
        f"{count:,} `{name}` of {size} by {size}", peers, inputs, target=target, kind="science", dtype=np.float64
    )


def solves(size=3, count=50_000):
    return _batch("solve", lambda linalg, a, b: linalg.solve(a, b), size, count, 3, [(size, 1)])


def eighs(size=3, count=20_000):
    def decomposed(linalg, a):
        values, vectors = linalg.eigh(a)
        return values, abs(vectors)  # the signs are arbitrary

    return _batch("eigh", decomposed, size, count, 3)


CASES = [kalman, solves, eighs]
OTHER_SIZES = [
    *(f"kalman:state={state},observed={state // 2}" for state in (6, 8, 16)),
    *(f"{name}:size={size},count=2000" for name in ("solves", "eighs") for size in (8, 16)),
]
