"""Imports point down only, so each layer can be read and changed without those above it."""

import ast
from pathlib import Path

import nuvec

PACKAGE = Path(nuvec.__file__).parent
LAYERS = [
    *[[f"_core.{name}"] for name in ("base", "scalar", "graph", "primitives", "walks", "control")],
    *[[name] for name in ("_compiler", "_kernels", "_backends", "_runtime")],
    ["_frontend.arrays", "_frontend.ops"],
    *[[f"_frontend.{name}"] for name in ("trees", "transforms")],
    [f"_frontend.{name}" for name in ("files", "ode", "profiling", "settings")],
]
PUBLIC = len(LAYERS)  # every other module, and `nuvec` itself


def height(module):
    inside = (at for at, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"nuvec.{name}."))
    return next(inside, PUBLIC)


def imported(source, package):
    """The nuvec modules that source imports anywhere, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            names = [".".join(filter(None, (start, node.module, alias.name))) for alias in node.names]
        yield from (name for name in names if name.split(".")[0] == "nuvec")


def upward(module, source):
    return [name for name in imported(source, module.rpartition(".")[0]) if height(name) > height(module)]


def test_no_module_imports_from_a_layer_above_it():
    files = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    assert {height(module) for module in files} == set(range(PUBLIC + 1))
    found = {module: upward(module, file.read_text(encoding="utf-8")) for module, file in files.items()}
    assert {module: names for module, names in found.items() if names} == {}


def test_every_spelling_of_an_upward_import_is_seen():
    source = "import nuvec\nfrom nuvec._core import base, control\nfrom . import tape\n"
    source += "def f():\n    from ..walks import forward"
    assert upward("nuvec._core.graph.node", source) == ["nuvec", "nuvec._core.control", "nuvec._core.walks.forward"]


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
    public = "carray cfunc config extending.intrinsic from_dtype int64 jit njit types void"
    assert {name.removeprefix("numba.") for name in used if name.startswith("numba.")} <= set(public.split())
    assert "numba.njit" in used
