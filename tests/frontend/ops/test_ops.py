"""Every row of the op table: right values, one answer however it is run, right derivatives, and clear errors."""

import importlib
import inspect
import pkgutil
from contextlib import suppress
from functools import reduce

import numpy as np
import pytest
from helpers import assert_same
from op_table import ROWS
from promotion import NEVER, hot_at

import nuvec as nv
from nuvec._core.graph.primitive import Primitive
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import GUARD
from nuvec._core.primitives.quantization import QUANTIZED_MATMUL
from nuvec._frontend.ops import inspection

TRACEABLE = [row for row in ROWS if row.is_traceable]
SMOOTH = [row for row in ROWS if row.smooth_sample() is not None]
# These give no arrays, and have tests of their own.
NO_ARRAY_OPS = {"einsum_path", "linalg.LinAlgError", "linalg.set_num_threads"}
NO_ARRAY_OPS |= set(inspection.__all__)


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=repr)


def usual_dtype(row):
    """Layouts and batching rules do not depend on the dtype, and each kernel takes time to compile."""
    return next(dtype for dtype in (nv.float32, nv.int32, *row.dtypes) if dtype in row.dtypes)


def run(row, args):
    return row.function(*map(nv.array, args))


@each(ROWS)
def test_values_and_dtypes(row):
    for dtype in row.dtypes:
        for args in row.samples(dtype) + (row.large_samples(dtype) if dtype is usual_dtype(row) else []):
            row.assert_right(run(row, args), args)


@each(TRACEABLE)
def test_compiled_bits_equal_uncompiled(row):
    for dtype in row.dtypes:
        samples = row.samples(dtype)
        if dtype is usual_dtype(row):
            samples += row.large_samples(dtype)
        else:
            samples = [samples[-1 if row.special else 0]]
        for args in samples:
            assert_same(nv.compile(row.function)(*args), run(row, args))


def transposed(x):
    return np.ascontiguousarray(x.T).reshape(x.shape[::-1]), lambda stored: stored.T


def sliced(x):
    """Backwards along the last axis, with gaps and an offset."""
    if not x.ndim:
        return np.stack([x, x]), lambda stored: stored[1]
    return np.repeat(x[..., ::-1], 2, -1), lambda stored: stored[..., ::-2]


@each(ROWS)
def test_layout_changes_no_bit(row):
    args = row.samples(usual_dtype(row))[0]
    for layout in (transposed, sliced):
        stored, restorers = zip(*map(layout, args), strict=True)

        def on_views(*arrays, restorers=restorers):
            return row.function(*(restore(x) for restore, x in zip(restorers, arrays, strict=True)))

        for function in (on_views, nv.compile(on_views)) if row.is_traceable else (on_views,):
            assert_same(function(*map(nv.array, stored)), run(row, args))


def mappings(args):
    """Every argument over each axis in turn, and then each argument alone."""
    for axis in range(max(x.ndim for x in args) + 1):
        yield tuple(min(axis, x.ndim) for x in args)
    for mapped in range(len(args) if len(args) > 1 else 0):
        yield tuple(0 if position == mapped else None for position in range(len(args)))


def another_example(x, entry):
    """Indices must stay in range, so they are reordered, or moved towards 0 if their order matters."""
    if isinstance(entry, np.ndarray) and x.dtype.kind == "i":
        return x // 2
    return np.roll(x, 1)


@each(TRACEABLE)
def test_vmap_equals_a_loop(row):
    first = row.samples(usual_dtype(row))[0]
    examples = [first, tuple(map(another_example, first, row.forms[0]))]
    for axes in mappings(first):
        looped = [
            nv.tree.leaves(run(row, [a if axis is None else b for a, b, axis in zip(first, args, axes, strict=True)]))
            for args in examples
        ]
        batch = [same[0] if axis is None else np.stack(same, axis) for *same, axis in zip(*examples, axes, strict=True)]
        mapped = nv.vmap(row.function, in_axes=axes)
        want = [nv.array(np.stack(same)) for same in zip(*looped, strict=True)]
        for function in (mapped,) if any(axes) or None in axes else (mapped, nv.compile(mapped)):
            assert_same(nv.tree.leaves(function(*map(nv.array, batch))), want)


@each(SMOOTH)
def test_derivatives_match_finite_differences(row):
    nv.testing.check_gradients(row.function, *map(nv.array, row.smooth_sample()), order=2)


def invalid_calls(row):
    args = row.samples(usual_dtype(row))[0]
    refused = [
        (lambda dtype=dtype: run(row, [np.ones(x.shape, dtype) for x in args]), TypeError) for dtype in row.refused
    ]
    return [*row.invalid, *refused]


@each([row for row in ROWS if row.invalid or row.refused])
def test_invalid_calls_raise_or_fail(row):
    for call, builtin in invalid_calls(row):
        with pytest.raises(builtin) as raised:
            call()
        assert isinstance(raised.value, nv.Error)
        assert raised.value.op_name == row.op.split(".")[-1]
        with nv.deferred_errors():
            results = nv.tree.leaves(call())
        assert results
        for result in results:
            assert result.is_failed()
            with pytest.raises(builtin) as deferred:
                result.check()
            assert (deferred.value.op_name, deferred.value.detail) == (raised.value.op_name, raised.value.detail)


def test_every_public_op_has_a_row():
    def resolved(name):
        return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), nv)

    covered = {resolved(row.op) for row in ROWS}
    public = [
        name for name in nv.__all__ if getattr(getattr(nv, name), "__module__", "").startswith("nuvec._frontend.ops.")
    ]
    public += [f"{module}.{name}" for module in ("linalg", "fft", "special") for name in getattr(nv, module).__all__]
    assert len(public) > 100
    assert [name for name in public if resolved(name) not in covered and name not in NO_ARRAY_OPS] == []


def primitives():
    """The records in `nuvec._core.primitives`: those with names of their own, and those inside an op's builder."""
    found = set()
    for module in pkgutil.iter_modules(nv._core.primitives.__path__, "nuvec._core.primitives."):
        for value in vars(importlib.import_module(module.name)).values():
            held = [cell.cell_contents for cell in value.__closure__ or ()] if inspect.isfunction(value) else []
            found.update(item for item in (value, *held) if isinstance(item, Primitive))
    return found


def pending_nodes(results):
    seen, stack = set(), [x._node for x in nv.tree.leaves(results)]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack += node.inputs
    return seen


def differentiated_primitives(row, args):
    """Those through which a second-order check of the row sends derivatives."""
    found = set()

    def value_and_pullback(*args):
        results, pullback = nv.vjp(row.function, *args)
        both = results, pullback(results)
        found.update(node.prim for node in pending_nodes(both) if node.scopes and node.dtype.kind in "fc")
        return both

    nv.vjp(value_and_pullback, *map(nv.array, args))
    return found


def complex_samples():
    for row in (row for row in ROWS if nv.float32 in row.dtypes):
        args = row.ordinary_samples(nv.complex128)[0]
        with suppress(TypeError):
            run(row, args)
            yield row, args


@hot_at(NEVER)  # a memoized op hides its primitives in one node
def test_every_primitive_is_reached_and_differentiated():
    on_complex = list(complex_samples())
    smooth = [(row, row.smooth_sample()) for row in SMOOTH] + [(row, x) for row, x in on_complex if row in SMOOTH]
    differentiated = {prim for row, args in smooth for prim in differentiated_primitives(row, args)}
    samples = [(row, row.samples(dtype)[0]) for row in ROWS for dtype in {usual_dtype(row), row.dtypes[0]}]
    reached = differentiated | {
        node.prim for row, args in samples + on_complex for node in pending_nodes(run(row, args))
    }
    # Moving takes a second device, only graph files need guards, and the integer product takes only half floats.
    # Those without a batching rule are made only by expanding others.
    records = {prim for prim in primitives() if prim.batch} - {views.TRANSFER, GUARD, QUANTIZED_MATMUL}
    assert len(records) > 50
    assert records - reached == set()
    assert {prim for prim in records if prim.jvp} - differentiated == set()
