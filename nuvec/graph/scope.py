"""A scope is one run of a transform. A node knows the scopes whose inputs it depends on."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from nuvec.base.context import context
from nuvec.base.errors import TraceError, user_line
from nuvec.base.interrupts import sure_exit

if TYPE_CHECKING:
    from nuvec.graph.node import Node

serials = itertools.count(2, 2)  # orders the births of nodes, handles and scopes; a use takes the gap after its value


class Scope:
    """In an abstract scope the inputs have no values. In a concrete one (`grad`) they can be read.

    Ops with effects go to `on_effect`, which by default notes them in `effects`.
    """

    differentiates = False  # derivatives are taken by its inputs
    has_own_rules = False  # derivatives pass it by

    def __init__(self, name: str, *, abstract: bool, on_effect: Callable[[Node], None] | None = None) -> None:
        self.name, self.abstract = name, abstract
        self.start = next(serials)
        self.is_open = False
        self.effects: list[Node] = []
        self.on_effect = on_effect or self.effects.append

    def __enter__(self) -> Scope:
        self.is_open, self._outer = True, context.scopes
        try:
            context.set_scopes((*self._outer, self))
        except BaseException:  # Ctrl-C
            self.__exit__()
            raise
        return self

    @sure_exit
    def __exit__(self, *error: object) -> None:
        self.is_open = False
        context.set_scopes(self._outer)


class _Variables(Scope):
    """Never ends, so what is computed from a variable keeps its inputs. The layers above fill in the hooks."""

    on_node: Callable[[Node], None]
    on_new: Callable[[Any], None]  # a handle was made on a node of this scope
    on_write: Callable[[Any], None]  # a handle was given such a node


VARIABLES = _Variables("autograd", abstract=False)
VARIABLES.is_open = True

Scopes: TypeAlias = frozenset[Scope]
NO_SCOPES: Scopes = frozenset()


def still_open(scopes: Scopes) -> Scopes:
    """Drop the concrete scopes that have ended. An abstract one that has ended means a leak."""
    for scope in scopes:
        if not scope.is_open:
            break
    else:
        return scopes
    for scope in scopes:
        if scope.abstract and not scope.is_open:
            raise TraceError(
                scope.name,
                "a traced array was used after its trace ended; return it from the function instead of storing it",
                user_line(),
            )
    return frozenset(scope for scope in scopes if scope.is_open)


def innermost_abstract() -> Scope | None:
    return next((scope for scope in reversed(context.scopes) if scope.abstract), None)
