"""The two records that users of `odeint` meet: an event, and a solution with all that is known about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.trees.fields import define


class OdeEvent(NamedTuple):
    """For `odeint`: the moment at which the number `condition(y, t, *args)` crosses zero.

    The solution then goes on from the state `update(y, t, *args)`. Without an update it ends there, and later times
    get that last state. With `direction=1` only rising crossings count, and with -1 only falling ones. A condition that
    starts at zero, or that an update or a jump moves across it, has not crossed.

    >>> ground = nv.OdeEvent(lambda y, t: y[0])
    >>> nv.odeint(lambda y, t: (y[1], -2), (9.0, 0.0), [0, 10], events=ground, full_output=True).t.round(4)
    array([0., 3.], dtype=float32)
    """

    condition: Callable[..., ArrayLike]
    update: Callable[..., Any] | None = None
    direction: int = 0


@define
class OdeSolution:
    """What `odeint` gives with `full_output=True`. It is a tree. With `dense=True` it can be called at any time.

    - `y`: the state at each time in `t`. Those are the times that were asked for, or that of the event that ended it.
    - `success`: false if the solver failed under `throw=False`.
    - `steps`: how many it took, refused ones too. `stiff_steps` of them were the stiff method's.
    - `event_t`, `event_y`, `event_index`: each event's time, the state before its update, and its place in `events`.
      They have `max_events` rows, of which the unused ones hold NaN and -1. Without `events` they are None.

    >>> solution = nv.odeint(lambda y, t: 2 * t, 0.0, [0, 4], dense=True)
    >>> nv.round(solution([1, 3]))
    array([1., 9.], dtype=float32)
    """

    y: Any
    t: Array
    success: Array
    steps: Array
    stiff_steps: Array
    event_t: Array | None = None
    event_y: Any = None
    event_index: Array | None = None
    _dense: Any = None  # a function of this solution and the times, and the arrays that it needs

    def __call__(self, t: ArrayLike) -> Any:
        """The state at times of any shape: NaN outside of the solved range, and at a jump the state before it."""
        if self._dense is None:
            raise InvalidValueError("odeint", "this solution has no dense output; solve with dense=True")
        return self._dense[0](self, t)
