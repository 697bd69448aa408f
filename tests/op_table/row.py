"""A row of the table: how its samples are drawn, and how a result is judged."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

import nuvec as nv
from nuvec._core.base.dtypes import complex_dtype, float_info, is_complex, is_float, is_half, is_inexact, real_dtype

BOOL = (nv.bool_,)
INTEGERS = (nv.int8, nv.int16, nv.int32, nv.int64, nv.uint8, nv.uint16, nv.uint32, nv.uint64)
FLOATS = (nv.float32, nv.float64)
NUMBERS = INTEGERS + FLOATS
ALL = BOOL + NUMBERS
HALVES = (nv.float16, nv.bfloat16)  # these four are tried on every row that takes floats
COMPLEX = (nv.complex64, nv.complex128)


def ones(*shape, dtype=nv.float32):
    return nv.ones(shape, dtype)


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_complex(dtype):
        parts = [0, 0.5, 1, -1.5, -3]
        return np.array([complex(re, im) for re in parts for im in parts], dtype)
    if is_float(dtype):
        info = float_info(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 1e-4, 0.5, 1, 1.5, 2.5, 3, 30, 200, 2.0**31, info.max, np.inf]
        with np.errstate(over="ignore"):
            return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, 100, info.max - 1, info.max]
    return np.array(values + ([-1, -2, -7, info.min + 1, info.min] if info.min else []), dtype)


def every_combination(dtype, count):
    """`count` flat arguments that pair each special value with each."""
    return tuple(grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * count))


def _in_double(x, own_float):
    return x.astype(np.complex128) if is_complex(x.dtype) else x.astype(own_float).astype(np.float64)


@attrs.frozen(eq=False)
class Row:
    """A form in `forms` or `large` has an entry per argument: a shape to fill with the dtype, or a fixed array."""

    name: str
    function: Callable
    reference: Callable  # gets float64 in place of float32
    forms: Sequence
    large: Sequence = ()
    special: Callable | None = None  # from a dtype to one more tuple of arguments
    dtypes: tuple = ALL
    refused: tuple = ()
    domain: tuple = (-3, 3)  # of ordinary floats
    floating: bool = False  # integers are converted to the default float first
    rounds_integers: bool = True  # else only the result has that float
    result: np.dtype | None = None  # where it is not the reference's, narrowed to the arguments' float
    tolerance: float = 0  # in units of the result's epsilon; with 0, the signs of zeros count too
    cancels: bool = False  # the tolerance is relative to the largest result, not to each
    is_smooth: bool = True
    is_traceable: bool = True
    invalid: Sequence = ()

    @property
    def op(self):
        return self.name.split()[0]

    def __repr__(self):
        return self.name

    def _filled(self, form, dtype):
        random = np.random.default_rng(7)

        def draw(shape):
            if is_complex(dtype):
                return np.asarray(random.uniform(*self.domain, (*shape, 2)) @ [1, 1j]).astype(dtype)
            if is_float(dtype):
                return random.uniform(*self.domain, shape).astype(dtype)
            return random.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape).astype(dtype)

        return tuple(entry.copy() if isinstance(entry, np.ndarray) else draw(entry) for entry in form)

    def samples(self, dtype):
        return self.ordinary_samples(dtype) + ([self._special(dtype)] if self.special else [])

    def ordinary_samples(self, dtype):
        return [self._filled(form, dtype) for form in self.forms]

    def _special(self, dtype):
        if dtype is not nv.bfloat16 or dtype in self.dtypes:
            return self.special(dtype)
        with np.errstate(all="ignore"):  # it has float32's range, and NumPy does not know it for a float
            return tuple(x.astype(dtype) if x.dtype == nv.float32 else x for x in self.special(nv.float32))

    def large_samples(self, dtype):
        return [self._filled(form, dtype) for form in self.large]

    def smooth_sample(self):
        return self._filled(self.forms[0], nv.float64) if self.is_smooth and nv.float64 in self.dtypes else None

    def expected(self, args):
        """The reference's results, as a list, in the dtypes that nuvec should give."""
        floats = [real_dtype(x.dtype) for x in args if is_inexact(x.dtype)]
        own_float = nv.result_type(*floats, 1.0)
        first = own_float if self.rounds_integers else nv.float64
        args = [_in_double(x, first) if self.floating or is_inexact(x.dtype) else x for x in args]
        own = {"f": own_float, "c": complex_dtype(own_float)}
        with np.errstate(all="ignore"):
            results = self.reference(*args)
            results = [np.asarray(x) for x in (results if isinstance(results, list | tuple) else [results])]
            if self.result is not None:
                return [x.astype(self.result) for x in results]
            return [x.astype(own.get(x.dtype.kind, x.dtype)) for x in results]

    def assert_right(self, results, args):
        label = f"{self.name} of {', '.join(f'{x.dtype} {x.shape}' for x in args)}"
        for got, want in zip(map(np.asarray, nv.tree.leaves(results)), self.expected(args), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), label
            dtype, tolerance = want.dtype, self.tolerance
            if is_half(dtype):  # float32's error is too small to see, but it can tip the one rounding
                got, want, tolerance = got.astype(np.float64), want.astype(np.float64), min(np.ceil(tolerance), 2)
            elif any(is_complex(x.dtype) for x in args):  # even a product takes several roundings
                tolerance = max(tolerance, 4)
            if is_inexact(dtype) and tolerance:
                info = float_info(dtype)
                floor = np.abs(want[np.isfinite(want)]).max(initial=1) if self.cancels else info.tiny
                slack = tolerance * float(info.eps)
                np.testing.assert_allclose(got, want, rtol=slack, atol=slack * float(floor), err_msg=label)
            else:
                np.testing.assert_array_equal(got, want, err_msg=label)
                signs = [np.signbit(x.real[x == 0]) for x in (got, want)]
                assert np.array_equal(*signs), f"signs of 0 in {label}"
