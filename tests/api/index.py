"""Reads docs/api.md. Under a module's heading, a table row or a paragraph lists names and links to their page."""

import re
from pathlib import Path

INDEX = Path(__file__).parents[2] / "docs" / "api.md"
_SECTION = re.compile(r"(?ms)^## `([\w.]+)`\n(.*?)(?=^## |\Z)")
_NAME = re.compile(r"`(\w+)`")


def names_by_page():
    pages = {}
    for module, text in _SECTION.findall(INDEX.read_text(encoding="utf-8")):
        for group in re.split(r"\n(?=[\n|])", text):
            link = re.search(r"\((reference/\w+\.md)\)", group)
            pages.setdefault(link and link[1], []).extend(f"{module}.{name}" for name in _NAME.findall(group))
    return pages


def linked(markdown):
    """With each name as a link to its entry."""
    entries = {name for page, names in names_by_page().items() if page for name in names}

    def section(found):
        return _NAME.sub(lambda x: f"[{x[0]}][{path}]" if (path := f"{found[1]}.{x[1]}") in entries else x[0], found[0])

    return _SECTION.sub(section, markdown)
