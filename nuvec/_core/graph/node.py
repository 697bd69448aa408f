"""The lazy graph. Evaluating a node stores its value and lets go of its inputs."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import DType, NumpyArray, float32
from nuvec._core.base.errors import DeviceError, Error, Failure, NanError, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES, MAX_ELEMENTS, require_shape
from nuvec._core.base.sizes import estimates, is_symbolic
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.scope import (
    NO_SCOPES,
    VARIABLES,
    Scope,
    Scopes,
    innermost_abstract,
    serials,
    still_open,
    too_many_ops,
)

DATA = Primitive("data")
FAILED = Primitive("failed")
NO_VALUE = Primitive("no_value")  # a result of `eval_shape`
PLACEHOLDER = Primitive("placeholder")
OUTPUT = Primitive("output")  # picks one result of a `multi` primitive
SMALL_OP = Primitive("small_op")  # a whole public op that no transform follows; it has a runner, and params (name,)

BY_VALUE, BY_GRADIENT = 1, 2  # how a node depends on a Param
NODE_WEIGHT = 512  # a node's weight estimates the bytes that it keeps alive: its value, or its pending graph
LARGE_WEIGHT = 1 << 15  # `_runtime.unread` looks at the nodes that weigh more
_LARGE_SIZE = 1 << 14  # elements; a pending node this big counts as large, since later ops will keep its value
SMALL_BYTES = 1 << 16  # an op on a smaller value takes about as long as making its node


class Type(NamedTuple):
    shape: Shape
    dtype: DType
    device: Device

    def with_shape(self, shape: Sequence[int]) -> Type:
        return tuple.__new__(Type, (tuple(shape), self.dtype, self.device))  # twice as fast as `Type(...)`

    def with_dtype(self, dtype: DType) -> Type:
        return self if dtype is self.dtype else tuple.__new__(Type, (self.shape, dtype, self.device))

    def stacked(self, length: int) -> Type:
        return Type((length, *self.shape), self.dtype, self.device)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def estimated(self) -> Type:
        """With plain sizes and no guard, for a choice that only speed depends on."""
        return self if type(prod(self.shape)) is int else self.with_shape(estimates(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + ("" if self.device is CPU else f" on {self.device}")


def with_sizes(types: Sequence[Type], axes: Sequence[Shape], sizes: Sequence[int]) -> list[Type]:
    """Each of the `axes` is a type's place and one of its axes."""
    given = dict(zip(axes, sizes, strict=True))
    return [
        x.with_shape([given.get((place, axis), size) for axis, size in enumerate(x.shape)])
        for place, x in enumerate(types)
    ]


class Origin(NamedTuple):
    """Where an op came from. Only ops made inside `nv.debug.nans()` have one."""

    where: str
    derivative: tuple[str, str] | None = None  # the op being differentiated, and the pass

    def nan_failure(self, op_name: str) -> Failure:
        if self.derivative is None:
            return Failure(NanError, op_name, "gave the first NaN", self.where)
        return Failure(NanError, self.derivative[0], f"gave the first NaN, in the {self.derivative[1]}", self.where)


class AutogradMeta:
    """What only a graph of variables needs to know about a node. See `graph.variables`."""

    is_draw = False  # a position of the global random key
    drawn: Any = None  # its `graph.variables.Path`, or False if it has none
    twin: Node | None = None  # this plain node's copy in a graph of variables
    leaf: Any = None  # the variable, `Param` or draw that this node reads
    is_stopped = False  # it depends on variables only through `stop_gradient`
    is_replayed = False  # `forward()` changes its value, or that of an input
    is_freed = False
    on_forward: Any = None  # (running statistics, momentum, the batch's), which `forward()` moves as BatchNorm did
    history: Any = None  # the cached `Passes`, if this is a root
    reads: Any = None  # what Python had read when this op was made: see `autograd.guards`
    step: Node | None = None  # its copy in `autograd.recipes`
    gradient: Any = None


class _SharedMeta(AutogradMeta):
    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"all plain nodes share this record; set {name} on node.own_meta()")


_NO_META = _SharedMeta()


class Node:
    """Class-level defaults describe plain data, so that a compiled call makes a result with three assignments."""

    __slots__ = ("__dict__", "__weakref__", "ready", "type", "value")  # native code reads and writes these three
    type: Type
    value: Any  # None until evaluated
    ready: Type | None  # the type, once the value is dense and no transform follows the node
    types: tuple[Type, ...] = ()  # of a `multi` primitive's results
    prim: Primitive = DATA
    inputs: tuple[Node, ...] = ()
    params: tuple[Any, ...] = ()
    scopes: Scopes = NO_SCOPES
    serial = 0
    weighed = False
    error: Error | None = None
    origin: Origin | None = None
    runner: Any = None  # if known: the function that gives this small value from those of the inputs
    line = ""  # the user's file and line, for the profiler
    # Plain ops on `Param`s use these four, and would pay for a side record.
    from_param = 0  # `BY_VALUE` or `BY_GRADIENT`; every op passes it on
    owner: Any = None  # a weak reference to the `Param` whose value this is
    version = 0  # changes with each new value of a leaf
    note: Any = None  # how this evaluated node came from `Param`s: see `graph.param_history`
    meta: AutogradMeta = _NO_META  # write it through `own_meta()`

    if TYPE_CHECKING:
        shape: Shape
        dtype: DType
        device: Device
    else:  # getters in C, since every op reads these many times
        shape, dtype, device = (property(attrgetter(f"type.{name}")) for name in Type._fields)

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @cached_property
    def weight(self) -> int:
        return self.type.nbytes

    def own_meta(self) -> AutogradMeta:
        if (meta := self.meta) is _NO_META:
            meta = self.meta = AutogradMeta()
        return meta


class _Op(Node):
    """What `connect` makes. Python reads and writes a slot several times as fast as a field with a default."""

    __slots__ = ("error", "from_param", "inputs", "params", "prim", "runner", "scopes", "serial", "weighed", "weight")


def apply(prim: Primitive, inputs: tuple[Node, ...], params: tuple[Any, ...], result: Type) -> Node:
    """A new node on the device of its inputs."""
    device = result.device
    for source in inputs:
        if source.type.device is not device:
            raise DeviceError(
                prim.name, f"arrays are on {device} and {source.device}; move one with x.to_device(device)"
            )
    return connect(prim, inputs, params, result)


def connect(prim: Primitive, inputs: tuple[Node, ...], params: tuple[Any, ...], result: Type) -> Node:
    if not 0 < (size := prod(result.shape)) <= MAX_ELEMENTS or len(result.shape) > MAX_AXES:
        require_shape(prim.name, result.shape)
    scopes, fresh_weight, from_param = NO_SCOPES, 0, 0
    largest_weight = 0 if type(size) is not int or size < _LARGE_SIZE or prim.view else LARGE_WEIGHT
    for source in inputs:
        if source.from_param > from_param:
            from_param = source.from_param
        if source.scopes and source.scopes is not scopes:
            scopes = scopes | source.scopes if scopes else source.scopes
        if not source.weighed:  # a shared input counts once, or weights would grow exponentially
            source.weighed = True
            fresh_weight += source.weight
        elif source.weight > largest_weight:
            largest_weight = source.weight
    node = _Op()
    node.type, node.prim, node.inputs = result, prim, inputs
    node.params, node.serial, node.weighed = params, next(serials), False
    node.value = node.ready = node.error = node.runner = None
    node.weight = (fresh_weight if fresh_weight > largest_weight else largest_weight) + NODE_WEIGHT
    node.from_param = from_param and (from_param if prim.jvp or prim is OUTPUT else BY_VALUE)
    node.scopes = scopes and still_open(scopes)
    if scopes and VARIABLES in scopes:
        node.weight = 0  # evaluating it would free nothing
        VARIABLES.on_node(node)
    if threads_off_fast_path:
        if context.symbols and (own := context.symbols.scope) and own not in node.scopes:
            node.scopes |= {own} if is_symbolic((result.shape, params)) else NO_SCOPES  # it has no one value
        if inputs and context.scopes:  # an abstract scope also records ops that depend on none
            for scope in node.scopes or [outer for outer in context.scopes if outer.abstract][-1:]:
                scope.ops_left -= 1
                if scope.ops_left < 0:
                    raise too_many_ops(scope)
        if context.settings.watch_nans:
            node.origin = context.origin or Origin(user_line())
        if context.notes_lines:
            node.line = user_line() if context.line is None else context.line
    return node


def small_op(runner: Any, inputs: tuple[Node, ...], name: tuple[str], result: Type) -> Node:
    """`connect` for a `SMALL_OP` node, whose inputs depend on no scope and no `Param`."""
    fresh_weight = largest_weight = 0
    for source in inputs:
        if not source.weighed:
            source.weighed = True
            fresh_weight += source.weight
        elif source.weight > largest_weight:
            largest_weight = source.weight
    node = _Op()
    node.type, node.prim, node.inputs = result, SMALL_OP, inputs
    node.params, node.serial, node.runner = name, next(serials), runner
    node.value = node.ready = node.error = None
    node.scopes, node.from_param, node.weighed = NO_SCOPES, 0, False
    node.weight = (fresh_weight if fresh_weight > largest_weight else largest_weight) + NODE_WEIGHT
    return node


def apply_multi(prim: Primitive, inputs: Sequence[Node], params: tuple[Any, ...], results: Sequence[Type]) -> Node:
    device = inputs[0].device if inputs else results[0].device if results else context.settings.device
    node = apply(prim, tuple(inputs), params, Type((), float32, device))
    node.types = tuple(results)
    if prim.once:  # it belongs to the trace that is being made, and derivatives take its results as constants
        node.scopes = frozenset(scope for scope in (*node.scopes, innermost_abstract()) if scope and scope.abstract)
        node.from_param = 0
    return node


def outputs(node: Node) -> list[Node]:
    """The results of a node of any primitive."""
    if not node.prim.multi:
        return [node]
    return [connect(OUTPUT, (node,), (index,), result) for index, result in enumerate(node.types)]


@lru_cache(4096)
def shared_type(result: Type) -> Type:
    """Interns a type, so that a compiled call can mostly compare by identity."""
    return result


def data(value: Any, result: Type) -> Node:
    """A node for a dense value on a device."""
    node = Node()
    node.type = node.ready = shared_type(result)
    node.value, node.weight = value, prod(result.shape) * result.dtype.itemsize
    return node


def host_data(value: NumpyArray, dtype: DType) -> Node:
    node = Node()
    node.type = node.ready = shared_type(tuple.__new__(Type, (value.shape, dtype, CPU)))
    node.value, node.weight = value, value.nbytes
    return node


def placeholder(scope: Scope, result: Type) -> Node:
    node = connect(PLACEHOLDER, (), (), result)
    node.scopes = frozenset((scope,))
    return node


def failed(error: Error) -> Node:
    """The result of an invalid op. Its type means nothing."""
    node = Node()
    node.type, node.prim, node.error = Type((), float32, CPU), FAILED, error.fresh()
    node.value = node.ready = None
    return node


def live_values() -> list[Any]:
    """Those of all nodes in the process, by a search of the whole heap."""
    return [getattr(node, "value", None) for node in gc.get_referrers(Node, _Op) if type(node) in (Node, _Op)]


def first_failure(nodes: Iterable[Node]) -> Error | None:
    return next((node.error for node in nodes if node.error is not None), None)
