"""Draws a graph, as DOT and as SVG. Users' names stay text in both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from nuvec._core.control.custom import CUSTOM
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Flags
from nuvec.autograd.blueprint import Blueprint

_COLOURS = {"input": "#cfe5ff", "trained": "#ffe2b8", "fixed": "#e8e8e8", "op": "#ffffff", "output": "#cdf0d2"}
_MAX_BOXES, _MAX_LETTERS = 400, 22  # in an SVG
_WIDTH, _HEIGHT, _GAP = 164, 38, 22


class Box(NamedTuple):
    role: str
    title: str
    detail: str
    sources: Sequence[int]


def boxes(blueprint: Blueprint, trainable: Flags) -> list[Box]:
    """Inputs, weights, ops and outputs, each after those that it reads. Constants are left out."""
    found: list[Box] = []
    tape = blueprint.tape

    def add(role: str, title: str, types: Sequence[Type], sources: Sequence[int | None] = ()) -> int:
        text = "".join(letter if letter.isprintable() else "\ufffd" for letter in title)
        found.append(Box(role, text, ", ".join(map(str, types)), [x for x in sources if x is not None]))
        return len(found) - 1

    places: list[int | None] = [add("input", name or f"input {i}", [x]) for i, (name, x) in enumerate(blueprint.inputs)]
    for number, ((name, array_type), flag) in enumerate(zip(blueprint.weights, trainable, strict=True)):
        places.append(add("trained" if flag else "fixed", name or f"weight {number}", [array_type]))
    places += [None] * (len(tape.input_types) - len(places))
    for op in tape.equations:
        sources = [places[variable] for variable in op.inputs]
        name = op.params[1].name if op.prim is CUSTOM else op.name
        is_constant = all(source is None for source in sources)
        places += [None if is_constant else add("op", name, op.types, sources)] * len(op.types)
    for number, variable in enumerate(tape.outputs):
        add("output", f"output {number}", [tape.types[variable]], [places[variable]])
    return found


def as_dot(found: Sequence[Box]) -> str:
    lines = ["digraph {", "  node [shape=box, style=filled];"]
    for number, box in enumerate(found):
        title = box.title.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'  n{number} [label="{title}\\n{box.detail}", fillcolor="{_COLOURS[box.role]}"];')
        lines += [f"  n{source} -> n{number};" for source in box.sources]
    return "\n".join([*lines, "}", ""])


def _corners(found: Sequence[Box]) -> list[tuple[int, int]]:
    """Places each box in the lowest row that is above all the boxes which read it."""
    heights = [0] * len(found)
    for number, box in reversed(list(enumerate(found))):
        for source in box.sources:
            heights[source] = max(heights[source], heights[number] + 1)
    top, taken, corners = max(heights), Counter[int](), []
    for height in heights:
        corners.append((_GAP + taken[height] * (_WIDTH + _GAP), _GAP + (top - height) * (_HEIGHT + _GAP)))
        taken[height] += 1
    return corners


def as_svg(found: Sequence[Box]) -> str:
    if len(found) > _MAX_BOXES:
        found = [*found[:_MAX_BOXES], Box("fixed", f"{len(found) - _MAX_BOXES} more nodes", "see to_dot()", ())]
    corners, edges, shapes = _corners(found), [], []
    for box, (x, y) in zip(found, corners, strict=True):
        for left, top in (corners[source] for source in box.sources):
            start, end, bow = (left + _WIDTH // 2, top + _HEIGHT), (x + _WIDTH // 2, y), y - top > _HEIGHT + _GAP
            bend = (start[0] + end[0]) // 2 + bow * (_WIDTH + _GAP), (start[1] + end[1]) // 2
            edges.append('<path d="M{},{} Q{},{} {},{}" fill="none" stroke="#888"/>'.format(*start, *bend, *end))
        shapes.append(f"<g><title>{escape(box.title)}: {box.detail}</title>")
        shapes.append(f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="5"')
        shapes.append(f' fill="{_COLOURS[box.role]}" stroke="#555"/>')
        for row, text in enumerate((box.title, box.detail), 1):
            shown = text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "\u2026"
            shapes.append(f'<text x="{x + _WIDTH // 2}" y="{y + 15 * row}">{escape(shown)}</text>')
        shapes.append("</g>")
    width, height = max(x for x, _ in corners) + _WIDTH + 2 * _GAP, max(y for _, y in corners) + _HEIGHT + _GAP
    style = f'width="{width}" height="{height}" font-family="monospace" font-size="12" text-anchor="middle"'
    return "".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *edges, *shapes, "</svg>"])
