"""Where a mask is true. That is a shape which depends on values, so it cannot always be known."""

from __future__ import annotations

from typing import Any

import numpy as np

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import int64
from nuvec._core.base.errors import Failure, InvalidValueError, TraceError, user_line
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.scope import VARIABLES, innermost_abstract
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import scatter
from nuvec._core.primitives.sources import full, iota
from nuvec._core.primitives.views import broadcast, slice_axis, transfer
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.operands import from_numpy
from nuvec._runtime.evaluate import emit_effect, to_host


def true_places(mask: Any, device: Device) -> Node:
    """Indices into the flattened mask, which is an `Array` or a NumPy array."""
    if isinstance(mask, Array) and mask._is_traced() and (scope := innermost_abstract()):
        if (count := _count_outside(mask)) is not None:
            problem = f"the captured mask now selects {{}} elements, but {count} when it was traced"
            return transfer(_moving_places(mask, count, f"{problem}; call f.cache_clear()"), device)
        raise TraceError(
            scope.name,
            "how many elements a traced mask selects is not known, so the result has no shape; use nv.where, "
            "x.at[mask] with one value for all places, a reduction's where=, or nv.nonzero(mask, size=n)",
            user_line(),
        )
    values = to_host(mask._read()) if isinstance(mask, Array) else mask
    if isinstance(mask, Array) and VARIABLES in mask._read().scopes:
        count = int(np.count_nonzero(values))
        problem = f"the mask now selects {{}} elements, but {count} when the graph was built"
        return transfer(_moving_places(mask, count, f"{problem}; build it again, or use nv.where"), device)
    return from_numpy(np.flatnonzero(values), device, copy=False)


def _count_outside(mask: Array) -> int | None:
    """Of a mask that is traced only because a compiled function captured it."""
    node, recorder = mask._node, context.recorder
    is_captured = recorder is not None and recorder.latest(mask) is node and not any(s.abstract for s in node.scopes)
    return int(np.count_nonzero(to_host(node))) if is_captured else None


def _moving_places(mask: Array, count: int, template: str) -> Node:
    """Of a mask that is read again, by each compiled call or `forward()`. Only their number is fixed."""
    found, failure = mask.sum()._read(), Failure(InvalidValueError, "index", template, user_line())
    zero = ew.check(full(found.type, 0), ew.equal(found, count), found, failure)
    if not count:  # nothing would read the check
        emit_effect(zero)
    return ew.add(first_places(mask, count, 0)._read(), broadcast(zero, (count,)))


def first_places(mask: Array, size: int, fill_value: int) -> Array:
    """The first `size` indices into the flattened mask, filled up. The rest go to a spare slot."""
    flat = mask.reshape(mask.size)
    slots = ew.select(flat._read(), ew.minimum((flat.cumsum() - 1)._read(), size), size)
    filled = full(Type((size + 1,), int64, mask.device), fill_value)
    return wrap(slice_axis(scatter("set", filled, iota(mask.size, mask.device), [slots], [0]), 0, 0, size))
