"""Faults that array frameworks are known for. Each runs uncompiled and compiled, three times.

Those of memory and of the kernel cache are with the tests of those, and those that can crash or hang in the next file.
"""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Counted, assert_same, bits, noise
from ways import plain, plain_and_compiled

import nuvec as nv
from nuvec import nn, optim

THRICE = range(3)  # a compiled function's first call traces, and its third runs generated code


plain_and_compiled_step = pytest.mark.parametrize("way", [plain, nv.compile_mut])


@nv.define
class Holder:
    value: object = nv.field(skip=True)


def gives(want, f, *args):
    for _ in THRICE:
        assert_same(f(*args), want)


@plain_and_compiled
def test_static_values_that_are_equal_or_hash_alike_stay_apart(way):
    bare, nested, x = way(lambda x, n: x * n), way(lambda x, holder: x * holder.value[0]), nv.array([3, 4], nv.int32)
    for value in (1, 1.0, True, -1, -2, 1):
        want = np.array([3 * value, 4 * value], np.float32 if isinstance(value, float) else np.int32)
        gives(want, bare, x, value)
        gives(want, nested, x, Holder((value,)))


@plain_and_compiled
def test_the_sign_of_a_static_zero_counts_and_all_nans_are_one(way):
    counted = Counted(nv.divide)
    divide = way(counted)
    gives(np.float32(np.inf), divide, nv.ones(()), 0.0)
    gives(np.float32(-np.inf), divide, nv.ones(()), -0.0)
    counted.runs = 0
    assert all(np.isnan(divide(nv.ones(()), float("nan")).item()) for _ in range(100))
    assert counted.runs == (100 if way is plain else 1)


@plain_and_compiled
def test_a_static_object_that_changes_gives_the_new_value_or_is_refused(way):
    class Options:
        pass

    scale, holder = way(lambda x, holder: x * holder.value.gain), Holder(Options())
    for holder.value.gain in THRICE:
        if way is plain:
            assert scale(nv.array(1), holder).item() == holder.value.gain
        else:
            with pytest.raises(nv.Error, match=r"'holder\.value' holds a Options.*nv\.define"):
                scale(nv.array(1), holder)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_step_that_raises_while_it_is_traced_leaves_the_state_and_the_key(is_captured):
    """Uncompiled, it is plain Python, and keeps what it did before it raised."""
    model = nn.Linear(2, 2)

    def broken(state):
        state.weight.assign(0)
        state.bias = state.bias + nv.random.uniform()
        state.eval()
        raise LookupError

    step = nv.compile_mut((lambda state: broken(model)) if is_captured else broken)
    before, bias = copy.deepcopy((model, nv.random.get_state())), model.bias
    for _ in THRICE:
        with pytest.raises(LookupError):
            step(model)
        assert_same((model, nv.random.get_state()), before)
        assert model.bias is bias and model.training


@plain_and_compiled
def test_short_lived_closures_keep_their_own_values(way):
    def adder(n):
        return lambda x: x + n

    applied = way(lambda f, x: f(x))
    for n in range(40):
        gives(np.int64(n), way(adder(n)), nv.array(0))
        gives(np.int64(n), applied, adder(n), nv.array(0))


@plain_and_compiled
def test_a_captured_model_follows_new_weights_and_modes(way, tmp_path):
    model, other = (nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.99)) for _ in range(2))
    predict, x = way(lambda x: model(x)), noise(40, 2)
    assert all((predict(x) == 0).mean().item() > 0.8 for _ in THRICE)
    model.eval()
    gives(model.layers[0](x), predict, x)
    other.save_weights(tmp_path / "other.safetensors")
    model.load_weights(tmp_path / "other.safetensors")
    gives(other.layers[0](x), predict, x)


def test_adam_with_lazy_slots_and_a_short_last_batch():
    def train(state, x):
        model, optimizer = state
        optimizer.update(model, nv.grad(lambda m: (m(x) ** 2).mean())(model))

    state, step = (nn.Linear(5, 5), optim.Adam(0.01)), nv.compile_mut(train)
    uncompiled = copy.deepcopy(state)
    for seed, rows in enumerate([24, 24, 24, 7] * 3):
        step(state, noise(rows, 5, seed=seed))
        train(uncompiled, noise(rows, 5, seed=seed))
        assert_same(state, uncompiled)
    assert step.cache_info().misses == 3


@plain_and_compiled_step
def test_draws_repeat_after_reseeding_on_any_thread(way):
    step = way(lambda position: position.assign(position + nv.random.uniform(shape=(5,))))

    def walk(_=None):
        nv.random.seed(8)
        position = nv.zeros(5)
        return [step(position).copy() for _ in THRICE], nv.random.get_state()

    nv.random.seed(8)
    want = list(nv.cumsum(nv.stack([nv.random.uniform(shape=(5,)) for _ in THRICE]), 0)), nv.random.get_state()
    with ThreadPoolExecutor(2) as pool:
        for got in [walk(), *pool.map(walk, range(4)), walk()]:
            assert_same(got, want)


@pytest.mark.parametrize("f", [lambda x: x[...], nv.compile(lambda x: x)], ids=["plain", "compile"])
def test_updating_a_result_that_was_the_input_leaves_the_input(f):
    x = nv.arange(3)
    for _ in THRICE:
        result = f(x)
        result += 1
        result[0] = 7
        assert (result.tolist(), x.tolist()) == ([7, 2, 3], [0, 1, 2])


@plain_and_compiled_step
def test_tied_weights_get_one_update_from_the_summed_gradient(way, tmp_path):
    def descend(state, token):
        model, optimizer = state
        optimizer.update(model, nv.grad(lambda m: m["out"](m["in"](token)).sum())(model))

    model = {"in": nn.Embedding(3, 2), "out": nn.Linear(2, 3, bias=False)}
    model["out"].weight = model["in"].weight
    step, want = way(descend), np.array(model["in"].weight, np.float64)
    for token in THRICE:
        step((model, optim.SGD(0.1)), nv.array(token))
        want = want - 0.1 * (want[token] + np.outer(np.arange(3) == token, want.sum(0)))
        nv.save(tmp_path / "tied.safetensors", model)
        model = nv.load(tmp_path / "tied.safetensors", like=model)
        assert model["in"].weight is model["out"].weight
        np.testing.assert_allclose(model["in"].weight, want, atol=1e-6)


@plain_and_compiled
def test_numpy_sources_are_copied(way):
    absolute = way(nv.abs)
    for _ in THRICE:
        source, places = np.arange(3.0), np.array([2, 0])
        made = [nv.array(source), nv.asarray(source), nv.from_dlpack(source), nv.zeros(3) + source, absolute(source)]
        picked = made[0][places]
        source[:], places[:] = -5, 1
        assert [x.tolist() for x in made] == [[0, 1, 2]] * 5
        assert picked.tolist() == [2, 0]


@plain_and_compiled
def test_constants_keep_their_rounding_and_wrapping_when_fused(way):
    x = np.asarray(noise(37))
    gives(x * np.float32(1 / 7) + x, way(lambda x: x * (1 / 7) + x), nv.array(x))
    gives(np.int8(-28), way(lambda x: (x + 100) // 2), nv.array(100, nv.int8))


@plain_and_compiled
def test_empty_arrays(way):
    largest = way(lambda x: x.max(-1))
    gives(nv.zeros(0), largest, nv.zeros((0, 3)))
    for _ in THRICE:
        with pytest.raises(ValueError, match="no elements"):
            largest(nv.zeros((3, 0)))
    gives(nv.zeros((2, 4)), way(nv.matmul), nv.ones((2, 0)), nv.ones((0, 4)))
    gives(nv.full(2, -np.inf), way(lambda x: nv.logsumexp(x, 1)), nv.zeros((2, 0)))


EDGES = {
    "a dropped NaN": (lambda x: nv.where(x >= 0, x, nv.sqrt(-x)), 4, 1),
    "a polynomial at 0": (lambda x: nv.sum(x ** nv.arange(4)), 0, 1),
    "a power of 0": (lambda b: 0**b, 2, 0),
    "tied maxima": (nv.max, [5, 5, 1], [0.5, 0.5, 0]),
    "a product with a zero": (nv.prod, [4, 0, 5], [0, 20, 0]),
    "logsumexp": (nv.logsumexp, [0, -np.inf, 0], [0.5, 0, 0.5]),
    "the Hessian of a square at its minimum": (nv.grad(lambda w: (w - 3) ** 2), 3, 2),
}


@plain_and_compiled
@pytest.mark.parametrize(("f", "at", "want"), EDGES.values(), ids=EDGES)
def test_derivatives_at_edges(way, f, at, want):
    both_modes = way(lambda x: (nv.grad(f)(x), nv.jacfwd(f)(x)))
    for _ in THRICE:
        np.testing.assert_allclose(both_modes(nv.array(at, nv.float32)), [want, want], rtol=1e-6)


@plain_and_compiled_step
def test_a_handle_that_is_twice_in_the_state_or_also_captured(way):
    def bump(state):
        state[0] += 1
        return state[1] * 10 + shared * 100

    shared, step = nv.array(0), way(bump)
    assert [step([shared, shared]).item() for _ in THRICE] == [110, 220, 330]
    assert shared.item() == 3


@plain_and_compiled
def test_a_row_has_the_same_bits_in_any_batch(way):
    x, hidden, out = noise(500, 20), noise(20, 48, seed=1), noise(48, 10, seed=2)
    network = way(lambda x: nv.log_softmax(nv.tanh(x @ hidden) @ out))
    assert len({bits(network(x[:rows])[0]) for rows in (1, 2, 7, 500) for _ in THRICE}) == 1


@plain_and_compiled
def test_row_i_is_the_draw_from_key_i(way):
    def draw(key):
        with nv.random.using(key):
            return nv.random.uniform(shape=(5,)), nv.random.uniform(shape=(5,), key=key)

    keys = nv.random.split(nv.random.key(1), 4)
    gives(nv.tree.stack([draw(key) for key in keys]), way(nv.vmap(draw)), keys)


@plain_and_compiled
def test_a_long_sum_stays_accurate(way):
    tenths, sums = np.full(1_000_000, 0.1, np.float32), way(lambda x: (x.sum(), x.reshape(-1, 2).sum(0).sum()))
    for _ in THRICE:
        np.testing.assert_allclose(sums(nv.array(tenths)), tenths.sum(dtype=np.float64), rtol=1e-6)


def test_a_safetensors_file_that_is_cut_short_or_disagrees_with_itself(tmp_path):
    path = tmp_path / "bad.safetensors"
    for shape, size in [([2], 7), ([3], 8)]:
        header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 8]}}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
        for _ in THRICE:
            with pytest.raises(nv.Error, match=r"bad\.safetensors: it is cut short, damaged.*(covered|shape)"):
                nv.load(path)


@plain_and_compiled
@pytest.mark.parametrize("name", ["run.safetensors", "run.npz"])
def test_any_layout_comes_back_from_a_file_with_the_same_values(way, name, tmp_path):
    grid, views = np.asarray(noise(2, 3)), way(lambda x: {"turned": x.T, "repeated": nv.broadcast_to(x[0], (4, 3))})
    arrays = {"fortran": np.asfortranarray(grid), "broadcast": np.broadcast_to(grid[0], (4, 3))}
    for _ in THRICE:
        nv.save(tmp_path / name, arrays | views(nv.array(grid)))
        assert_same(nv.load(tmp_path / name), arrays | {"turned": grid.T, "repeated": arrays["broadcast"]})
