"""Draws from a given key, against a Threefry written in NumPy. Their distributions are tested elsewhere."""

import numpy as np
from scipy import special, stats

import nuvec as nv
from op_table.row import FLOATS, Row

KEY = np.array([0x13198A2E, 0x03707344], np.uint32)


def threefry(key, counter0, counter1):
    schedule = np.array([key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)], np.uint32)
    x, y = np.uint32([counter0]) + schedule[0], np.uint32([counter1]) + schedule[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (y << rotation | y >> 32 - rotation)
        x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + np.uint32(group)
    return x[0], y[0]


def words(key, shape):
    """One uint64 for each element."""
    high, low = threefry(key, np.arange(np.prod(shape, dtype=int)), 0)
    return (high.astype(np.uint64) << 32 | low).reshape(shape)


def unit(key, shape, dtype, *, is_open=False):
    digits = np.finfo(dtype).nmant + 1
    return (words(key, shape) >> 64 - digits | np.uint64(is_open)) * 2.0**-digits


def draw(name, function, reference, **options):
    forms, large = ([[KEY, shape] for shape in shapes] for shapes in ([(3, 5), (0, 3), ()], [(64,), (70_001,)]))
    return Row(name, function, reference, forms, large, **options)


def float_rows(dtype):
    close = {"dtypes": (dtype,), "tolerance": 8, "cancels": True}
    return [
        draw(
            f"random.uniform {dtype}",
            lambda key, low: nv.random.uniform(low, 4, key=key),
            lambda key, low: low + (4 - low) * unit(key, low.shape, dtype),
            **close,
        ),
        draw(
            f"random.normal {dtype}",
            lambda key, mean: nv.random.normal(loc=mean, scale=2, key=key),
            lambda key, mean: mean + 2 * special.ndtri(unit(key, mean.shape, dtype, is_open=True)),
            **close,
        ),
        draw(
            f"random.bernoulli {dtype}",
            lambda key, p: nv.random.bernoulli(p, key=key),
            lambda key, p: unit(key, p.shape, dtype) < p,
            dtypes=(dtype,),
            domain=(0, 1),
            is_smooth=False,
        ),
    ]


def scaled(name, law):
    return Row(
        f"random.{name}",
        lambda key, scale: getattr(nv.random, name)(scale=scale, key=key),
        lambda key, scale: scale * law(unit(key, scale.shape, nv.float64, is_open=True)),
        [[KEY, shape] for shape in [(3, 5), (0, 3), ()]],
        dtypes=(nv.float64,),
        domain=(1, 3),
        tolerance=256,
        cancels=True,
        invalid=[(lambda: getattr(nv.random, name)(3, nv.int32), TypeError)],
    )


def one_trial(key, p):
    is_first = unit(np.ravel(threefry(key, 0, 1)), p.shape, nv.float64, is_open=True) > 1 - p
    return np.stack([is_first, ~is_first], -1).astype(np.int64)


ROWS = [
    scaled("laplace", stats.laplace.ppf),
    scaled("logistic", stats.logistic.ppf),
    scaled("cauchy", stats.cauchy.ppf),
    scaled("exponential", stats.expon.isf),
    Row(
        "random.permutation",
        lambda key, x: nv.random.permutation(x, key=key),
        lambda key, x: x[np.argsort(words(key, len(x)).view(np.int64))],
        [[KEY, (5, 2)], [KEY, (0,)]],
        dtypes=(nv.float32,),
    ),
    Row(
        "random.choice",
        lambda key, p: nv.random.choice(nv.cumsum(nv.ones_like(p, nv.int64)) - 1, 6, p=p, key=key),
        lambda key, p: np.searchsorted(np.cumsum(p), unit(key, 6, nv.float64) * p.sum()),
        [[KEY, (5,)], [KEY, (1,)]],
        dtypes=(nv.float32,),
        domain=(0, 1),
        invalid=[(lambda: nv.random.choice(2, 3, replace=False), ValueError)],
    ),
    Row(  # with one trial, the first outcome is a Bernoulli draw by inversion
        "random.multinomial",
        lambda key, p: nv.random.multinomial(1, nv.stack([p, 1 - p], -1), key=key),
        one_trial,
        [[KEY, (20,)], [KEY, (0,)]],
        dtypes=(nv.float64,),
        domain=(0, 0.5),
        is_smooth=False,
    ),
    *(row for dtype in FLOATS for row in float_rows(dtype)),
    draw(
        "random.randint",
        lambda key, low: nv.random.randint(low, 1000, key=key),
        lambda key, low: np.int64(low + (words(key, low.shape).astype(object) * (1000 - low).astype(object) >> 64)),
        dtypes=(nv.int32, nv.int64),
    ),
    Row(
        "random.split",
        lambda key: nv.random.split(key, 5),
        lambda key: np.stack(threefry(key, np.arange(5), 1), axis=1),
        [[KEY]],
        dtypes=(nv.uint32,),
    ),
]
