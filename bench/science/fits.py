"""Many small least-squares fits at once."""

import numpy as np

from bench.case import Case

_RTOL = 1e-8  # of the last step, as nuvec's default


def _by_hand(residuals, start):
    """Marquardt's loop on the normal equations, with no safeguards. It is faster than any setting of optimistix."""
    import jax
    import jax.numpy as jnp

    def step(state):
        p, damping, _ = state
        r, jacobian = residuals(p), jax.jacfwd(residuals)(p)
        normal = jacobian.T @ jacobian
        change = -jnp.linalg.solve(normal + damping * jnp.diag(jnp.diag(normal)), jacobian.T @ r)
        is_better = jnp.sum(residuals(p + change) ** 2) < jnp.sum(r**2)
        goes_on = jnp.any(abs(change) > _RTOL * abs(p))
        return jnp.where(is_better, p + change, p), jnp.where(is_better, damping / 10, damping * 10), goes_on

    return jax.lax.while_loop(lambda state: state[2], step, (jnp.asarray(start), 1e-3, True))[0]


def _by_optimistix(residuals, start):
    import lineax
    import optimistix

    solver = optimistix.LevenbergMarquardt(_RTOL, _RTOL, linear_solver=lineax.Normal(lineax.Cholesky()))
    return optimistix.least_squares(lambda p, _: residuals(p), solver, start, throw=False).value


def _by_torch(residuals, start, ys):
    """The same loop over the whole batch."""
    import torch

    values, jacobians = torch.vmap(residuals), torch.vmap(torch.func.jacfwd(residuals))
    p, damping = torch.tensor(start).expand(len(ys), -1), torch.full((len(ys), 1), 1e-3, dtype=ys.dtype)
    goes_on = torch.ones_like(damping, dtype=bool)
    while goes_on.any():
        r, jacobian = values(p, ys), jacobians(p, ys)
        normal = jacobian.mT @ jacobian
        damped = normal + torch.diag_embed(damping * normal.diagonal(0, 1, 2))
        change = -torch.linalg.solve(damped, jacobian.mT @ r[..., None])[..., 0]
        is_better = goes_on & (values(p + change, ys).square().sum(1, True) < r.square().sum(1, True))
        goes_on &= (abs(change) > _RTOL * abs(p)).any(1, True)
        p, damping = torch.where(is_better, p + change, p), torch.where(is_better, damping / 10, damping * 10)
    return p


def fits(count=500, points=50, parameters=3, spelling=1):
    """Of a decay on a background, with a peak for each three further parameters. In spelling 2 JAX uses optimistix."""
    t, centres = np.linspace(0, 4, points), np.linspace(0, 4, parameters // 3 + 1)[1:-1]
    start = np.array([1.5, 1, 0.3, *(x for centre in centres for x in (1, centre, 0.2))])

    def model(xp, p, t=t):
        peaks = (p[i] * xp.exp(-(((t - p[i + 1]) / p[i + 2]) ** 2)) for i in range(3, len(start), 3))
        return sum(peaks, p[0] * xp.exp(-p[1] * t) + p[2])

    def curves(random):
        spreads = np.array([0.5, 0.5, 0.5, *[0.3, 0.03, 0.2] * len(centres)])
        truths = start * (1 + spreads * random.uniform(-1, 1, (count, len(start))))
        return [model(np, truths.T[..., None]) + random.normal(0, 0.02, (count, points))]

    def with_nuvec():
        import nuvec as nv

        return nv.compile(nv.vmap(lambda y: nv.optimize.least_squares(lambda p: model(nv, p) - y, start).x))

    def with_jax():
        import jax

        solve = _by_hand if spelling == 1 else _by_optimistix
        return jax.jit(jax.vmap(lambda y: solve(lambda p: model(jax.numpy, p) - y, start)))

    def with_torch():
        import torch

        times = torch.tensor(t)
        return lambda ys: _by_torch(lambda p, y: model(torch, p, times) - y, start, ys)

    title = f"{count:,} Levenberg-Marquardt fits under `vmap`, {len(start)} parameters, {points:,} points"
    title += ", beside optimistix" * (spelling != 1)
    peers = {"nuvec": with_nuvec, "jax": with_jax, "torch": with_torch}
    return Case(title, peers, curves, target=3, kind="science", dtype=np.float64, tolerance=1e-5)


CASES = [fits]
OTHER_SIZES = [
    f"fits:{size}"
    for size in ("spelling=2", "points=12", "points=1000", "count=20", "parameters=6", "parameters=15,points=200")
]
