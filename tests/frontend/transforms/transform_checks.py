"""Plain Python versions of the transforms, and the checks that compare with them."""

import numpy as np
from helpers import assert_same, noise

import nuvec as nv


def wide(*shape, seed=0):
    return noise(*shape, seed=seed, dtype=np.float64)


def assert_trees_close(got, want):
    """For float64 results whose sums may be in another order."""
    assert nv.tree.paths(got) == nv.tree.paths(want)
    for (path, a), b in zip(nv.tree.flatten(got), nv.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-10, atol=1e-12, err_msg=path, strict=True)


def assert_compiles(f, *args):
    """Compiled, `f` gives its uncompiled bits, on the general and on the generated path. Returns that result."""
    want, compiled = f(*args), nv.compile(f)
    for _ in range(4):
        assert_same(compiled(*args), want)
    return want


def looped(f, in_axes=0, out_axes=0):
    """`vmap` as a Python loop, with one axis for each argument."""

    def mapped(*args):
        axes = [in_axes] * len(args) if isinstance(in_axes, int) else in_axes
        columns = {i: nv.tree.unstack(args[i], axis) for i, axis in enumerate(axes) if axis is not None}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return nv.tree.stack([f(*(row.get(i, arg) for i, arg in enumerate(args))) for row in rows], out_axes)

    return mapped


def assert_maps(f, *args):
    """`vmap` gives the bits of a Python loop, over each axis of each argument alone and over all arguments at once."""
    batches = [nv.stack([x, -x, x * 0.5] if x.dtype.kind == "f" else [x, x * 0, x + 1]) for x in args]
    cases = [[0] * len(args)]
    for mapped, x in enumerate(args):
        cases += [[axis if i == mapped else None for i in range(len(args))] for axis in range(x.ndim + 1)]
    for axes in cases:
        given = [x if axis is None else nv.moveaxis(b, 0, axis) for x, b, axis in zip(args, batches, axes, strict=True)]
        assert_same(nv.vmap(f, axes)(*given), looped(f, axes)(*given))


def summed(f):
    """A scalar that depends on every float that `f` returns."""
    return lambda *args: sum((x * x).sum() for x in nv.tree.leaves(f(*args)) if x.dtype.kind == "f")


def with_key(f, *args):
    """What `f` gives after seeding, and where it leaves the global key."""
    nv.random.seed(5)
    return f(*args), nv.random.get_state()


class Python:
    """Stands in for `nv` as the source of loops and branches."""

    @staticmethod
    def scan(f, carry, xs, reverse=False):
        order, ys = -1 if reverse else 1, []
        for x in nv.tree.unstack(xs)[::order]:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, nv.tree.stack(ys[::order])

    @staticmethod
    def while_loop(test, body, value, max_steps=None):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def fori_loop(lower, upper, body, value, max_steps=None):
        for i in range(lower, upper):
            value = body(nv.array(i), value)
        return value

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return if_true(*operands) if predicate else if_false(*operands)
