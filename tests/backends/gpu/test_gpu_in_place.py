"""A compiled step overwrites a state array on the GPU too, where nobody could tell."""

import gc

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from gpu.targets import GPU, on_gpu, runs_on
from nuvec import nn


def address(x):
    return x._node.value.address


@on_gpu
@pytest.mark.parametrize("per_row", [False, True])
def test_a_cache_is_written_in_place(per_row):
    cache = nn.KVCache(2, 2, 128, 16, offset_per_row=per_row, device=GPU)
    starts, expected = [3, 126] if per_row else [126, 126], np.zeros((2, 2, 128, 16), np.float32)
    cache.offset.assign(starts if per_row else 126)
    nv.eval(cache)
    step, addresses, tokens = nv.compile_mut(nn.KVCache.append), set(), np.array(noise(2, 2, 2, 16))
    for number, append in enumerate([step, nn.KVCache.append]):
        new = nv.array(tokens[:, :, number : number + 1], device=GPU)
        append(cache, new, -new)
        addresses.add((address(cache.keys), address(cache.values)))
    with pytest.raises(IndexError, match="holds 128 of 128"):
        step(cache, new, new)
    for row, start in enumerate(starts):
        expected[row, :, start : start + 2] = tokens[row]
    assert addresses == {(address(cache.keys), address(cache.values))}
    np.testing.assert_array_equal(cache.keys.tolist(), expected)
    np.testing.assert_array_equal(cache.values.tolist(), -expected)


def _step(state, i, j, k):
    """Each index is checked at another stage: before, between and after the writes."""
    x = state["x"]
    x[1, :4] = x[i, :4].min()
    x[j, :4] = x[1, :4].max() + 1
    return x[k, :4] * 2


@on_gpu
def test_a_step_that_fails_is_undone():
    start = np.array(noise(64, 128))
    state, expected, step = {"x": nv.array(start, device=GPU)}, {"x": start.copy()}, nv.compile_mut(_step)
    for indices in [(0, 2, 2), (99, 2, 2), (1, 99, 2), (1, 3, 99), (2, 5, 1)]:
        place, given = address(state["x"].eval()), [nv.array(index, device=GPU) for index in indices]
        if 99 in indices:
            with pytest.raises(IndexError):
                step(state, *given)
            gc.collect()  # the traceback holds the array
        else:
            assert step(state, *given).tolist() == _step(expected, *indices).tolist()
        assert address(state["x"]) == place
        assert_same(state["x"].to_device(nv.cpu()), expected["x"])


@runs_on("simulator", "hardware")
def test_what_can_see_the_old_value_keeps_it():
    start, step = np.array(noise(64, 128)), nv.compile_mut(_step)
    for look in (nv.array, lambda x: x.reshape(128, 64).eval(), lambda x: x * 1):
        state = {"x": nv.array(start, device=GPU).eval()}
        old = look(state["x"])
        step(state, *(nv.array(index, device=GPU) for index in (0, 2, 2)))
        assert old.ravel().tolist() == start.ravel().tolist() != state["x"].ravel().tolist()
