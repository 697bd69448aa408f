"""Brings what follows from the public names up to date: `python tests/api/generate.py`.

That is each package's `__all__`, those of the ops, the types of `Array`'s methods, the lists of docs/api.md and
docs/graph-format.md, and pinned.txt.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from api import exports


def generated():
    """Pairs of a file and the text that it should have. The sources come first, since the rest imports them."""
    yield from exports.sources().items()
    from api import graph_ops, index, method_types, surface

    yield index.INDEX, index.completed(dict(surface.exported()))
    yield method_types.STUB, method_types.stub()
    yield graph_ops.PAGE, graph_ops.page()
    yield surface.PINNED, surface.HEADING + "\n".join(surface.present_lines()) + "\n"


if __name__ == "__main__":
    for file, text in generated():
        if file.read_text(encoding="utf-8") != text:
            file.write_text(text, encoding="utf-8", newline="\n")
            print("wrote", file)
