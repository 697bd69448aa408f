"""From the swaps of LU to permutations."""

from __future__ import annotations

from collections.abc import Iterator

from nuvec._compiler.language import CustomCall
from nuvec._core.base.dtypes import int32
from nuvec._kernels.tasks import Job, Task


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    (count, swaps), (rows,) = step.inputs[0].layout.shape, step.params
    yield Job(_permutations, (), [*step.inputs, *step.outputs], [swaps, rows], (count,), 0, 3 * count * rows)


def _permutations(task: Task) -> None:
    builder, (pivots, places, order), (swaps, rows), matrix = task.builder, task.arrays, task.sizes, task.span
    with builder.loop(0, rows) as row:
        order[matrix, row] = row.cast(int32)
    with builder.loop(0, swaps) as row:
        other = pivots[matrix, row].cast(rows.dtype).max(0).min(rows - 1)  # a graph file may hold any
        order[matrix, row], order[matrix, other] = order[matrix, other], order[matrix, row]
    with builder.loop(0, rows) as row:
        places[matrix, order[matrix, row].cast(rows.dtype)] = row.cast(int32)
