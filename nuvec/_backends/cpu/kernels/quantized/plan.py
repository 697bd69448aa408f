"""Chooses the kernel for an integer product, and cuts it into tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nuvec._backends.cpu.kernels.quantized import streamed, tiled
from nuvec._backends.cpu.kernels.quantized.panels import Form, integer_lanes
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.layout import ceil_div, round_up

_MOST_STREAMED_ROWS = 4
_TASK_BYTES, _LEAST_TASK_ROWS = 1 << 19, 96  # of `x`, which every panel reads again


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    (products, m, n), k = step.outputs[0].layout.shape, step.inputs[0].layout.shape[2]
    (group_size, bits, half), lanes = step.params, integer_lanes()
    form, groups = Form(group_size, bits, half, lanes), k // group_size
    if m <= _MOST_STREAMED_ROWS and n >= lanes:
        code, width, scratch = routine(streamed.kernel, form), lanes, streamed.scratch_bytes(form, m, groups)
    else:
        code, width, scratch = routine(tiled.kernel, form), tiled.VECTORS * lanes, tiled.scratch_bytes(form, groups)
    rows = round_up(ceil_div(m, ceil_div(m, max(_TASK_BYTES // (2 * k), _LEAST_TASK_ROWS))), tiled.ROWS)
    chunks, panels = ceil_div(m, rows), ceil_div(n, width)
    args = [*map(start, (*step.outputs, *step.inputs)), m, n, groups, rows, chunks, panels]
    yield Call(
        code, args, products * chunks * panels, products * panels * width * k * (m + 0.5) / (1.5 * lanes), scratch
    )
