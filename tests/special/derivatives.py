"""Compares derivatives with differences taken in mpmath."""

import mpmath as mp
import numpy as np

import nuvec as nv


def by_each(f, places):
    """The derivatives of an element-wise function, in reverse mode."""
    return nv.grad(lambda *args: f(*args).sum(), tuple(places))


def along_all(f, places):
    """The sum of those derivatives, in forward mode."""

    def moved(step, args):
        return f(*(x + step if place in places else x for place, x in enumerate(args)))

    return lambda *args: nv.jvp(lambda step: moved(step, args), (np.float64(0),), (np.float64(1),))[1]


def difference(exact, places, point, steps):
    """Central, by each of the places in turn."""
    if not places:
        return exact(*point)
    i, *others = places
    up, down = (
        difference(exact, others, [*point[:i], point[i] + h, *point[i + 1 :]], steps) for h in (steps[i], -steps[i])
    )
    return (up - down) / (2 * steps[i])


def assert_derivatives(f, exact, points, places=None, order=2):
    """The value, the gradient, and the sums of the Hessian's rows, from one program."""
    points = np.array(points, np.float64).reshape(len(points), -1)
    places = places or range(points.shape[1])

    def joined(*args):
        second = by_each(along_all(f, places), places)(*args) if order == 2 else ()
        return f(*args), by_each(f, places)(*args), second

    def at(*by):
        pairs = zip(points.tolist(), (np.where(points, abs(points), 1) * 1e-15).tolist(), strict=True)
        return np.array([float(difference(exact, by, [*map(mp.mpf, point)], steps)) for point, steps in pairs])

    value, firsts, seconds = nv.tree.map(np.asarray, nv.compile(joined)(*points.T.copy()))
    with mp.workdps(65):
        np.testing.assert_allclose(value, at(), 1e-12)
        for place, first in zip(places, firsts, strict=True):
            np.testing.assert_allclose(first, at(place), 1e-10, 1e-28, err_msg=f"by {place}")
        for place, first, second in zip(places, firsts, seconds, strict=False):
            terms = np.array([at(place, other) for other in places])
            assert (abs(second - terms.sum(0)) <= 1e-9 * abs(terms).sum(0) + 1e-14 * abs(first) + 1e-25).all(), place
