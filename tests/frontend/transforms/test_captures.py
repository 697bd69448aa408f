"""A compiled call follows the Python state that its function reads. The oracle is the function, uncompiled."""

import os
import random
import sys
import threading
import types

import numpy as np
import pytest
from helpers import Counted, assert_same, noise

import nuvec as nv

CALLS = 3  # the general path, the generated code, and that again
PRELUDE = """
import argparse, collections, contextvars, dataclasses, enum, functools, os, random, threading, types, weakref
import numpy as np
import nuvec as nv
from nuvec import nn

class Plain:
    pass

@dataclasses.dataclass
class Config:
    scale: float = 2.0
    inner: object = None

def scaled(x, by):
    return x * by.scale
"""


def program(source):
    names = {"__name__": "program"}
    exec(PRELUDE + source, names)
    return names


def agree(compiled, names):
    for _ in range(CALLS):
        assert_same(compiled(X), names["f"](X))


X = noise(4).eval()
TIMES = "\ndef f(x): return x * "
# The set-up, which defines `f`, and a change after which `f` gives another result.
CHANGES = {
    "global": ("s = 2.0" + TIMES + "s", "s = 3.0"),
    "type of a number": ("s = 2\ndef f(x): return x.astype('int32') * s", "s = 2.0"),
    "sign of zero": ("s = 0.0" + TIMES + "s", "s = -0.0"),
    "through two helpers": ("s = 2.0\ndef h(): return s\ndef g(): return h()" + TIMES + "g()", "s = 3.0"),
    "in a comprehension": ("s = 2.0" + TIMES + "sum([s * n for n in range(3)])", "s = 3.0"),
    "closure": (
        "def make():\n s = 2.0\n def get(): return s\n def put(v):\n  nonlocal s\n  s = v\n return get, put\n"
        "get, put = make()" + TIMES + "get()",
        "put(3.0)",
    ),
    "redefined helper": ("def g(): return 2.0" + TIMES + "g()", "def g(): return 3.0"),
    "reloaded code": ("def g(): return 2.0" + TIMES + "g()", "g.__code__ = (lambda: 3.0).__code__"),
    "own reloaded code": ("def f(x): return x", "f.__code__ = (lambda x: -x).__code__"),
    "default": ("def g(s=2.0): return s" + TIMES + "g()", "g.__defaults__ = (3.0,)"),
    "mutable default": ("c = [2.0]\ndef g(*, s=c): return s[0]" + TIMES + "g()", "c[0] = 3.0"),
    "function attribute": ("def g(): return g.s\ng.s = 2.0" + TIMES + "g()", "g.s = 3.0"),
    "shadowed built-in": (TIMES + "max(2, 3)", "max = min"),
    "activation": ("act = nv.tanh\ndef f(x): return act(x)", "act = nv.sin"),
    "dict item": ("c = {'a': {'s': 2.0}}" + TIMES + "c['a']['s']", "c['a']['s'] = 3.0"),
    "missing key": ("c = {}" + TIMES + "c.get('s', 2.0)", "c['s'] = 3.0"),
    "key in": ("c = {}" + TIMES + "(2.0 if 's' in c else 3.0)", "c['s'] = None"),
    "computed key": ("c = {'a': 2.0}\nk = 'a'" + TIMES + "c[k]", "c['a'] = 3.0"),
    "keywords": ("c = {'s': 2.0}\ndef g(s): return s" + TIMES + "g(**c)", "c['s'] = 3.0"),
    "order of a dict": ("c = {2: 0, 3: 0}" + TIMES + "next(iter(c))", "c[2] = c.pop(2)"),
    "either of two": ("a, b = {'s': 2.0}, {'s': 1.0}" + TIMES + "(a if x.ndim else b)['s']", "a['s'] = 3.0"),
    "length": ("c = [0]" + TIMES + "len(c)", "c.append(0)"),
    "last item": ("c = [2.0]" + TIMES + "c[-1]", "c.append(3.0)"),
    "long list": ("c = [1.0] * 1000" + TIMES + "sum(c)", "c[777] = 5.0"),
    "set": ("c = {1}" + TIMES + "sum(c)", "c.add(2)"),
    "deque": ("c = collections.deque([1.0])" + TIMES + "sum(c)", "c[0] = 2.0"),
    "bytearray": ("c = bytearray(b'a')" + TIMES + "c[0]", "c[0] = 3"),
    "default dict": ("c = collections.defaultdict(float)" + TIMES + "c['s']", "c['s'] = 3.0"),
    "attribute dict": (
        "class D(dict): __getattr__ = dict.__getitem__\nc = D(s=2.0)" + TIMES + "c.s",
        "c['s'] = 3.0",
    ),
    "attribute": ("c = Plain(); c.s = 2.0" + TIMES + "c.s", "c.s = 3.0"),
    "passed object": ("c = Plain(); c.scale = 2.0\ndef f(x): return scaled(x, c)", "c.scale = 3.0"),
    "local alias": ("c = Plain(); c.s = 2.0\ndef f(x):\n d = c\n return x * d.s", "c.s = 3.0"),
    "missing attribute": ("c = Plain()" + TIMES + "getattr(c, 's', 2.0)", "c.s = 3.0"),
    "computed attribute": ("c = Plain(); c.s1 = 2.0" + TIMES + "getattr(c, f's{x.ndim}')", "c.s1 = 3.0"),
    "vars": ("c = Plain(); c.s = 2.0" + TIMES + "sum(vars(c).values())", "c.t = 1.0"),
    "globals": ("s1 = 2.0" + TIMES + "globals()[f's{x.ndim}']", "s1 = 3.0"),
    "class attribute": ("Plain.s = 2.0; c = Plain()" + TIMES + "c.s", "Plain.s = 3.0"),
    "shadowed class attribute": ("Plain.scale = 2.0; c = Plain()\ndef f(x): return scaled(x, c)", "c.scale = 3.0"),
    "attribute of a class": ("Plain.s = 2.0" + TIMES + "Plain.s", "Plain.s = 3.0"),
    "slot": ("class S: __slots__ = ('s',)\nc = S(); c.s = 2.0" + TIMES + "c.s", "c.s = 3.0"),
    "property": (
        "class P:\n @property\n def s(self): return self._s\nc = P(); c._s = 2.0" + TIMES + "c.s",
        "c._s = 3.0",
    ),
    "method": ("class P:\n def g(self): return self.s\nc = P(); c.s = 2.0" + TIMES + "c.g()", "c.s = 3.0"),
    "replaced method": ("class P:\n def g(self): return 2\nc = P()" + TIMES + "c.g()", "P.g = lambda self: 3"),
    "new override": (
        "class A:\n def g(self): return 2\nclass B(A): pass\nc = [B()]" + TIMES + "sum(b.g() for b in c)",
        "B.g = lambda self: 3",
    ),
    "new special method": (
        "class A:\n def __call__(self): return 2\nclass B(A): pass\nc = B()" + TIMES + "c()",
        "B.__call__ = lambda self: 3",
    ),
    "super": (
        "class A:\n def g(self): return self.s\nclass B(A):\n def g(self): return super().g()\nc = B(); c.s = 2.0"
        + (TIMES + "c.g()"),
        "c.s = 3.0",
    ),
    "class method": ("class P:\n s = 2\n @classmethod\n def g(cls): return cls.s" + TIMES + "P.g()", "P.s = 3"),
    "constructor": ("s = 2\nclass P:\n def __init__(self): self.v = s" + TIMES + "P().v", "s = 3"),
    "operator": ("s = 2\nclass P:\n def __getitem__(self, i): return s\nc = P()" + TIMES + "c[0]", "s = 3"),
    "sentinel": ("A, B = object(), object(); mode = A" + TIMES + "(2 if mode is B else 3)", "mode = B"),
    "enum": ("M = enum.Enum('M', 'a b'); mode = M.a" + TIMES + "mode.value", "mode = M.b"),
    "dataclass": ("c = Config(inner=Config())\ndef f(x): return scaled(x, c.inner)", "c.inner.scale = 3.0"),
    "asdict": ("c = Config()" + TIMES + "dataclasses.astuple(c)[0]", "c.scale = 3.0"),
    "cycle": ("c = Config(); c.inner = c\ndef f(x): return scaled(x, c)", "c.scale = 3.0"),
    "namespace": ("c = argparse.Namespace(scale=2.0)\ndef f(x): return scaled(x, c)", "c.scale = 3.0"),
    "module": ("m = types.ModuleType('settings'); m.s = 2.0" + TIMES + "m.s", "m.s = 3.0"),
    "passed module": ("m = types.ModuleType('settings'); m.scale = 2.0\ndef f(x): return scaled(x, m)", "m.scale = 3"),
    "thread local": ("c = threading.local(); c.s = 2.0" + TIMES + "c.s", "c.s = 3.0"),
    "context variable": ("c = contextvars.ContextVar('c'); c.set(2.0)" + TIMES + "c.get()", "c.set(3.0)"),
    "weak reference": ("c = Config(); r = weakref.ref(c)" + TIMES + "r().scale", "c.scale = 3.0"),
    "cached object": ("@functools.cache\ndef get(): return Config()" + TIMES + "get().scale", "get().scale = 3.0"),
    "bounded cache": ("@functools.lru_cache(2)\ndef get(): return {0: 2}" + TIMES + "get()[0]", "get()[0] = 3.0"),
    "partial": ("c = Config(); g = functools.partial(scaled, by=c)\ndef f(x): return g(x)", "c.scale = 3.0"),
    "transformed helper": ("s = 2.0\ng = nv.vmap(nv.grad(lambda x: s * x * x))\ndef f(x): return g(x)", "s = 3.0"),
    "compiled helper": ("s = 2.0\ng = nv.compile(lambda x: s * x); g(nv.ones(4))\ndef f(x): return g(x)", "s = 3.0"),
    "loop body": ("s = 2.0\ndef f(x): return nv.fori_loop(0, 2, lambda i, x: x * s, x)", "s = 3.0"),
    "custom rule": (
        "s = 2.0\ng = nv.custom_function(nv.sin)\ng.vjp(lambda x, c, y: c * s)\nf = nv.grad(lambda x: g(x).sum())",
        "s = 3.0",
    ),
    "function in a model": ("s = 2.0\nf = nn.Sequential(nn.Linear(4, 4), lambda x: x * s)", "s = 3.0"),
    "method of a model": (
        "s = 2.0\n@nv.define\nclass M(nn.Module):\n w: nv.Param\n def g(self): return s\n"
        " def __call__(self, x): return x * self.w * self.g()\nf = M(nv.Param(2.0))",
        "s = 3.0",
    ),
    "object in a model": ("c = Plain(); c.s = 2.0\nm = {'w': nv.ones(4), 'c': c}" + TIMES + "m['c'].s", "c.s = 3.0"),
    "layer without arrays": ("f = nn.LeakyReLU(0.1)", "f.negative_slope = 0.5"),
    "mode behind a helper": (
        "m = nn.Dropout(1 - 1e-9)\ndef g(x): return m(x)\ndef f(x): return g(x)",
        "m.eval()",
    ),
    "array behind a helper": ("w = nv.ones(4)\ndef g(): return w" + TIMES + "g()", "w = nv.arange(4.0)"),
    "shape behind a helper": ("w = nv.ones(4)\ndef g(): return len(w)" + TIMES + "g()", "w = nv.ones(3)"),
    "array in an object": ("c = Plain(); c.w = nv.ones(4)" + TIMES + "c.w", "c.w = nv.arange(4.0)"),
    "layer behind a helper": (
        "m = nn.Sequential(nn.Linear(4, 4))\ndef g(x): return m(x)\ndef f(x): return g(x)",
        "m.layers[0].bias = None",
    ),
    "stored gradient": (
        "m = nn.Linear(4, 1)\ndef back(v): m(nv.autograd.tracked(nv.full(4, v))).backward()\nback(1.0)"
        + (TIMES + "m.weight.grad"),
        "m.zero_grad(); back(2.0)",
    ),
    "one of two names": (
        "m = nn.Linear(4, 4); g = nv.checkpoint(m)\ndef f(x): return m(x) + g(x)",
        "m = nn.Linear(4, 4)",
    ),
    "number becomes an array": ("s = 2.0\ndef g(): return s" + TIMES + "g()", "s = nv.arange(4.0)"),
    "large NumPy array": ("a = np.ones(100_000, 'f')" + TIMES + "a.sum()", "a[77_777] = 9"),
    "NumPy view": ("a = np.ones((9, 9), 'f'); v = a.T; w = a[::2]" + TIMES + "(v.sum() + w.sum())", "a[2, 1] = 9"),
    "NumPy in a tree": ("m = {'w': nv.ones(4), 'a': np.ones(4, 'f')}" + TIMES + "m['w'] * m['a']", "m['a'][1] = 9"),
    "read-only view": ("a = np.ones(4, 'f'); v = np.broadcast_to(a, 4)" + TIMES + "v", "a[1] = 9"),
    "NumPy length": ("a = np.ones(3)" + TIMES + "len(a)", "a = np.ones(4)"),
    "filled by the trace": (
        "c = {}\ndef f(x): return x * c.setdefault('s', 2.0)",
        "c['s'] = 3.0",
    ),
    "array made by the trace": (
        "c = Plain(); c.w = None\ndef f(x):\n if c.w is None: c.w = nv.ones(4)\n return x * c.w",
        "c.w *= 2",
    ),
    "beside a counter": (
        "c = {'n': 0, 's': 2.0}\ndef g(c):\n c['n'] += 1\n return c['s']" + TIMES + "g(c)",
        "c['s'] = 3",
    ),
}


@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_gives_the_new_result(source, change):
    names = program(source)
    compiled = nv.compile(names["f"])
    before = compiled(X)
    agree(compiled, names)
    assert compiled.cache_info().misses == 1
    exec(change, names)
    with pytest.raises(AssertionError):
        assert_same(names["f"](X), before)
    agree(compiled, names)
    assert compiled.cache_info().misses <= 2


# The set-up, and what happens between calls without costing a trace.
HARMLESS = {
    "equal number": ("s = 2.0" + TIMES + "s", "s = s + 0.0"),
    "equal config": ("c = {'s': [2.0]}" + TIMES + "sum(dict(c)['s'])", "c = {'s': [2.0]}"),
    "equal dataclass": ("c = Config()\ndef f(x): return scaled(x, c)", "c = Config()"),
    "other item": ("c = {'s': 2.0, 'step': 0}" + TIMES + "c['s'] * c.get('t', 1)", "c['step'] += 1"),
    "other attribute": ("c = Plain(); c.scale, c.step = 2.0, 0\ndef f(x): return scaled(x, c)", "c.step += 1"),
    "trainer": (
        "class T:\n def g(self, x): return x * self.h()\n def h(self): return getattr(self, 'rate', 1) * self.s\n"
        " def report(self): return self.step\nt = T(); t.s, t.step = 2.0, 0\nf = t.g",
        "t.step += 1",
    ),
    "counter": ("n = 0\ndef f(x):\n global n\n n += 1\n return x", "n = 0"),
    "counter in an object": ("c = Plain(); c.n = 0\ndef f(x):\n c.n += 1\n return x", "c.n += 5"),
    "new counter": ("c = collections.Counter()\ndef f(x):\n c[x.shape] += 1\n return x", "c[4,] += 1"),
    "log": ("log = []\ndef f(x):\n log.append(len(log))\n return x", "log.clear()"),
    "what a callback reads": (
        "step, log = 0, []\ndef f(x):\n nv.debug.callback(lambda v: log.append((step, len(log))), x)\n return x",
        "step += 1",
    ),
    "a partial as a callback": (
        "log = []\nnote = functools.partial(list.append, log)\ndef f(x):\n nv.debug.callback(note, x)\n return x",
        "pass",
    ),
    "a library's method as a callback": (
        "log = collections.UserList()\ndef f(x):\n nv.debug.callback(log.append, x)\n return x",
        "pass",
    ),
    "new values behind a helper": (
        "p = {'w': nv.ones(4)}\ndef g(): return sum(p.values())" + TIMES + "g()",
        "p = {'w': p['w'] + 1}",
    ),
    "values of a NumPy array whose size is read": ("a = np.ones(3)" + TIMES + "len(a) * a.shape[0]", "a += 1"),
    "logger": ("import logging\nlog = logging.getLogger('p')\ndef f(x):\n log.debug('')\n return x", "log.info('')"),
    "seeded generator": (TIMES + "np.random.default_rng(0).random(4) * random.Random(1).random()", "random.random()"),
    "generator that is not drawn from": ("def f(x): return x if x.ndim else x * np.random.rand()", "np.random.rand()"),
}


@pytest.mark.parametrize(("source", "between"), HARMLESS.values(), ids=HARMLESS)
def test_what_the_trace_does_not_depend_on_costs_no_trace(source, between):
    names = program(source)
    compiled = nv.compile(names["f"])
    for _ in range(3):
        agree(compiled, names)
        exec(between, names)
    assert compiled.cache_info().misses == 1


def test_going_back_to_an_earlier_state_finds_its_trace():
    names = program("flag = True\ndef f(x): return x if flag else -x")
    compiled = nv.compile(names["f"])
    for flag in [True, False] * 3:
        names["flag"] = flag
        agree(compiled, names)
    assert compiled.cache_info().misses == 2
    assert compiled.last_retrace == "'flag' changed from True to False"


def test_a_helper_may_keep_a_table_for_each_size():
    names = program("t = {}\ndef g(n):\n if n not in t: t[n] = nv.arange(n)\n return t[n]" + TIMES + "g(len(x))")
    compiled = nv.compile(names["f"])
    for size in [2, 3, 4] * 4:
        assert compiled(nv.ones(size)).tolist() == list(range(size))
    assert compiled.cache_info().misses <= 5


def test_the_methods_of_an_argument_are_followed():
    names = program("s = 2.0\n@nv.define\nclass M:\n w: nv.Array\n def __call__(self): return self.w * s")
    compiled, model = nv.compile(lambda model: model()), names["M"](X)
    for names["s"] in (2.0, 2.0, 2.0, 3.0):
        assert_same(compiled(model), model())


def test_an_import_inside_the_function_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "local_settings", settings := types.ModuleType("local_settings"))
    names = program("def f(x):\n from local_settings import scale\n return x * scale")
    compiled = nv.compile(names["f"])
    for settings.scale in (2.0, 3.0):
        agree(compiled, names)


def test_an_environment_variable_is_followed(monkeypatch):
    def f(x):
        return x * float(os.environ.get("NUVEC_TEST_SCALE", "2"))

    compiled = nv.compile(f)
    agree(compiled, {"f": f})
    monkeypatch.setenv("NUVEC_TEST_SCALE", "3")
    agree(compiled, {"f": f})


def test_another_librarys_object_is_followed():
    spline = pytest.importorskip("scipy.interpolate").CubicSpline([0, 1, 2], [0, 1, 4])

    def f(x):
        return x * float(spline(0.5))

    compiled = nv.compile(f)
    agree(compiled, {"f": f})
    spline.c *= 2
    agree(compiled, {"f": f})


def test_a_changing_numpy_array_keeps_one_trace_and_is_named():
    data = np.zeros(4, np.float32)
    compiled = nv.compile(lambda x: x + data)
    for step in range(5):
        data[:] = step
        assert_same(compiled(X), X + step)
    assert compiled.cache_info().currsize == 1
    assert "the NumPy array 'data' changed" in compiled.last_retrace


def test_odd_keys_and_attribute_names_stay_text():
    odd = "x)\nraise SystemExit"
    config = types.SimpleNamespace(**{odd: {odd: 2.0}})

    def f(x):
        return x * sum(table[odd] for table in vars(config).values())

    compiled = nv.compile(f)
    for vars(config)[odd][odd] in (2.0, 3.0):
        agree(compiled, {"f": f})


def test_a_step_may_reach_its_state_through_a_helper_too():
    def run(transform):
        state = {"w": nv.ones(2), "scale": 2.0}

        def helper():
            state["w"] += 1
            return state["w"] * state["scale"]

        def step(given):
            given["w"] = given["w"] * 2
            return helper()

        step = transform(Counted(step))
        return [step(state) for _ in range(4)], state

    assert_same(run(nv.compile_mut), run(lambda f: f))


DRAWS = {
    "NumPy's global": "np.random.rand()",
    "Python's global": "random.random()",
    "a Generator": "rng.normal()",
    "a bound method": "draw()",
    "in an object": "holder.noise()",
    "no seed": "np.random.default_rng().normal()",
    "a seed of None": "random.Random(None).random()",
    "the system's": "random.SystemRandom().random()",
}
GENERATORS = (
    "rng = np.random.default_rng(0); draw = random.Random(0).random\n"
    "class H:\n def noise(self): return self.rng.rand()\nholder = H(); holder.rng = np.random.RandomState(0)"
)
TRACERS = {
    "compile": lambda f: nv.compile(f)(X),
    "vmap": lambda f: nv.vmap(f)(X),
    "graph": lambda f: nv.autograd.Graph.trace(f, X),
    "scan": lambda f: nv.scan(lambda x, _: (x, f(x)), X, length=2),
    "while_loop": lambda f: nv.while_loop(lambda x: f(x).sum() < 0, lambda x: x + 1, X),
    "fori_loop": lambda f: nv.fori_loop(0, 2, lambda _, x: f(x), X),
    "odeint": lambda f: nv.odeint(lambda y, t: f(y), X, [0, 1]),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_draw_from_numpy_or_python_is_refused(draw, tracer):
    with pytest.raises(nv.Error, match=r"draws from.*use nv\.random"):
        tracer(program(GENERATORS + TIMES + draw)["f"])
    assert sys.getprofile() is None


def test_another_threads_draws_are_not_the_functions():
    def f(x):
        thread.start()
        thread.join()
        return x

    def loader():
        random.random(), np.random.rand()

    thread, idle = threading.Thread(target=lambda: loader()), threading.Timer(60, print)
    idle.start()
    try:
        assert_same(nv.compile(f)(X), X)
    finally:
        idle.cancel()


def test_a_net_that_keeps_python_state_runs_it_at_each_step():
    scales, clock = [1.0, 2.0, 3.0], types.SimpleNamespace(now=0)

    def scaled(x, w):
        clock.now += 1
        return x * w * scales[clock.now - 1]

    net = nv.net.Input(()).using(nv.net.Weight(1.0)).map(scaled).add_square_loss()
    assert [net.apply_gradient_step(0.0, [(1.0, 0.0)]) for _ in scales] == [1, 4, 9]


def test_an_attribute_of_either_of_two_objects_is_watched():
    first, second, x = types.SimpleNamespace(scale=2), types.SimpleNamespace(scale=3), nv.ones(2)
    for f in (lambda x: x * (first if x.ndim else second).scale + 0, lambda x: x * (first or second).scale + 0):
        compiled = nv.compile(f)
        for first.scale in (2, 2, 5):
            assert compiled(x).tolist() == [first.scale] * 2


def test_a_method_that_rebinds_self_is_watched():
    class Scope:
        def __init__(self, parent):
            self.parent, self.scale = parent, 2

        def outer_scale(self):
            self = self.parent
            return self.scale

    inner = Scope(outer := Scope(None))
    compiled, x = nv.compile(lambda x: x * inner.outer_scale()), nv.ones(2)
    for outer.scale in (2, 2, 5):
        assert compiled(x).tolist() == [outer.scale] * 2
