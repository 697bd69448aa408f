"""A merge sort in vectors, whose time does not depend on the order of the input.

One kernel sorts blocks that fit the cache: short runs by a network in registers, and then by merging those. Another
merges the blocks of long rows in pairs, with each merge cut into pieces for the threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._backends.cpu.kernels.loads import clamped_offsets, lane_count, load_along, load_strided
from nuvec._backends.cpu.kernels.scalar_ops import memory_type
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType, extremes
from nuvec._core.base.layout import ceil_div, next_power_of_two, round_up

# Bitonic networks on items held in vector registers.
#
# Every comparison is between two whole vectors. Before it, shuffles bring the wires that meet into the same lanes of a
# pair of vectors, and nothing is moved back until the end.


Items: TypeAlias = Sequence[Value]  # a vector or a scalar for each word, the most significant first


class _Register(NamedTuple):
    items: Items
    wires: list[int]  # the network's wire in each lane


def precedes(a: Items, b: Items) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].eq(b[0]) & precedes(a[1:], b[1:]))


def _in_turn(a: Items, b: Items) -> tuple[Items, Items]:
    """The smaller item of each lane, and the larger."""
    if len(a) == 1:
        return [a[0].intrinsic("smin", b[0])], [a[0].intrinsic("smax", b[0])]
    is_first = precedes(a, b)
    return list(map(is_first.select, a, b)), list(map(is_first.select, b, a))


def sort_vectors(vectors: Sequence[Items]) -> list[Items]:
    """The numbers of vectors and of lanes are powers of two, from 2 up."""
    count, size = len(vectors), len(vectors) * vectors[0][0].lanes
    # Any order will do to begin with. In this one, the most frequent comparisons need no shuffle.
    registers = [_Register(items, list(range(number, size, count))) for number, items in enumerate(vectors)]
    for level in range(size.bit_length() - 1):
        registers = _merge_runs(registers, 1 << level)
    return _in_order(registers)


def merge_vectors(vectors: Sequence[Items]) -> list[Items]:
    """Each half of the vectors is sorted already."""
    lanes = vectors[0][0].lanes
    registers = [_Register(items, list(range(n * lanes, (n + 1) * lanes))) for n, items in enumerate(vectors)]
    return _in_order(_merge_runs(registers, len(vectors) * lanes // 2))


def _merge_runs(registers: list[_Register], width: int) -> list[_Register]:
    registers = _compare(registers, width, 2 * width - 1)
    while width := width // 2:
        registers = _compare(registers, width, width)
    return registers


def _compare(registers: list[_Register], bit: int, flip: int) -> list[_Register]:
    """Each wire without `bit` meets the wire `^ flip`, and takes the smaller item."""
    # If the two share a register, it is paired along the bit that will not be compared for longest.
    offset = next(bits for bits in [flip, *_bits_above(registers, bit)] if _is_outside(registers, bits))
    compared = []
    for pair in _pairs(registers, offset):
        lower = [wire for register in pair for wire in register.wires if not wire & bit]
        upper = [wire ^ flip for wire in lower]
        low, high = _in_turn(_gathered(pair, lower), _gathered(pair, upper))
        compared += [_Register(low, lower), _Register(high, upper)]
    return compared


def _in_order(registers: list[_Register]) -> list[Items]:
    lanes = len(registers[0].wires)
    for bit in _bits_above(registers, 0):
        if bit >= lanes and len({wire & bit for wire in registers[0].wires}) > 1:
            offset = next(low for low in range(1, lanes) if _is_outside(registers, low))
            pairs, registers = _pairs(registers, offset), []
            for pair in pairs:
                for side in (0, bit):
                    wires = sorted(wire for register in pair for wire in register.wires if wire & bit == side)
                    registers.append(_Register(_gathered(pair, wires), wires))
    return [_gathered((one, one), sorted(one.wires)) for one in sorted(registers, key=lambda one: one.wires[0])]


def _bits_above(registers: list[_Register], bit: int) -> list[int]:
    """All bits of a wire's number: those above `bit` going up, then the others going down."""
    bits = [1 << n for n in range((len(registers) * len(registers[0].wires)).bit_length() - 1)]
    return [above for above in bits if above > bit] + [below for below in reversed(bits) if below <= bit]


def _is_outside(registers: list[_Register], offset: int) -> bool:
    """Whether the wires `^ offset` of one register are in another. The answer is the same for all."""
    return registers[0].wires[0] ^ offset not in registers[0].wires


def _pairs(registers: list[_Register], offset: int) -> list[tuple[_Register, _Register]]:
    holder = {wire: number for number, register in enumerate(registers) for wire in register.wires}
    partners = [holder[register.wires[0] ^ offset] for register in registers]
    return [(registers[own], registers[other]) for own, other in enumerate(partners) if own < other]


def _gathered(pair: tuple[_Register, _Register], wires: list[int]) -> Items:
    for register in pair:
        if register.wires == wires:
            return register.items
    picks = list(map((pair[0].wires + pair[1].wires).index, wires))
    return [first.shuffle(picks, second) for first, second in zip(pair[0].items, pair[1].items, strict=True)]


_BLOCK_BYTES = 1 << 18
_SHARED_BYTES = 1 << 14  # a lone row of this size is cut in two for the threads
_PIECE_BYTES = 1 << 16
_SHORT_ROW, _MANY_ROWS = 32, 1 << 10  # so many short rows repay a kernel for their length


class _Form(NamedTuple):
    """Items of `words` integers, handled in `vectors` vectors at a time."""

    dtype: DType
    words: int
    lanes: int
    vectors: int

    @property
    def size(self) -> int:
        return self.lanes * self.vectors

    def moved(self, pointers: Sequence[Value], count: Value | int) -> list[Value]:
        return [pointer.at(count, memory_type(self.dtype)) for pointer in pointers]

    def item(self, pointers: Sequence[Value], index: Value) -> Items:
        return [pointer.load(memory_type(self.dtype)) for pointer in self.moved(pointers, index)]

    def masks(self, count: Value) -> list[Value]:
        return [count.fn.first_lanes(count.max(0) - start, self.lanes) for start in range(0, self.size, self.lanes)]

    def padded(self, vector: Value, mask: Value | None) -> Value:
        return vector if mask is None else mask.select(vector, extremes(self.dtype)[1])

    def load(self, pointers: Sequence[Value], count: Value | None) -> list[Items]:
        """What lies beyond `count` items sorts last."""
        element = memory_type(self.dtype)
        return [
            [self.padded(at.load(element, self.lanes, mask), mask) for at in self.moved(pointers, number * self.lanes)]
            for number, mask in enumerate([None] * self.vectors if count is None else self.masks(count))
        ]

    def store(self, pointers: Sequence[Value], vectors: Sequence[Items], count: Value | None) -> None:
        for number, mask in enumerate([None] * self.vectors if count is None else self.masks(count)):
            for pointer, vector in zip(self.moved(pointers, number * self.lanes), vectors[number], strict=True):
                pointer.store(vector, mask)


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    (rows, length), dtype, words = step.inputs[0].layout.shape, step.inputs[0].buffer.dtype, len(step.inputs)
    lanes, item_bytes = target().vector_bytes // dtype.itemsize, words * dtype.itemsize
    sources = [word for view in step.inputs for word in (start(view), *view.layout.strides)]
    if length * words**2 <= _SHORT_ROW and rows >= _MANY_ROWS:  # two words take far longer to compile
        code, args = routine(_short_rows_kernel, dtype, words, length), [*map(start, step.outputs[:words]), rows]
        yield Call(code, sources + args, ceil_div(rows, lanes), rows * length * item_bytes / 3)
        return
    padded = max(8, next_power_of_two(length))
    vectors = max(2, min(padded // lanes, target().vector_registers // (2 * words)))
    network = _Form(dtype, words, min(lanes, padded // 2), vectors)
    merging = _Form(dtype, words, lanes, 2) if length > network.size else None

    passes = (ceil_div(length * item_bytes, _BLOCK_BYTES) - 1).bit_length()
    passes = max(passes, int(rows == 1 and length * item_bytes >= _SHARED_BYTES))
    block = round_up(ceil_div(length, 1 << passes), network.size)
    results, spares = ([start(view) for view in views] for views in (step.outputs[:words], step.outputs[words:]))
    written, other = (spares, results) if passes % 2 else (results, spares)
    pass_nanoseconds = rows * length * item_bytes / 16

    strides = [view.layout.strides[1] for view in step.inputs]
    steps = tuple(stride if stride in (1, -1) else None for stride in strides)  # these get kernels of their own
    blocks, inner_passes = ceil_div(length, block), (block // network.size - 1).bit_length()
    args = [*sources, *written, length, block, blocks, inner_passes]
    code = routine(_blocks_kernel, network, merging, steps)
    yield Call(code, args, rows * blocks, pass_nanoseconds * (4 + inner_passes), block * item_bytes if merging else 0)
    for level in range(passes):
        width, piece = block << level, _PIECE_BYTES // item_bytes
        pairs, pieces = ceil_div(length, 2 * width), ceil_div(2 * width, piece)
        args = [*written, *other, length, width, pairs, pieces, ceil_div(2 * width, pieces)]
        yield Call(routine(_merge_kernel, merging), args, rows * pairs * pieces, pass_nanoseconds)
        written, other = other, written


def _comparisons(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort. Wires past the length would hold the largest items, and so are left out."""
    for level in range((length - 1).bit_length()):
        for gap in (1 << n for n in range(level, -1, -1)):
            for low in range(length - gap):
                if bool(low & gap) == (gap < 1 << level) and low >> level + 1 == (low + gap) >> level + 1:
                    yield low, low + gap


def _short_rows_kernel(dtype: DType, words: int, length: int) -> Module:
    """Each lane sorts a row of its own, so nothing is shuffled or padded."""
    kernel, element = KernelBuilder(), memory_type(dtype)
    fn, lanes = kernel.fn, lane_count(element)
    sources = [(kernel.next_pointer(), kernel.next_integer(), kernel.next_integer()) for _ in range(words)]
    results, rows = [kernel.next_pointer() for _ in range(words)], kernel.next_integer()
    rooms = [fn.stack(f"<{length * lanes} x {element}>") for _ in range(words)]
    with fn.loop(kernel.begin * lanes, kernel.end * lanes, lanes) as top:
        for room, (base, down, step) in zip(rooms, sources, strict=True):
            offsets = clamped_offsets(rows - top, down * dtype.itemsize, lanes)
            with fn.loop(0, length) as column:
                vector = load_strided(base.at(top * down + column * step, element), offsets, element)
                room.at(column * lanes, element).store(vector)
        places = [[room.at(column * lanes, element) for room in rooms] for column in range(length)]
        wires: list[Items] = [[place.load(element, lanes) for place in wire] for wire in places]
        for low, high in _comparisons(length):
            wires[low], wires[high] = _in_turn(wires[low], wires[high])
        for place, vector in zip(chain(*places), chain(*wires), strict=True):
            place.store(vector)
        with fn.loop(0, (rows - top).min(lanes)) as lane:
            for (room, result), at in product(zip(rooms, results, strict=True), range(length)):
                item = room.at(lane + at * lanes, element).load(element)
                result.at((top + lane) * length + at, element).store(item)
    return kernel.module


def _blocks_kernel(network: _Form, merging: _Form | None, steps: Sequence[int | None]) -> Module:
    kernel, element = KernelBuilder(), memory_type(network.dtype)
    fn = kernel.fn
    sources = [(kernel.next_pointer(), kernel.next_integer(), kernel.next_integer(), known) for known in steps]
    results = [kernel.next_pointer() for _ in steps]
    length, block, blocks, passes = (kernel.next_integer() for _ in range(4))
    spares = [kernel.scratch.at(block * word, element) for word in range(network.words)]

    def load(row: Value, column: Value, mask: Value) -> Items:
        return [
            network.padded(
                load_along(base.at(row * down + column * step, element), step, known, network.dtype, mask), mask
            )
            for base, down, step, known in sources
        ]

    with fn.loop(kernel.begin, kernel.end) as task:
        row, number = divide(task, blocks) if merging else (task, fn.const(0))
        first = number * block
        count, final = (length - first).min(block), network.moved(results, row * length + first)

        def buffer(passes_left: Value) -> list[Value]:
            return list(map((passes_left & 1).eq(0).select, final, spares)) if merging else final

        with fn.loop(0, count, network.size) as start:
            masks = enumerate(network.masks((count - start).min(network.size)))
            vectors = sort_vectors([load(row, first + start + n * network.lanes, mask) for n, mask in masks])
            network.store(network.moved(buffer(passes), start), vectors, (count - start).min(network.size))
        if merging:
            with fn.loop(0, passes) as level:
                source, into, width = (
                    buffer(passes - level),
                    buffer(passes - level - 1),
                    level.like(network.size) << level,
                )
                with fn.loop(0, count, width * 2) as start:
                    middle, end = (start + width).min(count), (start + width * 2).min(count)
                    _merge(merging, source, (start, middle), (middle, end), merging.moved(into, start), end - start)
    return kernel.module


def _merge_kernel(form: _Form) -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    sources, results = ([kernel.next_pointer() for _ in range(form.words)] for _ in range(2))
    length, width, pairs, pieces, piece = (kernel.next_integer() for _ in range(5))
    with fn.loop(kernel.begin, kernel.end) as task:
        merge, number = divide(task, pieces)
        row, pair = divide(merge, pairs)
        start, done = row * length + pair * width * 2, number * piece
        total = (length - pair * width * 2).min(width * 2)
        middle = start + total.min(width)
        with fn.when(done < total):
            # Bisect for how many of the items before this piece come from the first run.
            low, high = fn.variable((done - (total - width).max(0)).max(0)), fn.variable(done.min(total.min(width)))
            with fn.forever():
                fn.leave_if(low.get() >= high.get())
                taken = (low.get() + high.get()) >> 1
                is_too_few = precedes(form.item(sources, start + taken), form.item(sources, middle + done - taken - 1))
                low.set(is_too_few.select(taken + 1, low.get()))
                high.set(is_too_few.select(high.get(), taken))
            runs = (start + low.get(), middle), (middle + done - low.get(), start + total)
            _merge(form, sources, *runs, form.moved(results, start + done), (total - done).min(piece))
    return kernel.module


def _merge(
    form: _Form, source: Sequence[Value], a: Sequence[Value], b: Sequence[Value], into: Sequence[Value], count: Value
) -> None:
    """Write the first `count` items of two runs, each given by its start and its end.

    Each turn merges the larger items left over from the last with fresh ones from the run whose next item is smaller.
    """
    fn, (a_start, a_end), (b_start, b_end) = count.fn, a, b
    held = [
        list(map(fn.variable, items))
        for items in form.load(form.moved(source, a_start), (a_end - a_start).min(form.size))
    ]
    a_next, b_next, done = fn.variable(a_start + form.size), fn.variable(b_start), fn.variable(0)
    for is_at_edge in (False, True):
        with fn.forever():
            i, j, written = a_next.get(), b_next.get(), done.get()
            if is_at_edge:
                fn.leave_if(written >= count)
                heads = (form.item(source, at.min(b_end - 1)) for at in (i, j))
                takes_a = (i < a_end) & ((j >= b_end) | precedes(*heads))
            else:
                fn.leave_if(((a_end - form.size - i) | (b_end - form.size - j) | (count - form.size - written)) < 0)
                takes_a = precedes(form.item(source, i), form.item(source, j))
            # Arithmetic, since LLVM would turn a select into a branch that cannot be predicted.
            choice = takes_a.convert("sext", "i64")
            at = j + ((i - j) & choice)
            left = (takes_a.select(a_end, b_end) - at).min(form.size) if is_at_edge else None
            fresh = form.load(form.moved(source, at), left)
            merged = merge_vectors([*([word.get() for word in items] for items in held), *fresh])
            form.store(form.moved(into, written), merged, (count - written).min(form.size) if is_at_edge else None)
            for words, items in zip(held, merged[form.vectors :], strict=True):
                for word, vector in zip(words, items, strict=True):
                    word.set(vector)
            a_next.set(i + (choice & form.size))
            b_next.set(j + (~choice & form.size))
            done.set(written + form.size)
