"""The integer product of `primitives.quantization`, with a task for each element of the result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from nuvec._compiler.language import CustomCall
from nuvec._core.base.dtypes import DType, float32, int32, uint32
from nuvec._core.primitives.quantization import WORD_BITS
from nuvec._core.scalar.code import fma
from nuvec._core.scalar.halves import widened
from nuvec._kernels.builder import Value
from nuvec._kernels.tasks import Job, Task


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    (out,), (integers, sums, *_) = step.outputs, step.inputs
    work = out.layout.size * integers.layout.shape[2]
    yield Job(_element, step.params, [out, *step.inputs], sums.layout.shape[2:], out.layout.shape, 0, work)


def _element(task: Task, group_size: int, bits: int, half: DType) -> None:
    builder, (product, row), column = task.builder, task.outer, task.span.start
    (out, integers, sums, steps, words, scales, biases, picks), (groups,) = task.arrays, task.sizes
    matrix = picks[product,].cast(builder.index_dtype)
    total, per_word = builder.variable(builder.literal(0, float32)), WORD_BITS // bits
    with builder.loop(0, groups) as group:
        dot, first = builder.variable(builder.literal(0, int32)), group * (group_size // per_word)
        with builder.loop(first, first + group_size // per_word) as place:
            word = words[matrix, column, place].cast(uint32)
            for number in range(per_word):
                level = ((word >> (number * bits)) & ((1 << bits) - 1)).cast(int32)
                dot.set(dot.get() + level * integers[product, row, place * per_word + number].cast(int32))
        scale, bias = (cast(Value, widened(x[matrix, column, group], half)) for x in (scales, biases))
        term = fma(dot.get().cast(float32), scale, bias * sums[product, row, group])
        total.set(fma(term, steps[product, row, group], total.get()))
    out[product, row, column] = total.get()
