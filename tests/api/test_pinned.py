"""The public names and signatures are those in pinned.txt, and nothing else looks public."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest

import nuvec as nv
from api.generate import generated
from api.index import INDEX, completed, names_by_page
from api.surface import CLASSES, PINNED, exported, is_ours, members, present_lines

_CALLABLE = re.compile(r"((?:[\w.]|\(\)\.|\[\])+)\((.*)\)")


def _parameters(text):
    """The defaults by position and by keyword, the names of each, and which of * and ** are there."""
    given = ast.parse(f"def f({text}): pass").body[0].args
    ordered = given.posonlyargs + given.args
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    places = [*range(len(ordered)), *[None] * len(given.kwonlyargs)]
    names = [*[None] * len(given.posonlyargs), *(x.arg for x in given.args + given.kwonlyargs)]
    found = [(place, name, x and ast.unparse(x)) for place, name, x in zip(places, names, defaults, strict=True)]
    return found, {star for star, is_there in (("*", given.vararg), ("**", given.kwarg)) if is_there}


def keeps_every_call(old_line, new_line):
    old, new = _CALLABLE.fullmatch(old_line), _CALLABLE.fullmatch(new_line)
    if not (old and new and old[1] == new[1]):
        return False
    (before, old_stars), (after, new_stars) = _parameters(old[2]), _parameters(new[2])
    for wanted in before:
        heirs = [x for x in after if all(part is None or part == own for part, own in zip(wanted, x, strict=True))]
        if not heirs:
            return False
        after.remove(heirs[0])
    return old_stars <= new_stars and all(x and (place is None or "*" not in old_stars) for place, _, x in after)


def differences(pinned, present):
    """The pinned lines that no longer hold, and the present ones that are new."""
    gone, added = sorted(set(pinned) - set(present)), sorted(set(present) - set(pinned))
    return [line for line in gone if not any(keeps_every_call(line, new) for new in added)], added


def test_the_api_is_the_pinned_one():
    broken, added = differences(PINNED.read_text(encoding="utf-8").splitlines()[1:], present_lines())
    listing = "\n".join([*(f"- {line}" for line in broken), *(f"+ {line}" for line in added)])
    if broken:
        pytest.fail(f"A BREAK: programs rely on the lines marked -, which were removed or changed.\n{listing}", False)
    if added:
        pytest.fail(f"Only additions. To keep them for good, run `python tests/api/generate.py`.\n{listing}", False)


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("f(x, /, axis=0, *, key=None, more=1)", False),
        ("f(y, axis=0, key=None, **options)", False),
        ("f(x, /, axis=1, *, key=None)", True),
        ("f(x, /, dim=0, *, key=None)", True),
        ("f(x, /, *, axis=0, key=None)", True),
        ("f(x, axis=0, /, *, key=None)", True),
        ("f(x, /, more=1, axis=0, *, key=None)", True),
        ("f(x, /, axis=0, *, key=None, more)", True),
        ("f(x, /, axis=0)", True),
        ("g(x, /, axis=0, *, key=None)", True),
    ],
)
def test_a_break_is_told_from_an_addition(new, is_break):
    old = "f(x, /, axis=0, *, key=None)"
    assert differences([old], [new]) == ([old] * is_break, [new])


def test_the_generated_files_are_up_to_date():
    stale = [str(file) for file, text in generated() if file.read_text(encoding="utf-8") != text]
    assert stale == [], "run `python tests/api/generate.py`"


def test_a_new_name_joins_its_siblings_in_the_index():
    page = completed(dict(exported()) | {"nuvec.cbrta": nv.log, "nuvec.fft.fft2a": nv.fft.fft})
    assert "`cbrt`, `cbrta`," in page and re.search(r"`fft2`,\s`fft2a`,", page)
    with pytest.raises(SystemExit, match=r"nuvec\.tau is the first of its kind"):
        completed(dict(exported()) | {"nuvec.tau": 6.28})


def test_modules_show_only_their_api():
    for module in [nv, *(value for _, value in exported() if inspect.ismodule(value))]:
        shown = {name for name in dir(module) if not name.startswith("__")}
        assert shown == {name for name in module.__all__ if not name.startswith("__")}, module.__name__


def test_the_index_gives_each_name_one_page_of_the_reference():
    pages = names_by_page()
    assert sorted(name for names in pages.values() for name in names) == sorted(dict(exported()))
    assert sorted(pages.pop(None)) == sorted(name for name, value in exported() if inspect.ismodule(value))
    assert set(pages) == {f"reference/{page.name}" for page in (INDEX.parent / "reference").glob("*.md")}


def test_the_index_lists_every_environment_variable():
    sources = "".join(file.read_text(encoding="utf-8") for file in Path(nv.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bNUVEC_\w+", sources)) == set(re.findall(r"NUVEC_\w+", INDEX.read_text(encoding="utf-8")))


def test_no_signature_has_a_private_parameter_or_an_opaque_default():
    assert [line for line in present_lines() if re.search(r"[( *]_\w*[=,)]|<", line)] == []


def test_every_function_class_and_method_has_a_docstring():
    named = [(name, value) for name, value in exported() if is_ours(value) or inspect.ismodule(value)]
    bare = [name for name, value in named if not value.__doc__]
    for cls, name in CLASSES.items():
        code = [(key, x) for key, x in members(cls) if inspect.isroutine(x) or isinstance(x, property)]
        bare += [f"{name}.{key}" for key, x in code if not (key.startswith("_") or inspect.getdoc(x))]
    assert bare == []


def test_functions_and_classes_pickle():
    assert [name for name, x in exported() if is_ours(x) and pickle.loads(pickle.dumps(x)) is not x] == []


@pytest.mark.parametrize("name", nv.nn.init.__all__)
def test_initialisers_pickle(name):
    initialise = getattr(nv.nn.init, name)(*[0.5] * (name in ("constant", "sparse")), dtype=nv.float32)
    results = []
    for function in (initialise, pickle.loads(pickle.dumps(initialise))):
        nv.random.seed(0)
        results.append(function(nv.zeros((2, 2), nv.float64)).tobytes())
    assert results[0] == results[1] and len(results[0]) == 16
