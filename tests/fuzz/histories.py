"""A state machine: `compile_mut` of a step does what the step does, whatever changes between calls."""

import copy
import warnings
from collections import Counter

import numpy as np
from helpers import assert_same, noise
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import nuvec as nv
from nuvec import nn, optim

ROWS = 64
SHAPES = [(ROWS, 512), (ROWS, 515), (ROWS, 128), (ROWS, 9)]  # in float32: above, at and below the size that is reused

# Lines of a step. `x` and `y` stand for arrays of the state `s`. `i` and `j` are indices, and `given` is an input.
WRITES = [
    "{x}[i] = {y}[j] + 1",
    "{x}[i] += {x}[j]",
    "{x}[1:5] = {x}[3:7]",
    "{x}[:, 2] = {y}[::-1, 2]",
    "{x}[6:0:-2, None] = {y}[j].sum()",
    "{x}[i] = given[j, ::-1]",
    "{x}[j] = nv.random.uniform(shape={x}.shape[1:], dtype={x}.dtype)",
    "{x}.assign({x}.at[nv.stack([i, j, i]), 7].add(1))",
    "{x}.assign({x}.reshape(-1).at[i * 3].multiply(2).reshape({x}.shape))",
    "{x} = {x}.at[nv.stack([j, i, j])].set({y}[:3])",
    "{x} = nv.dynamic_update_slice({x}, {y}[:2, :3] * 2, (i, 5))",
    "{x} = {y}.at[i].set(0)",
    "s['boxed'] = (s['boxed'][0].at[j].set({y}[i]),)",
]
OTHERS = [
    "out.append({x}[j])",
    "out.append({x}.sum(0))",
    "out.append(copy.copy({x}))",
    "out.append(given - {x})",
    "out.append(nv.arange(40)[j + ({x}[0, 0] != {x}[0, 0])])",
    "{x} *= 2",
    "{x}, {y} = {y}, {x}",
    "{x}.assign({y})",
    "{x} = nv.fori_loop(0, 2, lambda k, x: x.at[j + k].add(x[i]), {x})",
    "{x} = nv.cond(i < j, lambda x: x.at[i].set(1), lambda x: x, {x})",
    "out.append(train(s['model'], s['opt'], {x}[i, :8].real.astype('float32').reshape(2, 4)))",
    "out.append(train(s['model'], s['opt'], nv.random.normal((2, 4))))",
    "if raises: raise KeyError",
]
# The Python state that the lines of READS capture. Each world runs this in a namespace of its own.
CAPTURES = """
class Settings:
    def __init__(self):
        self.gain, self.calls = 1.5, 0

    def scaled(self, x):
        self.calls += 1
        return x * self.gain * SCALE

def shifted(x):
    return x + config["shift"] + bias

def dropped(x):
    return drop(x.astype("float32")).astype(x.dtype)

SCALE, config, settings = 2.0, {"shift": 1, "flip": False}, Settings()
table, bias, drop = np.ones(20_000), nv.zeros((), "bfloat16"), nn.Dropout(0.5)
"""
READS = [
    "out.append(settings.scaled({x}[j]))",
    "{x}[i] = shifted({y}[j])",
    "{x}[j] = -{y}[i] if config['flip'] else {y}[i] * float(table[::777].sum())",
    "out.append(dropped({x}[i]))",
]
CHANGES = [
    "SCALE = {n}.0",
    "SCALE = {n}",
    "config['shift'] = {n}",
    "config = dict(config, flip=not config['flip'])",
    "settings.gain = {n} / 4",
    "settings = Settings()",
    "Settings.scaled = lambda self, x: x - {n} * self.gain",
    "def shifted(x): return x * {n} - bias",
    "table[777 * {n}] += 1",
    "table = table * {n}",
    "bias += {n}",
    "bias = nv.full((), {n}, 'bfloat16')",
    "drop.eval()",
    "drop.train()",
    "drop.p = {n} / 4",
]
HOLDERS = {
    "the handle": lambda x: x,
    "a copy": copy.copy,
    "a pending op": lambda x: x + 0,
    "a pending view": lambda x: x[::-1],
    "a view": lambda x: x[1:].eval(),
    "a reshape": lambda x: x.reshape(-1).eval(),
    "an export": np.asarray,
    "part of an export": lambda x: np.asarray(x)[1:, ::2],
    "a compiled result": nv.compile(lambda x: x),
    "a pullback": lambda x: nv.vjp(nv.square, x)[1],
    "a compiled constant": lambda x: (f := nv.compile(lambda _, y=x[...]: y + 0), f(x))[0],
}
REPLACEMENTS = {
    "the other handle": lambda y: y,
    "a copy of it": copy.copy,
    "a pending op": lambda y: y * 2,
    # A copy of a handle has the view's memory, but no base that an unread write could be meant for.
    "a reversed view": lambda y: copy.copy(y[::-1].eval()),
    "a broadcast": lambda y: copy.copy(nv.broadcast_to(y[0], y.shape).eval()),
    "a Param": nv.Param,
    "its export": lambda y: nv.asarray(np.ascontiguousarray(y), copy=False),
}

_NAMES, _PLACES = st.sampled_from("ab"), st.sampled_from([0, 1, 2, 3, 5, 38])


def _lines(templates):
    return st.builds(lambda text, x, y: text.format(x=f"s[{x!r}]", y=f"s[{y!r}]"), templates, _NAMES, _NAMES)


_SCRIPTS = st.builds(
    list.__add__,
    st.lists(_lines(st.sampled_from(WRITES * 2 + OTHERS)), min_size=1, max_size=4),
    st.lists(_lines(st.sampled_from(READS)), max_size=3),
)


def train(model, opt, x):
    loss, grads = nv.value_and_grad(lambda m: nv.square(m(x)).mean())(model)
    opt.update(model, grads)
    return loss


def step_of(script):
    names = {"np": np, "nv": nv, "nn": nn, "copy": copy, "train": train}
    exec(CAPTURES, names)
    exec("\n    ".join(["def step(s, i, j, given, raises):", "out = []", *script, "return out"]), names)
    return names["step"]


def _arrays(shape, dtype):
    a, b, c = (noise(*shape, seed=seed).astype(dtype).eval() for seed in range(3))
    return {"a": a, "b": b, "boxed": (c,)}


class World:
    """A state, its random key, and all that was taken from it and must keep its meaning."""

    def __init__(self, step, transform):
        nv.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout(0.25), nn.Linear(4, 4))
        self.state = _arrays(SHAPES[0], "float32") | {"model": model, "opt": optim.SGD(0.01, momentum=0.5)}
        self.step, self.captures = transform(step), step.__globals__
        self.key, self.held = nv.random.get_state(), []

    def call(self, state, i, j, given, raises):
        nv.random.set_state(self.key)
        given = state[given] if given else nv.ones_like(state["a"])
        results = self.step(state, nv.array(i), nv.array(j), given, raises)
        nv.eval(results, state)
        return results

    def memory(self):
        """The bytes at each large array's address. Nothing is evaluated, and no reference is kept."""
        values = (x._node.value for x in (self.state["a"], self.state["b"], *self.state["boxed"]))
        return {x.ctypes.data: x.tobytes() for x in values if x is not None}

    def look_at_held(self):
        ones = nv.ones_like(self.state["a"])
        return [x if not callable(x) else x(ones) for x in self.held]


class Histories(RuleBasedStateMachine):
    counts = Counter()  # noqa: RUF012

    @initialize(script=_SCRIPTS, capacity=st.sampled_from([64, 64, 64, 2, 1, 0]))
    def start(self, script, capacity):
        transforms = (lambda step: step), nv.compile_mut(cache_capacity=capacity)
        self.worlds = self.plain, self.compiled = [World(step_of(script), transform) for transform in transforms]
        self.counts["histories"] += 1

    def teardown(self):
        if hasattr(self, "compiled"):
            info = self.compiled.step.cache_info()
            self.counts["histories that evicted"] += info.misses > info.maxsize == info.currsize

    def _call(self, *args):
        try:
            self.plain.call(copy.deepcopy(self.plain.state), *args)  # a plain step that raises leaves half its work
            expected = None
        except (IndexError, KeyError) as error:
            expected = KeyError if isinstance(error, KeyError) else IndexError
        before = self.compiled.memory()
        try:
            with warnings.catch_warnings(action="ignore"):  # about retracing
                got = self.compiled.call(self.compiled.state, *args)
        except Exception as error:
            if not (isinstance(error, expected or ()) or "structure keeps changing" in str(error)):
                raise
            assert_same(nv.random.get_state(), self.compiled.key)
            self.counts["calls that raised"] += 1
            return
        assert expected is None
        self.compiled.key = nv.random.get_state()
        want = self.plain.call(self.plain.state, *args)
        self.plain.key = nv.random.get_state()
        assert_same(got, want)
        self.counts["calls"] += 1
        after = self.compiled.memory()
        self.counts["arrays written in place"] += sum(before.get(place, held) != held for place, held in after.items())

    @rule(i=_PLACES, j=_PLACES, given=st.sampled_from([None, None, None, "a", "b"]), times=st.integers(1, 3))
    def call(self, i, j, given, times):
        for more in range(times):
            self._call(i + more, j, given, False)

    @rule(bad=st.sampled_from([(ROWS, 1), (1, ROWS), (ROWS - 1, 2), (3, ROWS - 1), (2, 40)]))
    def call_with_a_bad_index(self, bad):
        self._call(4, 6, None, False)
        self._call(*bad, None, False)

    @rule()
    def call_and_raise_while_tracing(self):
        self._call(4, 6, None, True)

    @rule(holder=st.sampled_from(list(HOLDERS)), name=st.sampled_from(["a", "b", "boxed"]), i=_PLACES)
    def hold_across_a_call(self, holder, name, i):
        for world in self.worlds:
            world.held.append(HOLDERS[holder](nv.tree.leaves(world.state[name])[0]))
        self._call(i, 7, None, False)

    @rule()
    def hold_the_box_across_a_call(self):
        for world in self.worlds:
            world.held.append(world.state["boxed"])
        self._call(8, 9, None, False)

    @rule(how=st.sampled_from(list(REPLACEMENTS)), name=_NAMES, other=_NAMES)
    def replace(self, how, name, other):
        for world in self.worlds:
            world.state[name] = REPLACEMENTS[how](world.state[other])
        self._call(1, 2, None, False)

    @rule(name=_NAMES)
    def borrow_numpy_memory(self, name):
        for world in self.worlds:
            world.held.append(np.array(world.state[name], order="C"))
            world.state[name] = nv.asarray(world.held[-1], copy=False)
        self._call(2, 1, None, False)

    @rule(shape=st.sampled_from(SHAPES), dtype=st.sampled_from(["float32", "float32", "float64", "bfloat16"]))
    def change_types(self, shape, dtype):
        self.let_go()
        self.counts["changes of shape or dtype"] += 1
        for world in self.worlds:
            world.state.update(_arrays(shape, dtype))

    @rule(change=st.sampled_from(["train", "eval", "freeze", "unfreeze", "tie", "rate"]))
    def change_the_model(self, change):
        for world in self.worlds:
            first, *_, last = world.state["model"].layers
            if change == "tie":
                last.weight, world.state["opt"] = first.weight, optim.SGD(0.01, momentum=0.5)
            elif change == "rate":
                world.state["opt"].learning_rate = 0.02
            else:
                getattr(first if "freeze" in change else world.state["model"], change)()
        self.counts[f"changes of the model: {change}"] += 1
        self._call(0, 1, None, False)

    @rule(changes=st.lists(st.sampled_from(CHANGES), min_size=1, max_size=3), n=st.integers(1, 3))
    def change_what_is_captured(self, changes, n):
        for change in changes:
            self._call(2, 3, None, False)
            for world in self.worlds:
                exec(change.format(n=n), world.captures)
            self.counts["changes of captured state"] += 1
            self._call(2, 3, None, False)

    @rule()
    def let_go(self):
        for world in self.worlds:
            world.held.clear()

    @invariant()
    def the_worlds_agree(self):
        got, want = ((world.state, world.key, world.look_at_held()) for world in (self.compiled, self.plain))
        assert nv.tree.structure(got[0]) == nv.tree.structure(want[0])
        assert_same(got, want)
