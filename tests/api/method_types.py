"""Writes the stub that gives `Array`'s methods the signatures of their ops, which lie too high for it to import."""

import inspect
from pathlib import Path

import nuvec as nv
from api.surface import is_forwarded

STUB = Path(nv.__file__).parent / "_frontend" / "arrays" / "methods.pyi"
_HEAD = """\
# The methods that pass an array to the op of their name. `python tests/api/generate.py` writes this file.
# fmt: off
# ruff: noqa: E501

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.devices import Device
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, StreamLike
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.handle import Handle

class Methods(Handle):
    __slots__ = ()
"""


def _line(name):
    signature = inspect.signature(getattr(nv, name))
    first, *rest = signature.parameters.values()
    rest = [p if p.default is p.empty else p.replace(default=...) for p in rest]
    stream = inspect.Parameter("stream", first.KEYWORD_ONLY, default=..., annotation="StreamLike")
    typed = signature.replace(parameters=[first.replace(name="self", annotation=first.empty), *rest, stream])
    return f"    def {name}{typed}: ...\n".replace("'", "").replace("Ellipsis", "...")


def stub():
    names = [name for name, value in vars(nv.Array).items() if not name.startswith("_") and is_forwarded(value)]
    return _HEAD + "".join(map(_line, sorted(names)))
