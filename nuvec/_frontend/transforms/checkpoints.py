"""`checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.control.checkpoint import bind_checkpoint
from nuvec._core.graph.node import first_failure, outputs
from nuvec._core.graph.tape import made_in
from nuvec._frontend.transforms.followed import Followed
from nuvec._frontend.trees.flat import Flat


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose intermediate values the backward pass recomputes instead of keeping, with the same random draws.

    >>> nv.grad(nv.checkpoint(lambda x: x * x * x))(2.0)
    array(12., dtype=float32)
    """
    require_callable(f, "checkpoint")

    def call(arguments: Any) -> Any:
        return f(*arguments[0], **arguments[1])

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **options: Any) -> Any:
        argument = Flat((args, options), "checkpoint")
        followed = Followed(call, argument, follows=lambda *_: False, inside=made_in, numbers=())
        results = followed.outputs
        if followed.inputs and not first_failure(results):
            results = outputs(bind_checkpoint(followed.tape, followed.inputs))
        return followed.finish(results, detach=False)[0]  # as without the checkpoint; `grad` detaches at its end

    return recomputed
