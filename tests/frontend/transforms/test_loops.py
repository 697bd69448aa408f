"""`scan`, `while_loop` and `fori_loop`, against Python loops and finite differences.

Bodies on tiny arrays become one scalar kernel and others a loop over vector kernels, so most tests take both sizes.
"""

import functools

import numpy as np
import pytest
from helpers import Counted, assert_same, noise, temporary_bytes
from transform_checks import Python, assert_compiles, assert_maps, assert_trees_close, summed, wide, with_key
from ways import both_ways

import nuvec as nv
from nuvec import nn

SIZES = pytest.mark.parametrize("size", [2, 70], ids=["tiny", "vector"])


def squash(x):
    return x / (1 + x * x)


def recurrence(loops, w, h, xs):
    def step(carry, x):
        h, count = carry
        return (nv.tanh(h * w + x), count + 1), {"before": h, "total": (h * x).sum()}

    return loops.scan(step, (h, nv.array(0)), xs)


def backwards(loops, w, h, xs):
    return loops.scan(lambda h, x: (h * w + x, h * x), h, xs, reverse=True)


def swapping(loops, w, h, xs):
    return loops.scan(lambda c, x: ((c[1], c[2], c[0] * x, c[3]), c[1]), (h, w, nv.ones_like(h), w), xs)


def filling(loops, w, h, xs):
    def step(i, state):
        return state.at[i % 2].set(state[1 - i % 2] * w[0] + xs[i, 0])

    return loops.fori_loop(1, 3, step, h)


def converging(loops, w, h, xs):
    def step(carry):
        return squash(carry[0] * w + xs[0]), carry[1] + 1

    return loops.while_loop(lambda carry: carry[1] < 1.2 + 2 * abs(h[0]) + h[0], step, (h, nv.array(0)), max_steps=12)


def nested(loops, w, h, xs):
    def step(h, x):
        h = loops.fori_loop(0, 2, lambda i, h: h * w + x, h)
        h = loops.cond(x[0] > 0, squash, lambda h: h * w, h)
        return loops.while_loop(lambda h: abs(h[0]) > 0.3, lambda h: h * 0.5, h, max_steps=20), h

    return loops.scan(step, h, xs)


PROGRAMS = pytest.mark.parametrize("program", [recurrence, backwards, swapping, filling, converging, nested])


def arguments(size):
    return wide(size, seed=1), wide(size, seed=2), wide(3, size, seed=3)


@SIZES
@PROGRAMS
def test_a_loop_has_the_bits_of_a_python_loop(program, size):
    assert_same(assert_compiles(functools.partial(program, nv), *arguments(size)), program(Python, *arguments(size)))


@SIZES
@PROGRAMS
def test_gradients_are_those_of_a_python_loop_and_compile(program, size):
    native, plain = (nv.value_and_grad(summed(functools.partial(program, loops)), (0, 1, 2)) for loops in (nv, Python))
    assert_trees_close(assert_compiles(native, *arguments(size)), plain(*arguments(size)))


@SIZES
@PROGRAMS
def test_derivatives_match_finite_differences_to_second_order(program, size):
    nv.testing.check_gradients(functools.partial(program, nv), *arguments(size), order=2)


@SIZES
@PROGRAMS
def test_vmap_over_each_axis_equals_a_python_loop(program, size):
    assert_maps(functools.partial(program, nv), *arguments(size))


@pytest.mark.parametrize(("program", "size"), [(recurrence, 70), (converging, 2), (nested, 2)])
def test_vmap_and_derivatives_nest_either_way(program, size):
    w, h, xs = arguments(size)
    batch = nv.stack([h, h * 0.1, -h])
    native, plain = (summed(functools.partial(program, loops)) for loops in (nv, Python))
    want = nv.stack([nv.grad(plain)(w, row, xs) for row in batch])
    assert_trees_close(assert_compiles(nv.vmap(nv.grad(native), (None, 0, None)), w, batch, xs), want)
    mapped = nv.vmap(native, (None, 0, None))
    assert_trees_close(nv.grad(lambda w: mapped(w, batch, xs).sum())(w), want.sum(0))
    assert_trees_close(nv.jvp(lambda w: mapped(w, batch, xs), [w], [h])[1], want @ h)


def test_a_compiled_hessian_of_a_loop_is_that_of_a_python_loop():
    native, plain = (nv.hessian(summed(functools.partial(backwards, loops))) for loops in (nv, Python))
    assert_trees_close(assert_compiles(native, *arguments(2)), plain(*arguments(2)))


def test_a_recurrent_net_trains_as_with_a_python_loop():
    def loss(loops, cell, xs):
        return loops.scan(lambda h, x: (nv.tanh(cell(h) + x), h.sum()), xs[0].zeros_like(), xs)[1].sum()

    cell, xs = nn.Linear(20, 20, dtype=nv.float64), wide(4, 6, 20)
    native, plain = (nv.value_and_grad(functools.partial(loss, loops)) for loops in (nv, Python))
    assert_trees_close(assert_compiles(native, cell, xs), plain(cell, xs))


def test_a_gradient_may_be_taken_inside_a_loop_and_differentiated_again():
    def descend(loops, rate, x):
        return loops.fori_loop(0, 3, lambda i, x: x - rate * nv.grad(lambda x: (x**4).sum())(x), x).sum()

    native, plain = (nv.value_and_grad(functools.partial(descend, loops)) for loops in (nv, Python))
    assert_trees_close(native(np.float64(0.01), wide(2)), plain(np.float64(0.01), wide(2)))


def noisy(x):
    return x * nv.random.uniform(shape=x.shape) + 0.25


def drawing_scan(loops, x):
    return loops.scan(lambda x, row: (noisy(x), noisy(row)), x, nv.stack([x, x, x]), reverse=True)


def drawing_while(loops, x):
    return loops.while_loop(lambda x: nv.random.uniform() < 0.8, noisy, x, max_steps=50)


def drawing_nested(loops, x):
    def step(i, x):
        x = loops.cond(i % 2 == 0, lambda x: loops.fori_loop(0, i, lambda j, x: noisy(x), x, max_steps=4), abs, x)
        return noisy(x)

    return noisy(loops.fori_loop(0, 4, step, x))


@SIZES
@pytest.mark.parametrize("program", [drawing_scan, drawing_while, drawing_nested])
def test_a_loop_draws_what_a_python_loop_draws(program, size):
    native, plain, x = functools.partial(program, nv), functools.partial(program, Python), wide(size)
    for f in (native, *[nv.compile(native)] * 4):
        assert_same(with_key(f, x), with_key(plain, x))
    assert_trees_close(with_key(nv.grad(summed(native)), x), with_key(nv.grad(summed(plain)), x))


def test_each_mapped_key_gives_its_own_number_of_steps():
    def run(loops, key):
        with nv.random.using(key):
            return noisy(drawing_while(loops, wide(2)))

    keys = nv.random.split(nv.random.key(0), 4)
    assert_same(nv.vmap(functools.partial(run, nv))(keys), nv.stack([run(Python, key) for key in keys]))


@SIZES
@pytest.mark.parametrize(
    "run",
    [
        lambda body, x: nv.scan(lambda x, _: (body(x), None), x, length=0)[0],
        lambda body, x: nv.fori_loop(5, 2, lambda i, x: body(x), x),
        lambda body, x: nv.fori_loop(5, nv.array(2), lambda i, x: body(x), x, max_steps=3),
        lambda body, x: nv.while_loop(lambda x: x[0] > 100, body, x, max_steps=0),
    ],
    ids=["scan", "fori", "traced-fori", "while"],
)
def test_a_loop_of_no_steps_runs_nothing(run, size):
    def f(x):
        return run(lambda x: noisy(x) * nv.arange(3)[nv.array(3)], x)

    x = wide(size)
    for g in (f, nv.compile(f)):
        assert_same(with_key(g, x), with_key(nv.array, x))
    assert_same(nv.grad(lambda x: f(x).sum())(x), x.ones_like())


def test_a_scan_of_no_rows_gives_empty_ys():
    (h, _), ys = assert_compiles(functools.partial(recurrence, nv), wide(2), wide(2), wide(0, 2))
    assert_same((h, ys), (wide(2), {"before": wide(0, 2), "total": wide(0)}))
    assert nv.grad(summed(functools.partial(recurrence, nv)), 2)(wide(2), wide(2), wide(0, 2)).eval().shape == (0, 2)


def test_a_scan_needs_no_carry_and_takes_numpy_rows():
    carry, ys = nv.scan(lambda _, row: (None, (row["a"] * row["b"], 7)), None, {"a": np.arange(3), "b": np.arange(3)})
    assert (carry, ys[0].tolist(), ys[1].tolist()) == (None, [0, 1, 4], [7, 7, 7])


def test_numbers_in_a_carry_take_the_dtype_that_the_body_gives_them():
    def step(carry, x):
        total, count, seen, _ = carry
        return (total + x, count + 1, seen | (x > 0), 0), None

    final, _ = nv.scan(step, (0.1, 0, False, nv.ones(())), np.array([1.0, 2.0]))
    assert_same(final, (nv.array(0.1 + 1 + 2, nv.float64), nv.array(2), nv.array(True), nv.zeros(())))
    assert_same(nv.while_loop(lambda x: x < 2, lambda x: x + 0.75, 0), nv.array(2.25))


def test_a_dict_may_come_back_in_another_order():
    (final,) = nv.fori_loop(0, 3, lambda i, c: [{"b": c[0]["a"], "a": c[0]["b"] + 10}], [{"a": 1, "b": 2}])
    assert_same(final, {"a": nv.array(22), "b": nv.array(11)})


def test_a_body_may_change_its_carry_in_place_but_nothing_from_outside():
    def step(i, state):
        state["squares"][i] = i * i
        return state

    start = {"squares": nv.zeros(40, nv.int64)}
    assert nv.fori_loop(0, 40, step, start)["squares"].tolist() == [i * i for i in range(40)]
    with pytest.raises(nv.Error, match=r"from outside.*test_loops\.py"):
        nv.fori_loop(0, 40, lambda i, _: step(i, start), start)
    assert start["squares"].tolist() == [0] * 40


def test_a_change_to_a_scanned_module_must_be_returned():
    layers, x = nv.tree.stack([nn.BatchNorm(5), nn.BatchNorm(5)]), noise(24, 5)
    with pytest.raises(nv.Error, match=r"running_mean.*would be lost"):
        nv.scan(lambda x, layer: (layer(x), None), x, layers)
    first = nn.BatchNorm(5)
    first(x)
    assert_same(nv.tree.unstack(nv.scan(lambda x, layer: (layer(x), layer), x, layers)[1])[0], first)


def test_array_bounds_are_traced_and_mapped():
    triangle = nv.compile(lambda low, high: nv.fori_loop(low, high, lambda i, total: total + i, 0))
    bounds = [(0, 5), (-3, 2), (4, 4), (9, 1), (0, 100_000)]
    want = [sum(range(*pair)) for pair in bounds]
    assert [triangle(*nv.array(pair)).item() for pair in bounds] == want
    assert triangle.cache_info().misses == 1
    assert nv.vmap(triangle)(*nv.array(bounds).T).tolist() == want


def halve(x, max_steps=None):
    return nv.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps)


def test_only_reverse_mode_needs_max_steps():
    assert nv.jvp(halve, [6.0], [1.0])[1].item() == nv.grad(halve)(6.0, max_steps=3).item() == 1 / 8
    assert nv.grad(lambda x: x * nv.stop_gradient(halve(x)))(6.0).item() == 0.75
    for f in (halve, lambda x: nv.fori_loop(0, nv.array(2), lambda i, x: x * x, x)):
        with pytest.raises(nv.Error, match="max_steps=n"):
            nv.grad(f)(6.0)


@pytest.mark.parametrize("transform", [lambda f: f, nv.compile, nv.grad])
def test_a_loop_that_needs_more_than_max_steps_raises(transform):
    with pytest.raises(ValueError, match=r"while_loop.*max_steps=2.*test_loops\.py"):
        transform(halve)(nv.array(6.0), 2).eval()


@SIZES
def test_an_index_out_of_range_in_a_body_raises(size):
    def f(x):
        return nv.fori_loop(0, size + 1, lambda i, x: x.at[i].add(1), x)

    for g in (f, nv.compile(f)):
        with pytest.raises(IndexError, match=str(size)):
            g(wide(size)).eval()


@SIZES
def test_the_tape_and_the_kernels_do_not_grow_with_the_trip_count(size):
    counted = Counted(lambda w, h, x: (nv.tanh(h * w + x), h))
    gradient = nv.compile(nv.grad(summed(lambda w, xs: nv.scan(functools.partial(counted, w), w, xs))))
    short, long = (gradient.explain(wide(size), nv.zeros((steps, size), nv.float64)) for steps in (100, 100_000))
    assert len(short.splitlines()) == len(long.splitlines())
    assert ("repeat" in long) == (size > 16)
    assert counted.runs == 2


def repeat(kind, body, init):
    if kind == "scan":
        return nv.scan(lambda carry, _: (body(carry), None), init, length=2)[0]
    if kind == "while_loop":
        return nv.while_loop(lambda carry: carry["state"][0].sum() < 0, body, init)
    return nv.fori_loop(0, 2 if kind == "fori_loop" else nv.array(2), lambda i, carry: body(carry), init)


KINDS = pytest.mark.parametrize("kind", ["scan", "while_loop", "fori_loop", "fori_loop with an array"])


@KINDS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: [nv.concat([x, x])], r"'state\.0' it goes in as float32 \(3,\) and comes out as float32 \(6,\)"),
        (lambda x: [x.astype(nv.float64)], r"'state\.0' it goes in as float32 \(3,\) and comes out as float64 \(3,\)"),
        (lambda x: [x, x], r"'state\.1' it goes in as absent and comes out as an array"),
        (lambda x: (x,), "'state' it goes in as a list .* and comes out as a tuple"),
    ],
)
def test_a_carry_that_changes_is_named(kind, change, message):
    with pytest.raises(nv.Error, match=f"{kind.split()[0]}: .*{message}"):
        repeat(kind, lambda carry: {"state": change(carry["state"][0])}, {"state": [nv.ones(3)]})


@KINDS
def test_a_failed_array_fails_the_result(kind):
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    from_carry = repeat(kind, lambda carry: carry, {"state": [bad]})
    from_capture = repeat(kind, lambda carry: {"state": [carry["state"][0] + bad]}, {"state": [nv.ones(3)]})
    for result in (from_carry, from_capture):
        with pytest.raises(ValueError, match="reshape"):
            result["state"][0].check()


def test_failed_rows_fail_the_carry_and_the_ys():
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    carry, ys = nv.scan(lambda total, x: (total + x, {"y": x}), 0.0, bad)
    assert carry.is_failed() and ys["y"].is_failed()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv.scan(lambda c, x: (c, x), 0, (nv.ones(2), nv.ones(3))), "'0' is 2.*'1' is 3"),
        (lambda: nv.scan(lambda c, x: (c, x), 0, nv.ones(2), length=3), "length is 3"),
        (lambda: nv.scan(lambda c, x: (c, x), 0), "give xs or length"),
        (lambda: nv.scan(lambda c, x: (c, x), 0, length=-1), "scan.*negative"),
        (lambda: nv.scan(lambda c, x: (c, x), 0, nv.ones(())), "no axis"),
        (lambda: nv.scan(lambda c, x: c, 0, nv.ones(2)), r"\(carry, y\)"),
        (lambda: nv.scan(lambda c, x: (c if x else c + 1, x), 0, nv.ones(2)), r"cannot be read.*test_loops\.py"),
        (lambda: nv.while_loop(lambda x: x < 1, nv.exp, nv.ones(2)), r"shape \(\), not \(2,\)"),
        (lambda: nv.while_loop(lambda x: x < 1, nv.exp, 0.0, max_steps=-1), "max_steps"),
        (lambda: nv.while_loop(True, nv.exp, 0.0), "needs a function"),
        (lambda: nv.fori_loop(0, 2.5, nv.add, 0), "must be integers"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


BODIES = {
    "fori_loop": lambda f, x: nv.fori_loop(0, 3, lambda _, x: f(x), x),
    "scan": lambda f, x: nv.scan(lambda x, _: (f(x), None), x, length=3)[0],
    "cond": lambda f, x: nv.cond(False, f, lambda x: x, x),
}


@both_ways
@pytest.mark.parametrize("run", BODIES.values(), ids=BODIES)
def test_updating_an_outer_name_is_refused_but_replacing_a_cache_is_not(run, way):
    def program(update):
        def outer(x):
            kept = {"total": x * 2}

            def body(x):
                kept["total"] = update(kept["total"])
                return x

            return run(body, x)

        return way(outer)(nv.ones(2))

    with pytest.raises(nv.Error, match=r"updates .*total.* from outside; pass the array in"):
        program(lambda total: total + 1)
    assert program(lambda total: nv.zeros(2) + 1).tolist() == [1, 1]


@pytest.mark.parametrize("run", BODIES.values(), ids=BODIES)
def test_a_change_of_mode_or_of_a_frozen_flag_is_not_lost(run):
    def frozen(p):
        p.frozen = True
        return p

    with pytest.raises(nv.Error, match=r"'training'.*(True.*False|False.*True)"):
        run(lambda layer: layer.eval(), nn.Dropout(0.5))
    with pytest.raises(nv.Error, match="a frozen Param"):
        run(frozen, nv.Param(nv.ones(2)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_weights_gradient_is_one_product_after_the_loop(reverse):
    def loss(loops, w, shared, xs):
        def step(h, x):
            gate, new = nv.split(h @ w.T, 2, -1)
            h = squash(new + x @ shared[:40]) * squash(gate + h @ shared[40:])
            return h, h

        return loops.scan(step, xs[0], xs, reverse=reverse)[1].sum()

    args = [noise(*shape, dtype=np.float64) / 4 for shape in ((80, 40), (80, 40), (5, 3, 40))]
    gradient = nv.grad(functools.partial(loss, nv), (0, 1, 2))
    assert_trees_close(gradient(*args), nv.grad(functools.partial(loss, Python), (0, 1, 2))(*args))
    assert_same(nv.compile(gradient)(*args), gradient(*args))
    assert nv.compile(gradient).explain(*args).count(", 15) and (15, 40)") == 3


@pytest.mark.parametrize("product", [lambda c, x: c @ x, lambda c, x: (x.T @ c.T).T], ids=["left", "right"])
def test_a_fixed_rows_gradient_has_the_same_bits_in_any_batch(product):
    def loss(rows):
        return nv.scan(lambda _, x: (None, squash(product(rows, x))), None, noise(6, 40, 4))[1].sum()

    batch = noise(48, 40) / 8
    alone = nv.grad(loss)(batch[:1])
    assert_same(nv.grad(loss)(batch)[:1], alone)
    assert_same(nv.grad(lambda batch: nv.vmap(loss)(batch[:, None]).sum())(batch)[:1], alone)


def test_a_wide_factor_that_is_cheap_to_make_is_not_stored_for_every_step():
    def loss(w, rates):
        return nv.fori_loop(0, 500, lambda _, t: t + squash((t * rates) @ w).sum(), nv.ones(()))

    w = noise(4000, 2)
    assert temporary_bytes(nv.grad(loss), w, noise(4000)) < 10 * w.nbytes


def test_a_deferred_gradient_is_summed_in_float32():
    """Its 300 steps add up to more than float16 holds."""

    def loss(w):
        return nv.scan(lambda _, x: (None, x @ w.astype(nv.float16)), None, nv.full((300, 32), 256, nv.float16))[
            1
        ].sum()

    assert_same(nv.grad(loss)(nv.zeros((32, 32))), nv.full((32, 32), 76800.0))


@SIZES
def test_rows_that_are_emitted_twice_or_unchanged(size):
    xs = noise(4, size)
    same, twice, again = nv.compile(lambda xs: nv.scan(lambda _, x: (None, (x, 2 * x, 2 * x)), None, xs)[1])(xs)
    assert_same([same, twice, again, nv.scan(lambda _, x: (None, x), None, xs)[1]], [xs, 2 * xs, 2 * xs, xs])


def test_a_fixed_weight_is_stored_in_panels_once():
    def project(loops, w, xs):
        return loops.scan(lambda _, x: (None, x @ w.T), None, xs)[1]

    w, xs, compiled = noise(520, 260), noise(8, 3, 260), nv.compile(functools.partial(project, nv))
    assert "matmul of (9, 3, 260) and (9, 260, 64)" in compiled.explain(w, xs)
    assert_same(compiled(w, xs), project(Python, w, xs))
