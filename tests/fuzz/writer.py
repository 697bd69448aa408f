"""Writes a program as Python source. Each line is run as it is written, so every value at hand is known."""

import copy
import traceback
from collections import Counter
from contextlib import contextmanager
from itertools import count
from math import prod
from pathlib import Path

import attrs
import numpy as np
from op_table import ROWS
from op_table.indexing import assigned, combined
from op_table.row import ALL, COMPLEX, HALVES, special_values

import nuvec as nv
from nuvec._core.base.dtypes import is_inexact

DTYPES = (*ALL, *HALVES, *COMPLEX)
MAX_SIZE = 300_000
FLAVOURS = ("ordinary", "tied", "special")


class Refused(Exception):
    """The step does not fit the values at hand."""


def is_refusal(error):
    """Whether nuvec blames the program. The checked mode and a lack of memory do not."""
    return isinstance(error, nv.Error) and not isinstance(error, nv.DeviceError)


def changed(x, index, how, values):
    if isinstance(x, nv.Array):
        return getattr(x.at[index], how)(values)
    values = np.broadcast_to(values, x[index].shape)  # `ufunc.at` reads past the end of a row that it should repeat
    return assigned(x, index, values) if how == "set" else combined(how, x, index, values)


def in_place(x, index, values):
    """The handle that changes, and one that must not."""
    x, before = copy.copy(x), x[...]
    x[index] += values
    return x, before


NAMES = {"nv": nv, "xp": nv, "np": np, "leaves": nv.tree.leaves, "changed": changed, "in_place": in_place}
NAMES["ops"] = {row.name: row.function for row in ROWS}


def filled(rng, shape, dtype, flavour):
    if flavour == "tied" or not is_inexact(dtype):
        low, high = (-2, 3) if flavour == "tied" else (-9, 10)
        values = rng.integers(*((0, 2) if dtype.kind == "b" else (0 if dtype.kind == "u" else low, high)), shape)
    else:
        values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    values = np.array(values).astype(dtype)
    if flavour == "special":  # few enough that most rows of a reduction have none
        chosen = rng.random(shape) < 1.5 / (2 + values.size**0.5)
        for part in (values.real, values.imag) if dtype.kind == "c" else (values,):
            part[chosen] = rng.choice(special_values(part.dtype), np.sum(chosen))
    return values


@attrs.frozen(eq=False)
class Value:
    name: str
    array: nv.Array

    def __getattr__(self, name):
        return getattr(self.array, name)

    def __repr__(self):
        return self.name


class Writer:
    def __init__(self, dtype, extents, flavour):
        self.dtype, self.extents, self.flavour = dtype, extents, flavour
        self.rng = None  # each step brings its own
        self.lines, self.values, self.used = [], [], set()  # of the function that is being written
        self.inputs, self.fixed = [], set()  # the fixed ones are indices or keys, which other data would spoil
        self.enclosing = []  # the transforms and loops around that function
        self.traits, self.counts = set(), Counter()
        self.names, self._numbers = dict(NAMES), count()

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def named(self, array):
        value = Value(f"v{next(self._numbers)}", array)
        self.names[value.name] = array
        return value

    def given(self, data, *, is_fixed=False):
        self.inputs.append(value := self.named(nv.array(data)))
        self.fixed.update([value] * is_fixed)
        return value

    def fresh(self, shape=None, dtype=None):
        while shape is None or prod(shape) > MAX_SIZE:
            shape = tuple(self.choose(self.extents) for _ in range(self.choose([1, 2, 2, 2, 3, 3, 4])))
        return self.given(filled(self.rng, shape, dtype or self.dtype, self.flavour))

    def pick(self, suits=lambda x: True):
        """Mostly a recent value, so that chains form."""
        found = [x for x in self.values if suits(x) and (x.size or self.chance(0.3))]
        if not found:
            self.values.append(x := self.fresh())
            return x if suits(x) else self.fresh((3, 2, 3))
        return found[-min(self.rng.geometric(0.55), len(found))]

    def partner(self, x, shape=None):
        """A value of the dtype of `x` that broadcasts to the shape, which by default is that of `x`."""
        shape = x.shape if shape is None else shape
        fitting = [y for y in self.values if y.ndim <= len(shape) and _broadcasts(y.shape, shape)]
        if fitting and self.chance(0.7):
            return self.cast(self.choose(fitting), x.dtype)
        if self.chance(0.5):
            shape = tuple(1 if self.chance(0.4) else n for n in shape[self.rng.integers(len(shape) + 1) :])
        return self.fresh(shape, x.dtype)

    def spelled(self, shape, *near):
        """Each size as that of a value which has it, so that the program works for other sizes too."""
        known = [*near, *self.inputs, *self.values]
        sizes = (next((f"{x}.shape[{x.shape.index(n)}]" for x in known if n > 1 and n in x.shape), n) for n in shape)
        return f"({''.join(f'{size}, ' for size in sizes)})"

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        real = ".real" if x.dtype.kind == "c" and dtype.kind != "c" else ""
        return self.line(f"{x}{real}.astype('{dtype}')", x)[0]

    def fitted(self, x, shape, dtype):
        if x.shape != shape and not x.size:
            return self.fresh(shape, dtype)
        return self.cast(x if x.shape == shape else self.line(f"xp.resize({x}, {self.spelled(shape)})", x)[0], dtype)

    def evaluate(self, expression, **names):
        """The arrays that an expression gives. Errors of nuvec's own, or of a row's adapter, are refusals."""
        nv.random.seed(0)
        try:
            results = nv.tree.leaves(eval(expression, self.names, names))
            if len(results) > 8 or any(x.size > MAX_SIZE or x.ndim > 6 for x in results):
                raise Refused("too large")
            nv.eval(results)
        except Exception as error:
            origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if is_refusal(error) or origin.parent.name == "op_table":
                raise Refused(str(error)) from error
            if not isinstance(error, Refused):
                self.lines.append(expression)
            raise
        return results

    def line(self, expression, *operands):
        results = [self.named(x) for x in self.evaluate(expression)]
        if not results:
            raise Refused("no result")
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
        self.lines.append(f"{results} = leaves({expression})  # {types}")
        self.values += results
        self.used.update(operands)
        if any(map(is_double, operands)) and any(is_inexact(x.dtype) and not is_double(x) for x in results):
            self.traits.add("rough")  # finite differences would see the rounding
        return results

    @contextmanager
    def function(self, purpose, *arguments):
        """Lines go into a nested function, of which `arguments` are a sample. The last must be a `return`."""
        name, parameters = f"f{next(self._numbers)}", [self.named(x) for x in arguments]
        lines, values = self.lines, self.values
        self.lines, self.values = [], values + parameters
        self.enclosing.append(purpose)
        try:
            yield name, parameters
            definition = indented(name, parameters, self.lines)
            exec("\n".join(definition), self.names)
            lines += definition
        except Refused:
            raise
        except Exception:
            lines += indented(name, parameters, self.lines)  # for the report
            raise
        finally:
            self.lines, self.values = lines, values
            self.enclosing.pop()

    def loose_ends(self, since=0):
        """The values that nothing uses, and a few that something does."""
        return [x for x in self.values[since:-1] if x not in self.used or self.chance(0.2)] + self.values[-1:]


def indented(name, parameters, lines):
    return [f"def {name}({', '.join(map(str, parameters))}):", *(f"    {line}" for line in lines)]


def _broadcasts(small, large):
    return all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def is_double(x):
    return x.dtype in (nv.float64, nv.complex128)
