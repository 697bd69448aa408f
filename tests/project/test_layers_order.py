"""Imports point down only, so each layer can be read and changed without those above it."""

import ast
from functools import cache
from pathlib import Path

from api.surface import exported, is_ours

import nuvec

PACKAGE = Path(nuvec.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}
LAYERS = [
    *(f"_core.{name}" for name in ("base", "scalar", "graph", "primitives", "walks", "control")),
    *("_compiler", "_kernels", "_njit", "_backends", "_runtime"),
    *(f"_frontend.{name}" for name in ("arrays", "ops", "trees", "transforms")),
    *(f"_frontend.{name}" for name in ("settings", "memory", "profiling", "files")),
    *("tree", "debug", "testing", "linalg", "fft", "optimize", "sparse", "special", "stats", "random"),
    *("distributed", "nn", "data", "fast", "_frontend.ode", "optim", "autograd", "net", "_onnx"),
]
# No layer may import these.
TOP = {"nuvec", "nuvec._core", "nuvec._frontend", "nuvec.__main__", "nuvec.demo", "nuvec.reproduce"}
# Derivative rules are made of other ops, and loops hold branches.
WITH_CYCLES = {"_core.primitives", "_core.control"}


def height(module):
    return next((at for at, name in enumerate(LAYERS) if f"{module}.".startswith(f"nuvec.{name}.")), len(LAYERS))


def statements(tree, with_types):
    for node in ast.iter_child_nodes(tree):
        is_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        if not isinstance(node, ast.expr) and (with_types or not is_for_types):
            yield node
            yield from statements(node, with_types)


def imported(source, package, with_types=True):
    """The nuvec modules that source imports anywhere, inside functions too."""
    for node in statements(ast.parse(source), with_types):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, (start, node.module)))
            names = [name if (name := f"{module}.{alias.name}") in FILES else module for alias in node.names]
        yield from (name for name in names if name in FILES)


@cache
def imports_of(module, with_types):
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    return set(imported(FILES[module].read_text(encoding="utf-8"), package, with_types))


def reached_from(module):
    seen, pending = set(), [module]
    while pending:
        fresh = imports_of(pending.pop(), False) - seen
        seen |= fresh
        pending += fresh
    return seen


def test_every_module_is_in_a_layer():
    assert {module for module in FILES if height(module) == len(LAYERS)} == TOP
    assert set(map(height, FILES)) == set(range(len(LAYERS) + 1))


def test_no_module_imports_from_a_layer_above_it():
    pairs = [(module, name) for module in FILES for name in imports_of(module, True)]
    assert [(module, name) for module, name in pairs if height(name) > height(module)] == []


def test_modules_import_each_other_in_few_layers():
    in_cycles = [module for module in FILES.keys() - TOP if module in reached_from(module)]
    assert [module for module in in_cycles if LAYERS[height(module)] not in WITH_CYCLES] == []


def test_whatever_can_make_an_array_imports_the_ops_behind_its_methods():
    homes = {value.__module__ for _, value in exported() if is_ours(value)}
    above = [home for home in homes - TOP if height(home) > height("nuvec._frontend.ops")]
    makers = [home for home in above if "nuvec._frontend.arrays.array" in reached_from(home)]
    assert len(makers) > 50
    parents = {home: reached_from(home.rpartition(".")[0]) for home in makers if home.count(".") > 1}
    assert [home for home in makers if "nuvec._frontend.ops" not in {*reached_from(home), *parents.get(home, ())}] == []


def test_every_spelling_of_an_import_is_seen():
    source = "import nuvec\nfrom nuvec._core import control\nfrom . import tape\nfrom .node import Node\n"
    source += "def f():\n    from ..walks import forward"
    inside = ["control", "graph.tape", "graph.node", "walks.forward"]
    assert list(imported(source, "nuvec._core.graph")) == ["nuvec", *(f"nuvec._core.{name}" for name in inside)]


def test_the_cpu_uses_only_numbas_public_modules():
    used = set()
    for file in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_backends" / "cuda").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used.add(f"{node.value.id}.{node.attr}")
    public = "TypingError carray cfunc config extending.intrinsic extending.register_jitable from_dtype int64 jit njit"
    public += " typed types void core.dispatcher.Dispatcher"  # the last is private: see `_njit.direct.intercept`
    assert {name.removeprefix("numba.") for name in used if name.startswith("numba.")} <= set(public.split())
    assert "numba.njit" in used


def test_the_front_end_knows_no_back_end_but_by_its_interface():
    inside = ("nuvec._backends.cpu", "nuvec._backends.cuda")
    for file in [*PACKAGE.glob("_frontend/**/*.py"), *PACKAGE.glob("autograd/**/*.py")]:
        assert not [name for name in imported(file.read_text(encoding="utf-8"), "") if name.startswith(inside)], file
