"""`cond`, against Python's `if` and finite differences."""

import functools

import pytest
from helpers import assert_same, noise
from transform_checks import Python, assert_compiles, assert_maps, assert_trees_close, summed, wide, with_key

import nuvec as nv
from nuvec import nn

SIZES = pytest.mark.parametrize("size", [2, 70], ids=["tiny", "vector"])
SIDES = pytest.mark.parametrize("sign", [1.0, -1.0], ids=["true", "false"])


def choice(branches, switch, w, x):
    def if_true(tree):
        return {"y": tree["x"] * tree["x"] * w, "same": tree["x"], "n": nv.array(1)}

    def if_false(tree):
        y = branches.cond(w[0] > 0, lambda: tree["x"] * switch, lambda: w * w)
        return {"y": y, "same": y.ones_like(), "n": nv.array(2)}

    return branches.cond(switch > 0, if_true, if_false, {"x": x})


NATIVE, PLAIN = functools.partial(choice, nv), functools.partial(choice, Python)


def arguments(sign, size):
    return nv.array(sign, nv.float64), wide(size, seed=1), wide(size, seed=2)


@SIZES
@SIDES
def test_values_and_gradients_are_those_of_the_branch_taken(sign, size):
    args = arguments(sign, size)
    assert_same(assert_compiles(NATIVE, *args), PLAIN(*args))
    assert_trees_close(
        assert_compiles(nv.grad(summed(NATIVE), (0, 1, 2)), *args), nv.grad(summed(PLAIN), (0, 1, 2))(*args)
    )


@SIZES
@SIDES
def test_derivatives_match_finite_differences_to_second_order(sign, size):
    nv.testing.check_gradients(NATIVE, *arguments(sign, size), order=2)


@SIZES
def test_vmap_over_each_axis_equals_a_python_loop(size):
    assert_maps(NATIVE, *arguments(-1.0, size))


def test_mapped_predicates_differentiate_and_nest():
    switches, (_, w, x) = wide(2, 3), arguments(1.0, 2)
    mapped = nv.vmap(nv.vmap(summed(NATIVE), (0, None, None)), (0, None, None))
    got = assert_compiles(nv.grad(lambda w: mapped(switches, w, x).sum()), w)
    assert_trees_close(got, sum(nv.grad(summed(PLAIN), 1)(switch, w, x) for switch in switches.flatten()))


def test_one_trace_serves_both_branches():
    compiled = nv.compile(NATIVE)
    for sign in (1.0, -1.0) * 3:
        assert_same(compiled(*arguments(sign, 2)), PLAIN(*arguments(sign, 2)))
    assert compiled.cache_info().misses == 1


@SIZES
def test_an_index_out_of_range_is_harmless_in_the_branch_not_taken(size):
    def lookup(table, i):
        return nv.cond(i < size, lambda: table * table[i], lambda: -table)

    def in_a_loop(table, i):
        return nv.fori_loop(0, 2, lambda _, total: total + lookup(table, i), table.zeros_like())

    table, far = wide(size), nv.array(10**9)
    assert_same(assert_compiles(lookup, table, far), -table)
    assert_same(assert_compiles(in_a_loop, table, far), -table - table)
    assert_same(assert_compiles(nv.grad(lambda t, i: lookup(t, i).sum()), table, far), -table.ones_like())
    assert_same(nv.vmap(lookup, (None, 0))(table, nv.array([1, 10**9])), nv.stack([table * table[1], -table]))
    for f in (lookup, nv.compile(lookup)):
        with pytest.raises(IndexError, match="-1000000000"):
            f(table, -far).eval()


def test_the_branch_not_taken_adds_no_nan_and_no_endless_loop():
    def f(x):
        return nv.cond(x > 0, lambda: nv.sqrt(x), lambda: x * 3)

    assert nv.vmap(nv.grad(f))(nv.array([-1.0, 0.0, 4.0])).tolist() == [3, 3, 0.25]

    def grow(x):
        return nv.cond(x > 0, lambda: nv.while_loop(lambda y: y < 8, lambda y: y * 2, x), lambda: x)

    assert assert_compiles(nv.vmap(grow), nv.array([0.0, 3.0])).tolist() == [0, 12]


@pytest.mark.parametrize("draws", [(2, 0), (1, 1)])
@pytest.mark.parametrize("predicate", [True, False])
def test_only_the_branch_taken_moves_the_key(predicate, draws):
    def f(branches, predicate):
        sides = (lambda n=n: sum(nv.random.uniform() for _ in range(n)) + nv.zeros(()) for n in draws)
        return branches.cond(predicate, *sides), nv.random.uniform()

    native = functools.partial(f, nv)
    for g in (native, *[nv.compile(native)] * 4):
        assert_same(with_key(g, nv.array(predicate)), with_key(f, Python, predicate))


def test_predicates_may_be_numbers_and_results_take_the_other_branchs_dtype():
    assert [nv.cond(p, lambda: 1, lambda: 2).item() for p in (True, 0, nv.array(0.5), nv.array(0))] == [1, 2, 1, 2]
    assert_same(nv.cond(True, lambda: 0.1, lambda: wide()), nv.array(0.1, nv.float64))
    assert_same(nv.cond(False, lambda: 0.5, lambda: 1), nv.array(1.0))
    assert nv.cond(True, lambda: None, lambda: None) is None


def test_dicts_may_be_in_different_orders():
    assert_same(
        nv.cond(False, lambda: {"a": 1, "b": 2}, lambda: {"b": 3, "a": 4}), {"a": nv.array(4), "b": nv.array(3)}
    )


def test_each_branch_works_on_its_own_copy_of_the_operands():
    def bump(state):
        state["a"] += 1
        state["b"] = state["b"] * 10
        return state

    state = {"a": nv.array(1), "b": nv.array(2)}
    assert_same(nv.cond(True, bump, lambda state: state, state), {"a": nv.array(2), "b": nv.array(20)})
    assert_same(nv.cond(False, bump, lambda state: state, state), state)
    assert_same(state, {"a": nv.array(1), "b": nv.array(2)})


def test_a_change_to_a_module_is_never_lost_silently():
    layer, x = nn.BatchNorm(5), noise(24, 5)
    with pytest.raises(nv.Error, match=r"running_mean.*would be lost"):
        nv.cond(True, lambda layer: layer(x), lambda layer: x, layer)
    with pytest.raises(nv.Error, match="from outside"):
        nv.cond(True, layer, nv.negative, x)
    assert_same(layer, nn.BatchNorm(5))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"y": [nv.ones(4)]}, r"'y\.0' the true one gives float32 \(3,\) and the false one float32 \(4,\)"),
        ({"y": [nv.ones(3, nv.int8)]}, r"'y\.0' the true one gives float32 \(3,\) and the false one int8 \(3,\)"),
        ({"y": [None]}, r"'y\.0' the true one gives an array and the false one None"),
        ({"z": [nv.ones(3)]}, "'y' the true one gives a list .* and the false one absent"),
    ],
)
def test_branches_that_disagree_are_named(other, message):
    with pytest.raises(nv.Error, match=f"cond: .*{message}"):
        nv.cond(True, lambda: {"y": [nv.ones(3)]}, lambda: other)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match=r"shape \(\), not \(2,\).*nv\.where"):
        nv.cond(nv.ones(2) > 0, nv.sin, nv.cos, 1.0)
    with pytest.raises(TypeError, match="cond: needs a function"):
        nv.cond(True, nv.ones(2), nv.zeros(2))


def test_a_failed_array_fails_the_result():
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    results = [
        nv.cond(bad, lambda: [1, 2], lambda: [3, 4]),
        nv.cond(True, nv.sin, nv.cos, bad),
        nv.cond(True, lambda: 1.0, lambda: bad + 1),
    ]
    assert [leaf.is_failed() for leaf in nv.tree.leaves(results)] == [True] * 4


def test_a_branch_that_raises_after_a_write_leaves_its_operand_usable():
    def branch(x):
        x += 1
        raise ValueError("stop")

    x = nv.ones(2)
    with pytest.raises(ValueError, match="stop") as caught:
        nv.cond(True, branch, lambda x: x, x)
    assert x.tolist() == [1, 1] and caught.tb  # the traceback still holds the copy


def five_ways(w):
    return [nv.sin, lambda x: x * w, lambda x: nv.sqrt(x * x), lambda x: w * w, lambda x: x * x * w]


def switched(index, w, x):
    return nv.switch(index, five_ways(w), x)


def test_switch_runs_the_nearest_branch_under_every_transform():
    indices, (_, w, x) = nv.arange(-1, 7), arguments(1.0, 2)
    plain = [lambda w, x, i=i: five_ways(w)[min(max(i, 0), 4)](x) for i in indices.tolist()]
    assert_same(assert_compiles(nv.vmap(switched, (0, None, None)), indices, w, x), nv.stack([f(w, x) for f in plain]))
    got = nv.vmap(nv.grad(summed(switched), (1, 2)), (0, None, None))(indices, w, x)
    assert_trees_close(got, nv.tree.stack([nv.grad(summed(f), (0, 1))(w, x) for f in plain]))
    nv.testing.check_gradients(functools.partial(switched, nv.array(4)), w, x, order=2)


def test_switch_has_only_the_effects_and_draws_of_its_branch():
    seen = []

    def branch(count):
        nv.debug.callback(seen.append, count)
        return sum(nv.random.uniform() for _ in range(count))

    compiled = nv.compile(lambda i: nv.switch(i, [functools.partial(branch, n) for n in range(3)]))
    for count in (1, 2):
        assert_same(with_key(compiled, nv.array(count)), with_key(branch, count))
    assert seen == [1, 1, 2, 2]


def test_numbers_in_a_switch_take_the_dtype_of_any_branchs_array():
    assert_same(nv.switch(2, [lambda: 1, wide, lambda: 0.1]), nv.array(0.1, nv.float64))
    assert nv.switch(nv.array(2**63, nv.uint64), [lambda: 1, lambda: 2]).item() == nv.switch(5, [lambda: 2]).item() == 2


def test_misuse_of_switch_is_explained():
    for index, branches, message in [
        (0, [], "at least one"),
        (0, nv.sin, "must be a sequence"),
        (0.5, [nv.sin], "must be an integer"),
        ([0, 1], [nv.sin], r"of shape \(\)"),
        (0, [nv.sin, nv.cos, nv.sum], r"branch 0 gives float32 \(2,\) and branch 2 float32 \(\)"),
    ]:
        with pytest.raises(nv.Error, match=f"switch: .*{message}"):
            nv.switch(index, branches, nv.ones(2))
