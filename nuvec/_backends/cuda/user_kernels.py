"""Users' own `@cuda.jit` functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._backends.cuda.interface import DenseArray
from nuvec._backends.cuda.memory import Queue
from nuvec._core.base.errors import Error, InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.control.foreign import UserKernel

_THREADS = 256


def launch_user_kernel(kernel: UserKernel, inputs: Sequence[Any], outputs: Sequence[DenseArray], queue: Queue) -> None:
    for address, kind in outputs:
        if kind.size:
            queue.driver.clear(address, kind.nbytes, queue.stream)
    if kernel.grid is not None:
        grid = tuple(kernel.grid([output.kind for output in outputs]))
    elif size := outputs[0].kind.size:
        grid = ceil_div(size, _THREADS), min(size, _THREADS)
    else:
        return
    try:
        queue.driver.launch_foreign(kernel.function, (grid[0], grid[1]), [*inputs, *outputs], queue.stream)
    except Error:
        raise
    except Exception as error:
        raise InvalidValueError(kernel.name, f"the kernel could not run on the grid {grid}: {error}") from error
