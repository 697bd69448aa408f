"""`associative_scan`, against `itertools.accumulate`."""

from itertools import accumulate

import numpy as np
import pytest
from helpers import close
from transform_checks import assert_compiles, assert_maps, wide

import nuvec as nv


def composed(first, second):
    """Of affine maps, which do not commute."""
    return {"shift": second["scale"] * first["shift"] + second["shift"], "scale": second["scale"] * first["scale"]}


def recurrence(scale, shift, **options):
    return nv.associative_scan(composed, {"scale": scale, "shift": shift}, **options)["shift"]


@pytest.mark.parametrize("order", [1, -1])
def test_every_length_gives_the_running_results(order):
    for length in range(12):
        scale, shift = np.random.default_rng(length).normal(size=(2, length, 2))
        maps = [{"scale": a, "shift": b} for a, b in zip(scale, shift, strict=True)]
        want = np.reshape([each["shift"] for each in accumulate(maps[::order], composed)][::order], (length, 2))
        close(recurrence(scale, shift, reverse=order < 0), want)
        close(recurrence(scale.T, shift.T, reverse=order < 0, axis=-1), want.T)


def test_it_is_compiled_mapped_and_differentiated():
    args = wide(5), wide(5, seed=1)
    assert_compiles(recurrence, *args)
    assert_maps(recurrence, *args)
    nv.testing.check_gradients(recurrence, *args, order=2)


def test_misuse_is_explained():
    for f, elems, message in [
        (nv.add, nv.ones(()), "out of range"),
        (nv.add, [1, 2, 3], "arrays of one length"),
        (nv.add, (nv.ones(2), nv.ones(3)), r"one length along axis 0, not \[2, 3\]"),
        (nv.dot, nv.ones(4), r"takes float32 \(2,\) and gives float32 \(\)"),
        (lambda a, b: (a, b), nv.ones(4), "takes an array and gives a tuple"),
    ]:
        with pytest.raises(nv.Error, match=f"associative_scan: .*{message}"):
            nv.associative_scan(f, elems)
