"""NumPy's functions that take a function. Here it is traced once, and never called in a loop."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any

from nuvec._core.base.checks import as_list, require_callable
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import bool_
from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._core.graph.node import placeholder
from nuvec._core.graph.scope import UserScope
from nuvec._core.graph.tape import Tape, depends_on, record
from nuvec._core.primitives.cumulative import ACCUMULATE
from nuvec._core.primitives.views import SLICE
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axis, as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, impure_op, named_op
from nuvec._frontend.arrays.operands import as_node, common_shape, on_one_device
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.mapping import vmap

_OPERANDS = r"\((\w+(,\w+)*)?\)(,\((\w+(,\w+)*)?\))*"


def _over_leading_axes(f: Callable[..., Any], arrays: Sequence[Array], core_ranks: Sequence[int]) -> Any:
    """Maps `f` over the axes before each array's core ones. They broadcast, with no copy."""
    leading = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, core_ranks, strict=True)]
    whole = common_shape(*leading)
    for back in range(1, len(whole) + 1):
        f = vmap(f, [0 if len(shape) >= back and shape[-back] == whole[-back] else None for shape in leading])
    repeated = [[at for at, size in enumerate(shape) if size != whole[at - len(shape)]] for shape in leading]
    return f(*map(ops.squeeze, arrays, repeated))


def _require_cores(what: str, arrays: Sequence[Array], cores: Sequence[list[str]], sizes: dict[str, int]) -> None:
    """Notes the size of each named axis."""
    if len(arrays) != len(cores):
        raise InvalidValueError("vectorize", f"the signature has {len(cores)} {what}s, not {len(arrays)}")
    for number, (x, core) in enumerate(zip(arrays, cores, strict=True)):
        pairs = zip(core[::-1], x.shape[::-1], strict=False)
        has_rank = x.ndim == len(core) if what == "result" else x.ndim >= len(core)
        if not has_rank or any(sizes.setdefault(name, size) != size for name, size in pairs):
            wanted = f"({','.join(core)})" + "".join(f", {name}={size}" for name, size in sizes.items())
            raise InvalidValueError("vectorize", f"{what} {number} has shape {x.shape}, but the signature has {wanted}")


def vectorize(
    pyfunc: Callable[..., Any],
    otypes: Any = None,
    *,
    excluded: Collection[int | str] | None = None,
    signature: str | None = None,
) -> Callable[..., Any]:
    """Make a function of numbers take arrays that broadcast. It runs under `vmap`, so write `if` as `where` or `cond`.

    With a `signature` such as "(m,n),(n)->(m)" it takes and gives arrays with those last axes. The arguments at the
    positions or names in `excluded` pass unchanged. `otypes` has a dtype for each result.

    >>> nv.vectorize(nv.dot, signature="(n),(n)->()")([[1, 2], [3, 4]], [1, 10])
    array([21, 43], dtype=int64)
    """
    require_callable(pyfunc, "vectorize")
    with errors_of("vectorize"):
        fixed, dtypes = as_list(excluded or (), "excluded"), list(map(as_dtype, as_list(otypes or (), "otypes")))
    text = str(signature).replace(" ", "")
    if signature is not None and not re.fullmatch(f"{_OPERANDS}->{_OPERANDS}", text):
        raise InvalidValueError("vectorize", f"a signature looks like '(m,n),(n)->(m)', not {signature!r}")
    sides = [[re.findall(r"\w+", core) for core in side.split("),")] for side in text.split("->")]

    @functools.wraps(pyfunc, updated=())
    @named_op("vectorize")
    def vectorized(*args: Any, **options: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | options
        keys, sizes = [key for key in given if key not in fixed], dict[str, int]()

        def call(*cores: Array) -> Any:
            values = given | dict(zip(keys, cores, strict=True))
            found = pyfunc(*(values[at] for at in range(len(args))), **{name: values[name] for name in options})
            parts = found if isinstance(found, tuple) else (found,)
            if len(dtypes) not in (0, len(parts)):
                raise InvalidValueError("vectorize", f"otypes has {len(dtypes)} dtypes, for {len(parts)} results")
            results = tuple(ops.asarray(part, dtype) for part, dtype in zip_longest(parts, dtypes))
            _require_cores("result", results, sides[1] if signature else [[]] * len(results), sizes)
            return results if isinstance(found, tuple) else results[0]

        arrays = list(map(wrap, on_one_device([given[key] for key in keys])))
        cores = sides[0] if signature else [[]] * len(keys)
        _require_cores("argument", arrays, cores, sizes)
        return _over_leading_axes(call, arrays, list(map(len, cores)))

    return vectorized


@impure_op
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """`func1d(row, *args, **kwargs)` for each vector along `axis`, under `vmap`. Its result's axes replace that one.

    >>> nv.apply_along_axis(nv.roll, 1, [[1, 2, 3]], 1)
    array([[3, 1, 2]], dtype=int64)
    """
    require_callable(func1d, "")
    x = wrap(as_node(arr))
    along, rest = as_axis(axis, x.ndim), x.ndim - 1
    y = _over_leading_axes(lambda row: ops.asarray(func1d(row, *args, **kwargs)), [ops.moveaxis(x, along, -1)], [1])
    return ops.transpose(y, [*range(along), *range(rest, y.ndim), *range(along, rest)])


@context.restoring
def _elementwise_tape(f: Callable[[Array], Array], x: Array) -> Tape:
    """NumPy gives `f` all the chosen elements, whose mean, running sum or reverse is not that of each alone."""
    with UserScope("piecewise", abstract=True) as scope:
        given = placeholder(scope, x._type.with_shape((2,)))
        tape = record([given], [f(wrap(given))._read()], depends_on(scope), scope.effects)[0]
    for op in tape.equations:
        is_reversal = op.prim is SLICE and min(op.params[1]) < 0
        if is_reversal or op.prim is ACCUMULATE or not (op.prim.multi or op.types[0].size > 1):
            raise InvalidValueError("", "each function must work element by element; use nv.where, or where= to reduce")
    return tape


def _piece(f: Callable[[Array], Array], holds: Array, x: Array, other: Array) -> Array:
    """`f(x)` where `holds`. What may fail or loop elsewhere takes a branch, which is slower than `where`."""
    equations = _elementwise_tape(f, x).equations
    is_harmless = not any(op.prim.multi or Failure in map(type, op.params) for op in equations)

    def one(holds: Array, x: Array, other: Array) -> Any:
        return ops.where(holds, f(x), other) if is_harmless else cond(holds, lambda: f(x), lambda: other)

    result: Array = _over_leading_axes(one, [ops.broadcast_to(holds, x.shape), x, other], [0, 0, 0])
    return result


@impure_op
def piecewise(x: ArrayLike, condlist: ArrayLike, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """For each element, `f(x, *args, **kw)` of the last function whose condition holds, in the dtype of `x`.

    A number stands for a constant function. Where no condition holds, the result is 0, or that of one further function.
    The functions run under `vmap`.

    >>> x = nv.array([-4.0, 4.0])
    >>> nv.piecewise(x, [x < 0], [-1, nv.power], 0.5)
    array([-1.,  2.], dtype=float32)
    """
    points, pieces = wrap(as_node(x)), as_list(funclist, "funclist")
    conditions = wrap(as_node(condlist, bool_, points.device))
    conditions = conditions[None] if conditions.ndim <= points.ndim else conditions
    if len(pieces) - len(conditions) not in (0, 1):
        raise InvalidValueError(
            "", f"{len(conditions)} conditions need as many functions or one more, not {len(pieces)}"
        )

    def value(f: Any, x: Array) -> Array:
        found = wrap(as_node(f(x, *args, **kw) if callable(f) else f, x.dtype, x.device))
        return ops.broadcast_to(found.squeeze(), x.shape)

    result = ops.zeros_like(points)
    for holds, f in zip([*conditions, ~conditions.any(0)], pieces, strict=False):
        result = _piece(functools.partial(value, f), holds, points, result)
    return result
