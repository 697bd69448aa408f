"""Writes each `__all__` from the source around it. It imports nothing, since a stale list may fail to import."""

import ast
import re
import textwrap
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "nuvec"
OPS = PACKAGE / "_frontend" / "ops"
_MAKE_AN_OP = {"op", "op_giving", "unary", "binary", "draw", "_activation", "_op", "_skipping_nan", "define"}
_WIDTH = 120


def _source(file):
    return file.read_text(encoding="utf-8")


def _assignment(tree, name):
    return next((x for x in tree.body if isinstance(x, ast.Assign) and ast.unparse(x.targets[0]) == name), None)


def _is_public(name):
    return not name.startswith("_") or name.startswith("__array_")


def _in_ruffs_order(name):
    rank = 0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2
    return rank, [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _wrapped(text, indent, width=_WIDTH):
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent)


def _listed(names):
    items = ", ".join(f'"{name}"' for name in sorted(set(names), key=_in_ruffs_order))
    line = f"__all__ = [{items}]"
    return line if len(line) <= _WIDTH else "\n".join(["__all__ = [", *_wrapped(items + ",", "    "), "]  # fmt: skip"])


def _replaced(source, name, text):
    old, lines = _assignment(ast.parse(source), name), source.split("\n")
    return "\n".join([*lines[: old.lineno - 1], text, *lines[old.end_lineno :]])


def _names_of_ops(tree):
    """What the module lists already, with its public ops and layers and their other spellings."""
    names = set(ast.literal_eval(_assignment(tree, "__all__").value))
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            makers, defined = node.decorator_list, [node.name]
        elif isinstance(node, ast.Assign):
            makers = getattr(node.value, "elts", [node.value])
            defined = [x.id for target in node.targets for x in ast.walk(target) if isinstance(x, ast.Name)]
        else:
            continue
        is_spelling = any(isinstance(x, ast.Name) and x.id in names for x in makers)
        if is_spelling or any(ast.unparse(getattr(x, "func", x)) in _MAKE_AN_OP for x in makers):
            names.update(filter(_is_public, defined))
    return names


def _imports(body):
    return [x for x in body if isinstance(x, ast.ImportFrom) and x.module != "typing"]


def _lazy_imports(tree):
    return [x for node in tree.body if isinstance(node, ast.If) for x in _imports(node.body)]


def _file_of(node):
    return PACKAGE.parent.joinpath(*node.module.split(".")).with_suffix(".py")


def _names_of_package(tree, listed):
    """The public names that it imports or assigns. `listed` has what `*` gives, by file."""
    names = [ast.unparse(x.targets[0]) for x in tree.body if isinstance(x, ast.Assign)]
    for node in (*_imports(tree.body), *_lazy_imports(tree)):
        names += listed[_file_of(node)] if node.names[0].name == "*" else [x.asname or x.name for x in node.names]
    return list(filter(_is_public, names))


def _lazy_table(tree):
    """Where `nuvec` finds at run time what it imports for type checkers."""
    lines = ["_NAMES_BY_MODULE = {  # all others are in `ops`"]
    for node in _lazy_imports(tree):
        if not node.module.startswith("nuvec._frontend.ops"):
            key = f'    "{node.module.partition(".")[2]}": '
            parts = _wrapped(" ".join(alias.name for alias in node.names), "", _WIDTH - len(key) - 3)
            lines.append(key + '"' + ' "\n    "'.join(parts) + '",')
    return "\n".join([*lines, "}"])


def sources():
    """The text that each file with a generated `__all__` should have."""
    files = {*OPS.glob("*.py"), *PACKAGE.rglob("__init__.py"), PACKAGE / "tree.py", PACKAGE / "nn" / "init.py"}
    trees = {file: ast.parse(_source(file)) for file in files}
    starred = {_file_of(x) for tree in trees.values() for x in _imports(tree.body) if x.names[0].name == "*"}
    trees |= {file: ast.parse(_source(file)) for file in starred}
    listing = [file for file, tree in trees.items() if _assignment(tree, "__all__")]
    names = {file: _names_of_ops(trees[file]) for file in listing if file.stem != "__init__"}
    ops = set().union(*(found for file, found in names.items() if file.parent == OPS))
    internal = set(PACKAGE.glob("_*/**/*.py"))
    packages = [file for file in listing if file not in names and file not in internal]
    names |= {file: _names_of_package(trees[file], names | {OPS.with_suffix(".py"): ops}) for file in packages}
    texts = {file: _replaced(_source(file), "__all__", _listed(found)) for file, found in names.items()}
    top = PACKAGE / "__init__.py"
    return texts | {top: _replaced(texts[top], "_NAMES_BY_MODULE", _lazy_table(trees[top]))}
