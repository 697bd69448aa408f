"""The builder of a GPU kernel, with the instructions that only a GPU has.

thread, block   the thread's number in its block, and the block's in the grid
frame           a pointer to the call's frame: see `frame`
shared          a pointer to the block's one piece of shared memory; attr: its bytes
return          ends the thread
barrier         waits for the block's threads
shuffle_xor     a scalar as another thread of the warp has it; attr: the bits in which their numbers differ
atomic_max      args: (value, pointer); unsigned, and of all the lanes

Each lane of a vector is a register of one thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from nuvec._backends.cuda.kernels import frame
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._core.base.dtypes import DType, int32, int64, uint32, uint64
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.code import EFFECTS, Instr, interpret
from nuvec._kernels.builder import Builder, Pointer, Value

WARP = 32
_NARROW_LIMIT = 2**31 - 2**20  # threads beyond the end count a little further


class Part(NamedTuple):
    code: Sequence[Instr]
    parameters: int

    @property
    def cooperates(self) -> bool:
        """Whether its threads wait for each other."""
        return any(instr.op in ("barrier", "shuffle_xor") for instr in self.code)


@attrs.frozen
class Source:
    """A kernel whose int64 parameters are the frame and then those of each part.

    Of several parts, each has three more before its own: its first block, the block after its last, and its threads.
    """

    name: str
    max_threads: int
    key: str  # stands for the parts, whose hash would be too slow for each launch
    parts: Sequence[Part] = attrs.field(eq=False)

    @property
    def parameters(self) -> int:
        return 1 + sum(part.parameters + 3 * (len(self.parts) > 1) for part in self.parts)


class KernelCall(NamedTuple):
    source: Source
    blocks: int
    threads: int
    args: tuple[int | Address, ...]  # after the frame


class GpuBuilder(Builder):
    """One kernel with the arguments of one call. Indices are 32 bits wide if all stay below `largest_index`."""

    def __init__(self, name: str, largest_index: int = 0) -> None:
        super().__init__(int32 if largest_index < _NARROW_LIMIT else int64)
        self.name, self.args = name, list[int | Address]()
        self.thread, self.block_number = (self.pure(op, int32).cast(self.index_dtype) for op in ("thread", "block"))

    def finish(self, blocks: int, threads: int, max_threads: int = 256) -> KernelCall:
        key = f"{self.parameters} {[(op, dtype.str, args, attr) for op, dtype, args, attr in self.instrs]}"
        source = Source(self.name, max_threads, key, [Part(self.instrs, self.parameters)])
        return KernelCall(source, blocks, threads, tuple(self.args))

    def thread_for_each(self, tasks: int, threads: int) -> tuple[Value, tuple[int, int]]:
        """This thread's task, in blocks of up to `threads`; and the blocks and threads for `finish`."""
        task = self.block_number * threads + self.thread
        self.return_if(task >= self.argument(tasks))
        return task, (ceil_div(tasks, threads), min(tasks, threads))

    def argument(self, value: int, dtype: DType | None = None) -> Value:
        """An integer that stays out of the code, so that calls of other sizes share its machine code."""
        self.args.append(value)
        return self.next_integer(dtype)

    def pointer(self, address: Address, dtype: DType) -> Pointer:
        self.args.append(address)
        return self.next_pointer(dtype)

    def frame(self, dtype: DType = int64) -> Pointer:
        return self.memory("frame", dtype, None)

    def shared(self, nbytes: int, dtype: DType) -> Pointer:
        return self.memory("shared", dtype, nbytes)

    def return_if(self, condition: Value) -> None:
        with self.when(condition):
            self.effect("return")

    def barrier(self) -> None:
        self.effect("barrier")

    def unravel(self, flat: Value, extents: Sequence[int | Value]) -> list[Value]:
        """Row-major indices. The first extent is not read."""
        indices = []
        for extent in reversed(extents[1:]):
            flat, index = flat.divmod(extent if isinstance(extent, Value) else self.argument(extent))
            indices.append(index)
        return [flat, *reversed(indices)] if extents else []

    def pure(self, op: str, dtype: DType, args: Sequence[Any] = (), attr: Any = None) -> Value:
        """Recipes within an instruction are written out."""
        if op == "builtin":
            return self.inline(attr.recipe, args)
        if op == "call":
            return self.inline(attr, args).spread(max(arg.lanes for arg in args))
        if op != "rare":
            return super().pure(op, dtype, args, attr)
        condition: Value = args[0]
        result = self.variable(args[1].spread(max(arg.lanes for arg in args)))
        with self.when(condition.any()):
            result.set(condition.select(self.inline(attr, args[2:]), args[1]))
        return result.get()

    def inline(self, function: Sequence[Instr], inputs: Sequence[Value]) -> Value:
        """Instructions that read `argument`s and end with a `result`."""

        def emit(instr: Instr, args: list[Value]) -> Value:
            op, dtype, _, attr = instr
            if op in ("variable", "set"):
                args[-1] = args[-1].spread(max(x.lanes for x in inputs))
            return (self.effect if op in EFFECTS else self.pure)(op, dtype, args, attr)

        return interpret(function, inputs, emit, self.block)

    def return_after_failure(self, launch: int) -> None:
        """End the kernel, which is the launch of this number, if an earlier one has failed."""
        failed, self._launch = self.frame().load(frame.FAILED_LAUNCH), self.argument(launch, int64)
        self.return_if(failed.ne(0) & failed.ne(self._launch))

    def report_failure(self, rank: Value, valid: Value, culprit: Value, failure: Value) -> None:
        """Of all lanes and threads that are not `valid`, the report with the lowest `rank` stays."""
        tag, bits = (~rank.cast(uint32)).cast(uint64) << 32, culprit.cast(uint64)
        self.frame().store(frame.FAILED_LAUNCH, self._launch)
        words = (frame.FAILURE, frame.CULPRIT_LOW, frame.CULPRIT_HIGH)
        for word, payload in zip(words, (failure.cast(uint64), bits & 0xFFFFFFFF, bits >> 32), strict=True):
            place = self.frame(uint64).moved(self.index(word))
            self.effect("atomic_max", uint64, [valid.select(0, tag | payload), place.address])


def reach(extents: Sequence[int], strides: Sequence[int]) -> int:
    """How far from its first element a strided array goes, at most."""
    return sum(extent * abs(stride) for extent, stride in zip(extents, strides, strict=True))
