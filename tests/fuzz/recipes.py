"""Recipes for programs: how Hypothesis draws them, how they become source, and their smaller neighbours."""

from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import strategies as st

import nuvec as nv
from fuzz.nests import NESTS
from fuzz.oracles import WrongValue
from fuzz.steps import PLAIN_STEPS, STEPS
from fuzz.writer import DTYPES, FLAVOURS, NAMES, Refused, Writer, filled, indented

# Tiny arrays make scalar kernels, the middling cross the edges of vectors, and the large are shared between threads.
EXTENTS = {
    "empty": (0, 1, 2, 3, 5),
    "tiny": (1, 2, 2, 3, 4),
    "vectors": (1, 2, 3, 8, 16, 17, 33, 70),
    "large": (1, 2, 3, 5, 64, 129, 300, 1025, 4097, 9001),
}
SETTINGS = hypothesis.settings(
    database=None, deadline=None, derandomize=False, suppress_health_check=list(hypothesis.HealthCheck)
)
_BY_NAME = {step.__name__: step for step in STEPS + NESTS}


class Step(NamedTuple):
    kind: str
    seed: int  # of its operands and options, which thus survive the removal of other steps
    body: tuple = ()


class Recipe(NamedTuple):
    seed: int
    dtype: str  # of most inputs
    extents: str
    flavour: str
    steps: tuple
    reruns: int = 2  # with data of other flavours
    shapeless: bool = False  # it runs at other sizes instead
    exported: bool = False  # or in ONNX Runtime


def _steps(simple, depth, least, most, longest_body):
    def kinds(functions):
        return st.sampled_from([f.__name__ for f in functions])

    seeds = st.integers(0, 255)
    step = plain = st.builds(Step, kinds(simple), seeds, st.just(()))
    if depth:
        nest = st.builds(Step, kinds(NESTS), seeds, _steps(simple, depth - 1, 1, longest_body, longest_body))
        step = st.sampled_from([plain] * (5 if simple is STEPS else 3) + [nest]).flatmap(lambda chosen: chosen)
    return st.integers(least, most).flatmap(lambda count: st.tuples(*[step] * count))


def _recipes(extents, steps, reruns):
    return st.builds(
        Recipe,
        st.integers(0, (1 << 24) - 1),
        st.sampled_from(["float32"] * 10 + ["float64"] * 8 + ["float16", "bfloat16", *map(str, DTYPES)]),
        st.sampled_from(["tiny", "tiny", "vectors", "vectors", "vectors", "empty", *extents]),
        st.sampled_from([*FLAVOURS, "ordinary"]),
        steps,
        st.just(reruns),
    )


RECIPES = {
    "full": _recipes(["large", "large"], _steps(STEPS, 3, 3, 9, 4) | _steps(PLAIN_STEPS, 2, 3, 8, 4), 2),
    "short": _recipes(["large", "tiny"], _steps(STEPS, 2, 2, 3, 2) | _steps(PLAIN_STEPS, 2, 2, 4, 2), 1),
}


def without_source_constants():
    """Hypothesis mixes numbers from the imported source into its draws, so any edit would change what a seed gives."""
    try:
        from hypothesis.internal.conjecture import providers

        return mock.patch.multiple(
            providers, _get_local_constants=providers.Constants, CONSTANTS_CACHE=type(providers.CONSTANTS_CACHE)(1024)
        )
    except (ImportError, AttributeError):  # a version that does it otherwise, or not at all
        return nullcontext()


def drawn_recipes(count, seed, size="full"):
    """After ten examples, Hypothesis follows each with near copies, which would find little for their kernels' cost."""
    drawn = []
    with without_source_constants():
        while len(drawn) < count:
            batch = []
            collect = hypothesis.given(RECIPES[size])(lambda recipe: batch.append(recipe))  # noqa: B023
            hypothesis.seed(seed << 32 | len(drawn))(hypothesis.settings(SETTINGS, max_examples=9)(collect))()
            drawn += batch[1:]  # the first is always the simplest
    return drawn[:count]


class Program(NamedTuple):
    source: str
    inputs: list  # NumPy arrays
    is_fixed: list
    traits: set
    counts: Counter

    def function(self, **names):
        namespace = NAMES | names
        exec(self.source, namespace)
        return namespace["program"]

    def other_inputs(self, flavour):
        rng, pairs = np.random.default_rng(1), zip(self.inputs, self.is_fixed, strict=True)
        return [x if is_fixed else filled(rng, x.shape, x.dtype, flavour) for x, is_fixed in pairs]


def write(recipe):
    """The program of a recipe. Raises if one of its lines gives a wrong value."""
    w = Writer(getattr(nv, recipe.dtype), EXTENTS[recipe.extents], recipe.flavour)

    def run(steps):
        for step in steps:
            outer, w.rng = w.rng, np.random.default_rng([recipe.seed, step.seed, *step.kind.encode()])
            try:
                _BY_NAME[step.kind](w, *[lambda step=step: run(step.body)] * bool(step.body))
                w.counts[f"step {step.kind}"] += 1
            except Refused as refusal:
                w.counts[f"refused {step.kind}: {refusal}"] += 1
            w.rng = outer

    def source():
        types = [f"# {x}: {x.dtype}{list(x.shape)}" for x in w.inputs]
        return "\n".join(indented("program", w.inputs, types + w.lines))

    w.rng = np.random.default_rng(recipe.seed)
    w.pick()
    try:
        run(recipe.steps)
    except Exception as error:
        error.add_note(source() if not isinstance(error, WrongValue) else "\n".join(w.lines[-3:]))
        raise
    w.lines.append(f"return {w.loose_ends(1)}")
    inputs = [np.asarray(x.array) for x in w.inputs]
    return Program(source(), inputs, [x in w.fixed for x in w.inputs], w.traits, w.counts)


def smaller(steps):
    """Without one step, or with a body in place of its nest."""
    for place, step in reversed(list(enumerate(steps))):
        bodies = [(step._replace(body=body),) for body in smaller(step.body) if body]
        for replacement in [(), *[step.body] * bool(step.body), *bodies]:
            yield (*steps[:place], *replacement, *steps[place + 1 :])
