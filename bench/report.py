"""Turns timings into a Markdown table and an SVG plot."""

import math
import statistics
from html import escape
from typing import NamedTuple

from bench.case import Case

_ROW_HEIGHT, _LABEL_WIDTH, _PLOT_WIDTH, _OCTAVES = 20, 460, 420, range(-1, 5)


class Row(NamedTuple):
    case: Case
    seconds: dict  # by peer
    ratio: float | None  # the fastest peer's time over nuvec's
    share: str  # of the machine's limit


def _duration(seconds):
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.{2 if seconds < 1e-5 else 0}f} µs"


def table_head(peers):
    return f"| Case | {' | '.join(peers)} | Ratio | Target | Of the limit |\n|---|{'---:|' * (len(peers) + 3)}"


def table_line(row, peers):
    times = [_duration(row.seconds[peer]) if peer in row.seconds else "" for peer in peers]
    cells = [row.case.title, *times, f"{row.ratio:.2f}" if row.ratio else "", str(row.case.target or ""), row.share]
    return f"| {' | '.join(cells)} |"


def means(rows):
    for label, has_target in (("with a target", True), ("without a target", False)):
        ratios = [row.ratio for row in rows if row.ratio and row.case.in_means and bool(row.case.target) == has_target]
        if len(ratios) > 1:
            yield f"Geometric mean of the {len(ratios)} ratios {label}: {statistics.geometric_mean(ratios):.2f}."


def plot(rows):
    """A bar from 1 to each ratio on a log scale, with a tick at its target."""

    def x(ratio):
        octave = min(max(math.log2(ratio), _OCTAVES[0]), _OCTAVES[-1])
        return round(_LABEL_WIDTH + _PLOT_WIDTH * (octave - _OCTAVES[0]) / (len(_OCTAVES) - 1), 1)

    def text(left, top, words, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(words)}</text>'

    rows = [row for row in rows if row.ratio and row.case.in_means]
    bottom, width = (len(rows) + 1.5) * _ROW_HEIGHT, _LABEL_WIDTH + _PLOT_WIDTH + 60
    parts = [text(x(1), 18, "The fastest peer's time over nuvec's. Black ticks are targets.")]
    for ratio in (2**octave for octave in _OCTAVES):
        parts.append(f'<path d="M{x(ratio)} 28V{bottom}" stroke="{"#666" if ratio == 1 else "#ddd"}"/>')
        parts.append(text(x(ratio), bottom + 14, f"{ratio:g}", "middle"))
    for number, (case, _, ratio, _) in enumerate(rows, 2):
        y, colour = number * _ROW_HEIGHT, "#3b7dd8" if ratio >= 1 else "#d8573b"
        parts.append(text(_LABEL_WIDTH - 8, y + 4, case.title, "end"))
        parts.append(f'<path d="M{x(1)} {y}H{x(ratio)}" stroke="{colour}" stroke-width="12"/>')
        if case.target:
            parts.append(f'<path d="M{x(case.target)} {y - 8}v16" stroke="#000" stroke-width="2"/>')
        parts.append(text(x(max(ratio, case.target or 1)) + 6, y + 4, f"{ratio:.2f}"))
    size = f'width="{width}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>", ""])
