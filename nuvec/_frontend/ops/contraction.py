"""`einsum`: subscripts become a sequence of matrix products, in an order that opt_einsum chooses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.context import shape_cache
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Node
from nuvec._core.primitives.elementwise import cast
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.views import broadcast, reshape, transpose
from nuvec._frontend.arrays.arguments import as_dtype, as_int
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of, op
from nuvec._frontend.arrays.operands import promoted
from nuvec._frontend.ops.matrices import diagonal
from nuvec._frontend.ops.products import product_of_matrices, sum_of_products

__all__ = ["einsum", "einsum_path"]

Labels: TypeAlias = str  # a character for each axis
Path: TypeAlias = tuple[tuple[int, ...], ...]

_TERM = re.compile(r"([^\W\d_]*)(\.\.\.)?([^\W\d_]*)")
_NUMBERED, _UNNAMED = 0x4E00, 0xE000  # where labels start for sublists and for the axes of an ellipsis


class _Term(NamedTuple):
    node: Node
    labels: Labels

    def shape(self, labels: Labels) -> list[int]:
        """1 for a label that it lacks."""
        return [self.node.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def ordered(self, labels: Labels) -> Node:
        """With an axis for each label, in their order."""
        axes = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(transpose(self.node, axes), self.shape(labels))


def _among(labels: Labels, others: Labels) -> Labels:
    return "".join(label for label in labels if label in others)


def _without(labels: Labels, others: Labels) -> Labels:
    return "".join(label for label in labels if label not in others)


def _sublist(items: Any) -> str:
    if not isinstance(items, list | tuple | range):
        raise InvalidValueError("", "needs subscripts and then arrays, or arrays that are each followed by a list")
    numbers = [item if item is ... else as_int(item, "a label") for item in items]
    if any(number is not ... and not 0 <= number < 10_000 for number in numbers):
        raise InvalidValueError("", f"labels lie between 0 and 9,999, unlike some of {items}")
    return "".join("..." if number is ... else chr(_NUMBERED + number) for number in numbers)


def _arguments(arguments: Sequence[Any]) -> tuple[str, list[Node]]:
    if len(arguments) < 2:
        raise InvalidValueError("", "needs subscripts and at least one array")
    if isinstance(arguments[0], str):
        return arguments[0], promoted(arguments[1:])
    output = "->" + _sublist(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(_sublist, arguments[1::2])) + output, promoted(arguments[:-1:2])


def _spelt_out(term: str, rank: int | None, unnamed: Labels) -> Labels:
    """The labels of a term of `rank` axes. Its ellipsis takes the last of `unnamed`, or for the output all."""
    if (parts := _TERM.fullmatch(term)) is None:
        raise InvalidValueError("", f"the term {term!r} must be made of letters and at most one '...'")
    before, dots, after = parts.groups("")
    extra = len(unnamed) if rank is None else rank - len(before + after)
    if extra < 0 or (extra and not dots):
        problem = "needs a '...' for the axes that have no letter" if extra > 0 else "has too many letters"
        raise InvalidValueError("", f"the term {term!r} {problem}" + (f" for {rank} axes" if rank is not None else ""))
    return before + unnamed[len(unnamed) - extra :] + after


@shape_cache(1024)
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[tuple[Labels, ...], Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise InvalidValueError("", f"{subscripts!r} has {len(terms)} terms for {len(shapes)} arrays")
    spare = [len(shape) - len(term) + 3 for term, shape in zip(terms, shapes, strict=True) if "..." in term]
    unnamed = "".join(chr(_UNNAMED + axis) for axis in range(max(spare, default=0)))
    inputs = tuple(_spelt_out(term, len(shape), unnamed) for term, shape in zip(terms, shapes, strict=True))
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in Counter(_without(left, ".,")).items() if n == 1))
    output = _spelt_out(right, None, unnamed if "..." in right else "")
    if len(set(output)) < len(output) or _without(output, "".join(inputs)):
        raise InvalidValueError("", f"each letter of the output {right!r} must be there once, and in an input too")
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            if size != shape[labels.index(label)] or (size != 1 and sizes.setdefault(label, size) != size):
                name = "'...'" if label in unnamed else repr(label) if ord(label) < _NUMBERED else "a label"
                raise InvalidValueError("", f"{name} has different sizes in shapes {', '.join(map(str, shapes))}")
    return inputs, output


@shape_cache(1024)
def _search(inputs: tuple[Labels, ...], output: Labels, shapes: tuple[Shape, ...], strategy: Hashable) -> Any:
    # Its report is easier to read with letters in place of our own labels.
    own = [label for label in dict.fromkeys("".join(inputs)) if ord(label) >= _NUMBERED]
    letters = dict(zip(map(ord, own), _without(ascii_letters, "".join(inputs)), strict=False))
    subscripts = f"{','.join(inputs)}->{output}".translate(letters)
    optimize = list(strategy) if isinstance(strategy, tuple) else strategy
    return imported("opt_einsum").contract_path(subscripts, *shapes, shapes=True, optimize=optimize)


def _strategy(optimize: Any, count: int) -> Path | str:
    """A path, or the name of a search for one."""
    if optimize is True or optimize in ("auto", "greedy", "optimal", "dp"):
        return ((0, 1),) if count == 2 else ((0,),) if count == 1 else "auto" if optimize is True else optimize
    steps = [tuple(range(count))] if optimize is False or optimize is None else optimize
    path, left = [], count
    for step in steps if isinstance(steps, list | tuple) else [None]:
        if step == "einsum_path":
            continue
        if not isinstance(step, list | tuple) or not step or len(set(step) & set(range(left))) < len(step):
            left = 0
            break
        path.append(tuple(step))
        left -= len(step) - 1
    if left != 1:
        choices = "True, False, 'greedy', 'optimal', 'dp' or a path from einsum_path"
        raise InvalidValueError("", f"optimize is {choices} for {count} arrays, not {optimize!r}")
    return tuple(path)


def _reduced(term: _Term, needed: Labels) -> _Term:
    """Takes the diagonals of repeated labels, and sums over the labels that are not needed."""
    node, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            node = diagonal(wrap(node), 0, first, labels.index(label, first + 1))._read()
            labels = labels.replace(label, "", 2) + label
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return _Term(reduce("sum", node, summed), _among(labels, needed))


def _contracted(a: _Term, b: _Term, needed: Labels) -> _Term:
    """How the sum is taken depends on the labels alone, so a row has the same bits in any batch."""
    a, b = _reduced(a, b.labels + needed), _reduced(b, a.labels + needed)
    shared = _among(a.labels, b.labels)
    batch, summed = _among(shared, needed), _without(shared, needed)
    rows, columns = _without(a.labels, shared), _without(b.labels, shared)
    if not summed or not rows + columns:
        labels = a.labels if summed else "".join(dict.fromkeys(_among(needed, a.labels + b.labels)))
        total = sum_of_products(a.ordered(labels), b.ordered(labels), [*map(labels.index, summed)])
        return _Term(total, _without(labels, summed))
    if rows and columns and needed.index(columns[0]) < needed.index(rows[0]):  # saves transposing the result
        a, b, rows, columns = b, a, columns, rows
    depths = [q if p == 1 else p for p, q in zip(a.shape(summed), b.shape(summed), strict=True)]
    left = broadcast(a.ordered(batch + rows + summed), a.shape(batch + rows) + depths)
    right = broadcast(b.ordered(batch + summed + columns), b.shape(batch) + depths + b.shape(columns))
    product = product_of_matrices(
        reshape(left, [*a.shape(batch), prod(a.shape(rows)), prod(depths)]),
        reshape(right, [*b.shape(batch), prod(depths), prod(b.shape(columns))]),
    )
    return _Term(reshape(product, [*product.shape[:-2], *a.shape(rows), *b.shape(columns)]), batch + rows + columns)


@op
def einsum(*operands: Any, optimize: Any = True, dtype: Any = None) -> Array:
    """Einstein summation: `einsum("ij,jk->ik", a, b)`, or `einsum(a, [0, 1], b, [1, 2], [0, 2])`, as in NumPy.

    Three or more arrays are multiplied in the cheapest order, which depends on their sizes and decides the last bits.
    `optimize=False` goes from left to right, and a path from `einsum_path` is followed.

    >>> nv.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.], dtype=float32)
    """
    subscripts, nodes = _arguments(operands)
    nodes = nodes if dtype is None else [cast(node, as_dtype(dtype)) for node in nodes]
    shapes = tuple(node.shape for node in nodes)
    inputs, output = _parse(subscripts, shapes)
    path, terms = _strategy(optimize, len(nodes)), list(map(_Term, nodes, inputs))
    for step in _search(inputs, output, shapes, path)[0] if isinstance(path, str) else path:
        result, *picked = [terms[place] for place in sorted(step)]
        terms = [term for place, term in enumerate(terms) if place not in step]
        while picked:
            result = _contracted(result, picked.pop(0), output + "".join(term.labels for term in terms + picked))
        terms.append(result)
    return wrap(_reduced(terms[0], output).ordered(output))


def einsum_path(*operands: Any, optimize: Any = True) -> tuple[list[tuple[int, ...]], str]:
    """The order in which `einsum` multiplies, as positions in a shrinking list of arrays, and a report of its cost.

    >>> nv.einsum_path("ij,jk,k->i", nv.ones((9, 9)), nv.ones((9, 9)), nv.ones(9))[0]
    [(1, 2), (0, 1)]
    """
    with errors_of("einsum_path"):
        subscripts, nodes = _arguments(operands)
        shapes = tuple(node.shape for node in nodes)
        path, report = _search(*_parse(subscripts, shapes), shapes, _strategy(optimize, len(nodes)))
    return list(path), str(report)
