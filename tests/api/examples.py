"""Finds the `>>>` examples of the docstrings and of the reference's pages."""

import doctest
import inspect
from pathlib import Path

import numpy as np

import nuvec as nv
from api.surface import CLASSES, exported, is_ours, members


def _texts():
    named = [(name, value) for name, value in exported() if is_ours(value) or inspect.ismodule(value)]
    named += [(f"{name}.{key}", value) for cls, name in CLASSES.items() for key, value in members(cls)]
    yield from ((name, value.__doc__ or "") for name, value in named)
    for page in sorted((Path(__file__).parents[2] / "docs" / "reference").glob("*.md")):
        yield page.name, page.read_text(encoding="utf-8").replace("```", "")


EXAMPLES = {name: text for text, name in {text: name for name, text in _texts() if ">>>" in text}.items()}


def parsed(name):
    """With a scope of its own."""
    scope = {"nv": nv, "nn": nv.nn, "optim": nv.optim, "np": np, "__name__": "example"}
    return doctest.DocTestParser().get_doctest(EXAMPLES[name], scope, name, name, 0)
