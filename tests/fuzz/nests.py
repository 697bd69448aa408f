"""Steps with a body: loops, branches and transforms. `body()` writes the body's steps, which may use outer values."""

from helpers import assert_same

import nuvec as nv
from fuzz.oracles import InPython
from fuzz.writer import Refused
from nuvec._core.base.dtypes import is_inexact

_MAX_REPEATS = 20  # of a body, since the loop in Python is slow


def _as_in_python(w, expression, *operands):
    want = w.evaluate(expression, xp=InPython)
    try:
        results = w.line(expression, *operands)
    except Refused as refusal:
        if "lapack" in w.traits:  # it may refuse a matrix in a part of the loop whose results nothing uses
            raise
        raise AssertionError(f"{expression} is refused, but works in Python") from refusal
    if not ("lapack" in w.traits and "vmap" in expression):  # a shared factorisation may round otherwise
        assert_same([x.array for x in results], want)
    w.counts["nests judged by Python's loops"] += 1


def _results(w, body):
    start = len(w.values)
    body()
    return w.loose_ends(start)[-3:]


def _like(w, models):
    """A value of each model's type: new, or passed on from anywhere, so that carries are swapped and shared."""
    results = []
    for model in models:
        same = [x for x in w.values if (x.shape, x.dtype) == (model.shape, model.dtype) and x not in results[:1]]
        x = w.choose(same) if same and w.chance(0.5 if results else 0.1) else w.pick()
        results.append(w.fitted(x, model.shape, model.dtype))
    return results[:: w.choose([1, -1]) if len({(x.shape, x.dtype) for x in results}) == 1 else 1]


def _repeated(w):
    """A value and one of its axes, which is neither empty nor long."""
    x = w.pick(lambda x: x.ndim and x.size)
    axis = int(w.rng.integers(x.ndim))
    return (x if x.shape[axis] <= _MAX_REPEATS else w.line(f"{x}[{':, ' * axis}:17]", x)[0]), axis


def _carry(w):
    x = w.pick()
    return [x, w.choose([x, w.pick()])]


def _truth(w):
    x = w.pick(lambda x: x.size)
    return w.line(f"{x}.reshape(-1)[{w.rng.integers(x.size)}].real > 0", x)[0]


def scan(w, body):
    (x, axis), carry = _repeated(w), _carry(w)
    (xs,) = w.line(f"xp.moveaxis({x}, {axis}, 0)" if w.chance(0.7) else f"xp.arange({w.choose([1, 4])})", x)
    with w.function("scan", xs.array[0], *(y.array for y in carry)) as (f, _):
        rows = _results(w, body)
        w.lines.append(f"return {_like(w, carry)}, {rows}")
    _as_in_python(
        w, f"xp.scan(lambda carry, row: {f}(row, *carry), {carry}, {xs}, reverse={w.chance(0.3)})", xs, *carry
    )


def while_loop(w, body):
    carry, truth = _carry(w), _truth(w)
    with w.function("while_loop", nv.array(0), *(y.array for y in carry)) as (f, (counter, *_)):
        body()
        w.lines.append(f"return [{counter} + 1, *{_like(w, carry)}]")
    test = f"lambda s: s[0] < {w.choose([0, 1, 2])} + 2 * {truth}"
    _as_in_python(w, f"xp.while_loop({test}, lambda s: {f}(*s), [nv.array(0), *{carry}], max_steps=4)", truth, *carry)


def fori_loop(w, body):
    carry, truth, start = _carry(w), _truth(w), w.choose([0, 1, -1])
    with w.function("fori_loop", nv.array(start), *(y.array for y in carry)) as (f, _):
        body()
        w.lines.append(f"return {_like(w, carry)}")
    stop, most = w.choose([(1, None), (3, None), (f"1 + 2 * {truth}", 4)])
    loop = f"xp.fori_loop({start}, {stop}, lambda i, s: {f}(i, *s), {carry}, max_steps={most})"
    _as_in_python(w, loop, truth, *carry)


def cond(w, body):
    operands, truth = _carry(w), _truth(w)
    with w.function("cond", *(x.array for x in operands)) as (f, _):
        results = _results(w, body) if w.chance(0.5) else body() or _like(w, operands)
        w.lines.append(f"return {results}")
    with w.function("cond", *(x.array for x in operands)) as (g, _):
        w.lines.append(f"return {_like(w, results)}")
    _as_in_python(w, f"xp.cond({truth}, {f}, {g}, *{operands})", truth, *operands)


def vmap(w, body):
    x, axis = _repeated(w)
    y = w.pick()
    other = y.shape.index(x.shape[axis]) if x.shape[axis] in y.shape and w.chance(0.7) else None
    examples = [nv.take(x.array, 0, axis=axis), y.array if other is None else nv.take(y.array, 0, axis=other)]
    with w.function("vmap", *examples[::-1]) as (f, _):
        results = _results(w, body)
        w.lines.append(f"return {results}")
    _as_in_python(w, f"xp.vmap(lambda x, y: {f}(y, x), in_axes={axis, other})({x}, {y})", x, y)


def _wrapped(name):
    def nest(w, body):
        operands = _carry(w)
        with w.function(name, *(x.array for x in operands)) as (f, _):
            results = _results(w, body)
            w.lines.append(f"return {results}")
        _as_in_python(w, f"xp.{name}({f})(*{operands})", *operands)

    nest.__name__ = name
    return nest


def _differentiable(w):
    return [x if is_inexact(x.dtype) else w.cast(x, nv.float32) for x in _carry(w)]


def _unnamed(operands):
    """A body may ignore its argument and use the outer value, which is refused if they are one array."""
    return f"[x * 1 for x in {operands}]"


def grad(w, body):
    operands = _differentiable(w)
    with w.function("grad", *(x.array for x in operands)) as (f, _):
        results = [x if is_inexact(x.dtype) else w.cast(x, nv.float32) for x in _results(w, body)]
        w.lines.append("return " + " + ".join(f"({x} * {w.partner(x)}).real.sum()" for x in results))
    w.line(f"xp.{w.choose(['grad', 'value_and_grad'])}({f}, argnums=(0, 1))(*{_unnamed(operands)})", *operands)


def jvp(w, body):
    operands = _differentiable(w)
    tangents = [w.fresh(x.shape, x.dtype) for x in operands]
    with w.function("jvp", *(x.array for x in operands)) as (f, _):
        results = _results(w, body)
        w.lines.append(f"return {results}")
    w.line(f"xp.jvp({f}, {_unnamed(operands)}, {tangents})", *operands)


NESTS = [grad, grad, grad, jvp, vmap, vmap, scan, scan, while_loop, fori_loop, cond]
NESTS += [_wrapped("compile"), _wrapped("checkpoint")]
