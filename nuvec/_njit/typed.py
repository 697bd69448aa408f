"""Numba's typed IR of a function. It comes from the compiled function itself, which needs no source file, and holds
the objects that globals named when they were frozen.
"""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from numba import types

from nuvec._njit.frozen import require_same_globals
from nuvec._njit.ir import Unsupported


class Typed(NamedTuple):
    blocks: dict[int, list[Any]]  # statements, which end with a jump
    types: dict[str, Any]  # by the name of a variable
    signatures: dict[Any, Any]  # by the expression
    options: dict[str, Any]


def typed(function: Any, arguments: Sequence[Any]) -> Typed:
    """For an `@njit` function, or a plain one that Numba can compile."""
    signature, options = tuple(arguments), getattr(function, "targetoptions", {})
    read: Any
    compiled = read = getattr(function, "overloads", {}).get(signature)
    # Code from Numba's disk cache has no IR left, and that of `parallel=True` has its loops rewritten.
    if not hasattr(getattr(compiled, "type_annotation", None), "blocks") or options.get("parallel"):
        copy = serial_copy(function)
        try:
            copy.compile(compiled.signature if compiled else signature)
        except Exception as error:
            raise Unsupported(f"{copy.__name__}, which Numba cannot compile alone for these arguments") from error
        read = copy.overloads[signature]
    if compiled:
        require_same_globals(function, compiled, read)
    annotation = read.type_annotation
    return Typed(_chained(annotation.blocks), annotation.typemap, annotation.calltypes, options)


def _chained(blocks: dict[int, Any]) -> dict[int, list[Any]]:
    """Joins each block to the one that alone leads to it. Then a `for` loop's header holds its `iternext`."""
    chains = {label: [*block.body] for label, block in blocks.items()}
    ways_in = Counter([min(blocks), *(x for block in blocks.values() for x in block.terminator.get_targets())])
    for label in blocks:
        while label in chains and len(targets := chains[label][-1].get_targets()) == 1 and ways_in[targets[0]] == 1:
            kinds = {kind_of(x.value) if kind_of(x) == "Assign" else kind_of(x) for x in chains[label]}
            if iterator_of(chains[targets[0]]) and (ways_in[label] == 1 or kinds - {"Var", "Del", "Jump"}):
                break  # a loop that never comes round, whose header must stay apart from the code before it
            chains[label][-1:] = chains.pop(targets[0])
    return chains


def kind_of(node: Any) -> str:
    return node.op if type(node).__name__ == "Expr" else type(node).__name__


def iterator_of(block: Sequence[Any]) -> str | None:
    """The variable that a `for` loop's header takes items from."""
    return next((x.value.value.name for x in block if kind_of(x) == "Assign" and kind_of(x.value) == "iternext"), None)


@functools.lru_cache(256)
def serial_copy(function: Any) -> Any:
    options = getattr(function, "targetoptions", {}) | {"nopython": True, "parallel": False}
    return numba.jit(**options, locals=getattr(function, "locals", {}))(source_of(function))


def source_of(function: Any) -> Any:
    return getattr(function, "py_func", function)


def is_jitted(function: Any) -> bool:
    return inspect.isfunction(getattr(function, "py_func", None))


def is_jitable(function_type: Any) -> bool:
    """Whether `register_jitable` made it. Under `overload` a Python function says nothing about what runs."""
    makers = [getattr(template, "_overload_func", None) for template in getattr(function_type, "templates", ())]
    return len(makers) == 1 and getattr(makers[0], "__qualname__", "").startswith("register_jitable.")


def is_vectorized(function: Any) -> bool:
    return type(function).__name__ == "DUFunc"


def without_none(numba_type: Any) -> Any:
    return numba_type.type if isinstance(numba_type, types.Optional) else numba_type


def with_names(x: Any, numba_type: Any) -> Any:
    """Gives named tuples their classes back."""
    if not isinstance(numba_type, types.BaseTuple):
        return x
    parts = map(with_names, x, numba_type)
    return numba_type.instance_class(*parts) if isinstance(numba_type, types.BaseNamedTuple) else tuple(parts)


def leaves(source: str, numba_type: Any) -> list[tuple[str, Any]]:
    """For an expression of nested tuples, the source and the type of each part that is not None."""
    if isinstance(numba_type, types.BaseTuple):
        return [leaf for number, part in enumerate(numba_type) for leaf in leaves(f"{source}[{number}]", part)]
    return [] if numba_type == types.none else [(source, types.unliteral(numba_type))]
