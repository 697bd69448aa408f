"""Every rank runs the named checks, or all of them, in order. The first that fails ends the job."""

import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec import autograd, nn
from nuvec import distributed as dist
from nuvec.distributed import link
from nuvec.distributed.exchange import Exchange

WORLD = dist.init(strict=True)
RANK, SIZE = WORLD.rank(), WORLD.size()
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE
HALVES = [nv.float16, nv.bfloat16]
EXACT = [nv.bool_, nv.int8, nv.uint8, nv.int16, nv.uint16, nv.int32, nv.uint32, nv.int64, nv.uint64]
DTYPES = [*EXACT, *HALVES, nv.float32, nv.float64, nv.complex64, nv.complex128]

ran = []  # the names of the collectives that have run
_run = Exchange.run
Exchange.run = lambda self, *arguments: ran.append(self.name) or _run(self, *arguments)


def everyones(shape, dtype):
    values = np.random.default_rng(0).standard_normal((SIZE, *shape)) * 100
    if dtype in EXACT:
        return values > 50 if dtype is nv.bool_ else values.astype(np.int64).astype(dtype)
    return (values + 1j * values[::-1] if np.dtype(dtype).kind == "c" else values).astype(dtype)


def in_order(every):
    wide = every.astype(np.float32) if every.dtype in HALVES else every
    return np.asarray(np.add(wide[0], wide[1]) if SIZE == 2 else np.add(np.add(wide[0], wide[2]), wide[1]))


def check_every_dtype_and_size():
    link.PIECE_BYTES, before = 1000, link.PIECE_BYTES
    for dtype in DTYPES:
        for shape in [(), (0, 2), (1,), (SIZE, 5), (SIZE * 2, 301)]:
            every = everyones(shape, dtype)
            x, total = nv.array(every[RANK], dtype), in_order(every).astype(dtype)
            assert_same(dist.all_sum(x), total)
            assert_same(dist.all_gather(x), np.concatenate(every) if shape else every)
            assert_same(dist.broadcast(x, SIZE - 1), every[-1])
            dist.send(x, AFTER)
            assert_same(dist.recv_like(x, BEFORE), every[BEFORE])
            if len(shape) == 2:
                assert_same(dist.sum_scatter(x), np.split(total, SIZE)[RANK])
                assert_same(dist.all_gather(x.T), np.concatenate(every.swapaxes(1, 2)))
            if every.dtype.kind != "c":
                assert_same(dist.all_max(x), every.max(0))
                assert_same(dist.all_min(x), every.min(0))
    link.PIECE_BYTES = before
    every = everyones((100_003,), nv.float32)
    assert_same(dist.all_sum(every[RANK]), nv.sum(nv.array(every), axis=0))
    odd = np.where(np.arange(SIZE) == RANK, np.nan, 1).astype(np.float32)
    assert np.isnan(dist.all_max(odd).tolist()).all() and np.isnan(dist.all_min(odd).tolist()).all()


def check_dtypes_when_compiled():
    for dtype in [nv.bfloat16, nv.complex64, nv.bool_]:
        every = everyones((SIZE, 2), dtype)

        def ops(x):
            dist.send(x, AFTER)
            return dist.recv(x.shape, x.dtype, BEFORE), dist.all_sum(x), dist.all_gather(x[:0])

        got, total, empty = (nv.compile(ops) if RANK else ops)(nv.array(every[RANK], dtype))
        assert_same(got, every[BEFORE])
        assert_same(total, in_order(every).astype(dtype))
        assert empty.shape == (0, 2)


def check_trees_in_buckets():
    every = {name: everyones(shape, dtype) for name, shape, dtype in [
        ("a", (7, 3), nv.float32), ("b", (5,), nv.bfloat16), ("c", (), nv.float32), ("d", (9,), nv.int32),
        ("e", (33,), nv.float32), ("f", (4,), nv.float64),
    ]}  # fmt: skip
    tree = {name: nv.array(x[RANK], x.dtype) for name, x in every.items()}
    for limit, calls in [(0, 5), (100, 4), (1 << 25, 3)]:
        ran.clear()
        mean = nn.average_gradients({**tree, "frozen": nv.Param(nv.ones(2), True), "none": None}, None, limit)
        assert len(ran) == calls and mean["none"] is None and mean["frozen"].frozen
        for name, x in every.items():
            assert_same(mean[name], x[RANK] if name == "d" else (in_order(x) / SIZE).astype(x.dtype))
    assert dist.average_gradients([]) == [] and dist.average_gradients(float(RANK)).item() == (SIZE - 1) / 2
    models = [nv.random.seed(rank) or nn.Linear(3, 2) for rank in range(SIZE)]
    copy = dist.broadcast({"model": models[RANK], "rate": 0.1}, 1)
    assert_same(copy["model"].weight, models[1].weight)
    assert isinstance(copy["model"].bias, nv.Param) and dist.broadcast(RANK + 5).item() == 5


def check_groups():
    reverse, parity = WORLD.split(0, SIZE - RANK), WORLD.split(RANK % 2)
    assert (reverse.rank(), reverse.size()) == (SIZE - 1 - RANK, SIZE)
    assert dist.all_gather(RANK, group=reverse).tolist() == list(range(SIZE))[::-1]
    assert dist.broadcast(RANK, group=reverse).item() == SIZE - 1
    gather = nv.compile(lambda x, group: dist.all_gather(x, group=group))
    assert gather(nv.array(RANK), parity).tolist() == list(range(RANK % 2, SIZE, 2))
    assert gather(nv.array(RANK), WORLD).tolist() == list(range(SIZE))
    assert parity.split(RANK).size() == 1 and dist.init() == WORLD


def check_program_order():
    def program(x):
        first, _, _ = dist.all_sum(x), dist.all_sum(x), dist.all_max(nv.ones(2))
        dist.send(x * 2, AFTER)
        got, last = dist.recv(x.shape, x.dtype, BEFORE), dist.all_sum(x * 3)
        same_each_step = nv.scan(lambda c, _: (c + dist.all_sum(x), None), x * 0, None, length=3)[0]
        nv.fori_loop(0, 2, lambda i, c: [dist.all_min(i), c][1], x)
        nv.cond(x[0] >= 0, lambda: [dist.all_gather(x), None][1], lambda: None)
        return [last, got, first, same_each_step] if RANK else []

    total, x = SIZE * (SIZE - 1) / 2, nv.full(3, RANK, nv.float32)
    order = ["all_sum", "all_sum", "all_max", "send", "recv", *["all_sum"] * 4, "all_min", "all_min", "all_gather"]
    ran.clear()
    assert len(nv.eval_shape(program, x)) == (4 if RANK else 0)
    nv.compile(program).explain(x)
    with pytest.raises(nv.Error, match="traced array cannot be read"):
        nv.compile(lambda: dist.all_sum(1.0).item())()
    assert not ran
    ways = [program, nv.compile(program), nv.compile(nv.checkpoint(nv.compile(program)))]
    for turn in range(len(ways)):
        results = ways[(turn + RANK) % len(ways)](x)
        assert ran == order
        assert not RANK or [y[0].item() for y in results] == [3 * total, 2 * BEFORE, total, 3 * total]
        ran.clear()


# The first axis is that of the ranks: all of them in the oracle, and only this one in the job.
REAL = SimpleNamespace(
    sum=dist.all_sum,
    max=dist.all_max,
    min=dist.all_min,
    mean=dist.average_gradients,
    broadcast=lambda x: dist.broadcast(x, 1),
    gather=lambda x: dist.all_gather(x[0])[None],
    scatter=lambda x: dist.sum_scatter(x[0])[None],
)
ORACLE = SimpleNamespace(
    **{n: lambda x, n=n: nv.broadcast_to(getattr(nv, n)(x, axis=0), x.shape) for n in ("sum", "max", "min", "mean")},
    broadcast=lambda x: nv.broadcast_to(x[1], x.shape),
    gather=lambda x: nv.broadcast_to(x.reshape(-1), (SIZE, x.size)),
    scatter=lambda x: nv.sum(x, axis=0).reshape(SIZE, -1),
)
POINT = everyones((4,), nv.float32) / 200
POINT[:, 0] = 0.25  # a tie


def assert_like_oracle(name, real, oracle, way=lambda f: f):
    """The ranks are on the last axis but one of a transform's result."""
    want = np.asarray(TRANSFORMS[name](oracle, nv.array(POINT)))[..., RANK : RANK + 1, :]
    got = way(TRANSFORMS[name])(real, nv.array(POINT[RANK : RANK + 1]))
    np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5, err_msg=name)


def loss_of(f):
    return lambda x: nv.sum((y := f(x)) * y * x[:, 1:2])


TRANSFORMS = {
    "grad": lambda f, x: nv.grad(loss_of(f))(x),
    "jvp": lambda f, x: nv.jvp(f, (x,), (x * x[:, 1:2],))[1],
    "second": lambda f, x: nv.grad(lambda x: nv.sum(nv.grad(loss_of(f))(x) * x))(x),
    "vmap of grad": lambda f, x: nv.vmap(nv.grad(loss_of(f)))(nv.stack([x, x * x])),
    "grad of vmap": lambda f, x: nv.grad(loss_of(lambda x: nv.vmap(f)(nv.stack([x, x * x])).sum(0)))(x),
}


def of_squares(ops, name):
    return lambda x: getattr(ops, name)(nv.tile(x * x, (1, SIZE if name == "scatter" else 1)))


def check_derivatives_of_each_op():
    for name in vars(REAL):
        for transform in TRANSFORMS:
            assert_like_oracle(transform, of_squares(REAL, name), of_squares(ORACLE, name))


def spellings(ops):
    """Ways to write the same two steps."""

    def step(x):
        return x * ops.sum(x * x) / 4 + x

    def counted(state):
        return state[0] + 1, step(state[1])

    def scanned(f, x, length):
        return nv.scan(lambda x, _: (f(x), None), x, None, length=length)[0]

    def other(x):
        return ops.max(x)

    return {
        "plain": lambda x: step(step(x)),
        "checkpoint": lambda x: nv.checkpoint(step)(nv.checkpoint(step)(x)),
        "compile": nv.compile(lambda x: scanned(nv.checkpoint(step), x, 2)),
        "after a loop": lambda x: step(nv.custom_function(step)(scanned(lambda x: x, x, 2))),
        "scan": lambda x: scanned(step, x, 2),
        "cond": lambda x: scanned(lambda x: nv.cond(x[0, 0] > 0, step, other, x), x, 2),
        "while": lambda x: nv.while_loop(lambda state: state[0] < 2, counted, (0, x), max_steps=3)[1],
    }


def assert_nothing_communicates_twice(names, way):
    """For first derivatives rank 0 writes the steps out, so any other order of collectives is an error."""
    for spelling in spellings(REAL):
        for name in names:
            ran.clear()
            real = spellings(REAL)[spelling if RANK or name not in ("grad", "jvp") else "plain"]
            assert_like_oracle(name, real, spellings(ORACLE)["plain"], way if RANK else lambda f: f)
            examples = 2 if spelling == "cond" and "vmap" in name else 1  # each takes its own branch
            assert ran.count("all_sum") == 2 * examples, (name, spelling, ran)


def check_derivatives_never_communicate_twice():
    assert_nothing_communicates_twice(["grad"], nv.compile)
    assert_nothing_communicates_twice(["grad", "jvp"], lambda f: f)


def long_check_higher_derivatives():
    for way in (nv.compile, lambda f: f):
        assert_nothing_communicates_twice(TRANSFORMS, way)


def check_a_loop_whose_condition_communicates():
    def grown(x):
        return nv.while_loop(lambda x: dist.all_max(x) < 4, dist.all_sum, x, max_steps=5)

    value, slope = nv.value_and_grad(grown)(1.0)
    assert value.item() == slope.item() == SIZE**2


def check_a_custom_rule_may_communicate():
    enter = nv.custom_function(lambda x: x)
    enter.vjp(lambda x, cotangent, result: dist.all_sum(cotangent))
    leave = nv.custom_function(lambda x: dist.all_sum(x))
    leave.vjp(lambda x, cotangent, result: cotangent)
    slope = nv.grad(lambda x: nv.sum(leave(enter(x) * (RANK + 1))))
    ran.clear()
    assert (nv.compile(slope) if RANK else slope)(nv.ones(2)).tolist() == [SIZE * (SIZE + 1) / 2] * 2
    assert ran == ["all_sum"] * 2


def check_variables():
    want = TRANSFORMS["grad"](spellings(ORACLE)["plain"], nv.array(POINT))[RANK : RANK + 1]
    for _ in range(10):  # the last passes are compiled
        ran.clear()
        x = autograd.trained(POINT[RANK : RANK + 1])
        loss = loss_of(spellings(REAL)["plain"])(x)
        loss.backward()
        np.testing.assert_allclose(x.grad, want, rtol=2e-4, atol=2e-5)
        assert ran == ["all_sum"] * 2 + ["the backward pass of all_sum"] * 2
    loss = nv.sum(dist.all_sum(x))
    for replay in (loss.forward, lambda: autograd.Graph(x, loss)):
        with pytest.raises(nv.Error, match="cannot be replayed"):
            replay()


def check_a_broadcast_model_is_a_leaf_of_its_graph():
    first = nn.Linear(2, 1)
    model, x = dist.broadcast(first), autograd.tracked(nv.full((1, 2), RANK + 1.0))
    loss = nv.sum(model(x))
    loss.forward()
    loss.backward()
    assert dist.average_gradients(model.weight.grad).tolist() == [[(SIZE + 1) / 2] * 2]
    assert first.weight.grad is None or not nv.any(first.weight.grad)


def check_vmap():
    def shifted(x):
        dist.send(x, AFTER)
        return dist.recv_like(x, BEFORE) + dist.all_sum(nv.ones(())) * 2

    ran.clear()
    assert nv.vmap(shifted)(nv.full((4, 1), RANK)).tolist() == [[BEFORE + 2 * SIZE]] * 4
    assert ran == ["send", "recv", "all_sum"]


def check_what_has_no_derivative():
    with pytest.raises(nv.Error, match="send: no derivative flows to another rank"):
        nv.grad(lambda x: [dist.send(x, AFTER), x][1])(1.0)
    with pytest.raises(nv.Error, match="pass max_steps"):
        nv.jvp(lambda x: nv.while_loop(lambda x: x < 5, dist.all_sum, x), (1.0,), (1.0,))


def check_disagreements():
    def fails(op, *sides):
        with pytest.raises(ValueError, match="the ranks disagree") as caught:
            op()
        assert all(side in str(caught.value) for side in sides), caught.value
        assert dist.all_sum(1).item() == SIZE

    odd, x = RANK == SIZE - 1, nv.ones((2, 3))
    fails(lambda: dist.all_sum(x.T if odd else x), "(2, 3)", "(3, 2)", f"rank {SIZE - 1}")
    fails(lambda: nv.compile(dist.all_gather)(x[:0] if odd else x), "(2, 3)", "(0, 3)")
    fails(lambda: dist.all_sum(x.astype(nv.int32) if odd else x), "float32", "int32")
    fails(lambda: (dist.all_max if odd else dist.all_sum)(x), "all_max", "all_sum")
    fails(lambda: dist.broadcast(x, int(odd)), "from rank 0", "from rank 1")
    fails(lambda: dist.broadcast({"x": x, "step": int(odd)}), "step = 0", "step = 1")
    fails(lambda: dist.average_gradients({"a": x, "b": x} if odd else {"b": x, "a": x}), "a float32", "b float32")
    fails(lambda: dist.average_gradients([x] * (1 + odd), all_reduce_size=0), "of 1 array", "of 2 array")
    fails(lambda: dist.average_gradients([x] * odd), "no arrays", "(2, 3)")
    fails(lambda: dist.average_gradients({"x": x, "loss": odd / 2}), "loss = 0.0", "loss = 0.5")
    fails(lambda: WORLD.split(0) if odd else dist.all_sum(x), "split", "all_sum")
    backward = nv.vjp(dist.all_sum, x)[1]
    fails(lambda: backward(x) if odd else dist.all_sum(x), "in the backward pass of all_sum", "in all_sum")
    if SIZE == 2:
        fails(lambda: dist.send(x, 0) if odd else dist.recv((6,), nv.float32, 1), "(2, 3)", "(6,)")
        fails(lambda: dist.send(x, 0) if odd else dist.all_sum(x), "send", "all_sum")
        fails(lambda: dist.recv_like(x, AFTER), "rank 0 is in recv", "rank 1 is in recv")


def gpu_check():
    every = everyones((2, 3), nv.float32)
    x = nv.array(every[RANK], device=nv.gpu())

    def ops(x):
        dist.send(x, AFTER)
        return dist.recv_like(x, BEFORE), dist.all_sum(x), nv.grad(lambda x: nv.sum(dist.all_gather(x)))(x)

    results = (nv.compile(ops) if RANK else ops)(x)
    assert all(y.device == x.device != nv.cpu() for y in results)
    assert_same(nv.tree.to_device(results, nv.cpu()), (every[BEFORE], in_order(every), np.full_like(every[0], SIZE)))
    assert [y.device for y in dist.average_gradients([x, nv.ones(2)])] == [x.device, nv.cpu()]


def long_check_past_two_gibibytes():
    x = nv.broadcast_to(nv.full(1 << 16, RANK + 1, nv.uint8), ((1 << 15) + 1, 1 << 16))
    total = np.asarray(dist.all_sum(x))
    assert total.nbytes > 1 << 31 and total.min() == total.max() == 3
    del total
    got = dist.send(x, 1) if RANK == 0 else dist.recv_like(x, 0)
    assert RANK == 0 or np.asarray(got).min() == np.asarray(got).max() == 1


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in globals() if name.startswith("check_")]:
        globals()[name]()
        sys.stdout.write(f"{name} {time.process_time():.1f}\n")
    sys.stdout.write(f"rank {RANK} passed\n")
