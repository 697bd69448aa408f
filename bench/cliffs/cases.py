"""A case is a subject in one dtype, layout and shape. Its neighbour differs from it in one of the three."""

from time import perf_counter
from typing import NamedTuple

import numpy as np

import nuvec as nv

DTYPES = ("float32", "float64", "bfloat16", "float16", "int32", "int8", "int64", "bool")
SHAPE = (512, 256)
_ELEMENTS = SHAPE[0] * SHAPE[1]
_SHORT = (2, 3, 5, 10, 20)
_ROW_EDGES = (8, 12, 16, 64, 160, 4096)  # a row of one more element is planned in another way
_SIZE_EDGES = (1 << 13, 1 << 15, 1 << 16, 1 << 18, 1 << 19)  # and so is an array of one row less


def _swapped(x):
    return x.swapaxes(0, -1)


# How a dense array is stored for each layout, and the view that gives its values back inside the program.
LAYOUTS = {
    "dense": (lambda x: x, lambda x, shape: x),
    "transposed": (_swapped, lambda x, shape: _swapped(x)),
    "other axis": (_swapped, lambda x, shape: _swapped(x)),  # as are the other arguments and the results
    "strided": (lambda x: x.repeat(2, -1), lambda x, shape: x[..., ::2]),
    "far strided": (lambda x: x.repeat(5, -1), lambda x, shape: x[..., ::5]),
    "reversed": (lambda x: x[..., ::-1], lambda x, shape: x[..., ::-1]),
    "broadcast": (lambda x: x[..., :1], nv.broadcast_to),
}


class Case(NamedTuple):
    dtype: str
    layout: str = "dense"
    shape: tuple = SHAPE

    def apart_from(self, other):
        return " ".join(str(mine) for mine, theirs in zip(self, other, strict=True) if mine != theirs)


def pairs(subject, varied, dtypes):
    """Each case with its neighbour. Layouts and sizes are tried in the subject's usual dtype and in `dtypes`."""
    known = [dtype for dtype in DTYPES if dtype in subject.dtypes] or sorted(subject.dtypes)[:1]
    if "dtype" in varied:
        yield from ((Case(dtype), Case(known[0])) for dtype in known[1:])
    for dtype in [dtype for dtype in known if dtype in dtypes or ("usual" in dtypes and dtype == known[0])]:
        usual = Case(dtype)
        if "layout" in varied:
            yield from ((Case(dtype, layout), usual) for layout in list(LAYOUTS)[1:])
        if "short" in varied and subject.is_linear:
            yield from ((Case(dtype, shape=(_ELEMENTS // length, length)), usual) for length in _SHORT)
        sizes = [((SHAPE[0], SHAPE[1] + step), SHAPE) for step in (-1, 1) if "size" in varied]
        if "threshold" in varied and subject.is_linear:
            sizes += [((_ELEMENTS // edge, edge + 1), (_ELEMENTS // edge, edge)) for edge in _ROW_EDGES]
            sizes += [((edge // 256 - 1, 256), (edge // 256, 256)) for edge in _SIZE_EDGES]
        for one, other in sizes:
            yield Case(dtype, shape=one), Case(dtype, shape=other)
            yield Case(dtype, shape=other), Case(dtype, shape=one)


def laid_out(arguments, layout):
    """The places of the arguments that take the layout: the first large one, or for the other axis all."""
    shapes = [x.shape if _is_numpy(x) and x.size else () for x in arguments]
    is_swapped = LAYOUTS[layout][0] is _swapped
    laid = [at for at, shape in enumerate(shapes) if len(shape) > 1 or (not is_swapped and shape > (SHAPE[1] * 2,))]
    return laid if layout == "other axis" else laid[:1]


class Program:
    """A case, compiled. `work` is the bytes of its arguments and results, with none counted as narrower than four.

    So float64 may take twice float32's time, as may a view of every other element, and int8 need only match int32.
    A broadcast argument counts in full.
    """

    def __init__(self, function, arguments, layout):
        store, view = LAYOUTS[layout]
        shapes = [x.shape if isinstance(x, np.ndarray) else () for x in arguments]
        laid = laid_out(arguments, layout)

        def run(*stored):
            results = function(*(view(x, shapes[place]) if place in laid else x for place, x in enumerate(stored)))
            return nv.tree.map(_swapped_like(shapes[laid[0]]), results) if layout == "other axis" else results

        stored = [store(x) if place in laid else x for place, x in enumerate(arguments)]
        self.arguments = [nv.array(np.ascontiguousarray(x) if x.ndim else x) if _is_numpy(x) else x for x in stored]
        self.compiled = nv.compile(run)
        self.results = [np.asarray(x) for x in nv.tree.leaves(self.compiled(*self.arguments))]
        read = nv.tree.leaves(arguments if layout == "broadcast" else stored)
        self.work = sum(x.size * max(x.dtype.itemsize, 4) for x in [*read, *self.results])

    def seconds(self, budget):
        """The best of at least three calls."""
        times = []
        while len(times) < 3 or sum(times) < budget:
            start = perf_counter()
            self.compiled(*self.arguments)
            times.append(perf_counter() - start)
        return min(times)


def _is_numpy(x):
    return isinstance(x, np.ndarray)


def _swapped_like(shape):
    return lambda y: _swapped(y) if y.ndim == len(shape) else y


def with_gradients(function):
    """The derivatives by all floats among the arguments. The results serve as their own cotangents."""

    def gradients(*arguments):
        places = [i for i, x in enumerate(arguments) if not isinstance(x, nv.Array) or x.dtype.kind not in "biu"]

        def of_floats(*floats):
            given = dict(zip(places, floats, strict=True))
            results = nv.tree.leaves(function(*(given.get(i, x) for i, x in enumerate(arguments))))
            return [y for y in results if y.dtype.kind not in "biu"]

        results, pullback = nv.vjp(of_floats, *(arguments[i] for i in places))
        return pullback(results)

    return gradients
