"""A few random programs and histories. `python -m fuzz` runs more."""

from collections import Counter
from unittest import mock

import hypothesis
import pytest
from hypothesis.stateful import run_state_machine_as_test

import nuvec as nv
from fuzz.checks import check, shrunk
from fuzz.histories import Histories
from fuzz.recipes import SETTINGS, Recipe, Step, drawn_recipes, without_source_constants
from fuzz.writer import NAMES


def test_programs_have_one_answer():
    for recipe in drawn_recipes(12, seed=0):
        try:
            check(recipe)
        except Exception as error:
            raise shrunk(recipe, error) from None


def test_programs_have_one_answer_at_other_sizes():
    counts = sum((check(recipe._replace(shapeless=True)).counts for recipe in drawn_recipes(5, 0, "short")), Counter())
    assert counts["of them without a new trace"] > 10


def test_programs_keep_their_answer_in_onnx_runtime():
    counts = sum((check(recipe._replace(exported=True)).counts for recipe in drawn_recipes(5, 0, "short")), Counter())
    assert counts["runs compared in ONNX Runtime"] > 10


def test_a_compiled_step_does_what_the_plain_one_does():
    settings = hypothesis.settings(SETTINGS, max_examples=6, stateful_step_count=15)
    with without_source_constants():
        run_state_machine_as_test(hypothesis.seed(0)(Histories), settings=settings)
    assert Histories.counts["arrays written in place"] and Histories.counts["changes of captured state"]


def is_traced(x):
    return any(scope.abstract for scope in x._node.scopes)


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        (lambda x: x + 1, "but NumPy"),
        (lambda x: nv.nextafter(x, 9) if is_traced(x) else x, "Arrays are not equal"),
        (lambda x: nv.stop_gradient(x), "finite differences"),
    ],
    ids=["value", "last bit", "derivative"],
)
def test_a_planted_fault_is_found(spoilt, message):
    def changed(x, index, how, values, right=NAMES["changed"]):
        result = right(x, index, how, values)
        return spoilt(result) if isinstance(x, nv.Array) else result

    recipe = Recipe(1, "float64", "tiny", "ordinary", (Step("update", 0),))
    check(recipe)
    with mock.patch.dict(NAMES, changed=changed), pytest.raises(AssertionError, match=message):
        check(recipe)
