"""`compile`. A function's first two calls take the general path and later ones generated code, so tests call often."""

import collections
import copy
import dataclasses
import functools
import gc
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Counted, assert_same, noise

import nuvec as nv
from nuvec import nn

CALLS = 4
Pair = collections.namedtuple("Pair", "left right")
OFFSET = None


@nv.define
class Affine(nn.Module):
    weight: nv.Param
    next: object = None
    shift: object = nv.field(skip=True, default=0.0)

    def __call__(self, x):
        y = x * self.weight + self.shift
        y = y if self.next is None else self.next(y)
        return -y if self.training else y

    @nv.compile
    def compiled(self, x):
        return self(x)


def affine(seed=0, **fields):
    return Affine(nv.Param(noise(3, seed=seed)), **fields)


def agree(compiled, f, *args, **options):
    for _ in range(CALLS):
        assert_same(compiled(*args, **options), f(*args, **options))


def total(tree):
    return sum(nv.multiply(leaf, n) for n, leaf in enumerate(nv.tree.leaves(tree), 1))


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda x, y: [nv.tanh(x / 7 - y), (x * y).sum()], (noise(515), noise(515, seed=1))),
        (lambda pair: {"gap": Pair(pair.left - pair.right, None)}, (Pair(noise(3), noise(3, seed=1)),)),
        (lambda model, x: model(x), (affine(next=affine(1)), noise(3))),
        (lambda: (nv.arange(3), nv.array([0.5])), ()),
        (lambda x: None, (noise(3),)),
        (lambda x: (x + 1, x.sum()), (nv.zeros((0, 3)),)),
    ],
    ids=["arrays", "named-tuple", "module", "no-inputs", "no-outputs", "empty"],
)
def test_results_have_the_uncompiled_bits(f, args):
    counted = Counted(f)
    agree(nv.compile(counted), f, *args)
    assert counted.runs == 1


def test_decorator_forms_keep_the_name_and_take_a_capacity():
    @nv.compile
    def plain(x):
        """Negate."""
        return -x

    @nv.compile(cache_capacity=2)
    def small(x):
        return -x

    assert (plain.__name__, plain.__doc__, plain.cache_info().maxsize) == ("plain", "Negate.", 64)
    assert (small(nv.array(1)).item(), small.cache_info().maxsize) == (-1, 2)
    with pytest.raises(ValueError, match="cache_capacity"):
        nv.compile(plain, cache_capacity=-1)
    with pytest.raises(TypeError, match="needs a function"):
        nv.compile(3)


def test_the_flat_form_goes_from_a_list_to_a_list():
    def f(arrays):
        return [arrays[1], arrays[0] * arrays[1]]

    agree(nv.compile_flat(f), f, [noise(3), noise(3, seed=1)])
    with pytest.raises(TypeError, match="must return a list of arrays"):
        nv.compile_flat(lambda arrays: arrays[0])([noise(3)])


def test_each_structure_shape_and_dtype_is_traced_once():
    x, y = noise(3), noise(3, seed=1)
    trees = [(x, y), [x, y], Pair(x, y), (x, y, x), (x, None), (x, (y,)), (x, y[:1]), (x, y.astype(nv.float64)), x]
    trees += [{"a": x, "b": y}, {"b": y, "a": x}, {"a": x, "c": y}, {1: x}, {True: x}, {1.0: x}, (x, nv.Param(y))]
    counted = Counted(lambda tree: (total(tree), tree))
    compiled = nv.compile(counted)
    for tree in trees * 2:
        agree(compiled, counted.f, tree)
        assert nv.tree.structure(compiled(tree)[1]) == nv.tree.structure(tree)
    assert counted.runs == len(trees)


def test_equal_objects_share_a_trace_and_each_change_costs_one():
    counted, model, x = Counted(Affine.__call__), affine(next=affine(1)), noise(3)
    compiled = nv.compile(counted)
    for seed in range(2 * CALLS):
        other = affine(seed, next=affine(seed + 1))
        assert_same(compiled(other, x), other(x))
    changes = [
        (model.next, "training", False),
        (model.weight, "frozen", True),
        (model.next, "weight", model.weight),
        (model.next, "weight", noise(3, seed=5)),
        (model, "shift", 0.25),
        (model, "next", None),
    ]
    for runs, change in enumerate(changes, 2):
        setattr(*change)
        agree(compiled, Affine.__call__, model, x)
        assert counted.runs == runs


def test_tying_and_untying_are_seen():
    gradient = nv.grad(lambda pair: (pair[0] * pair[1]).sum())
    compiled, first, second = nv.compile(gradient), nv.Param(noise(3)), nv.Param(noise(3, seed=1))
    for pair in [(first, second), (first, first), (second, first), (second, second)]:
        agree(compiled, gradient, pair)


@pytest.mark.parametrize("transform", [nv.compile, nv.compile_mut, nv.compile(cache_capacity=0)])
@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
@pytest.mark.parametrize("by_name", [True, False])
def test_an_argument_stays_tied_to_a_captured_param(transform, order, by_name):
    captured, other = nv.Param(noise(3)), nv.Param(noise(3, seed=1))
    gradient = nv.grad(lambda pair: (pair[0] * pair[1]).sum())

    def helper():
        return captured

    f = (lambda given: gradient((given, captured))) if by_name else (lambda given: gradient((given, helper())))
    compiled = transform(f)
    for number in order:
        agree(compiled, f, (other, captured)[number])


@pytest.mark.parametrize("make", [list, set, lambda items: dict.fromkeys(items)])
def test_a_change_inside_a_static_container_is_seen(make):
    def f(model):
        return model.weight * sum(model.shift)

    compiled, model = nv.compile(f), affine(shift=make([1, 2]))
    agree(compiled, f, model)
    model.shift.clear()
    agree(compiled, f, model)


def test_settings_that_change_in_place_are_seen():
    settings = dataclasses.make_dataclass("Settings", ["scale"])

    def f(model):
        return model.weight * model.shift.scale

    compiled, first, second = nv.compile(f), affine(shift=settings(2)), affine(shift=settings(2))
    compiled(first)
    first.shift.scale = 3
    for model in (second, first, second):
        agree(compiled, f, model)
    second.shift.scale = -0.0
    agree(compiled, f, second)


@pytest.mark.parametrize("wrap", [lambda number: number, lambda number: (2.5, number)])
@pytest.mark.parametrize("first, second", [(0.0, -0.0), (1, True), (1, 1.0), (1.5, np.float64(1.5)), (1.5, 2.5)])
def test_settings_that_look_alike_get_their_own_traces(wrap, first, second):
    seen = []

    @nv.compile
    def f(model):
        seen.append(model.shift)
        return model.weight

    for number in (first, first, pickle.loads(pickle.dumps(first)), second):
        f(affine(shift=wrap(number)))
    assert repr(seen) == repr([wrap(first), wrap(second)])


def test_keyword_arguments_count_by_name():
    def f(x, self=1.0, *, options=0.0):
        return x * self - options

    compiled, x, y = nv.compile(f), noise(3), noise(3, seed=1)
    for named in [{}, {"self": y}, {"options": y}, {"options": y, "self": x}, {"self": x, "options": y}, {"self": 2.0}]:
        agree(compiled, f, x, **named)
    agree(compiled, f, x, y)


def test_odd_names_stay_text():
    odd = dataclasses.make_dataclass("Odd", ["ä", "args", "node", "v0"])(*(noise(3, seed=n) for n in range(4)))
    for name in ("class", "two words", "x)\nraise SystemExit"):
        setattr(odd, name, 1.0)
    tree = {"'\n": odd, "{0}": noise(3), ("t", 1): noise(3, seed=1), None: noise(3, seed=2)}

    def f(tree):
        return total(tree) * getattr(tree["'\n"], "two words"), tree

    compiled = nv.compile(f)
    agree(compiled, f, tree)
    setattr(odd, "two words", 2.0)
    agree(compiled, f, tree)


def test_numpy_and_nuvec_inputs_share_a_trace():
    counted, values = Counted(lambda x: nv.negative(x) * 3), np.arange(12, dtype=np.float32).reshape(3, 4)
    compiled, lazy = nv.compile(counted), nv.array(values.T).T
    frozen = np.broadcast_to(values[0], (3, 4))
    for x in [nv.array(values), values, np.asfortranarray(values), values[::-1], frozen, lazy, lazy + 1, values]:
        agree(compiled, counted.f, x)
    assert counted.runs == 1
    for x in [values.astype(np.float64), values.T, np.float32(2), np.float32(3), np.array(4, np.float32)]:
        agree(compiled, counted.f, x)
    assert counted.runs == 4


@pytest.mark.parametrize("f", [lambda x: x, lambda x: x.reshape(3), lambda x: x[::-1][::-1], nv.stop_gradient])
def test_a_result_never_aliases_an_input(f):
    compiled = nv.compile(f)
    for _ in range(CALLS):
        x, source = nv.ones(3), np.ones(3, np.float32)
        result, from_numpy = compiled(x), compiled(source)
        result += 1
        source[:] = 9
        assert (x.tolist(), result.tolist(), from_numpy.tolist()) == ([1] * 3, [2] * 3, [1] * 3)


def test_results_are_new_handles_and_new_containers():
    weight, sizes = nv.Param(noise(3)), [1]
    compiled = nv.compile(lambda x: ([y := x + 1, y], weight, Affine(weight, shift=sizes)))
    for _ in range(CALLS):
        twice, returned, model = compiled(nv.zeros(3))
        twice[0] += 1
        assert (twice[1].tolist(), len(twice), model.shift) == ([1] * 3, 2, [1])
        assert returned is model.weight and returned is not weight
        twice.append(None)
        model.shift.append(2)


def test_earlier_results_outlive_later_calls():
    compiled = nv.compile(lambda x, n: x + n)
    results = [compiled(nv.zeros(100_000), nv.array(float(n))) for n in range(2 * CALLS)]
    assert [np.unique(result).tolist() for result in results] == [[n] for n in range(2 * CALLS)]


def test_the_default_dtype_is_part_of_the_key():
    def f(x):
        return x * nv.array(0.1)

    compiled = nv.compile(f)
    agree(compiled, f, noise(3))
    with nv.default_dtype(nv.float64):
        agree(compiled, f, noise(3))
    assert "default_float" in compiled.last_retrace
    agree(compiled, f, noise(3))


def test_the_least_recently_used_trace_goes_first():
    counted = Counted(nv.negative)
    compiled = nv.compile(counted, cache_capacity=3)
    for size, runs in [(1, 1), (2, 2), (3, 3), *[(1, 3)] * CALLS, (4, 4), (1, 4), (3, 4), (2, 5), (1, 5), (4, 6)]:
        assert compiled(nv.ones(size)).tolist() == [-1] * size
        assert counted.runs == runs
    assert compiled.cache_info()._asdict() == {"hits": 7, "misses": 6, "maxsize": 3, "currsize": 3}


def test_the_default_capacity_is_64():
    compiled = nv.compile(lambda x, n: x)
    with pytest.warns(RuntimeWarning):
        for n in range(70):
            compiled(nv.ones(1), n)
    assert compiled.cache_info() == (0, 70, 64, 64)


def test_capacity_zero_and_cache_clear_trace_again():
    counted = Counted(nv.negative)
    agree(nv.compile(counted, cache_capacity=0), nv.negative, noise(3))
    assert counted.runs == CALLS
    compiled = nv.compile(counted)
    agree(compiled, nv.negative, noise(3))
    compiled.cache_clear()
    assert compiled.cache_info() == (0, 0, 64, 0)
    agree(compiled, nv.negative, noise(3))
    assert counted.runs == CALLS + 2


def test_last_retrace_names_the_path_and_the_change():
    compiled, model = nv.compile(lambda model, x: model(x)), affine(next=affine())
    compiled(model, noise(3))
    assert compiled.last_retrace is None
    compiled(model, noise(2, 3))
    assert compiled.last_retrace == "'x' changed from float32 (3,) to float32 (2, 3)"
    model.next.eval()
    compiled(model, noise(2, 3))
    assert compiled.last_retrace == "'model.next.training' changed from True to False"


def test_endless_retracing_warns_once_with_the_reason():
    compiled = nv.compile(lambda x, step: x + step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(30):
            compiled(nv.zeros(3), step)
    (warning,) = caught
    assert "'step' changed from" in str(warning.message)
    assert warning.filename == __file__


def test_explain_lists_the_tape_and_its_kernels():
    compiled = nv.compile(lambda signal: nv.tanh(signal * 2 + 1))
    text = compiled.explain(noise(515))
    assert "float32 (515,) = input signal" in text
    assert "kernels: 1," in text and "multiply, add, tanh" in text
    assert compiled.cache_info().currsize == 0


def test_a_compiled_function_keeps_no_argument_and_can_be_freed():
    compiled, model = nv.compile(lambda model, x: model(x)), affine()
    agree(compiled, Affine.__call__, model, noise(3))
    weight, function = weakref.ref(model.weight), weakref.ref(compiled)
    del model
    gc.collect()
    assert weight() is None
    del compiled
    gc.collect()
    assert function() is None


def test_an_in_place_update_of_any_captured_array_is_seen():
    named, hidden = affine(), affine(1)

    def helper(x):
        return hidden(x)

    def f(x):
        return helper(named(x))

    counted = Counted(f)
    for compiled in (nv.compile(f), nv.compile(counted)):
        for seed in range(CALLS):
            named.weight *= 2
            nv.tree.assign(hidden, affine(seed))
            assert_same(compiled(noise(3)), f(noise(3)))
        assert compiled.cache_info().misses == 1


def passed_through(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args)

    return wrapper


class Service:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model(x)

    compiled = nv.compile(predict)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model: lambda x: model(x),
        lambda model: lambda x: [model(x) for _ in range(2)],
        lambda model: model,
        lambda model: model.__call__,
        lambda model: lambda x, default=model: default(x),
        lambda model: functools.partial(Affine.__call__, model),
        lambda model: functools.partial(lambda x, net: net(x), net=model),
        lambda model: passed_through(lambda x: model(x)),
        lambda model: nv.jacrev(nv.checkpoint(nv.compile(lambda x: model(x)))),
        lambda model: nv.vmap(model),
        lambda model: Service(model).predict,
    ],
)
def test_a_model_that_is_named_directly_never_goes_stale(capture):
    model = affine()
    f = capture(model)
    compiled = nv.compile(f)
    for change in [model.train, model.eval, lambda: setattr(model, "weight", nv.Param(noise(3, seed=4))), model.train]:
        change()
        agree(compiled, f, noise(3))
    assert compiled.cache_info().misses == 2


def test_rebinding_a_closure_variable_is_seen():
    def f(x):
        return x if held is None else x + total(held)

    compiled, values = nv.compile(f), np.ones(3, np.float32)
    for held in [None, noise(3), noise(3, seed=1), values, values * 2, noise(1), affine(), affine(1), [noise(3)], None]:  # noqa: B007
        agree(compiled, f, noise(3))


def test_rebinding_a_global_is_seen(monkeypatch):
    def f(x):
        return x if OFFSET is None else x + OFFSET

    compiled = nv.compile(f)
    for value in (None, noise(3), noise(3, seed=1), noise(1)):
        monkeypatch.setattr(sys.modules[__name__], "OFFSET", value)
        agree(compiled, f, noise(3))


def test_a_captured_array_that_only_lends_its_shape_is_watched():
    def f():
        return nv.ones(template.shape, template.dtype)

    compiled = nv.compile(f)
    for template in (nv.zeros(2), nv.zeros(3), nv.zeros(3, nv.int32)):  # noqa: B007
        agree(compiled, f)


def test_entries_of_a_captured_container_are_watched():
    def f(x):
        return x * table.get("gain", 1.0) + table.get("bias", 0.0)

    table, compiled = {}, nv.compile(f)
    agree(compiled, f, noise(3))
    for key, value in [("gain", noise(3)), ("bias", noise(3, seed=1)), ("gain", np.ones(3)), ("gain", 2.0)]:
        table[key] = value
        agree(compiled, f, noise(3))


def test_captured_numpy_data_retraces_when_it_changes():
    def f(x):
        return x * small + large[:3] + nested["bias"]

    small, large, nested = np.ones(3, np.float32), np.ones(20_000, np.float32), {"bias": np.ones(3, np.float32)}
    compiled = nv.compile(f)
    agree(compiled, f, noise(3))
    small[0] = 5
    agree(compiled, f, noise(3))
    large = large * 2
    agree(compiled, f, noise(3))
    nested["bias"] = small * 3
    agree(compiled, f, noise(3))
    assert compiled.cache_info().misses == 4


def test_a_method_of_a_tree_shares_traces_between_instances():
    Affine.compiled.cache_clear()
    for model in (affine(), affine(1), affine(2).eval()):
        agree(model.compiled, model, noise(3))
    assert model.compiled.cache_info().misses == 2


@pytest.mark.parametrize("method", ["__call__", "compiled"])
def test_a_bound_method_may_be_an_argument(method):
    compiled, model = nv.compile(lambda f, x: f(x)), affine()
    for change in (model.train, model.eval, lambda: model.weight.assign(2)):
        change()
        for _ in range(CALLS):
            assert_same(compiled(getattr(model, method), noise(3)), model(noise(3)))


def test_compiled_functions_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(Affine.compiled)) is Affine.compiled
    restored = pickle.loads(pickle.dumps(nv.compile(total, cache_capacity=3)))
    agree(restored, total, [noise(3)])
    assert restored.cache_info().maxsize == 3


def test_a_module_may_compile_its_call_and_use_super_in_it():
    @nv.define
    class Doubled(Affine):
        @nv.compile
        def __call__(self, x):
            return super().__call__(x) * 2

    agree(Doubled(affine().weight), lambda x: affine()(x) * 2, noise(3))


def test_a_method_of_another_object_follows_that_object():
    service = Service(affine())
    agree(service.compiled, service.predict, noise(3))
    twin, service.model = copy.copy(service), affine(1).eval()
    agree(service.compiled, service.predict, noise(3))
    agree(twin.compiled, twin.predict, noise(3))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_trace_that_captures_a_tracer_is_right_and_not_cached(by_name):
    def loss(w):
        def scaled(x):
            return x * w + 3.0

        compiled = nv.compile(scaled if by_name else lambda x: scaled(x))
        result = compiled(nv.array(2.0)) + compiled(nv.array(5.0))
        assert compiled.cache_info().currsize == 0
        return result

    assert nv.grad(loss)(nv.array(3.0)).item() == 7
    assert nv.vmap(loss)(nv.array([3.0, 1.0])).tolist() == [27, 13]
    assert nv.compile(loss)(nv.array(1.0)).item() == 13


def test_a_cached_trace_is_right_when_its_capture_becomes_a_tracer():
    weights = [nv.array(2.0)]
    compiled = nv.compile(lambda x: x * weights[0])
    agree(compiled, lambda x: x * 2, nv.array(5.0))

    def loss(w):
        weights[0] = w
        return compiled(nv.array(5.0))

    assert nv.grad(loss)(nv.array(3.0)).item() == 5


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: nv.grad(lambda x: f(x).sum()),
        lambda f: lambda x: nv.jvp(f, [x], [x]),
        nv.vmap,
        nv.compile,
        nv.checkpoint,
        lambda f: lambda x: nv.scan(lambda carry, row: (carry + f(row), carry), x[0], x),
    ],
    ids=["grad", "jvp", "vmap", "compile", "checkpoint", "scan"],
)
def test_compile_nests_with_other_transforms_either_way(transform):
    matrix = noise(3, 3, seed=1)

    def f(x):
        return nv.tanh(x @ matrix)

    inner = nv.compile(f)
    agree(inner, f, noise(2, 3))
    agree(transform(inner), transform(f), noise(2, 3))
    agree(nv.compile(transform(f)), transform(f), noise(2, 3))


def draws(f):
    nv.random.seed(11)
    return [f(nv.zeros(5)) for _ in range(CALLS)], nv.random.get_state()


def jitter(x):
    return x + nv.random.uniform(shape=x.shape)


def reseeding(x):
    first = jitter(x)
    nv.random.seed(4)
    return first, jitter(x)


def from_a_key(x):
    with nv.random.using(nv.random.next_key()):
        return jitter(jitter(x))


@pytest.mark.parametrize("f", [jitter, reseeding, from_a_key, nv.negative, lambda x: nv.random.get_state()])
def test_the_global_key_moves_as_it_does_uncompiled(f):
    assert_same(draws(nv.compile(f)), draws(f))


def test_draws_are_fresh_and_follow_an_enclosing_key():
    compiled = nv.compile(jitter)
    assert len({tuple(x.tolist()) for x in draws(compiled)[0]}) == CALLS

    def inside_block(f):
        with nv.random.using(nv.random.key(5)):
            return [f(nv.zeros(5)) for _ in range(CALLS)]

    assert_same(inside_block(compiled), inside_block(jitter))


def test_each_thread_draws_from_its_own_key():
    compiled, want = nv.compile(jitter), draws(jitter)
    with ThreadPoolExecutor(3) as pool:
        for got in [draws(compiled), *pool.map(draws, [compiled] * 6), draws(compiled)]:
            assert_same(got, want)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.weight.assign(0),
        lambda model: setattr(model, "weight", model.weight * 2),
        lambda model: setattr(model, "shift", 1.0),
        Affine.eval,
        Affine.freeze,
    ],
)
def test_changing_an_argument_or_a_capture_is_refused(change):
    model = affine()
    for call in (lambda: nv.compile(change)(model), nv.compile(lambda: change(model))):
        with pytest.raises(nv.Error, match=r"changes '(model|self).*compile_mut"):
            call()
        assert_same(model, affine())
        assert nv.tree.structure(model) == nv.tree.structure(affine())


def test_changing_an_array_that_is_captured_indirectly_is_refused():
    count = nv.zeros(())

    def bump():
        count.assign(count + 1)

    with pytest.raises(nv.Error, match=r"changes 'count'.*compile_mut"):
        nv.compile(lambda: bump())()
    assert count.item() == 0


def test_setting_a_field_to_an_equal_value_is_no_change():
    def f(model, x):
        model.shift, model.next = float(len(x)), (*x.shape,)
        return x

    agree(nv.compile(f), f, affine(shift=3.0, next=(3,)), noise(3))


@pytest.mark.parametrize("read", [bool, float, np.asarray, nv.Array.item, nv.Array.tolist, nv.eval])
def test_reading_a_traced_value_names_the_line(read):
    def f(x):
        return read(x.sum() > 0)

    way_out = {float: "pure_callback", np.asarray: "asarray"}.get(read, "cond")
    line = f.__code__.co_firstlineno + 1
    with pytest.raises(nv.Error, match=rf"cannot be read.*nv\.{way_out}.*test_compile\.py:{line}"):
        nv.compile(f)(noise(3))


def test_shapes_and_constants_can_be_read_while_tracing():
    def f(x):
        return x * (len(x) + int(nv.arange(4).sum())), repr(x)

    assert nv.compile(f)(nv.ones(2))[0].tolist() == [8, 8]
    assert nv.compile(f)(nv.ones(2))[1] == "traced array(shape=(2,), dtype=float32)"


@pytest.mark.parametrize("use", [lambda x: x + 1, float, lambda x: nv.compile(nv.negative)(x), nv.grad(nv.sin)])
def test_a_leaked_array_names_the_line_that_uses_it(use):
    leaked = []
    nv.compile(lambda x: leaked.append(x * 2))(nv.array(1.0))
    with pytest.raises(nv.Error, match=r"after its trace ended.*test_compile\.py"):
        use(leaked[0])


def test_an_invalid_op_raises_as_it_does_uncompiled():
    compiled = nv.compile(lambda x, y: x @ y)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"matmul.*\(3,\).*\(2,\)"):
            compiled(noise(3), noise(2))
    assert compiled.cache_info().currsize == 0


def test_a_failed_input_gives_failed_results_and_no_trace():
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    for warm_calls in (0, CALLS):
        compiled = nv.compile(lambda x, y: (x + y, -y))
        for _ in range(warm_calls):
            compiled(nv.array(1.0), nv.array(1.0))
        failed, fine = compiled(bad, nv.array(1.0))
        assert failed.is_failed() and fine.item() == -1
        assert compiled.cache_info().currsize == bool(warm_calls)
        with pytest.raises(ValueError, match=r"test_compile\.py") as caught:
            failed.check()
        assert caught.value.op_name == "reshape"


def test_deferred_errors_reach_into_a_compiled_function():
    mismatched, pick = nv.compile(lambda x: x + nv.ones(2)), nv.compile(lambda x, i: x[i])
    with nv.deferred_errors():
        for _ in range(CALLS):
            assert mismatched(noise(3)).is_failed()
            assert pick(nv.arange(3), nv.array(2)).item() == 2
        assert pick(nv.arange(3), nv.array(3)).is_failed()
        assert pick(nv.arange(3), nv.arange(3)[nv.array(7)]).is_failed()


def test_an_index_out_of_range_raises_on_any_call():
    compiled = nv.compile(lambda x, i: x[i])
    for _ in range(CALLS):
        with pytest.raises(IndexError, match="7"):
            compiled(nv.arange(3), nv.array(7))
        assert compiled(nv.arange(3), nv.array(-1)).item() == 2


def test_compiling_leaves_the_collector_as_it_was():
    before, inside = gc.get_threshold(), []

    def f(x, fails):
        inside.append(gc.isenabled())
        return nv.compile(nv.tanh)(x).reshape(7 if fails else -1)

    nv.compile(f)(nv.ones(3), False)
    with pytest.raises(ValueError, match="reshape"):
        nv.compile(f)(nv.ones(3), True)
    assert (gc.get_threshold(), all(inside)) == (before, True)
