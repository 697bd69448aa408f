"""The public API as lines of text. `python tests/api/generate.py` writes them to pinned.txt."""

import inspect
from pathlib import Path

import numpy as np

import nuvec as nv
from api import graph_ops
from nuvec._core.base.habits import Absent

PINNED = Path(__file__).with_name("pinned.txt")
HEADING = "# Every public name, signature and op of graph files. `python tests/api/generate.py` rewrites this file.\n"
_MADE_BY_NUVEC = (
    nv.Compiled,
    nv.Profile,
    nv.tree.Structure,
    nv.autograd.Variable,
    nv.optim.Updater,
    nv.distributed.Group,
)
_SET_LATER = {  # the class itself lacks these attributes
    nv.Error: ["op_name"],
    nv.Compiled: ["last_retrace"],
    nv.autograd.Op: ["name"],
    nv.optim.Updater: ["learning_rate", "step"],
}
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__")


def exported(module=nv):
    """Pairs of dotted name and value, for the module and those that it exports."""
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from exported(value)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("nuvec")


def is_made_by_nuvec(cls):
    """Whether its constructor is internal."""
    return issubclass(cls, Exception) or cls in _MADE_BY_NUVEC


def is_forwarded(method):
    """Whether it only passes an array and its arguments to the op of its name."""
    return (method.__doc__ or "").endswith("` of this array.")


CLASSES = {value: name for name, value in exported() if isinstance(value, type) and is_ours(value)}


def _unnamed_classes():
    """Of results. Their members are public, though their names are not."""
    matrix, leaf = nv.eye(2), nv.autograd.trained(1.0)
    results = {
        "Array.at[]": matrix.at[0],
        "Compiled.cache_info()": nv.compile(nv.exp).cache_info(),
        "autograd.Variable.statistics()": leaf.statistics(),
        "autograd.trained()": leaf,
        "finfo()": nv.finfo(nv.float32),
        "iinfo()": nv.iinfo(nv.int32),
        "__array_namespace_info__()": nv.__array_namespace_info__(),
        **{f"unique_{kind}()": getattr(nv, f"unique_{kind}")(matrix) for kind in ("all", "counts", "inverse")},
        **{f"linalg.{name}()": getattr(nv.linalg, name)(matrix) for name in ("eig", "eigh", "qr", "slogdet", "svd")},
    }
    with nv.profile() as profile:
        nv.exp(matrix).eval()
    results["Profile.records[]"] = profile.records[0]
    return {f"nuvec.{name}": type(result) for name, result in results.items()}


def members(cls):
    """Pairs of name and value, without what it inherits unchanged from a public class."""
    if issubclass(cls, BaseException):
        return [(name, None) for name in _SET_LATER.get(cls, ())]
    bases = [base for base in cls.__mro__[1:] if base in CLASSES]
    own = [base for base in cls.__mro__ if is_ours(base) and not any(base in other.__mro__ for other in bases)]
    found = dict.fromkeys(_SET_LATER.get(cls, ()))
    for name in {name for base in own for name, x in vars(base).items() if not isinstance(x, Absent)} - {"__dir__"}:
        value = getattr(cls, name, None)
        is_operator = cls is nv.Array and name.endswith("__") and inspect.isfunction(getattr(value, "fget", value))
        is_made = name == "__init__" or name.startswith("__annotate")
        is_field = not callable(value) and any(hasattr(base, name) for base in bases)
        if not (name.startswith("_") or is_field) or name in _PROTOCOLS or (is_operator and not is_made):
            found[name] = value
    return sorted(found.items())


def _shown(value):
    if inspect.isfunction(value) or isinstance(value, np.dtype):
        return getattr(value, "__name__", str(value))
    return "..." if value is ... else repr(value)


class _Verbatim(str):
    __repr__ = str.__str__


def plain_signature(function, skipped=0):
    """Without annotations, and with defaults that print alike in every process."""
    plain = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Verbatim(_shown(p.default)))
        for p in list(inspect.signature(function).parameters.values())[skipped:]
    ]
    return inspect.Signature(plain)


def method_signature(cls, name):
    return plain_signature(getattr(cls, name), skipped=inspect.isfunction(inspect.getattr_static(cls, name)))


def _member_lines(name, cls):
    if issubclass(cls, tuple):
        yield from (f"{name}.{field} is item {place}" for place, field in enumerate(cls._fields))
        return
    for member, value in members(cls):
        has_own_signature = inspect.isroutine(value) and (member == "__call__" or not member.startswith("__"))
        yield f"{name}.{member}{method_signature(cls, member) if has_own_signature else ''}"


def _class_lines(name, cls):
    yield name if is_made_by_nuvec(cls) else f"{name}{plain_signature(cls)}"
    for base in cls.__mro__[1:]:
        if base in CLASSES or (issubclass(base, Exception) and not is_ours(base)):
            yield f"{name} is a {CLASSES.get(base) or f'{base.__module__}.{base.__name__}'.removeprefix('builtins.')}"
    yield from _member_lines(name, cls)


def _lines(name, value):
    if inspect.ismodule(value) or name in ("nuvec.ArrayLike", "nuvec.__array_api_version__"):  # their values may grow
        return [name]
    if not callable(value):
        return [f"{name} = {_shown(value)}"]
    if not is_ours(value):  # its signature is NumPy's business
        return [f"{name} = numpy.{value.__name__}"]
    return _class_lines(name, value) if isinstance(value, type) else [f"{name}{plain_signature(value)}"]


def present_lines():
    named = (line for name, value in exported() for line in _lines(name, value))
    unnamed = (line for name, cls in _unnamed_classes().items() for line in _member_lines(name, cls))
    return sorted([*named, *unnamed, *graph_ops.pinned_lines()])
