"""Runs a program in every way that must give one answer."""

from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

import numpy as np
from helpers import assert_same
from promotion import COMPILES_AT_ONCE, TRACES_AT_ONCE, hot_at

import nuvec as nv
from fuzz.exports import compare_export
from fuzz.oracles import WrongValue, derivatives_agree
from fuzz.recipes import smaller, write
from fuzz.sizes import compare_sizes
from fuzz.writer import FLAVOURS, is_double, is_refusal


@contextmanager
def threads(count):
    before = nv.get_num_threads()
    nv.set_num_threads(count)
    try:
        yield
    finally:
        nv.set_num_threads(before)


def hot_at_once(*, compiles):
    """Uncompiled ops and gradients take quicker ways once they have come more often than a check runs them."""
    return hot_at(COMPILES_AT_ONCE if compiles else TRACES_AT_ONCE)


def _strided(x):
    """The same values in another layout."""
    return nv.array(np.flip(x).T.copy()).T[(slice(None, None, -1),) * x.ndim].eval()


def _outcome(f, inputs, as_array=nv.array):
    """The results, the random key afterwards, and the arguments, which must not have changed."""
    nv.random.seed(0)
    arrays = [as_array(x) for x in inputs]
    results = f(*arrays)
    nv.eval(results)
    return {"results": results, "key": nv.random.get_state(), "arguments": arrays}


def _compare_bits(program, recipe):
    """Kernels take far longer to compile than to run, so each program runs on several flavours of data."""
    f = program.function()
    compiled = nv.compile(f)
    # A program is cut into tasks for the threads of its first call.
    threaded = compiled if recipe.extents in ("tiny", "empty") else nv.compile(f)
    for flavour in (None, *[flavour for flavour in FLAVOURS if flavour != recipe.flavour][-recipe.reruns :]):
        inputs = program.other_inputs(flavour) if flavour else program.inputs
        try:
            with threads(1), mock.patch.object(nv, "compile", lambda f: f):
                want = _outcome(f, inputs)
        except nv.Error as error:
            if not is_refusal(error) or (flavour is None and "lapack" not in program.traits):
                raise
            continue  # such as a singular matrix
        ways = {"compiled": (1, compiled, nv.array), "compiled, on 3 threads, on views": (3, threaded, _strided)}
        for way, (count, g, as_array) in (ways if flavour else {"on 3 threads": (3, f, nv.array)} | ways).items():
            try:
                with threads(count):
                    assert_same(_outcome(g, inputs, as_array), want)
            except Exception as error:
                error.add_note(f"{way}, with {flavour or 'its own'} inputs")
                raise
            program.counts["runs compared bit for bit"] += 1


def _compare_derivatives(program):
    moved = [place for place, x in enumerate(program.inputs) if is_double(x) and not program.is_fixed[place]]
    if not moved or "rough" in program.traits:
        return
    inputs, f = [nv.array(x) for x in program.other_inputs("ordinary")], program.function()

    def of_doubles(*point):
        nv.random.seed(0)
        given = dict(zip(moved, point, strict=True))
        return [y for y in f(*(given.get(place, x) for place, x in enumerate(inputs))) if is_double(y)]

    with suppress(nv.linalg.LinAlgError), np.errstate(all="ignore"):
        is_judged = derivatives_agree(of_doubles, [inputs[place] for place in moved], np.random.default_rng(2))
        program.counts["programs judged by finite differences"] += is_judged


def check(recipe):
    """Raises on a fault, with the program's source in a note."""
    with threads(1), hot_at_once(compiles=recipe.seed % 8 == 1) if recipe.seed % 2 else nullcontext():
        program = write(recipe)
        try:
            if recipe.exported:
                compare_export(program, recipe.seed)
            elif recipe.shapeless:
                with threads(1 + recipe.seed % 3):
                    compare_sizes(program, recipe.seed, _outcome)
            else:
                _compare_bits(program, recipe)
                _compare_derivatives(program)
        except Exception as error:
            error.add_note(program.source)
            raise
    return program


def shrunk(recipe, error):
    """A recipe that fails with no step to spare. Hypothesis would try other seeds too, each with new kernels."""
    for steps in () if isinstance(error, WrongValue) else smaller(recipe.steps):
        try:
            check(candidate := recipe._replace(steps=steps))
        except Exception as other:
            if type(other) is type(error):
                return shrunk(candidate, other)
    error.add_note(f"To repeat it: check({recipe})")
    return error
