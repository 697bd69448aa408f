"""One table of every array op, with samples, an independent reference and invalid calls. `ROWS` is a list of `Row`.

    for row in ROWS:
        for dtype in row.dtypes:
            for args in row.samples(dtype) + row.large_samples(dtype):    # tuples of NumPy arrays
                got = row.function(*map(nv.array, args))                  # an array, or a sequence of them
                row.assert_right(got, args)                               # against NumPy or SciPy

    row.name             unique; its first word, `row.op`, is the public function, or "index"
    row.function         takes arrays only; axes and other options are bound. An op that makes an array from nothing
                         takes one that tells it the dtype, and builds on the default device
    row.dtypes           every dtype that the op takes; `row.refused` are those for which it raises `TypeError`
    row.samples(d)       small: first ordinary values with no empty axis, then empty and 0-d shapes, broadcasting,
                         and special values. Seeded, so the same on every call
    row.large_samples(d) sizes that cross vector and block edges; there may be none
    row.smooth_sample()  float64 arguments at which finite differences hold, or None if there is no derivative
    row.is_traceable     False if the result's shape depends on values, so that it can be neither compiled nor mapped
    row.invalid          pairs of a call without arguments and the built-in error that it raises

Arguments that are indices or masks keep their own dtype, whatever dtype is asked for.
"""

from importlib import import_module
from pkgutil import iter_modules

from op_table.row import ALL, FLOATS, INTEGERS, Row

_FAMILIES = sorted((module.name for module in iter_modules(__path__)), key=lambda name: name != "elementwise")
ROWS = [row for name in _FAMILIES for row in getattr(import_module(f"op_table.{name}"), "ROWS", ())]

__all__ = ["ALL", "FLOATS", "INTEGERS", "ROWS", "Row"]
