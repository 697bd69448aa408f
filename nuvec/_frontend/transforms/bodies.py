"""What branches and loops share: tracing a body that may draw random numbers, and comparing its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, bool_
from nuvec._core.base.dtypes import kind_of as kind_of_dtype
from nuvec._core.base.errors import DeviceError, Error, InvalidValueError, TraceError, TreeError, user_line
from nuvec._core.control.loop import sub_tapes
from nuvec._core.control.once import results_in_order
from nuvec._core.graph.node import Node, Type, failed, placeholder
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import UserScope, serials
from nuvec._core.graph.tape import Recording, made_in, record, region
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.views import link
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.keys import KeySource, key_source, position_type
from nuvec._frontend.trees.flat import (
    ARRAY,
    Container,
    Flat,
    Structure,
    describe,
    difference,
    leaves_within,
    shown,
    walk,
)
from nuvec._frontend.trees.kinds import kind_of
from nuvec._runtime.evaluate import emit_effect

NUMBERS = (bool, int, float, complex)
_HOLDERS = {bool: "biufc", int: "iufc", float: "fc", complex: "c"}
_PLAIN = (dict, list, tuple)


class Body(NamedTuple):
    """The tape's first input and first output are the random position."""

    recording: Recording
    draws: bool
    distance: int | None  # how far each run moves the position, if that is fixed


@context.restoring
def trace_body(name: str, device: Device, types: Sequence[Type], function: Callable[[list[Node]], Nodes]) -> Body:
    with UserScope(name, abstract=True) as scope:
        inputs = [placeholder(scope, array_type) for array_type in (position_type(device), *types)]
        keys = KeySource(inputs[0], 0, key_source().start)
        with context.holding("random", keys):
            results = function(inputs[1:])
        draws = keys.was_read or keys.base is not inputs[0]
        position = keys.position(device) if draws else inputs[0]
        recording = record(inputs, [position, *results], made_in(scope), scope.effects)
    return Body(recording, draws, keys.offset if keys.base is inputs[0] else None)


def without_rebinding(name: str, found: Discovery, trace: Callable[[], Body]) -> Body:
    """Refuses `outer["x"] = outer["x"] + 1`, which would happen once, however often the body runs."""
    before, start = [(place, place.value()) for place in found.arrays], next(serials)
    body = trace()
    for place, old in before:
        new = place.value()
        if new is not old and isinstance(old, Array) and isinstance(new, Array) and new._type == old._type:
            made = region([], [new._peek()], lambda node: node.serial > start and bool(node.inputs))
            if made.body and old._peek() in made.captured:
                fix = "pass the array in and return its new value"
                raise TraceError(name, f"the function updates {place.label} from outside; {fix}", user_line())
    return body


def results_of(node: Node) -> list[Node]:
    for tape in sub_tapes(node.params):
        if others := {array_type.device for array_type in tape.types} - {node.device}:
            fix = "move the arrays before it, and make new ones with device="
            raise DeviceError(node.prim.name, f"the body has arrays on {node.device} and {others.pop()}; {fix}")
    return results_in_order(node, emit_effect)


def body_device(trees: Any) -> Device:
    arrays = (leaf for leaf in Flat(trees, "scan").leaves if isinstance(leaf, Array))
    return next((array._node.device for array in arrays), context.settings.device)


def leaf_nodes(flat: Flat, device: Device, dtypes: Sequence[DType | None] = ()) -> list[Node]:
    """Python numbers take the dtype at their place, where that can hold their kind. A failed array raises."""
    nodes = []
    for position, leaf in enumerate(flat.leaves):
        dtype = dtypes[position] if position < len(dtypes) and leaf.__class__ in NUMBERS else None
        fits = dtype is not None and kind_of_dtype(dtype) in _HOLDERS[leaf.__class__]
        nodes.append(as_node(leaf, dtype if fits else None, device))
    return nodes


def as_predicate(name: str, value: ArrayLike, device: Device) -> Node:
    with errors_of(name):
        node = as_node(value, bool_, device)
    if node.shape:
        fix = "use .any(), .all() or nv.where"
        raise InvalidValueError(name, f"the condition must have shape (), not {node.shape}; {fix}")
    return node


def call_on_copy(f: Callable[..., Any], arguments: Flat, nodes: Nodes) -> Any:
    """`f(*arguments)` on other nodes. A module's changes, such as running statistics, must not get lost unseen."""
    tree = arguments.rebuilt(nodes)
    for copy, leaf in zip(Flat(tree, arguments.op_name).leaves, arguments.leaves, strict=True):
        if isinstance(leaf, Array):
            link(copy, leaf, None, None)  # so that a write which nothing reads is an error
    result = f(*tree)
    if not any(arguments.in_module):
        return result
    returned = {leaf._node for leaf in leaves_within(result)}
    after = Flat(tree, arguments.op_name)
    for path, leaf, in_module in zip(after.paths, after.leaves, after.in_module, strict=True):
        if in_module and isinstance(leaf, Array) and leaf._node not in returned and leaf._node not in nodes:
            problem = f"the function changes {shown(path)} in a copy of a module, and that change would be lost"
            raise TraceError(arguments.op_name, f"{problem}; return the module too")
    return result


def failed_like(tree: Any, error: Error) -> Any:
    """The result of a loop or branch that met a failed array."""
    flat = Flat(tree, error.op_name, numbers=NUMBERS)
    return flat.rebuilt([failed(error)] * len(flat.leaves))


def or_failed(run: Callable[[], Any], like: Callable[[], Any]) -> Any:
    """What `run` gives or, if it meets a failed array, a failed tree like the one that `like` gives."""
    try:
        return run()
    except Error as error:
        if not error.is_inherited:
            raise
        return failed_like(like(), error)


def in_order_of(like: Structure, tree: Any) -> Any:
    """`tree`, with the entries of its plain dicts in the order that `like` has them."""
    if not isinstance(like, Container) or like.kind is not kind_of(type(tree)) or like.kind.cls not in _PLAIN:
        return tree
    entries = dict(zip(*like.kind.split(tree), strict=True))
    if entries.keys() != set(like.keys):
        return tree
    values = [in_order_of(child, entries[key]) for key, child in zip(like.keys, like.children, strict=True)]
    return like.kind.build(like.keys, values)


def require_same_structure(name: str, first: Flat, second: Flat, sentence: str) -> None:
    """`sentence` has places for the path and for what each side has there."""
    if found := difference(first.structure, second.structure, exact=False):
        raise TreeError(name, sentence.format(shown(found[0]), *found[1:]))
    # The result has one mode and one frozen flag at each place, whatever runs. An array may stand in for a Param.
    for (path, one), (_, other) in zip(walk(first.structure), walk(second.structure), strict=True):
        if not isinstance(one, Container) and one != other and ARRAY not in (one, other):
            raise TreeError(name, sentence.format(shown(path), describe(one), describe(other)))


def require_same_types(name: str, flat: Flat, first: Sequence[Type], second: Sequence[Type], sentence: str) -> None:
    for path, one, other in zip(flat.paths, first, second, strict=True):
        if one != other:
            raise TreeError(name, sentence.format(shown(path), one, other))
