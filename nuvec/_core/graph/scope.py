"""A scope is one run of a transform. A node knows the scopes whose inputs it depends on."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, TypeAlias

from nuvec._core.base.context import context
from nuvec._core.base.errors import Error, TraceError, user_line
from nuvec._core.base.limits import MAX_NESTED_TRANSFORMS, MAX_TRACED_OPS

if TYPE_CHECKING:
    from nuvec._core.graph.node import Node

LIBRARIES = ("numpy.", "scipy.")
serials = itertools.count(2, 2)  # creation order of nodes, handles and scopes; odd ones are for `variables.use`


class Scope:
    """In an abstract scope the inputs have no values. In a concrete one (`grad`) they can be read.

    Ops with effects go to `on_effect`, which by default notes them in `effects`.
    """

    differentiates = False  # derivatives are taken with respect to its inputs
    has_own_rules = False  # derivatives use a custom rule, not the ops inside
    ops_left = sys.maxsize
    refusal: TraceError | None = None  # the latest error for reading one of its arrays

    def __init__(self, name: str, *, abstract: bool, on_effect: Callable[[Node], None] | None = None) -> None:
        self.name, self.abstract = name, abstract
        self.start = next(serials)
        self.is_open = False
        self.effects: list[Node] = []
        self.on_effect = on_effect or self.effects.append

    def __enter__(self) -> Scope:
        self.is_open, self._outer = True, context.scopes
        context.set_scopes((*self._outer, self))
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open = False
        context.set_scopes(self._outer)


class UserScope(Scope):
    """Runs a user's function, which might never stop making ops or calling itself."""

    ops_left = MAX_TRACED_OPS

    def __enter__(self) -> Scope:
        outer = context.scopes
        if len(outer) >= MAX_NESTED_TRANSFORMS <= sum(isinstance(scope, UserScope) for scope in outer):
            problem = f"transforms, loops and branches nest at most {MAX_NESTED_TRANSFORMS} deep"
            raise TraceError(self.name, f"{problem}; write a recursion with nv.while_loop or nv.scan", user_line())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        """NumPy and SciPy may swallow a refusal, or say "setting an array element with a sequence" instead."""
        super().__exit__()
        ours, self.refusal = self.refusal, None
        if ours is not None and not isinstance(error[1], Error):
            catcher = ours.__traceback__ and ours.__traceback__.tb_frame.f_globals.get("__name__")
            failed_lines = [f"{frame.f_code.co_filename}:{number}" for frame, number in walk_tb(error[2])]
            if ours.where in failed_lines or (error[1] is None and str(catcher).startswith(LIBRARIES)):
                raise ours.fresh().with_traceback(error[2]) from None


def too_many_ops(scope: Scope) -> TraceError:
    fix = "a Python loop is unrolled, so write it with nv.scan, nv.fori_loop or nv.while_loop"
    return TraceError(scope.name, f"a transform follows at most {MAX_TRACED_OPS:,} ops; {fix}", user_line())


class _Variables(Scope):
    """Never ends, so what is computed from a variable keeps its inputs. The layers above fill in the hooks."""

    on_node: Callable[[Node], None]
    on_new: Callable[[Any], None]  # a handle was made on a node of this scope
    on_write: Callable[[Any], None]  # a handle was given such a node
    on_read: Callable[[Node, str], None]  # Python read its value, by "bool", "item", "int" and so on
    on_param_read: Callable[[Node, str], None] | None = None  # the same for a plain number that came from `Param`s


VARIABLES = _Variables("autograd", abstract=False)
VARIABLES.is_open = True

Scopes: TypeAlias = frozenset[Scope]
NO_SCOPES: Scopes = frozenset()


def still_open(scopes: Scopes) -> Scopes:
    """Drop the concrete scopes that have ended. An abstract one that has ended means a leak."""
    kept = scopes
    for scope in scopes:
        if not scope.is_open:
            if scope.abstract:
                fix = "return it from the function instead of storing it"
                raise TraceError(scope.name, f"a traced array was used after its trace ended; {fix}", user_line())
            kept = kept - {scope} if len(kept) > 1 else NO_SCOPES
    return kept


def innermost_abstract() -> Scope | None:
    return next((scope for scope in reversed(context.scopes) if scope.abstract), None)
