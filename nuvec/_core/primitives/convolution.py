"""Convolution, its transpose and its weight gradient, as one primitive that is closed under differentiation.

They are the three partial derivatives of one sum, that of `image * weights * features` over all matching elements:

    image     (*batch, n, *pixels, groups, in)
    weights   (*batch, *taps, in, groups, out)
    features  (*batch, n, *positions, groups, out)

So given any two, the primitive makes the third. It adds as a matmul does, along (*taps, in) for the features, along
(*taps that meet the pixel, out) for the image, and along (n, *positions) for the weights. Padding is zeros that
take part. A padded image or features are never -0.0, which lets a kernel skip those zeros.

Winograd's transforms are not used: with them, a large pixel under a zero weight spoils the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import reduce as fold
from itertools import product
from math import prod
from typing import Any, NamedTuple

from nuvec._core.base.devices import preferences
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.limits import MAX_ELEMENTS
from nuvec._core.base.sizes import deferred, is_symbolic, plain
from nuvec._core.graph.node import Node, Type, apply, connect
from nuvec._core.graph.primitive import Applied, Batched, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_size
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import add
from nuvec._core.primitives.indexing import strided
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.reductions import REDUCE, reduce
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import concat, reshape, slice_axis, transpose, update, with_batch
from nuvec._core.primitives.windows import Margins, Slide, Slides, read_slides, slide_fields, with_margins
from nuvec._core.scalar.orders import MATMUL_BLOCK

STRIP_ELEMENTS = 1 << 24  # the most that is copied at once for a matmul
_UNROLLED_DEPTH = 64


class Run(NamedTuple):
    """An axis, with the strides of both factors along it."""

    extent: int
    a: int
    b: int


class Contraction(NamedTuple):
    """A matmul whose rows, columns and depth each run over several strided axes. Every convolution is made of these.

    It fills a strided window of the result, whose axes are `free`, with sums over the flattened `depth`.
    """

    free: Sequence[Run]
    depth: Sequence[Run]
    offsets: tuple[int, int]  # of the first element of each factor
    starts: Shape
    steps: Shape

    @property
    def shape(self) -> Shape:
        return tuple(run.extent for run in self.free)


def _strided(x: Node, runs: Sequence[Run], factor: int, offset: int) -> Node:
    shape, strides = (tuple(run[field] for run in runs) for field in (0, 1 + factor))
    return strided(reshape(x, [x.type.size]), Layout(shape, strides, offset))


def contract(a: Node, b: Node, part: Contraction) -> Node:
    """The sums, from ordinary ops. The strides are those of dense factors."""
    depth = prod(run.extent for run in part.depth)
    rows = [axis for axis, run in enumerate(part.free) if not run.b]
    columns = [axis for axis, run in enumerate(part.free) if run.b and not run.a]
    batch = [axis for axis, run in enumerate(part.free) if run.a and run.b]
    width = prod(part.shape[axis] for axis in columns)
    if depth <= (_UNROLLED_DEPTH if width == 1 else 1):
        return _chain(a, b, part)

    def factor(x: Node, number: int, axes: Sequence[int]) -> Node:
        return _strided(x, [*(part.free[axis] for axis in (*batch, *axes)), *part.depth], number, part.offsets[number])

    outer = [part.shape[axis] for axis in batch]
    right = transpose(reshape(factor(b, 1, columns), [prod(outer), width, depth]), (0, 2, 1))
    strips = _strips(factor(a, 0, rows), len(batch), len(batch) + len(rows))
    products = [
        matmul(reshape(x, [prod(outer), x.type.size // (prod(outer) * depth), depth]), right, False) for x in strips
    ]
    order = [*batch, *rows, *columns]
    result = reshape(concat(products, 1), [part.shape[axis] for axis in order])
    return transpose(result, [order.index(axis) for axis in range(len(order))])


def _strips(patches: Node, axis: int, stop: int) -> Iterator[Node]:
    """Cuts along the axes from `axis` up to `stop`, in order."""
    if patches.type.size <= STRIP_ELEMENTS or axis == stop:
        yield patches
        return
    extent = patches.shape[axis]
    height = max(STRIP_ELEMENTS * extent // patches.type.size, 1)
    for top in range(0, extent, height):
        yield from _strips(slice_axis(patches, axis, top, min(top + height, extent)), axis + 1, stop)


def _chain(a: Node, b: Node, part: Contraction) -> Node:
    """One fused chain of multiply-adds, for sums that share no patch."""
    total = zeros(a.type.with_shape(part.shape))
    for point in product(*(range(run.extent) for run in part.depth)):
        moves = [sum(i * run[field] for i, run in zip(point, part.depth, strict=True)) for field in (1, 2)]
        total = ew.fma(*(_strided(x, part.free, n, part.offsets[n] + moves[n]) for n, x in enumerate((a, b))), total)
    return total


# A weight gradient is summed in shares of the images, which can run side by side. Only shapes decide the shares.
_SHARE_DEPTH, _SHARED_ELEMENTS = 1024, 1 << 19
_SMALL_GROUP = 4
_DEPTHWISE_GROUPS, _LONGEST_ROW = range(2, 1 << 14), 32


class Role(IntEnum):
    IMAGE = 0
    WEIGHTS = 1
    FEATURES = 2


_ROLES = ("image", "weights", "features")  # in graph files


def convolution(wanted: Role, a: Node, b: Node, slides: Slides) -> Node:
    """`a` and `b` have the other two roles, in order."""
    result = _result_type(wanted, a, b, slides)
    if 0 in (a.type.size, b.type.size, result.size):
        return zeros(result)
    if wanted is Role.WEIGHTS:
        a, b, slides, _ = _padded(wanted, a, b, slides)  # before the reshape, so that the forward pass's copy serves
        axis = a.ndim - len(slides) - 3
        images, size = a.shape[axis], prod(result.shape[axis:])
        shares = deferred(_count_shares, images, prod(s.positions for s in slides), size, bounds=(1, MAX_ELEMENTS))
        a, b = (reshape(x, (*x.shape[:axis], shares, images // shares, *x.shape[axis + 1 :])) for x in (a, b))
        parts = bind_convolution(wanted, a, b, slides)
        return connect(REDUCE, (parts,), ("sum", axis), result) if is_symbolic(shares) else reduce("sum", parts, [axis])
    if wanted is Role.IMAGE and 1 < a.shape[-3] <= _SMALL_GROUP and a.shape[-2] > 1:
        # Merging the groups with their channels lays them out as the image's, so that several share a vector.
        order = [*range(a.ndim - 3), a.ndim - 1, a.ndim - 2, a.ndim - 3]
        moved = transpose(a, order)
        merged = reshape(moved, (*moved.shape[:-2], a.shape[-2] * a.shape[-3]))
        a = transpose(reshape(merged, moved.shape), order)
    return bind_convolution(wanted, a, b, slides)


def is_depthwise(wanted: Role, weights: Shape, slides: Slides) -> bool:
    """Whether it slides one small window over each of several channels."""
    inputs, groups, outputs = weights[-3:]
    is_small = slides[-1].taps <= _LONGEST_ROW and prod(slide.taps for slide in slides) <= MATMUL_BLOCK
    return wanted is not Role.WEIGHTS and inputs == outputs == 1 and plain(groups) in _DEPTHWISE_GROUPS and is_small


def _count_shares(images: int, positions: int, size: int) -> int:
    most = min(images, images * positions // _SHARE_DEPTH, _SHARED_ELEMENTS // size)
    return next((count for count in range(most, 1, -1) if images % count == 0), 1)


def bind_convolution(wanted: Role, a: Node, b: Node, slides: Slides, margins: Margins = ()) -> Node:
    """`margins` are known to hold zeros. Only the expansion gives them, after which no transform follows."""
    return apply(CONVOLUTION, (a, b), (wanted, slides, margins), _result_type(wanted, a, b, slides))


def _result_type(wanted: Role, a: Node, b: Node, slides: Slides) -> Type:
    lead, extents = a.ndim - len(slides) - 2, [slide[wanted] for slide in slides]
    if wanted is Role.IMAGE:
        return a.type.with_shape((*b.shape[:lead], *extents, a.shape[-2], a.shape[-3]))
    if wanted is Role.WEIGHTS:
        return a.type.with_shape((*a.shape[: lead - 1], *extents, a.shape[-1], *b.shape[-2:]))
    return a.type.with_shape((*a.shape[:lead], *extents, *b.shape[-2:]))


def _jvp(op: Applied, tangents: Partials) -> Node:
    (a, b), (wanted, slides, _) = op.inputs, op.params
    pairs = ((tangents[0], b), (a, tangents[1]))
    return fold(add, [bind_convolution(wanted, x, y, slides) for x, y in pairs if x is not None and y is not None])


def _vjp(op: Applied, cotangent: Node, needed: Flags) -> Partials:
    made, slides, _ = op.params
    three = [*op.inputs[:made], cotangent, *op.inputs[made:]]

    def partial(role: Role) -> Node:
        a, b = three[:role] + three[role + 1 :]
        return convolution(role, a, b, slides)

    given = [role for role in Role if role is not made]
    return [partial(role) if is_needed else None for role, is_needed in zip(given, needed, strict=True)]


def _batch(op: Batched) -> Node:
    (a, b), (wanted, slides, _) = with_batch(op), op.params
    return bind_convolution(wanted, a, b, slides)


def _padded(wanted: Role, a: Node, b: Node, slides: Slides) -> tuple[Node, Node, Slides, Margins]:
    """Padding is an op of its own, which fuses with whatever makes the image."""
    first_axis = a.ndim - len(slides) - 2
    margins = tuple(slide.position_margins() if wanted is Role.IMAGE else slide.pixel_margins() for slide in slides)
    widen = Slide.with_positions if wanted is Role.IMAGE else Slide.with_pixels
    slides = tuple(widen(slide, *pair) for slide, pair in zip(slides, margins, strict=True))
    if wanted is Role.IMAGE:
        return a, with_margins(b, margins, first_axis), slides, margins
    return with_margins(a, margins, first_axis), b, slides, margins


def _expand(inputs: Nodes, wanted: Role, slides: Slides, margins: Margins) -> Nodes | None:
    a, b, inside, added = _padded(wanted, inputs[0], inputs[1], slides)
    if inside != slides:
        return [bind_convolution(wanted, a, b, inside, () if wanted is Role.WEIGHTS else added)]
    if preferences(a.device).convolves:
        return None
    result = zeros(_result_type(wanted, a, b, slides))
    if wanted is Role.IMAGE:
        a, b = b, a
    for part in contractions(wanted, Layout.dense(a.shape), Layout.dense(b.shape), slides):
        result = update(result, contract(a, b, part), part.starts, part.steps)
    return [add(result, 0.0) if margins else result]


def contractions(wanted: Role, a: Layout, b: Layout, slides: Slides) -> Iterator[Contraction]:
    """The products that fill the result. The window slides over `a`, and stays inside it."""
    lead = len(a.shape) - len(slides) - 3
    batch = [Run(a.shape[axis], a.strides[axis], b.strides[axis]) for axis in range(lead)]
    groups = Run(a.shape[-2], a.strides[-2], b.strides[-2])
    along_a = a.strides[lead + 1 : -2]
    along_b = b.strides[lead + 1 : -2] if wanted is Role.WEIGHTS else b.strides[lead:-3]
    images = Run(a.shape[lead], a.strides[lead], b.strides[lead] if wanted is Role.WEIGHTS else 0)
    axes = list(zip(slides, along_a, along_b, strict=True))
    if wanted is Role.IMAGE:
        channels, depth = Run(b.shape[-3], 0, b.strides[-3]), Run(a.shape[-1], a.strides[-1], b.strides[-1])
        yield from _by_phases([*batch, images], axes, [groups, channels], depth)
        return
    outputs = Run(b.shape[-1], 0, b.strides[-1])
    is_forward = wanted is Role.FEATURES
    positions = [Run(s.positions, s.stride * x, 0 if is_forward else y) for s, x, y in axes]
    patch = [Run(s.taps, s.dilation * x, y if is_forward else 0) for s, x, y in axes]
    patch.append(Run(a.shape[-1], a.strides[-1], b.strides[-3] if is_forward else 0))
    own, depth_runs = ([images, *positions], patch) if is_forward else (patch, [images, *positions])
    free = [*batch, *own, groups, outputs]
    offsets = (-sum(s.before * x for s, x, _ in axes), 0)
    yield Contraction(free, depth_runs, offsets, (0,) * len(free), (1,) * len(free))


def _by_phases(
    leading: Sequence[Run], axes: Sequence[tuple[Slide, int, int]], trailing: Sequence[Run], depth: Run
) -> Iterator[Contraction]:
    """The pixels that meet the same taps make an ordinary convolution, so a stride inserts no zeros."""

    def around(spatial: Sequence[int], filler: int) -> Shape:
        return (*[filler] * len(leading), *spatial, *[filler] * len(trailing))

    steps = around([slide.stride for slide, _, _ in axes], 1)
    for phases in product(*(slide.phases() for slide, _, _ in axes)):
        found = [(phase, x, y) for phase, (_, x, y) in zip(phases, axes, strict=True)]
        pixels = [Run(phase.pixels, x, 0) for phase, x, _ in found]
        taps = [Run(len(phase.taps), -phase.position_step * x, phase.taps.step * y) for phase, x, y in found]
        offsets = sum(phase.position * x for phase, x, _ in found), sum(phase.taps.start * y for phase, _, y in found)
        starts = around([phase.start for phase in phases], 0)
        yield Contraction([*leading, *pixels, *trailing], [*taps, depth], offsets, starts, steps)


def _convolution_fields(op: Equation) -> dict[str, Any]:
    return {"result": _ROLES[op.params[0]]} | slide_fields(op.params[1])


def _read_convolution(fields: Fields, a: Node, b: Node) -> Node:
    wanted, slides = Role(_ROLES.index(fields.choice("result", _ROLES))), read_slides(fields)
    require_dtype(a.dtype, "f")
    require(a.dtype is b.dtype and a.ndim == b.ndim >= len(slides) + 3, f"it cannot take {a.type} and {b.type}")
    require(a.type.size and b.type.size, "an input is empty")
    result = bind_convolution(wanted, a, b, slides)
    shapes = [a.shape, b.shape]
    shapes.insert(wanted, result.shape)
    image, weights, features = shapes
    lead, (inputs, groups, outputs) = image[: -len(slides) - 2], weights[-3:]

    def around(pixels: Sequence[int], positions: Sequence[int]) -> tuple[Shape, Shape]:
        return (*lead, *pixels, groups, inputs), (*lead, *positions, groups, outputs)

    fits = (image, features) == around([s.pixels for s in slides], [s.positions for s in slides])
    require(fits and weights[:-3] == (*lead[:-1], *(s.taps for s in slides)), "its shapes do not fit its windows")
    pixels = [s.pixels + sum(s.pixel_margins()) for s in slides]
    positions = [s.positions + (s.pixels + abs(s.before) + s.taps * s.dilation) // s.stride for s in slides]
    for padded in around(pixels, positions):
        require_size(padded)
    return result


CONVOLUTION = Primitive(
    "convolution",
    expand=_expand,
    kernels="convolution",
    jvp=_jvp,
    vjp=_vjp,
    batch=_batch,
    costly=True,
    schema=OpSchema("convolution", 2, _read_convolution, _convolution_fields),
)
