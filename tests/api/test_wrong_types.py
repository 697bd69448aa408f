"""An argument of a wrong type gets an `nv.Error` that names an op, never an error from deep inside.

The valid calls come from the docstrings' examples. Each argument is spoilt in turn.
"""

import ast
import inspect
import traceback
from contextlib import AbstractContextManager

import pytest

import nuvec as nv
from api.examples import EXAMPLES, parsed
from api.surface import exported, is_forwarded, is_made_by_nuvec, is_ours

NAMES = {value: name for name, value in exported() if callable(value) and is_ours(value)}
WRONG = [None, "text", object(), [None], 1.5, {"a": None}]
_LEFT_OUT = (".init_single", ".apply_single", ".explain")  # hooks, and one that takes the arguments of any function


def _public_name(f):
    """None for the examples' own functions, and for methods that only pass their arguments on to an op."""
    if isinstance(f, type) or inspect.isfunction(f):
        return NAMES.get(f)
    method = f if inspect.ismethod(f) else f.__call__
    is_wrapper = isinstance(f, nv.Compiled | nv.custom_function) or is_forwarded(method)
    if is_wrapper or not is_ours(method):
        return None
    return method.__qualname__ if method is f else f"{type(f).__name__}.__call__"


class _Spied(ast.NodeTransformer):
    def visit_Call(self, call):
        self.generic_visit(call)
        return ast.Call(ast.Name("spy", ast.Load()), [call.func, *call.args], call.keywords)


def valid_calls():
    """By name: the first call in the examples, else one on small arrays."""
    calls = {}

    def spy(f, /, *args, **options):
        if not any(isinstance(x, nv.Array) and x._is_traced() for x in (getattr(f, "__self__", None), *args)):
            calls.setdefault(_public_name(f), (f, args, options))
        return f(*args, **options)

    for test in map(parsed, EXAMPLES):
        test.globs["spy"] = spy
        tree = _Spied().visit(ast.parse("".join(x.source for x in test.examples if not x.exc_msg)))
        exec(compile(ast.fix_missing_locations(tree), "<example>", "exec"), test.globs)
    owners = [getattr(f, "__self__", f) for name, (f, _, _) in calls.items() if name]
    objects = {type(x): x for x in owners if not (isinstance(x, type) or inspect.isfunction(x))}.values()
    keys = ((x, key) for x in objects for key in dir(x) if not key.startswith("_"))
    for f in [*NAMES, *(getattr(x, key) for x, key in keys if inspect.isfunction(getattr(type(x), key, None)))]:
        if not (isinstance(f, type) and is_made_by_nuvec(f)):
            needed = [
                p
                for p in inspect.signature(f).parameters.values()
                if p.default is p.empty and p.kind < p.VAR_POSITIONAL
            ]
            calls.setdefault(_public_name(f), (f, [nv.ones(2) for _ in needed], {}))
    return {name: call for name, call in calls.items() if name and not name.endswith(_LEFT_OUT)}


def spoilt(f, args, options):
    signature = inspect.signature(f)
    for name, parameter in signature.parameters.items():
        for wrong in WRONG if parameter.kind is not parameter.VAR_KEYWORD else ():
            bound = signature.bind(*args, **options)
            bound.apply_defaults()
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            bound.arguments[name] = (wrong, *bound.arguments[name][1:]) if is_many else wrong
            yield f"{name}={wrong!r}", bound


def complaint(f, bound):
    try:
        result = f(*bound.args, **bound.kwargs)
        if isinstance(result, AbstractContextManager):
            with result:
                pass
    except nv.Error as error:
        return None if error.op_name else f"no op is named: {error}"
    except Exception as error:
        is_users = traceback.extract_tb(error.__traceback__)[-1].filename == "<example>"
        return None if is_users else repr(error)


def _settings():
    return nv.zeros(()).dtype, nv.default_device(), nv.default_stream(), nv.get_num_threads()


def test_wrong_types_get_our_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = _settings()
    calls, found = valid_calls(), []
    for name, (f, args, options) in calls.items():
        complaints = ((change, complaint(f, bound)) for change, bound in spoilt(f, args, options))
        found += [f"{name}({change}): {text}" for change, text in complaints if text]
    assert len(calls) > 500
    assert not found, "\n".join(found)
    assert _settings() == before


@pytest.mark.parametrize(
    ("op_name", "call"),
    [
        ("grad", lambda: nv.grad(nv.sum, 1.5)(1.0)),
        ("MultiHeadAttention", lambda: nv.nn.MultiHeadAttention(4, 2, rope=True)),
        ("Transformer", lambda: nv.nn.Transformer(4, 2, 1, 1, custom_encoder="text")),
        ("Module.update", lambda: nv.nn.Linear(1, 1).update("weights.npz")),
        ("Module.update_modules", lambda: nv.nn.Linear(1, 1).update_modules(None)),
        ("he_normal", lambda: nv.nn.init.he_normal()(nv.eye(2), gain=None)),
    ],
)
def test_wrong_types_that_would_show_later_or_never(op_name, call):
    with pytest.raises(nv.Error) as caught:
        call()
    assert caught.value.op_name == op_name
