"""To `+=`, an element or a computed number is a NumPy scalar, and what was made as an array is a NumPy array."""

import copy
import pickle

import numpy as np
import pytest
from helpers import Counted

import nuvec as nv

SCALARS = {
    "an element": lambda xp, x: x[1],
    "an element of a loop": lambda xp, x: next(iter(x)),
    "a reduction": lambda xp, x: x.sum(),
    "a product": lambda xp, x: x @ x,
    "arithmetic on an array": lambda xp, x: xp.zeros(()) + 2,
    "a Python number plus an element": lambda xp, x: 0 + x[0],
    "a cast element": lambda xp, x: x[0].astype(xp.float32),
    "a copied element": lambda xp, x: copy.copy(x[0].copy()),
    "a real part": lambda xp, x: x[0].real,
}
ARRAYS = {
    "zeros": lambda xp, x: xp.zeros(()),
    "array": lambda xp, x: xp.array(x[0]),
    "asarray": lambda xp, x: xp.asarray(x[0]),
    "ones_like": lambda xp, x: xp.ones_like(x[0]),
    "a cast array": lambda xp, x: xp.full((), 2).astype(xp.float32),
    "a copied array": lambda xp, x: copy.deepcopy(xp.ones(()).copy()),
    "squeezed": lambda xp, x: (x[:1] * 2).squeeze(),
    "with an ellipsis": lambda xp, x: (x * 2)[..., 0],
}
START = np.array([1.0, 2.0])


def path_from(y):
    path = [y]
    for _ in range(2):
        y += 1
        path.append(y)
    return sum(path)


@pytest.mark.parametrize("make", (SCALARS | ARRAYS).values(), ids=SCALARS | ARRAYS)
def test_what_aliases_is_what_aliases_in_numpy(make):
    def f(x):
        return path_from(make(nv, x))

    want, x = path_from(make(np, START)), nv.array(START)
    assert [f(x).item() for _ in range(12)] == [want] * 12  # repeated calls take other paths
    assert nv.compile(f)(x).item() == nv.vjp(f, x)[0].item() == nv.vmap(f)(x[None]).item() == want
    compiled = nv.compile(lambda x: make(nv, x))
    assert [path_from(compiled(x)).item() for _ in range(3)] == [want] * 3


@pytest.mark.parametrize("draw", [nv.random.normal, lambda: nv.random.gamma(2.0), lambda: nv.random.randint(0, 5)])
def test_a_draw_is_an_array(draw):
    x = same = draw()
    x += 1
    assert x is same


def test_a_scalar_may_change_its_dtype_and_shape():
    count = nv.arange(3)[2]
    count /= 4
    count += nv.ones(2)
    assert count.tolist() == [1.5, 1.5]


def test_python_numbers_that_became_arrays_do_not_alias():
    assert [x.item() for x in nv.value_and_grad(path_from)(3.0)] == [path_from(3.0), 3]
    assert nv.jvp(path_from, (3.0,), (1.0,))[0].item() == nv.vmap(path_from)(np.array([3.0])).item() == 12

    def body(total, x):
        before = total
        total += x
        return total, before

    assert nv.scan(body, 0, nv.array([0.5, 1.5, 2.0]))[1].tolist() == [0, 0.5, 2]


def test_a_compiled_function_tells_a_scalar_from_an_array():
    f = nv.compile(path_from)
    for _ in range(3):
        assert f(np.float32(3)).item() == f(nv.array([3.0])[0]).item() == 12
    with pytest.raises(nv.Error, match="the function changes 'y'"):
        f(nv.array(3.0))


def test_a_step_changes_an_array_and_replaces_a_scalar():
    def step(state):
        first = state[0]
        state[0] += 1
        return first * 1

    compiled = nv.compile_mut(step)
    for make in (lambda: nv.zeros(()), lambda: nv.zeros(1)[0]) * 2:
        ours, plain = [make()], [make()]
        firsts = ours[0], plain[0]
        assert [compiled(ours).item() for _ in range(3)] == [step(plain).item() for _ in range(3)]
        assert (ours[0].item(), firsts[0].item()) == (3, firsts[1].item())


def test_a_step_that_would_not_change_its_scalar_raises():
    @nv.compile_mut
    def step(state):
        total = state["total"]
        total += 1

    state = {"total": nv.zeros(())}
    for _ in range(3):
        step(state)
    assert state["total"].item() == 3
    with pytest.raises(nv.Error, match=r"state\.total' is an element or a computed number.*nv\.array"):
        step({"total": nv.ones(2).sum()})


def test_copies_and_files_keep_the_difference(tmp_path):
    tree = {"array": nv.zeros(()), "scalar": nv.zeros(2).sum()}
    nv.save(path := tmp_path / "tree.npz", tree)
    slopes = nv.grad(lambda tree: 0 * tree["array"] * tree["scalar"])(tree)
    for other in (pickle.loads(pickle.dumps(tree)), nv.load(path, like=tree), nv.stop_gradient(tree), slopes):
        assert [path_from(x).item() for x in other.values()] == [6, 3]
    assert path_from(nv.load(path)["array"]).item() == 6


def test_the_state_of_an_optimizer_is_changed_in_place():
    w, opt = nv.zeros(()), nv.optim.Adam(0.1)
    for _ in range(20):
        opt.update(w, nv.ones(()))
        for leaf in nv.tree.leaves((w, opt)):
            same = leaf
            same *= 1
            assert same is leaf


def test_the_difference_costs_no_trace_unless_it_matters():
    f = Counted(lambda x: x * 2)
    compiled = nv.compile(f)
    assert compiled(compiled(compiled(nv.array(1.0)))).item() == 8
    assert f.runs == 1


@pytest.mark.parametrize("make", [nv.array, nv.Param])
def test_a_loop_over_parameters_trains_those_that_are_arrays(make):
    params = [make(1.0)]
    for _ in range(2):
        for p, g in zip(params, nv.grad(lambda p: p[0] ** 2)(params), strict=True):
            p -= g / 4
    assert params[0].item() == 0.25


def test_a_loop_that_cannot_train_a_scalar_raises():
    params = [nv.array(2.0) / 2]
    with pytest.raises(nv.Error, match=r"last update was lost.*nv\.Param"):
        for _ in range(2):
            for p, g in zip(params, nv.grad(lambda p: p[0] ** 2)(params), strict=True):
                p -= g / 4
    x, path = params[0] * 1, []
    for _ in range(3):
        path.append(x)
        x -= nv.grad(nv.square)(x) / 4
    assert [x.item() for x in path] == [1, 0.5, 0.25]
