"""Steps without a body: any row of the op table, and ops with random axes, indices and sizes."""

from functools import partial

import numpy as np
from op_table import ROWS, convolution
from op_table.elementwise import FORMS
from op_table.row import COMPLEX, HALVES, Row

import nuvec as nv
from fuzz.oracles import agrees_with_numpy, wide
from fuzz.writer import DTYPES, Refused
from nuvec._core.base.dtypes import is_inexact

_POINTWISE = [row for row in ROWS if any(row.forms is forms for forms in FORMS.values()) or row.name == "where"]
_SEE_NAN_BITS = ("copysign", "signbit", "view")  # the sign and payload of a NaN are not promised
_WITHOUT_TRUE_DERIVATIVE = ("stop_gradient", "view")
_SUMMED = {"tolerance": 16, "cancels": True}


def _judged(w, row, expression, *operands):
    results = w.line(expression, *operands)
    if "conv_transpose" in expression and not nv.isfinite(operands[1].array).all():  # it meets zeros at the borders
        return results
    w.counts["lines judged by NumPy"] += agrees_with_numpy(row, *([x.array for x in xs] for xs in (operands, results)))
    return results


def _same_in_numpy(w, expression, *operands, **options):
    def reference(*arrays):
        return eval(expression, w.names | {"xp": np} | {x.name: a for x, a in zip(operands, arrays, strict=True)})

    return _judged(w, Row(expression, None, reference, (), **options), expression, *operands)


def _prepared(w, row, x):
    """Mostly inside the op's domain, or NaN would soon be everywhere."""
    if x.dtype.kind != "c" and is_inexact(x.dtype):
        low, high = row.domain
        if row.domain != (-3, 3) and w.chance(0.8):
            (x,) = w.line(f"{low} + {high - low} / (1.125 + {x} * {x})", x)
        if row.op in _SEE_NAN_BITS:
            (x,) = w.line(f"xp.where({x} == {x}, {x}, 1)", x)
    return x


def _apply(w, row):
    x, form = w.pick(), w.choose([*row.forms, row.forms[0], *(row.large if max(w.extents) > 100 else ())])
    takes = row.dtypes + ((nv.float32, *HALVES, *COMPLEX) if any(map(is_inexact, row.dtypes)) else ())
    is_usual = x.dtype in takes or (x.dtype not in row.refused and w.chance(0.3))
    dtype = x.dtype if is_usual else w.dtype if w.dtype in takes else w.choose(row.dtypes)
    dtype = w.choose(row.dtypes) if row.op == "view" else dtype
    if all(isinstance(entry, tuple) for entry in form) and w.chance(0.9):  # try the shape at hand
        x = w.cast(x, dtype)
        operands = [x, *(w.partner(x) for _ in form[1:])]
        try:
            if len(form) == 1 or row in _POINTWISE or len(set(form)) == 1:
                return _call_row(w, row, operands)
        except Refused:
            pass
    shaped = [w.fitted(w.pick(), e, dtype) if isinstance(e, tuple) else w.given(e, is_fixed=True) for e in form]
    return _call_row(w, row, shaped)


def _call_row(w, row, operands):
    operands = [x if x in w.fixed else _prepared(w, row, x) for x in operands]
    expression = f"ops[{row.name!r}]({', '.join(map(str, operands))})"
    if not row.is_traceable:  # its results enter the program as inputs
        results = w.evaluate(expression)
        w.counts["lines judged by NumPy"] += agrees_with_numpy(row, [x.array for x in operands], results)
        w.values += [w.given(np.asarray(x)) for x in results]
    elif _has_reference(row, operands):
        _judged(w, row, expression, *operands)
    else:
        w.line(expression, *operands)
    w.traits.update(["rough"] * (row.op in _WITHOUT_TRUE_DERIVATIVE), ["lapack"] * row.op.startswith("linalg."))
    if row.op == "linalg.qr" and not _has_full_rank(operands[0]):  # it has no derivative there
        w.traits.add("rough")
    w.counts[f"row {row.name}"] += 1


def _has_full_rank(x):
    leading = wide(x.array)[..., : x.shape[-2]]
    return leading.size and np.isfinite(leading).all() and (np.linalg.matrix_rank(leading) == leading.shape[-1]).all()


def _has_reference(row, operands):
    dtypes = {x.dtype for x in operands}
    return dtypes & set(row.dtypes) or (nv.float32 in row.dtypes and all(map(is_inexact, dtypes)))


def table(w):
    _apply(w, w.choose(ROWS))


def pointwise(w):
    _apply(w, w.choose(_POINTWISE))


def arithmetic(w):
    x = w.pick()
    x = w.cast(x, w.dtype) if x.dtype == nv.bool_ else x
    y = w.partner(x)
    options = [f"{x} * {y}", f"{x} + {y}", f"{y} - {x}", f"xp.where({x} == {y}, {y}, {x})", f"{x} * 1", f"0 - {x}"]
    _same_in_numpy(w, w.choose([*options, f"{x} + 0", f"{x} * 0", f"xp.maximum({x}, {y})"]), x, y)


def retype(w):
    x, dtype = w.pick(), w.choose(DTYPES)
    if w.chance(0.5):
        y = w.cast(x, dtype)
        w.cast(y, w.choose([dtype, x.dtype]))
    else:
        y = w.cast(w.partner(x), dtype)
        w.line(f"{x} {w.choose(['+', '*', '/', '==', '<', '-'])} {y}", x, y)


def _with_axis(w):
    x = w.pick(lambda x: x.ndim)
    return x, int(w.rng.integers(x.ndim))


def reduction(w):
    x, axis = _with_axis(w)
    op = w.choose(["sum", "sum", "mean", "max", "min", "var", "argmax", "any", "prod"])
    axes = axis if op == "argmax" or w.chance(0.7) else w.choose([None, tuple({axis, x.ndim - 1})])
    options = {"sum": _SUMMED, "prod": {"tolerance": 4 + x.size}}.get(op, {})
    options = {"floating": True, **_SUMMED} if op in ("mean", "var") else options
    keeps = w.chance(0.6)
    (y,) = _same_in_numpy(w, f"xp.{op}({x}, axis={axes}, keepdims={keeps})", x, **options)
    if keeps and w.chance(0.6):
        w.line(f"{x} * {y}", x, y)


def along_axis(w):
    x, axis = _with_axis(w)
    op = w.choose(["cumsum", "cumsum", "sort", "argsort", "softmax", "cummax"])
    if op in ("softmax", "cummax"):
        w.line(f"xp.{op}({x}, axis={axis})", x)
    elif op == "cumsum":
        _same_in_numpy(w, f"xp.cumsum({x}, axis={axis})", x, **_SUMMED)
    else:
        _same_in_numpy(w, f"xp.{op}({x}, axis={axis}, stable=True)", x)


def _slices(w, x):
    def one(length):
        start, stop = (int(w.rng.integers(length + 1)) if w.chance(0.3) else "" for _ in range(2))
        if length and w.chance(0.15):
            return str(w.rng.integers(-length, length))
        return w.choose([":", ":", "1:", ":-1", f"{start}:{stop}:{w.choose([1, 1, 2, 3, -1, -2, 13])}"])

    return ", ".join(map(one, x.shape))


def view(w):
    x, axis = _with_axis(w)
    order, length = tuple(w.rng.permutation(x.ndim).tolist()), x.shape[axis]
    factor = w.choose([n for n in (1, 2, 3, 4, 7, 8) if x.size % n == 0])
    wider = (*x.shape[:axis], w.choose(w.extents), *x.shape[axis:])
    options = [
        f"{x}[{_slices(w, x)}]",
        f"{x}[{_slices(w, x)}]",
        f"xp.transpose({x}, {order})",
        f"xp.flip({x}, {axis})",
        f"{x}.reshape({w.spelled(w.choose([(-1, length), (factor, -1), (-1, factor), (-1,), x.shape[::-1]]), x)})",
        f"xp.repeat({x}, {w.choose([2, 3])}, {axis})",
        f"xp.broadcast_to(xp.expand_dims({x}, {axis}), {w.spelled(wider, x)})",
        f"xp.roll({x}, {w.choose([1, -2, 17])}, {axis})",
        f"xp.pad({x}, {[tuple(w.rng.integers(3, size=2).tolist()) for _ in x.shape]})",
    ]
    _same_in_numpy(w, w.choose(options), x)


def join(w):
    x, axis = _with_axis(w)
    y = w.partner(x)
    parts = [x, f"xp.broadcast_to({y}, {x}.shape)", f"xp.flip({x})"]
    listed = ", ".join(str(w.choose(parts)) for _ in range(w.choose([1, 1, 2, 4])))
    _same_in_numpy(w, f"xp.{w.choose(['concatenate', 'stack'])}([{x}, {listed}], {axis})", x, y)


def _index(w, x, axis):
    """Its text and its operands: slices, or places that are given, or computed as a loop's counter is."""
    length, integers = x.shape[axis], [y for y in w.values if y.dtype.kind == "i" and y.size < 100 and y.ndim < 3]
    if not length or w.chance(0.4):
        return _slices(w, x), []
    if integers and w.chance(0.7):
        y = w.cast(integers[-1], nv.int64)
        (places,) = w.line(f"{y} % {x}.shape[{axis}]", y)
    else:
        places = w.given(w.rng.integers(-length, length, w.choose([(), (1,), (5,), (2, 3), (40,)])), is_fixed=True)
    return ":, " * axis + str(places), [places]


def gather(w):
    x, axis = _with_axis(w)
    index, places = _index(w, x, axis)
    _same_in_numpy(w, f"{x}[{index}]", x, *places)


def update(w):
    x, axis = _with_axis(w)
    index, places = _index(w, x, axis)
    if w.chance(0.5):
        y = w.partner(x, w.evaluate(f"{x}[{index}]")[0].shape)
    else:  # what is written overlaps what is read
        (y,) = w.line(f"xp.flip({x}, {w.choose([axis, (), None])})[{index}]", x, *places)
    how = w.choose(["set", "set", "set", "add", "add", "multiply", "max", "+="])
    if how == "+=":
        _same_in_numpy(w, f"in_place({x}, np.s_[{index}], {y})", x, y, *places)
    else:
        options = {} if how in ("set", "max") else _SUMMED
        _same_in_numpy(w, f"changed({x}, np.s_[{index}], {how!r}, {y})", x, y, *places, **options)


def product(w):
    x = w.pick(lambda x: x.ndim)
    shape = w.choose([(x.shape[-1], w.choose(w.extents)), x.shape[-1:], (*x.shape[:-2], x.shape[-1], 3)])
    if x.ndim > 1 and w.chance(0.4):
        y, options = x, [f"{x} @ {x}.mT", f"{x}.mT @ {x}"]
    elif w.chance(0.5):
        y = w.fresh(shape, x.dtype)
        options = [f"{x} @ {y}"]
    else:
        y = w.fresh(shape[::-1], x.dtype)
        options = [f"{x} @ {y}.T"]
    _same_in_numpy(w, w.choose(options), x, y, **_SUMMED)


def window(w):
    x = w.pick(lambda x: x.size)
    x = w.cast(x, x.dtype if is_inexact(x.dtype) else nv.float32)
    rank, groups, channels = w.choose([1, 2, 2]), w.choose([1, 1, 2, 3]), w.choose([1, 3, 8, 17])
    shape = (w.choose([1, 2]), *(w.choose([3, 4, 9, 20]) for _ in range(rank)), groups * channels)
    x, stride, padding = w.fitted(x, shape, x.dtype), w.choose([1, 1, 2, 3]), w.choose([0, 1, 2])
    size = [w.choose([1, 2, 3]) for _ in range(rank)]
    if w.chance(0.3):
        op, operands = w.choose(["max_pool", "avg_pool"]), [x]
        name, options = op, {"kernel_size": tuple(size), "stride": stride, "padding": padding // 2}
    else:
        op = w.choose(["conv", "conv", "conv_transpose"])
        operands = [x, w.fresh((groups * w.choose([1, 2, 16, 19]), *size, channels), x.dtype)]
        name = f"{op}{rank}d"
        options = {"stride": stride, "padding": padding, "dilation": w.choose([1, 1, 2]), "groups": groups}
    expression = f"xp.{name}({', '.join(map(str, operands))}, **{options})"
    row = Row(expression, None, partial(getattr(convolution, op), **options), (), **_SUMMED)
    _judged(w, row, expression, *operands)


def draw(w):
    x = w.pick()
    law = w.choose([f"normal({x}.shape)", f"uniform(0, 1, {x}.shape)", f"bernoulli(0.7, {x}.shape)"])
    law = w.choose([law, law, f"randint(0, 9, {x}.shape)", f"gumbel({x}.shape)"])
    if "vmap" in w.enclosing:  # it refuses the global key
        law = f"{law[:-1]}, key={w.given(np.uint32(w.rng.integers(1 << 32, size=2)), is_fixed=True)})"
    w.line(f"{x} * nv.random.{law}", x)


STEPS = [table] * 7 + [pointwise, arithmetic, view, reduction, update] * 3
STEPS += [retype, retype, product, product, along_axis, join, gather, window, draw]
# These share their few kernels, so they test fusion and the planning of memory at a fraction of the cost.
PLAIN_STEPS = [arithmetic, view, update] * 2 + [reduction, join, gather, product]
