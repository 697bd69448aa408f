"""`associative_scan`: running results in a logarithmic number of vector steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axis
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.transforms.bodies import in_order_of, or_failed, require_same_structure, require_same_types
from nuvec._frontend.trees.flat import Flat
from nuvec._frontend.trees.hidden import refuse_hidden_batch

_NAME = "associative_scan"
_CHANGED = "the function must keep the structure, shapes and dtypes, but at {} it takes {} and gives {}"


def _prefixes(combine: Callable[[list[Array], list[Array]], list[Array]], xs: list[Array]) -> list[Array]:
    """Along the first axis. The prefixes of neighbouring pairs are those at the odd places, and lead to the rest."""
    if (length := len(xs[0])) < 2:
        return xs
    odds = _prefixes(combine, combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
    xs = [x.at[1::2].set(odd) for x, odd in zip(xs, odds, strict=True)]
    if length == 2:
        return xs
    evens = combine([odd[: (length - 1) // 2] for odd in odds], [x[2::2] for x in xs])
    return [x.at[2::2].set(even) for x, even in zip(xs, evens, strict=True)]


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """`a, fn(a, b), fn(fn(a, b), c), ...` for the slices `a, b, c` of a tree along `axis`; from the end with `reverse`.

    `fn` must be associative. It gets many slices at once, still along `axis`, and runs twice for each halving.

    >>> nv.associative_scan(nv.maximum, nv.array([1, 3, 2, 4]))
    array([1, 3, 3, 4], dtype=int64)
    """
    require_callable(fn, _NAME)
    flat, order = Flat(elems, _NAME), slice(None, None, -1 if reverse else 1)
    refuse_hidden_batch(flat, flat.structure)

    def tree_of(xs: list[Array]) -> Any:
        return flat.rebuilt([ops.moveaxis(x, 0, axis)._read() for x in xs])

    def combine(firsts: list[Array], seconds: list[Array]) -> list[Array]:
        given = Flat(first := tree_of(firsts), _NAME)
        result = Flat(in_order_of(flat.structure, fn(first, tree_of(seconds))), _NAME)
        require_same_structure(_NAME, given, result, _CHANGED)
        taken, found = (list(map(wrap, side.nodes())) for side in (given, result))
        require_same_types(_NAME, given, [x._type for x in taken], [x._type for x in found], _CHANGED)
        return [ops.moveaxis(x, axis, 0) for x in found]

    def run() -> Any:
        with errors_of(_NAME):
            xs = [ops.moveaxis(x, as_axis(axis, x.ndim), 0)[order] for x in map(wrap, flat.nodes())]
        if len(lengths := {len(x) for x in xs}) != 1:
            raise InvalidValueError(_NAME, f"needs arrays of one length along axis {axis}, not {sorted(lengths)}")
        return tree_of([x[order] for x in _prefixes(combine, xs)])

    return or_failed(run, lambda: elems)
