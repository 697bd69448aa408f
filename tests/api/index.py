"""Reads and completes docs/api.md. Under a module's heading, a row or paragraph lists names and their page."""

import re
import textwrap
from pathlib import Path

INDEX = Path(__file__).parents[2] / "docs" / "api.md"
_SECTION = re.compile(r"(?ms)^## `([\w.]+)`\n(.*?)(?=^## |\Z)")
_NAME = re.compile(r"`(\w+)`")
_BETWEEN_GROUPS = re.compile(r"(\A\n|\n+(?=\|)|\n\n+|\n\Z)")


def names_by_page():
    pages = {}
    for module, text in _SECTION.findall(INDEX.read_text(encoding="utf-8")):
        for group in _BETWEEN_GROUPS.split(text):
            link = re.search(r"\((reference/\w+\.md)\)", group)
            pages.setdefault(link and link[1], []).extend(f"{module}.{name}" for name in _NAME.findall(group))
    return pages


def completed(public):
    """The page with each new name beside one that the same module defines. `public` has the values by dotted name."""
    listed = {name for names in names_by_page().values() for name in names}

    def home(path):
        return getattr(public.get(path), "__module__", None)

    def section(found):
        module, groups = found[1], _BETWEEN_GROUPS.split(found[2])
        for path in sorted(path for path in public.keys() - listed if path.rpartition(".")[0] == module):
            new = path.rpartition(".")[2]
            siblings = [[x for x in _NAME.findall(group) if home(f"{module}.{x}") == home(path)] for group in groups]
            at = max(range(len(groups)), key=lambda place: len(siblings[place]))
            if not (home(path) and siblings[at]):
                raise SystemExit(f"{path} is the first of its kind, so choose its place in {INDEX}")
            before = max((x for x in siblings[at] if x < new), default=siblings[at][-1])
            group = groups[at].replace(f"`{before}`", f"`{before}`, `{new}`")
            groups[at] = group if group.startswith("|") else textwrap.fill(group, 120)
        return found[0].removesuffix(found[2]) + "".join(groups)

    return _SECTION.sub(section, INDEX.read_text(encoding="utf-8"))


def linked(markdown):
    """With each name as a link to its entry."""
    entries = {name for page, names in names_by_page().items() if page for name in names}

    def section(found):
        return _NAME.sub(lambda x: f"[{x[0]}][{path}]" if (path := f"{found[1]}.{x[1]}") in entries else x[0], found[0])

    return _SECTION.sub(section, markdown)
