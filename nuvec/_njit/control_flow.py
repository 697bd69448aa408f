"""Nests the blocks of a control-flow graph into branches and loops, with flags in place of jumps.

A block goes inside the code of its immediate dominator. Unless it is sure to run from there, or has that one way in,
a flag guards it, which the jumps to it set. `break`, `continue` and `return` are such jumps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias


class Run(NamedTuple):
    """The statements of a block, without its jump."""

    label: int


class Test(NamedTuple):
    """Branches on the condition that a block ends with."""

    label: int
    then: Code
    otherwise: Code


class Flag(NamedTuple):
    name: Hashable
    value: bool


class Guard(NamedTuple):
    flag: Hashable
    then: Code
    otherwise: Code


class Repeat(NamedTuple):
    """Ends after a trip that sets `stop`, or when the iterator of a `for` loop's header does."""

    header: int
    body: Code
    stop: Hashable


Code: TypeAlias = Sequence[Run | Test | Flag | Guard | Repeat]


def walk(code: Code) -> Iterator[Run | Test | Flag | Guard | Repeat]:
    for item in code:
        yield item
        if isinstance(item, Test | Guard):
            yield from walk([*item.then, *item.otherwise])
        elif isinstance(item, Repeat):
            yield from walk(item.body)


def structured(successors: Mapping[int, Sequence[int]], entry: int, end: int, iterating: Collection[int]) -> Code:
    """Blocks without successors raise, except `end`. Those `iterating` go to a `for` loop's body, and else past it."""
    graph = _Graph(successors, entry, end, iterating)
    return _Region(graph, set(graph.order), ()).place(entry)


class _Graph:
    def __init__(self, successors: Mapping[int, Sequence[int]], entry: int, end: int, iterating: Collection[int]):
        self.successors, self.iterating, self.order = successors, iterating, _reverse_postorder(successors, entry)
        self.doomed: set[int] = set()  # every path from these raises
        for label in reversed(self.order):
            if label != end and self.doomed.issuperset(successors[label]):
                self.doomed.add(label)
        sources = {label: [own for own in self.order if label in successors[own]] for label in self.order}
        self.loops: dict[int, set[int]] = {}
        for place, header in enumerate(self.order):
            pending = [own for own in sources[header] if own in self.order[place:]]
            if pending or header in iterating:
                members = self.loops[header] = {header}
                while pending:
                    if (label := pending.pop()) not in members:
                        members.add(label)
                        pending += sources[label]
                past = successors[header][1] if header in iterating else None
                for label in self.order[place:]:  # a `raise` is no way out that needs a flag
                    if label in self.doomed and label != past and members.issuperset(sources[label]):
                        members.add(label)


def _reverse_postorder(successors: Mapping[int, Sequence[int]], entry: int) -> list[int]:
    seen, order, path = {entry}, [], [(entry, iter(successors[entry][::-1]))]
    while path:
        if (label := next((x for x in path[-1][1] if x not in seen), None)) is None:
            order.append(path.pop()[0])
        else:
            seen.add(label)
            path.append((label, iter(successors[label][::-1])))
    return order[::-1]


class _Region:
    """The function or a loop's body. With each inner loop as one node, it has no cycles."""

    def __init__(self, graph: _Graph, members: set[int], headers: tuple[int, ...]) -> None:
        self._graph, self._headers = graph, headers
        self._inner = {label: own for label, own in graph.loops.items() if label in members and label not in headers}
        hidden = {label for header, own in self._inner.items() for label in own - {header}}
        nodes = [label for label in graph.order if label in members and label not in hidden]
        self._ways_in = {label: [own for own in nodes if label in self._exits(own)] for label in nodes[1:]}
        dominators, self._children = {nodes[0]: {nodes[0]}}, {label: list[int]() for label in nodes}
        for label, sources in self._ways_in.items():
            above = set.intersection(*(dominators[source] for source in sources))
            dominators[label] = above | {label}
            self._children[max(above, key=nodes.index)].append(label)
        self._sure: dict[int, set[int]] = {}  # what runs after a node, unless it raises
        for label in reversed(nodes):
            onward = [x for x in self._exits(label) if x not in graph.doomed]
            after = [self._sure[x] if x in self._ways_in else set() for x in onward]
            self._sure[label] = {label} | (set.intersection(*after) if after else set())

    def _exits(self, node: int) -> Sequence[int]:
        successors = self._graph.successors
        if node in self._inner:
            return [*{x for label in self._inner[node] for x in successors[label]} - self._inner[node]]
        return successors[node][:1] if node in self._graph.iterating else successors[node]

    def place(self, node: int) -> Code:
        is_plain = node not in self._inner
        children, sure = self._children[node], self._sure[node]
        nested = [x for x in children if is_plain and x not in sure and self._ways_in[x] == [node]]

        def jump(target: int) -> Code:
            if target in nested:
                return self.place(target)
            left = [header for header in self._headers if target not in self._graph.loops[header]]
            return [*(Flag(("stop", header), True) for header in left), Flag(target, True)]

        later = [x for x in children if x not in nested]
        code = [*(Flag(x, False) for x in later if x not in sure), *self._own(node, is_plain, jump)]
        for x in later:
            code += self.place(x) if x in sure else [Guard(x, self.place(x), [])]
        return code

    def _own(self, node: int, is_plain: bool, jump: Callable[[int], Code]) -> Code:
        if is_plain:
            ways = [jump(target) for target in dict.fromkeys(self._exits(node))]
            return [Run(node), *([Test(node, *ways)] if len(ways) == 2 else [x for way in ways for x in way])]
        body, stop = _Region(self._graph, self._inner[node], (*self._headers, node)).place(node), ("stop", node)
        code: Code = [Flag(stop, False), Repeat(node, [Flag(stop, False), *body], stop)]
        if node in self._graph.iterating:  # the header runs once more, and finds no item
            return [*code, Guard(stop, [], [Run(node), *jump(self._graph.successors[node][1])])]
        return code
