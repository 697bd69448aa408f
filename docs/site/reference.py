"""Fills the pages of docs/reference with the names that docs/api.md lists for them.

It is a hook for MkDocs and an extension for Griffe. Many names are imported lazily or made by a function, so Griffe is
given the live objects rather than what it reads from the source.
"""

import inspect
import re
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from api import index, surface  # noqa: E402

_PUBLIC = dict(surface.exported())
_KINDS = dict(zip(inspect._ParameterKind, griffe.ParameterKind, strict=True))


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri == "api.md":
        return index.linked(markdown)
    names = index.names_by_page().get(page.file.src_uri, ())
    return markdown + "".join(f"\n::: {name}\n" for name in names if not inspect.ismodule(_PUBLIC[name]))


def _docstring(text):
    """With its examples as blocks of code."""
    return griffe.Docstring(re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", text)) if text else None


def _function(name, signature, text):
    parameters = [
        griffe.Parameter(p.name, kind=_KINDS[p.kind], default=None if p.default is p.empty else repr(p.default))
        for p in signature.parameters.values()
    ]
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=_docstring(text))


def _class(name, cls):
    described, fields, forwarded = griffe.Class(name), [], []
    if not surface.is_made_by_nuvec(cls):
        described.set_member("__init__", _function("__init__", surface.plain_signature(cls), None))
    for key, value in surface.members(cls):
        if key.startswith("_") and not (key == "__call__" and inspect.isfunction(value)):
            continue
        if surface.is_forwarded(value):
            forwarded.append(key)
        elif inspect.isroutine(value):
            described.set_member(
                key, _function(key, surface.method_signature(cls, key), inspect.cleandoc(value.__doc__ or ""))
            )
        elif isinstance(value, property):
            described.set_member(key, griffe.Attribute(key, docstring=_docstring(inspect.getdoc(value))))
        else:
            fields.append(key)
    bases = [surface.CLASSES[base] for base in cls.__mro__[1:] if base in surface.CLASSES]
    notes = {
        "It has the members of": [f"[`{base}`][]" for base in bases[:1]],
        "Attributes:": [f"`{key}`" for key in fields],
        "These functions are its methods too:": [f"[`{key}`][nuvec.{key}]" for key in forwarded],
    }
    paragraphs = [f"{start} {', '.join(items)}." for start, items in notes.items() if items]
    described.docstring = _docstring("\n\n".join([inspect.getdoc(cls), *paragraphs]))
    return described


def _described(path, value):
    module, _, name = path.rpartition(".")
    if not surface.is_ours(value):
        is_numpys = callable(value) and name != "ArrayLike"
        return griffe.Attribute(name, docstring=_docstring(is_numpys and f"NumPy's `{value.__name__}`."))
    first = f"{module}.{value.__name__}"
    if first != path and _PUBLIC.get(first) is value:
        return griffe.Attribute(name, docstring=_docstring(f"Another name for [`{value.__name__}`][{first}]."))
    if isinstance(value, type):
        return _class(name, value)
    return _function(name, surface.plain_signature(value), inspect.getdoc(value))


class LiveObjects(griffe.Extension):
    def on_package(self, *, pkg, **others):
        for path, value in _PUBLIC.items():
            if not inspect.ismodule(value):
                pkg.set_member(path.removeprefix("nuvec."), _described(path, value))
