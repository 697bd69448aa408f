"""Training in half precision: float32 master copies of the parameters, and skipping a step that overflowed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_half
from nuvec._core.base.errors import Failure, NanError
from nuvec._core.primitives import elementwise as ew
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.nn.checks import widened
from nuvec.optim.leaves import Slots, Trained, add_missing

MAX_SKIPPED = 100  # in a row; a dynamic loss scale has long reached its floor by then
_NEVER_FINITE = (
    f"the gradients were infinite or NaN in {MAX_SKIPPED} updates in a row, so nothing is being learned; "
    'use loss_scale="dynamic" or a lower one, or find the first NaN with nv.debug.nans()'
)


def add_masters(masters: Slots, params: Mapping[str, Array]) -> Mapping[str, Array]:
    """Give each half-float parameter a float32 copy, unless it has one. The result has the dtypes that rules see."""
    wide = {path: widened(param) for path, param in params.items()}
    add_missing([(masters, path, wide[path]) for path, param in params.items() if wide[path] is not param])
    return wide


def master_value(param: Array, master: Array) -> Array:
    """A weight that was loaded or assigned since the last update differs from its rounded copy, and replaces it."""
    return ops.where(master.astype(param.dtype) == param, master, widened(param))


def apply_to_masters(
    masters: Slots, leaves: Sequence[Trained], apply: Callable[[Sequence[Trained]], None], rounds_steps: bool = False
) -> None:
    """Train the copies in place of the half-float parameters, which then get them rounded.

    With `rounds_steps`, a copy is rounded too after a step that is large enough to move its weight by itself.
    """
    halves = {leaf.path: leaf.param for leaf in leaves if is_half(leaf.param.dtype)}
    before = {}
    for path, param in halves.items():
        before[path] = master_value(param, masters[path])
        masters[path].assign(before[path])
    apply([leaf._replace(param=masters[leaf.path]) if leaf.path in halves else leaf for leaf in leaves])
    for path, param in halves.items():
        master = masters[path]
        if rounds_steps:
            is_large = (param + (master - before[path])).astype(param.dtype) != param
            master.assign(ops.where(is_large, master.astype(param.dtype), master))
        param.assign(master)


def has_overflowed(grads: Sequence[Array], skipped: Array) -> Array:
    """Whether a gradient is not finite. It counts that in `skipped`, and raises rather than skip for ever."""
    flags = [ops.all(ops.isfinite(grad)).to_device(skipped.device) for grad in grads]
    is_finite = reduce(ops.logical_and, flags)
    count = ops.where(is_finite, 0, skipped + 1)._read()
    failure = Failure(NanError, "update", _NEVER_FINITE)
    skipped.assign(wrap(ew.check(count, ew.less(count, MAX_SKIPPED), count, failure)))
    return raising_now(skipped > 0)


def raising_now(x: Array) -> Array:
    """Outside transforms, a failed check must raise while the update can be undone, not when a weight is read."""
    return x if context.scopes else x.eval()


def undone_if(condition: Array, action: Callable[[], None], handles: Sequence[Array]) -> None:
    """Run the action, and give the handles their old values where the condition holds."""
    before = [handle._read() for handle in handles]
    action()
    for handle, old in zip(handles, before, strict=True):
        if handle._read() is not old:
            handle.assign(ops.where(condition.to_device(handle.device), wrap(old), handle))
