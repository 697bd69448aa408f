"""What is within a stated limit works at the default recursion limit, and what is past it is refused by name."""

import copy
import functools

import numpy as np
import pytest
from helpers import assert_same, run_python

import nuvec as nv
from nuvec import nn, optim
from nuvec._core.base.limits import MAX_AXES, MAX_NESTED_TRANSFORMS, MAX_TREE_DEPTH
from nuvec._core.graph.scope import UserScope


@nv.define
class Box(nn.Module):
    item: object = None
    setting: object = nv.field(skip=True, default=None)


def nested(depth, inner, wrap=lambda item: [item]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def total(tree):
    return sum(leaf.sum() for leaf in nv.tree.leaves(tree))


def thrice(f, *args):
    """The later calls of a compiled function take other paths."""
    return [f(*args) for _ in range(3)][-1]


def stepped(tree):
    optim.SGD(0.0).update(tree, nv.grad(total)(tree))
    return tree


def saved(tree, path):
    nv.save(path / "tree.safetensors", tree)
    return nv.load(path / "tree.safetensors", like=tree)


def same(x):
    return x


# Each gives the tree back.
TREE_ENTRIES = {
    "map": lambda t, _: nv.tree.map(lambda a, b: a, t, t),
    "structure": lambda t, _: {nv.tree.structure(t): t}[nv.tree.structure(copy.deepcopy(t))],
    "ravel": lambda t, _: nv.tree.ravel(t)[1](nv.ones(2)),
    "stack": lambda t, _: nv.tree.unstack(nv.tree.stack([t, t]))[0],
    "grad": lambda t, _: nv.grad(total)(t),
    "jvp": lambda t, _: nv.jvp(same, [t], [t])[1],
    "vjp": lambda t, _: nv.vjp(same, t)[1](t)[0],
    "vmap": lambda t, _: nv.vmap(same)(t),
    "checkpoint": lambda t, _: nv.checkpoint(same)(x=t),
    "custom_function": lambda t, _: nv.custom_function(lambda a, b: a)(t, t),
    "scan": lambda t, _: nv.scan(lambda carry, x: (carry, x), t, t)[1],
    "while_loop": lambda t, _: nv.while_loop(lambda t: nv.array(False), same, t),
    "cond": lambda t, _: nv.cond(nv.array(True), same, same, t),
    "compile": lambda t, _: thrice(nv.compile(nv.value_and_grad(total)), t)[1],
    "captured": lambda t, _: thrice(nv.compile(lambda: t)),
    "compile_mut": lambda t, _: thrice(nv.compile_mut(lambda state: nv.tree.assign(state[0], state[0])), (t, 1)),
    "optimizer": lambda t, _: stepped(t),
    "files": saved,
}
WRAPS = {"list": lambda item: [item], "dict": lambda item: {"key": item}, "module": Box}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("entry", TREE_ENTRIES.values(), ids=TREE_ENTRIES)
def test_the_depth_of_a_tree(entry, wrap, tmp_path):
    tree = nested(MAX_TREE_DEPTH, nv.Param(nv.ones(2)), wrap)
    assert_same(entry(tree, tmp_path), tree)
    with pytest.raises(nv.Error, match=f"more than {MAX_TREE_DEPTH} levels"):
        entry(nested(2_000, tree, wrap), tmp_path)


@pytest.mark.parametrize("wrap", [*WRAPS.values(), lambda item: (item,), lambda item: frozenset([item])])
def test_a_static_value_counts_towards_the_depth(wrap):
    f = nv.compile(lambda box: box)
    assert thrice(f, Box(nv.ones(2), nested(MAX_TREE_DEPTH - 1, 1, wrap))).item.tolist() == [1, 1]
    for depth in (MAX_TREE_DEPTH, 2_000):
        for entry in (nv.tree.leaves, f):
            with pytest.raises(nv.Error, match=f"more than {MAX_TREE_DEPTH} "):
                entry(Box(nv.ones(2), nested(depth, 1, wrap)))


def test_the_first_level_too_many_is_refused_with_the_start_of_its_path():
    with pytest.raises(nv.Error, match=r"tree\.paths: .* at 'a\.0\.0.*one list"):
        nv.tree.paths({"a": nested(MAX_TREE_DEPTH, nv.ones(2))})


def cycles():
    items, table, direct, static, parent, bound = [nv.ones(2)], {"x": nv.ones(2)}, *(Box(nv.ones(2)) for _ in range(4))
    items += [items, items]
    table["inner"] = {"outer": table}
    direct.item = [direct.item, direct]
    static.setting = {"loop": (loop := [0])}
    loop.append(loop)
    parent.item = Box(parent.item, parent)
    bound.setting = functools.partial(print, bound)
    paths = ["1", "inner.outer", "item.1", "setting.loop.1", "item.setting", "setting.args.0"]
    return zip([items, table, direct, static, parent, bound], paths, strict=True)


@pytest.mark.parametrize("entry", TREE_ENTRIES.values(), ids=TREE_ENTRIES)
def test_a_tree_that_contains_itself_is_refused_with_its_path(entry, tmp_path):
    for tree, path in cycles():
        with pytest.raises(nv.Error, match=rf"contains itself at '(\w+\.)*{path}'"):
            entry(tree, tmp_path)


def test_a_static_value_that_comes_to_contain_itself_between_calls():
    f, box = nv.compile(total), Box(nv.ones(2), [])
    assert thrice(f, box).item() == 2
    box.setting.append(box.setting)
    with pytest.raises(nv.Error, match=r"contains itself at 'tree\.setting\.0'"):
        f(box)


@pytest.mark.parametrize("transform", [nv.compile_mut, nv.grad, nv.vmap])
def test_a_function_that_makes_its_argument_contain_itself(transform):
    def f(box):
        box.setting = box
        return box.item.sum()

    box = Box(nv.ones(2))
    with pytest.raises(nv.Error, match=r"contains itself at '(setting\.)?setting'"):
        transform(f)(box)
    assert box.setting is None


def of_rank(rank):
    return np.array([[2, 1], [1, 3]], np.float32).reshape((1,) * (rank - 2) + (2, 2))


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: (x + x[0]).sum(-1),
        lambda xp, x: x[0][None] @ x.mT,
        lambda xp, x: xp.expand_dims(x[0], -1).T,
        lambda xp, x: xp.repeat(x, 2, -1),
        lambda xp, x: x[..., [1, 0]],
        lambda xp, x: xp.argmax(x, -1),
    ],
)
def test_ops_work_on_arrays_of_the_highest_rank(f):
    x = of_rank(MAX_AXES)
    for way in (same, nv.compile):
        assert way(functools.partial(f, nv))(nv.array(x)).tolist() == f(np, x).tolist()


def test_lists_transforms_libraries_and_files_work_at_the_highest_rank(tmp_path):
    x = nv.array(of_rank(MAX_AXES).tolist())
    assert_same(saved({"x": x}, tmp_path)["x"], of_rank(MAX_AXES))
    assert_same(nv.array(nested(MAX_AXES - 2, nv.array(of_rank(2)))), x)
    assert_same(nv.vmap(nv.grad(lambda x: (x * x).sum()))(x), x + x)
    assert_same(nv.topk(x, 1).squeeze(), nv.topk(x.squeeze(), 1).squeeze())
    for got, want in zip(nv.linalg.svd(x), nv.linalg.svd(x.squeeze()), strict=True):
        assert_same(got.squeeze(), want)


def holding_itself():
    items = [1.0]
    items += [items, items]
    return items


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.reshape(1, *x.shape),
        lambda x: nv.expand_dims(x, 0),
        lambda x: x[None],
        lambda x: x[np.zeros((1, 1), int)],
        lambda x: nv.broadcast_to(x, (1, *x.shape)),
        lambda x: nv.zeros((1,) * 10_000),
        lambda x: nv.stack([x, x]),
        lambda x: nv.array([x, x]),
        lambda x: nv.array([np.asarray(of_rank(MAX_AXES))] * 2),
        lambda x: nv.vmap(lambda y: x + y)(nv.ones(2)),
        lambda x: nv.scan(lambda carry, _: (carry, carry), x, length=2),
        lambda x: nv.jacrev(same)(x),
        lambda x: nv.array(nested(MAX_AXES + 1, 1.0)),
        lambda x: x + nested(5_000, x),
        lambda x: x[nested(5_000, 0)],
        lambda x: nv.array(holding_itself()),
        lambda x: x[holding_itself()],
        lambda x: nv.block(nested(5_000, 1.0)),
        lambda x: nv.concat(holding_itself()),
    ],
)
def test_one_axis_too_many_is_refused_at_the_call(f):
    for way in (same, nv.compile):
        with pytest.raises(nv.Error, match=f"at most {MAX_AXES} axes"):
            way(f)(nv.array(of_rank(MAX_AXES)))


def test_a_graph_file_has_a_lower_limit_on_rank(tmp_path):
    def save(rank):
        nv.autograd.Graph.trace(lambda x: x + x, nv.array(of_rank(rank))).save(tmp_path / "graph")

    save(32)
    with pytest.raises(nv.Error, match="limit is 32"):
        save(33)
    assert_same(nv.autograd.Graph.load(tmp_path / "graph")(of_rank(32)), 2 * of_rank(32))


# Each keeps a function on trees as it is.
TRANSFORMS = {
    "compile": nv.compile,
    "vjp": lambda f: lambda t: nv.vjp(f, t)[0],
    "vmap": lambda f: lambda t: nv.tree.unstack(nv.vmap(f)(nv.tree.stack([t])))[0],
    "checkpoint": nv.checkpoint,
    "custom_function": nv.custom_function,
    "cond": lambda f: lambda t: nv.cond(total(t) > 0, f, same, t),
    "scan": lambda f: lambda t: nv.scan(lambda t, _: (f(t), None), t, length=1)[0],
    "fori_loop": lambda f: lambda t: nv.fori_loop(0, 1, lambda _, t: f(t), t),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_deepest_nest_of_transforms_takes_the_deepest_tree(transform):
    tree = nested(MAX_TREE_DEPTH, nv.ones(2))
    f = nested(MAX_NESTED_TRANSFORMS, lambda t: nv.tree.map(lambda x: x + x, t), transform)
    assert_same(f(tree), nested(MAX_TREE_DEPTH, nv.full(2, 2.0)))
    with pytest.raises(nv.Error, match=f"at most {MAX_NESTED_TRANSFORMS} deep.*test_limits.py"):
        transform(f)(nv.ones(2))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in ("scan", "fori_loop"))) for name in TRANSFORMS]
)
def test_a_compiled_gradient_passes_through_the_deepest_nest(name):
    f = nested(MAX_NESTED_TRANSFORMS - 2, lambda x: x * x, TRANSFORMS[name])
    assert nv.compile(nv.grad(f))(nv.array(3.0)).item() == 6


def chain(count):
    return lambda x: nested(count, x, lambda x: x + 1)


@pytest.mark.parametrize("name", ["compile", "vjp", "vmap", "custom_function", "cond", "scan"])
def test_a_loop_is_stopped_at_the_limit_on_ops(name, monkeypatch):
    monkeypatch.setattr(UserScope, "ops_left", 50)
    transform = TRANSFORMS[name]
    assert transform(chain(50))(nv.ones(2)).tolist() == [51, 51]
    for f in (chain(51), chain(10**12)):
        with nv.deferred_errors(), pytest.raises(nv.Error, match=r"at most 1,000,000 ops.*nv\.scan.*test_limits.py"):
            transform(f)(nv.ones(2))


def test_whatever_a_trace_records_counts_and_nothing_else(monkeypatch):
    monkeypatch.setattr(UserScope, "ops_left", 50)
    for f in (lambda x: chain(10**12)(nv.zeros(2)), lambda x: nested(10**12, x, nv.grad(lambda x: x * x))):
        with pytest.raises(nv.Error, match="compile: a transform follows at most"):
            nv.compile(f)(nv.array(1.0))
    assert nv.grad(lambda x: x * chain(100)(nv.zeros(())))(1.0).item() == 100


@pytest.mark.long
def test_the_real_limit_on_ops():
    printed = run_python(
        """
        import pytest, nuvec as nv
        def chain(count, step):
            def f(x):
                for _ in range(count):
                    x = step(x)
                return x
            return f
        x = nv.array(0.0)
        print(nv.compile(nv.grad(chain(100_000, nv.tanh)))(x).item())
        print(nv.compile(chain(1_000_000, lambda y: y + 1))(x).item())
        with pytest.raises(nv.Error, match="at most 1,000,000 ops"):
            nv.compile(chain(10**12, nv.negative))(x)
        """,
        timeout=1800,
    )
    assert printed.split() == ["1.0", "1000000.0"]
