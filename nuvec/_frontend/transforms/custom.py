"""Functions that say how they are differentiated: `custom_function`, by its own rules, and `checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any, ParamSpec, Self, TypeVar

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidTypeError, TreeError
from nuvec._core.control.checkpoint import bind_checkpoint
from nuvec._core.control.custom import Rules, bind_custom
from nuvec._core.control.lists import split
from nuvec._core.graph.node import Node, Type, first_failure, outputs
from nuvec._core.graph.primitive import Flags, Nodes
from nuvec._core.graph.scope import innermost_abstract
from nuvec._core.graph.tape import made_in
from nuvec._core.primitives.sources import or_zeros, zeros
from nuvec._core.primitives.views import move_axis
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.compiling.calls import direct_names
from nuvec._frontend.transforms.followed import Followed
from nuvec._frontend.transforms.mapping import checked_axis, leaf_axes
from nuvec._frontend.trees.flat import Flat, Structure, build, handles, leaf_paths, leaves_within, shown
from nuvec._frontend.trees.hidden import refuse_hidden_arrays
from nuvec._frontend.trees.matching import matching_leaves, matching_nodes
from nuvec._frontend.trees.statics import FixedCallable

P = ParamSpec("P")
R = TypeVar("R")
Rule = Callable[..., Any]


class custom_function(FixedCallable):
    """A function with rules of its own. A `vjp` or `jvp` rule alone serves both modes, by transposition.

    Rules see `primals`, the positional argument or a tuple of several, and also get the keyword arguments.

    >>> @nv.custom_function
    ... def clipped_gradient(x):
    ...     return x
    >>> @clipped_gradient.vjp
    ... def _(primals, cotangent, output):
    ...     return nv.clip(cotangent, -1, 1)
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        require_callable(f, "custom_function")
        functools.update_wrapper(self, f, updated=())
        self._function, self._name = f, getattr(f, "__name__", "custom_function")
        self._rules: dict[str, Rule] = {}

    def _set(self, kind: str, rule: Rule) -> Self:
        require_callable(rule, f"{self._name}.{kind}")
        self._rules = self._rules | {kind: rule}
        return self

    def vjp(self, rule: Rule) -> Self:
        """`rule(primals, cotangent, output)` gives the primals' cotangents; None stands for zeros."""
        return self._set("vjp", rule)

    def jvp(self, rule: Rule) -> Self:
        """`rule(primals, tangents)` gives the output's tangent."""
        return self._set("jvp", rule)

    def vmap(self, rule: Rule) -> Self:
        """`rule(primals, axes)` gives (output, its axes). An axis is None for what is not mapped."""
        return self._set("vmap", rule)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """On a method, the instance is the first of the primals."""
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        rules = {kind: functools.partial(rule, **options) for kind, rule in self._rules.items()}
        given, named = args[0] if len(args) == 1 else args, _traced_captures(rules.values())

        def body(both: Any) -> Any:
            return self._function(*(both[:1] if len(args) == 1 else both[0]), **options)

        argument = Flat((given, [wrap(handle._node) for handle in named]), self._name)
        followed = Followed(body, argument, follows=lambda *_: True, has_own_rules="vjp" in rules or "jvp" in rules)
        refuse_hidden_arrays(followed.result)
        if not followed.inputs or first_failure([*followed.originals, *followed.outputs]):
            return followed.finish()[0]
        call = _Call(Flat(given, self._name), followed, rules, named)
        tape = followed.tape.with_outputs(followed.tape.outputs[: len(followed.results)])
        results = outputs(bind_custom(tape, call.rules(self), followed.inputs))
        return followed.finish([*results, *followed.outputs[len(results) :]])[0]


class _Call:
    """Turns the user's rules on trees into rules on nodes, and checks what they give.

    The op's arguments are the given leaves and then the traced arrays that the rules name.
    """

    def __init__(self, given: Flat, followed: Followed, rules: Mapping[str, Rule], named: Sequence[Array]) -> None:
        self._name, self._rules, self._named = given.op_name, rules, named
        self._given, self._count = given.structure, len(given.leaves)
        self._result, self._result_types = followed.result.structure, [node.type for node in followed.results]

    def rules(self, owner: custom_function) -> Rules:
        present: dict[str, Any] = {kind: getattr(self, f"_{kind}") for kind in self._rules}
        return Rules(self._name, self._count + len(self._named), owner, **present)

    @context.restoring
    def _apply(self, kind: str, arguments: Nodes, *rest: Any, hidden: Flags = ()) -> Any:
        stand_ins = [None if i < len(hidden) and hidden[i] else node for i, node in enumerate(arguments)]
        with _standing_in(self._named, stand_ins[self._count :]):
            return self._rules[kind](build(self._given, handles(arguments)), *rest)

    def _checked(self, structure: Structure, types: Sequence[Type], tree: Any, what: str) -> list[Node]:
        if leaf_paths(structure) == [""] and isinstance(tree, tuple | list) and len(tree) == 1:
            (tree,) = tree
        return list(map(or_zeros, matching_nodes(structure, types, tree, self._name, what), types))

    def _jvp(self, arguments: Nodes, tangents: Nodes) -> Nodes:
        found = self._apply("jvp", arguments, build(self._given, handles(tangents)))
        return self._checked(self._result, self._result_types, found, "the jvp rule's result")

    def _vjp(self, arguments: Nodes, cotangents: Nodes, results: Nodes) -> Nodes:
        found = self._apply("vjp", arguments, *(build(self._result, handles(x)) for x in (cotangents, results)))
        of_given, of_named = split([node.type for node in arguments], self._count)
        return [*self._checked(self._given, of_given, found, "the vjp rule's result"), *map(zeros, of_named)]

    def _vmap(self, arguments: Nodes, mapped: Flags, size: int) -> tuple[Nodes, Flags]:
        in_axes, what = iter([0 if flag else None for flag in mapped]), "the vmap rule's result"
        found = self._apply("vmap", arguments, build(self._given, lambda _: next(in_axes)), hidden=mapped)
        if not isinstance(found, tuple | list) or len(found) != 2:
            problem = f"the vmap rule must return (output, axes), not a {type(found).__name__}"
            raise InvalidTypeError(self._name, problem)
        nodes = map(as_node, matching_leaves(self._result, found[0], self._name, what))
        places, results = leaf_axes(self._result, found[1], what), []
        for node, (path, axis), array_type in zip(nodes, places, self._result_types, strict=True):
            results.append(node if axis is None else move_axis(node, checked_axis(axis, node.ndim, path, what), 0))
            if results[-1].type != (wanted := array_type if axis is None else array_type.stacked(size)):
                raise TreeError(self._name, f"{what} at {shown(path)} is {results[-1].type}, but should be {wanted}")
        return results, [axis is not None for _, axis in places]


def _traced_captures(rules: Iterable[Any]) -> list[Array]:
    """The traced arrays that the rules name directly. They travel with the op, as a rule may outlive their trace."""
    if innermost_abstract() is None:
        return []
    named = leaves_within([name.value() for rule in rules for name in direct_names(rule)])
    return [x for x in dict.fromkeys(named) if any(scope.abstract and scope.is_open for scope in x._node.scopes)]


def _standing_in(handles: Sequence[Handle], nodes: Sequence[Node | None]) -> AbstractContextManager[None]:
    """In this block each handle that has a node reads as that node."""
    if not handles:
        return nullcontext()
    known = {id(handle): node for handle, node in zip(handles, nodes, strict=True) if node is not None}
    return context.holding("recorder", _StandIns(known, context.recorder))


class _StandIns:
    """Takes the place of compile's recorder, if there is one, and passes the other reads on to it."""

    scope = None  # no trace records the writes of a rule

    def __init__(self, nodes: dict[int, Node], outer: Any) -> None:
        self._nodes, self._outer = nodes, outer

    def read(self, handle: Handle) -> Node:
        return self._nodes.get(id(handle)) or (self._outer.read(handle) if self._outer else handle._node)

    def was_read_as_it_is(self, item: Any) -> bool:
        return bool(self._outer and self._outer.was_read_as_it_is(item))


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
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
