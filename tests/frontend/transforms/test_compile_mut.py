"""`compile_mut`. Steps are called often enough to reach the generated code, and compared with the plain function."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest
from helpers import Counted, assert_same, noise

import nuvec as nv
from nuvec import nn, optim

CALLS = 5


@nv.define
class Meter:
    value: nv.Array
    extra: object = None
    note: object = nv.field(skip=True, default=0)
    training: bool = nv.field(mode=True, default=True)

    @nv.compile_mut
    def add(self, x):
        self.value += x
        return self.value


@dataclasses.dataclass
class Record:
    value: nv.Array


class Queue:
    def __init__(self, items):
        self.items = items


nv.tree.register(Queue, lambda queue: (queue.items, None), lambda _, items: Queue(items))


def assert_same_state(got, want):
    assert_same(got, want)
    assert nv.tree.structure(got) == nv.tree.structure(want)


def run_both(f, state, inputs):
    """Run `f` compiled on `state` and uncompiled on a copy, and give the compiled function."""
    step, plain = nv.compile_mut(f), copy.deepcopy(state)
    for number, args in enumerate(inputs):
        results = []
        for function, own in ((step, state), (f, plain)):
            nv.random.seed(number)
            results.append(nv.tree.map(nv.array, (function(own, *args), nv.random.get_state())))
        assert_same(*results)
        assert_same_state(state, plain)
    return step


def train(state, x, y):
    model, opt = state
    loss, grads = nv.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)
    opt.update(model, grads)
    return loss


def batches(*sizes):
    return [(np.asarray(noise(size, 5, seed=n)), noise(size, 5, seed=n + 50)) for n, size in enumerate(sizes)]


def test_training_has_the_uncompiled_bits_and_lazy_slots_cost_one_more_trace():
    model = nn.Sequential(nn.Linear(5, 20), nn.BatchNorm(20), nn.Dropout(0.25), nn.Linear(20, 5))
    step = run_both(train, (model, optim.SGD(0.1, momentum=0.9)), batches(*[24] * CALLS))
    assert step.cache_info().misses == 2


def test_a_new_learning_rate_never_retraces():
    state = nn.Linear(5, 5), optim.Adam(0.01)
    state[1].init(state[0])
    step, plain = nv.compile_mut(train), copy.deepcopy(state)
    for number, batch in enumerate(batches(*[24] * 8)):
        state[1].learning_rate = plain[1].learning_rate = 0.1 / (number + 1)
        assert_same(step(state, *batch), train(plain, *batch))
    assert_same(state, plain)
    assert step.cache_info().misses == 1


def in_place(meter, x):
    meter.value += x
    meter.value[0] = 1


def rebind(meter, x):
    meter.value = meter.value + x


def swap(meter, x):
    meter.value, meter.extra["other"] = meter.extra["other"], meter.value + x


def rotate(meter, x):
    for items in (meter.extra["list"], meter.extra["queue"].items):
        items.append(items.pop(0) + x)


def replace_container(meter, x):
    meter.extra["record"] = Record(meter.extra["record"].value - x)


def add_entries(meter, x):
    meter.extra["new"] = meter.extra.get("new", 0) + x
    meter.extra.setdefault("param", nv.Param(x, frozen=True))
    meter.extra.pop("other", None)


def set_statics(meter, x):
    meter.note = ("seen", x.shape)
    meter.extra["set"].add(1)
    meter.value += x


def flip_flags(meter, x):
    meter.training = not meter.training
    meter.extra["weight"].frozen = meter.training
    return x * meter.training


def alias(meter, x):
    meter.value += x
    meter.extra["other"] = meter.value


def grow(meter, x):
    meter.extra["other"] = nv.concat([meter.extra["other"], x])


@pytest.mark.parametrize(
    "f", [in_place, rebind, swap, rotate, replace_container, add_entries, set_statics, flip_flags, alias, grow]
)
def test_every_kind_of_change_is_written_back(f):
    a, b, c, d, e, g, h = (noise(3, seed=seed) for seed in range(7))
    extra = {"other": a, "list": [b, c], "record": Record(d), "weight": nv.Param(e), "queue": Queue([g, h])}
    extra["set"] = set()
    meter = Meter(noise(3), extra)
    run_both(f, meter, [(noise(3, seed=n),) for n in range(CALLS + 2)])
    assert meter.extra is extra


def test_an_in_place_change_reaches_the_handle_and_a_rebinding_does_not():
    step = nv.compile_mut(lambda pair, x: (in_place(pair[0], x), rebind(pair[1], x)))
    for _ in range(CALLS):
        kept, replaced = nv.zeros(2), nv.zeros(2)
        earlier, pair = kept + 0, (Meter(kept), Meter(replaced))
        step(pair, nv.array([5.0, 5.0]))
        assert pair[0].value is kept and kept.tolist() == [1, 5] and earlier.tolist() == [0, 0]
        assert pair[1].value.tolist() == [5, 5] and replaced.tolist() == [0, 0]


def test_a_method_takes_its_instance_as_the_state_and_results_are_new_handles():
    meter = Meter(nv.zeros(2))
    results = [meter.add(nv.ones(2)) for _ in range(CALLS)]
    results[-1] += 100
    assert [x.tolist()[0] for x in (*results[:-1], meter.value)] == list(range(1, CALLS + 1))


def test_the_decorator_takes_a_capacity():
    @nv.compile_mut(cache_capacity=0)
    def bump(count):
        count += 1

    count = nv.array(0)
    for _ in range(CALLS):
        bump(count)
    assert (count.item(), bump.cache_info().misses) == (CALLS, CALLS)


def test_a_numpy_input_that_is_stored_in_the_state_is_copied():
    step, meter = nv.compile_mut(lambda meter, x: meter.value.assign(x)), Meter(nv.zeros(2))
    for n in range(CALLS):
        source = np.full(2, n, np.float32)
        step(meter, source)
        source[:] = -1
        assert meter.value.tolist() == [n, n]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["alone", "in a dict"])
def test_a_numpy_input_that_is_bound_in_the_state_becomes_an_array(wrap):
    step, state = nv.compile_mut(lambda state, x: state.update(last=x)), {"last": wrap(nv.zeros(2))}
    for n, make in enumerate([np.asarray] * CALLS + [nv.array, np.asarray] * CALLS):
        source = np.full(2, n, np.float32)
        step(state, wrap(make(source)))
        source[:] = -1
        (last,) = nv.tree.leaves(state)
        assert isinstance(last, nv.Array) and last.tolist() == [n, n]
    assert step.cache_info()[:2] == (3 * CALLS - 1, 1)


def test_numpy_data_in_the_state_is_refused_on_any_call():
    step, meter = nv.compile_mut(rebind), Meter(nv.zeros(2))
    for _ in range(CALLS):
        with pytest.raises(nv.Error, match=r"NumPy data at 'meter\.value'.*nv\.array"):
            step(Meter(np.zeros(2, np.float32)), nv.ones(2))
        step(meter, nv.ones(2))
        step(meter, nv.ones(2))


def test_changing_an_input_or_a_capture_is_refused():
    captured, x = nv.zeros(2), nv.zeros(2)
    with pytest.raises(nv.Error, match=r"changes 'x'.*pass it in the state"):
        nv.compile_mut(lambda state, x: x.assign(1))([], x)
    with pytest.raises(nv.Error, match=r"changes 'captured'.*pass it in the state"):
        nv.compile_mut(lambda state: captured.assign(1))([])
    assert captured.tolist() == x.tolist() == [0, 0]


def test_a_structure_that_keeps_changing_is_refused_and_left_alone():
    @nv.compile_mut
    def count(meter):
        meter.note += 1
        meter.value += nv.random.uniform()

    meter = Meter(nv.zeros(()))
    count(meter)
    before = copy.deepcopy((meter, nv.random.get_state()))
    for _ in range(2):
        with pytest.raises(nv.Error, match=r"state structure keeps changing; call opt\.init\(model\).*'meter\.note'"):
            count(meter)
        assert_same_state((meter, nv.random.get_state()), before)
    assert meter.note == 1


def test_each_fresh_state_may_change_its_structure_once():
    step = nv.compile_mut(add_entries)
    for calls in (1, 1, CALLS, 1, CALLS):
        meter = Meter(None, {})
        for _ in range(calls):
            step(meter, nv.ones(2))
        assert meter.extra["new"].tolist() == [calls] * 2
    assert step.cache_info().misses == 2


def test_a_bad_index_found_while_running_leaves_the_state_and_the_key():
    @nv.compile_mut
    def step(meter, i):
        meter.extra = meter.extra + nv.random.uniform()
        meter.value[i] += 1

    meter = Meter(nv.zeros(40), nv.zeros(()))
    for _ in range(CALLS):
        before = copy.deepcopy((meter, nv.random.get_state()))
        with pytest.raises(IndexError, match="40"):
            step(meter, nv.array(40))
        assert_same((meter, nv.random.get_state()), before)
        step(meter, nv.array(1))
    assert meter.value.tolist() == [0, CALLS] + [0] * 38


def test_a_failure_that_no_result_can_carry_is_not_deferred():
    @nv.compile_mut
    def step(counts, i):
        counts[i] += 1

    with nv.deferred_errors(), pytest.raises(IndexError):
        step(nv.zeros(40), nv.array(40))


def walk(step):
    nv.random.seed(8)
    position = nv.zeros(5)
    for _ in range(CALLS):
        step(position)
    return position, nv.random.get_state()


def test_the_key_stays_when_nothing_is_drawn():
    assert_same(walk(nv.compile_mut(lambda position: position.assign(position + 1)))[1], nv.random.key(8))


def bump_and_read(state, other):
    state[0].value += 1
    state[0].extra = state[0].extra * 2
    return state[1].value + state[1].extra, other.value + other.extra


SHARING = {
    "nothing": lambda a, b, c: ([a, b], c),
    "handle in the state": lambda a, b, c: ([a, Meter(a.value, b.extra)], c),
    "container in the state": lambda a, b, c: ([a, a], c),
    "handle with an input": lambda a, b, c: ([a, b], Meter(a.value, c.extra)),
    "container with an input": lambda a, b, c: ([a, b], a),
    "within an input": lambda a, b, c: ([a, b], Meter(c.value, c.value)),
}


@pytest.mark.parametrize("further", [0, 6])  # many objects of one sort are told apart in another way
@pytest.mark.parametrize("first", SHARING)
def test_shared_objects_behave_as_uncompiled_whatever_was_traced_before(first, further):
    def arguments(name):
        a, b, c, *rest = (Meter(nv.array(n), nv.array(10 * n)) for n in range(1, 4 + further))
        state, other = SHARING[name](a, b, c)
        return state + rest, other

    step = nv.compile_mut(bump_and_read)
    for then in SHARING:
        for name in [first] * 3 + [then]:
            args, plain = arguments(name), arguments(name)
            assert_same(step(*args), bump_and_read(*plain))
            assert_same(args, plain)


def test_a_state_that_is_also_captured_by_name_behaves_as_uncompiled():
    def step(state):
        state.value += 1
        state.extra = captured.extra + captured.value
        return captured.value * 2, captured.extra * 2

    outcomes = []
    for f in (step, nv.compile_mut(step)):
        captured, other = Meter(nv.array(0), nv.array(0)), Meter(nv.array(10), nv.array(10))
        states = [captured] * CALLS + [other] * CALLS + [Meter(captured.value, other.extra)] * CALLS + [captured]
        outcomes.append(([f(state) for state in states], captured, other))
    assert_same(*outcomes)


def test_a_changed_handle_may_also_be_captured_indirectly():
    shared = nv.array(0)

    def peek():
        return shared * 2

    @nv.compile_mut
    def step(state):
        state[0] += 1
        return peek()

    for other in (nv.array(5), shared):
        for _ in range(CALLS):
            assert step([nv.array(0), other]).item() == 2 * shared.item()
        before = shared.item()
        assert step([shared, nv.array(5)]).item() == 2 * shared.item() == 2 * before + 2


def test_a_change_through_a_way_that_cannot_be_followed_is_refused():
    meter = Meter(nv.array(1))
    count, meters = itertools.repeat(meter.value), itertools.repeat(meter)
    with pytest.raises(nv.Error, match="'state' is also captured"):
        nv.compile_mut(lambda state: setattr(next(meters), "value", state.value + 1))(meter)
    with pytest.raises(nv.Error, match=r"'state\.value' is in the state.*also captured"):
        nv.compile_mut(lambda state: state.value.assign(5) + next(count))(meter)
    assert meter.value.item() == 1


def test_under_another_transform_the_function_runs_directly():
    def square(value):
        value *= value
        return value.sum()

    counted = Counted(square)
    step = nv.compile_mut(counted)
    assert nv.grad(step)(nv.array([3.0])).tolist() == [6]
    rows = nv.array([[2.0], [3.0]])
    assert nv.vmap(step)(rows).tolist() == [4, 9] and rows.tolist() == [[4], [9]]
    assert nv.compile(lambda x: step(x + 1))(nv.array([3.0])).item() == 16
    assert (counted.runs, step.cache_info().currsize) == (3, 0)
    for _ in range(CALLS):
        step(nv.array([3.0]))
    assert nv.grad(step)(nv.array([4.0])).tolist() == [8]


def test_a_whole_training_loop_may_be_one_step():
    def epoch(state, xs, ys):
        final, losses = nv.scan(lambda carry, batch: (carry, train(carry, *batch)), state, (xs, ys))
        nv.tree.assign(state, final)
        return losses

    state = nn.Linear(5, 5), optim.SGD(0.1)
    plain, xs, ys = copy.deepcopy(state), noise(3, 24, 5), noise(3, 24, 5, seed=1)
    step = nv.compile_mut(epoch)
    for _ in range(CALLS):
        assert_same(step(state, xs, ys), nv.stack([train(plain, x, y) for x, y in zip(xs, ys, strict=True)]))
    assert_same(state, plain)


@pytest.mark.parametrize("transform", [lambda f: f, nv.compile_mut])
def test_a_write_to_a_view_stays_there_only_if_the_step_reads_it(transform):
    @transform
    def clear(row, reads):
        row[0] = 0.0
        return row.sum() if reads else None

    for _ in range(3):
        x = nv.ones((2, 2))
        assert clear(x[0], True).item() == 1
        clear(x[1], False)
        assert x.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize("transform", [lambda f: f, nv.compile_mut])
def test_a_step_that_reads_the_base_instead_of_the_written_view_raises(transform):
    @transform
    def step(state):
        state["row"][0] = 0.0
        state["row"] = state["whole"].sum(0)

    state = {"whole": (x := nv.ones((2, 2))), "row": x[0]}
    with pytest.raises(nv.Error, match="not read again"):
        step(state)
        x.tolist()
    assert x.tolist() == [[1, 1], [1, 1]]


def test_disable_compile_runs_the_python_of_warm_functions():
    def add(state, x):
        assert isinstance(x, nv.Array)
        state["total"] += x

    step, double = nv.compile_mut(counted := Counted(add)), nv.compile(lambda x: x * (1 if x._is_traced() else 2))
    state, x = {"total": nv.zeros(1)}, np.ones(1, np.float32)
    for is_disabled, runs in [(False, 1), (True, 5), (False, 5)]:
        try:
            nv.disable_compile() if is_disabled else None
            for _ in range(4):
                step(state, x)
                assert double(nv.array(x)) == 1 + is_disabled
        finally:
            nv.enable_compile()
        assert counted.runs == runs
    assert state["total"] == 12
