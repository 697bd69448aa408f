"""What the draws share that loop until every element is accepted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import bool_, int64
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.loops import while_loop
from nuvec.random.distributions import unit
from nuvec.random.keys import fold_in, next_key, split


def keys_for(key: Any, like: Array, count: int) -> Array:
    return split(ops.array(next_key() if key is None else key, device=like.device), count)


def open_unit(key: Array, like: Array) -> Array:
    return wrap(unit(key, like._type, is_open=True))


def first_accepted(propose: Callable[[Array, Array], tuple[Array, Array]], key: Array, like: Array) -> Array:
    """`propose(key, key)` gives candidates and which of them to accept."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, values, is_done = state
        candidates, is_accepted = propose(*split(fold_in(key, count)))
        return count + 1, ops.where(is_done, values, candidates), is_done | is_accepted

    start = ops.zeros((), int64, device=like.device), ops.zeros_like(like), ops.zeros_like(like, bool_)
    values: Array = while_loop(lambda state: ~ops.all(state[2]), attempt, start)[1]
    return values
