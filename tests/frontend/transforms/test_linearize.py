"""`linearize`, against derivatives by hand."""

import numpy as np
import pytest
from helpers import Counted, assert_same, close
from transform_checks import assert_compiles, wide

import nuvec as nv


def model(p, x):
    return {"y": nv.sin(p["w"] * x), "n": p["n"] + 1}


def test_the_function_runs_once_for_any_number_of_tangents():
    f, w, x = Counted(model), wide(3), wide(3, seed=1)
    value, along = nv.linearize(f, {"w": w, "n": nv.array(1)}, x)
    assert_same(value, model({"w": w, "n": nv.array(1)}, x))
    w, x = np.asarray(w), np.asarray(x)
    for dw, dx in np.random.default_rng(0).normal(size=(2, 2, 3)):
        close(along({"w": dw, "n": None}, dx)["y"], np.cos(w * x) * (dw * x + w * dx))
    close(along(None, np.ones(3))["y"], np.cos(w * x) * w)
    assert f.runs == 1


def test_it_nests_in_loops_maps_and_derivatives():
    def twice(x, v):
        _, along, aux = nv.linearize(lambda x: (x * x * x, 2 * x), x, has_aux=True)
        return nv.fori_loop(0, 2, lambda _, v: along(v), v) + aux

    x, v = wide(3), wide(3, seed=1)
    close(assert_compiles(nv.vmap(twice), x, v), 9 * x**4 * v + 2 * x)
    nv.testing.check_gradients(twice, x, v, order=2)


def test_misuse_is_explained_and_a_failed_array_fails_the_result():
    _, along = nv.linearize(nv.sin, nv.ones(2))
    for tangents in [(nv.ones(3),), (nv.ones(2), nv.ones(2))]:
        with pytest.raises(nv.Error, match="linearize: the tangent"):
            along(*tangents)
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    assert along(bad).is_failed() and nv.linearize(lambda x: x + bad, nv.ones(2))[1](nv.ones(2)).is_failed()
