"""The ops that graph files can hold, for docs/graph-format.md and pinned.txt."""

import re
from pathlib import Path

from nuvec.autograd.saved.bodies import SCHEMAS

PAGE = Path(__file__).parents[2] / "docs" / "graph-format.md"
_DTYPES = {
    "biufc": "All",
    "biuf": "Not complex",
    "iufc": "Numbers",
    "iuf": "Real numbers",
    "if": "Signed real numbers",
    "biu": "Bools, integers",
    "iu": "Integers",
    "fc": "Floats, complex",
    "f": "Floats",
    "F": "Floats of 32 and 64 bits",
    "c": "Complex",
}


def pinned_lines():
    for name, schema in SCHEMAS.items():
        yield f"nvgraph op {name}"
        yield from (f"nvgraph op {name} takes {schema.inputs} of kind {kind}" for kind in schema.kinds)


def page():
    """With the table of element-wise ops as their records give it."""
    rows = {title: ([], []) for title in _DTYPES.values()}
    for name, schema in sorted(SCHEMAS.items()):
        if schema.kinds:
            rows[_DTYPES[schema.kinds]][schema.inputs > 1].append(f"`{name}`")
    table = "".join(f"| {title} | {', '.join(one)} | {', '.join(more)} |\n" for title, (one, more) in rows.items())
    heading = "| Dtypes | One input | Several inputs |\n|---|---|---|\n"
    return re.sub(r"(?m)^\| Dtypes .*\n(\|.*\n)*", heading + table.replace("|  |", "| |"), PAGE.read_text("utf-8"))
