"""What a tree is, and the functions of `nv.tree`."""

import collections
import copy
import dataclasses
import functools

import attrs
import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Interval:
    start: nv.Array
    label: str = "time"


@attrs.define
class Box:
    content: object


@nv.define
class Block(nn.Module):
    weight: nv.Param
    inner: object = None
    setting: object = nv.field(skip=True, default=2)


class Ring:
    def __init__(self, items, name):
        self.items, self.name = items, name


nv.tree.register(Ring, lambda ring: (ring.items, ring.name), lambda name, items: Ring(items, name))


def param(*values, frozen=False):
    return nv.Param(nv.array(list(values)), frozen=frozen)


def mixed_tree():
    return {
        "z": (nv.array([1.0]), None, "text", 7),
        "a": [Point(nv.array(2), np.float64(3)), Interval(nv.array([[4.0]]))],
        3: Box(Ring([param(5.0), param(6.0, frozen=True)], "ring")),
    }


def tied():
    shared = param(1.0, 2.0)
    return Block(shared, Block(param(3.0, 4.0), [shared]))


def is_tied(model):
    return model.inner.inner[0] is model.weight and model.inner.weight is not model.weight


def test_paths_follow_insertion_order_and_skip_static_values():
    assert nv.tree.paths(mixed_tree()) == ["z.0", "a.0.x", "a.0.y", "a.1.start", "3.content.0", "3.content.1"]
    assert nv.tree.paths(nv.zeros(2)) == [""]
    assert nv.tree.paths((None, [], {}, 1.5)) == []


def test_leaves_and_flatten_give_the_trees_own_handles():
    tree = mixed_tree()
    assert nv.tree.leaves(tree)[0] is tree["z"][0]
    assert dict(nv.tree.flatten(tree))["3.content.1"] is tree[3].content.items[1]


def test_map_keeps_classes_static_values_and_flags():
    tree = mixed_tree()
    doubled = nv.tree.map(lambda x: nv.multiply(x, 2), tree)
    assert nv.tree.structure(doubled) == nv.tree.structure(tree)
    assert [leaf.item() for leaf in nv.tree.leaves(doubled)] == [2, 4, 6, 8, 10, 12]
    ring = doubled[3].content
    assert (type(doubled["a"][0]), doubled["z"][1:], ring.name) == (Point, (None, "text", 7), "ring")
    assert [(type(item), item.frozen) for item in ring.items] == [(nv.Param, False), (nv.Param, True)]


def test_map_of_the_identity_gives_new_handles():
    tree = [nv.array([1.0]), param(2.0)]
    for leaf in nv.tree.map(lambda x: x, tree):
        leaf += 1
    assert [leaf.item() for leaf in tree] == [1.0, 2.0]


def test_map_takes_several_trees_and_dicts_in_any_order():
    first, second = {"p": nv.array(1), "q": nv.array(2)}, {"q": nv.array(20), "p": nv.array(10)}
    assert_same(nv.tree.map(nv.add, first, second), {"p": nv.array(11), "q": nv.array(22)})
    assert nv.tree.map_with_path(lambda path, a, b: (path, b.item()), first, second) == {"p": ("p", 10), "q": ("q", 20)}


@pytest.mark.parametrize("other", [{"p": [1, 2]}, {"p": {"k": 1}}, {"p": None}])
def test_trees_that_do_not_match_are_named_by_path(other):
    with pytest.raises(nv.Error, match=r"tree\.map.*'p'"):
        nv.tree.map(nv.add, {"p": [nv.array(1)]}, other)


@pytest.mark.parametrize("cls", [collections.OrderedDict, functools.partial(collections.defaultdict, list)])
def test_other_dicts_keep_their_class(cls):
    tree = cls({"b": nv.array(1), "<static>": nv.array(2)})
    mapped = nv.tree.map(nv.negative, tree)
    assert type(mapped) is type(tree)
    assert getattr(mapped, "default_factory", None) is getattr(tree, "default_factory", None)
    assert {key: value.item() for key, value in mapped.items()} == {"b": -1, "<static>": -2}


def test_unflatten_undoes_leaves_and_counts_them():
    tree = tied()
    assert_same(nv.tree.unflatten(tree, nv.tree.leaves(tree)), tree)
    assert type(nv.tree.unflatten(tree, [np.ones(2), np.ones(2)]).weight) is nv.Param
    with pytest.raises(ValueError, match="2 leaves, but 1"):
        nv.tree.unflatten(tree, [nv.ones(2)])


def test_a_tied_param_is_listed_once_at_its_first_path():
    assert nv.tree.paths(tied()) == ["weight", "inner.weight"]
    plain = nv.ones(2)
    assert nv.tree.paths([plain, plain]) == ["0", "1"]


@pytest.mark.parametrize(
    "rebuild",
    [
        copy.deepcopy,
        functools.partial(nv.tree.map, nv.negative),
        lambda model: nv.tree.ravel(model)[1](nv.arange(4.0)),
        nv.vmap(lambda model: model),
        nv.compile(lambda model: model),
        lambda model: nv.tree.astype(model, nv.float64),
        lambda model: nv.tree.unstack(nv.tree.stack([model, tied()]))[1],
        nv.grad(lambda model: model.weight.sum()),
        nv.stop_gradient,
    ],
)
def test_a_tie_survives(rebuild):
    model = tied()
    rebuilt = rebuild(model)
    assert is_tied(rebuilt)
    assert rebuilt.weight is not model.weight


def test_ops_on_a_param_give_an_array():
    weight = param(1.0, frozen=True)
    assert isinstance(weight, nv.Array)
    assert {type(x) for x in (weight + 1, -weight, weight[...], weight.reshape(1), nv.array(weight))} == {nv.Array}
    assert copy.deepcopy(weight).frozen


def structure_with(setting):
    return nv.tree.structure(Block(param(1.0), setting=setting))


@pytest.mark.parametrize(
    "values",
    [(1, 1.0, True, np.int64(1), "1"), (0.0, -0.0), (-1, -2), ((1,), (1.0,), [1]), ({1: 0}, {True: 0}), (None, ())],
)
def test_static_values_differ_by_type_and_value(values):
    assert len({structure_with(value) for value in values}) == len(values)
    assert [structure_with(value) for value in values] == [structure_with(copy.deepcopy(value)) for value in values]


def test_a_static_nan_equals_nan():
    assert len({structure_with(float("nan")) for _ in range(5)} | {structure_with(-float("nan"))}) == 1


def test_structure_covers_modes_flags_ties_and_classes_but_not_shapes():
    untied = tied()
    untied.inner.inner = [param(1.0, 2.0)]
    variants = [tied(), tied().eval(), tied().freeze(), untied, [nv.ones(1)], (nv.ones(1),), [param(1.0)]]
    assert len(set(map(nv.tree.structure, variants))) == len(variants)
    assert nv.tree.structure([nv.ones(1)]) == nv.tree.structure([np.zeros((2, 3), np.int8)])


def test_a_structure_is_a_snapshot():
    sizes = [1, 2]
    before = structure_with(sizes)
    sizes.append(3)
    assert before == structure_with([1, 2]) != structure_with(sizes)


@pytest.mark.parametrize("setting", [object(), (1, [bytearray(2)]), nv.ones(1), np.ones(1)])
def test_a_static_value_that_could_change_unseen_is_named(setting):
    with pytest.raises(nv.Error, match=r"'0\.setting'.*could change unseen"):
        nv.tree.structure([Block(param(1.0), setting=setting)])


def test_a_tree_that_contains_itself_is_refused():
    tree = {"self": []}
    tree["self"].append(tree)
    with pytest.raises(nv.Error, match=r"contains itself at 'self\.0'"):
        nv.tree.leaves(tree)


def test_define_compares_by_identity_and_marks_fields_in_attrs_metadata():
    weight = param(1.0)
    assert Block(weight) != Block(weight)
    assert [bool(field.metadata) for field in attrs.fields(Block)] == [True, False, False, True]
    with pytest.raises(ValueError, match="static already"):
        nv.field(skip=True, mode=True)


def test_a_hand_written_init_gets_the_defaults():
    @nv.define
    class Scaled(nn.Module):
        weight: nv.Param
        history: list = nv.field(factory=list)
        gain: float = nv.field(skip=True, default=3.0)

        def __init__(self, size):
            super().__init__()
            self.weight = nv.Param(nv.full(size, self.gain))

    first, second = Scaled(2), Scaled(1)
    assert (first.weight.tolist(), first.training, first.history) == ([3.0, 3.0], True, [])
    assert first.history is not second.history


def test_a_module_may_not_hold_arrays_outside_its_fields():
    class Undeclared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nv.ones(2)]

    with pytest.raises(nv.Error, match=r"'0\.layers' holds arrays outside the fields.*nv\.define"):
        nv.tree.leaves([Undeclared()])


def test_set_mode_reaches_every_mode_field():
    tree = {"models": [tied()]}
    assert nv.tree.set_mode(tree, False) is tree
    assert (tree["models"][0].training, tree["models"][0].inner.training) == (False, False)


def test_ravel_restores_shapes_and_dtypes():
    tree = {"matrix": noise(2, 3), "count": nv.array([7], nv.int32), "wide": np.array(0.1), "empty": nv.zeros((0, 2))}
    vector, unravel = nv.tree.ravel(tree)
    assert (vector.dtype, vector.tolist()) == (nv.float64, [*np.ravel(tree["matrix"]).tolist(), 7, 0.1])
    assert_same(unravel(np.asarray(vector)), tree)
    with pytest.raises(ValueError, match=r"\(8,\), not \(3,\)"):
        unravel(nv.zeros(3))


def test_ravel_counts_python_floats_and_is_differentiable():
    vector, unravel = nv.tree.ravel({"rate": 0.1, "start": np.array([2.0])})
    assert vector.tolist() == [0.1, 2.0]
    assert nv.grad(lambda v: unravel(v)["rate"] * unravel(v)["start"][0])(vector).tolist() == [2.0, 0.1]


def test_assign_writes_the_handles_in_place_or_none_of_them():
    first, second = param(1.0), nv.array([2.0, 3.0])
    nv.tree.assign({"a": first, "b": second}, {"a": second[:1], "b": np.array([5, 6])})
    assert_same([first, second], [nv.array([2.0]), nv.array([5.0, 6.0])])
    with pytest.raises(ValueError, match=r"'1' has shape \(2,\).*\(3,\)"):
        nv.tree.assign([first, second], [nv.zeros(1), nv.zeros(3)])
    with pytest.raises(nv.Error, match="'1' is an array, but the new tree has None"):
        nv.tree.assign([first, second], [nv.zeros(1), None])
    assert first.tolist() == [2.0]


def test_assign_may_swap():
    pair = [nv.array(1), nv.array(2)]
    nv.tree.assign(pair, pair[::-1])
    assert [x.item() for x in pair] == [2, 1]


def test_astype_changes_floats_only():
    tree = nv.tree.astype([param(1.0), nv.array(2), np.array(True)], nv.float64)
    assert [leaf.dtype for leaf in tree] == [nv.float64, nv.int64, nv.bool]


def test_to_device_moves_every_leaf():
    assert {leaf.device for leaf in nv.tree.leaves(nv.tree.to_device(mixed_tree(), nv.gpu(0)))} == {nv.gpu(0)}


@pytest.mark.parametrize("axis", [0, -1])
def test_unstack_undoes_stack(axis):
    trees = [Block(nv.Param(noise(2, seed=seed)), Point(noise(4, 5, seed=seed), None)) for seed in range(3)]
    stacked = nv.tree.stack(trees, axis)
    np.testing.assert_array_equal(stacked.inner.x, np.stack([tree.inner.x for tree in trees], axis))
    assert_same(nv.tree.unstack(stacked, axis), trees)


def test_stack_and_unstack_name_what_differs():
    with pytest.raises(nv.Error, match="'setting' tree 0 has 2, but tree 1 has 3"):
        nv.tree.stack([Block(param(1.0)), Block(param(1.0), setting=3)])
    with pytest.raises(nv.Error, match=r"'weight'.*\(1,\).*\(2,\)"):
        nv.tree.stack([Block(param(1.0)), Block(param(1.0, 2.0))])
    with pytest.raises(nv.Error, match="2 at '0' and 3 at '1'"):
        nv.tree.unstack([nv.ones(2), nv.ones(3)])


def test_a_class_that_was_defined_again_is_told_from_the_old_one():
    old, new = (collections.namedtuple("Pair", "a b")(nv.ones(1), nv.ones(1)) for _ in range(2))
    for call in (lambda: nv.tree.map(nv.add, old, new), lambda: nv.tree.stack([old, new])):
        with pytest.raises(nv.Error, match=r"a Pair with keys.*another one that reads the same"):
            call()


def test_an_array_that_meets_a_static_number_is_not_dropped_unseen():
    params = {"w": nv.ones(2), "b": 0.5}
    grads = nv.grad(lambda p: (p["w"] * p["b"]).sum())(params)
    with pytest.raises(nv.Error, match=r"'b' is a Python number.*nv\.array"):
        nv.tree.map(nv.subtract, params, grads)
    assert nv.tree.map(nv.subtract, params, grads | {"b": None})["b"] == 0.5


def test_reduce_folds_the_leaves_in_order():
    tree = {"a": nv.array(8), "b": [None, "static", nv.array(3), nv.array(1)]}
    assert nv.tree.reduce(nv.subtract, tree) == 4 and nv.tree.reduce(nv.subtract, tree, 0) == -12
    assert nv.tree.reduce(nv.add, []) is None and nv.tree.reduce(nv.add, [], 0) == 0
