"""Arrays past 2**31 elements, and sizes, strides and indices that overflow 64 bits."""

import numpy as np
import pytest
from ways import plain_and_compiled

import nuvec as nv
from nuvec._core.base.limits import host_memory

N = 2**31 + 4099
LARGEST = 2**63 - 1
MARKS = {3: 1, 2**31 - 1: -7, 2**31: 2, 2**31 + 1000: 9, N - 1: 3}


def zeros(length, dtype, marks):
    """Pages that are never written take no memory."""
    try:
        values = np.zeros(length, dtype)
    except MemoryError:
        pytest.skip("the system does not lend that much address space")
    values[list(marks)] = list(marks.values())
    return values


def spread(x, *shape):
    return nv.broadcast_to(x[1], shape)


@plain_and_compiled
def test_places_past_two_to_the_31_are_read(way):
    values, places = zeros(N, np.int8, MARKS), np.array([*MARKS, -1, -N + 3])

    def f(xp, x, places):
        rows = x[: 2**31 + 2048].reshape(-1, 1024)
        return x[places], x[::-1][places], xp.cumsum(x[:: 2**30]), xp.sort(rows[:: 2**20, 1000]), rows[-3:].max(0)

    x = nv.asarray(values, copy=False)
    got = way(lambda *args: f(nv, *args))(x, nv.array(places))
    for result, want in zip(got, f(np, values, places), strict=True):
        np.testing.assert_array_equal(result, want)


def test_a_kernel_counts_past_two_to_the_32():
    rows, columns = 2**16 + 1, 2**16 + 3
    counts = nv.compile(lambda x: (spread(x, rows * columns).sum(dtype=nv.uint8), spread(x, rows, columns).max(1)[-1]))
    assert [n.item() for n in counts(nv.array([0, 5], nv.uint8))] == [5 * rows * columns % 256, 5]


TOO_LARGE = {
    "a broadcast": lambda x: (spread(x, 2**32, 1) + spread(x, 2**32)).sum(),
    "a broadcast in bytes only": lambda x: (spread(x, 2**31, 1) + spread(x, 2**31)).sum(0),
    "a temporary": lambda x: nv.sort(spread(x, 2**24, 1) * spread(x, 2**23))[0, 0],
    "an empty broadcast": lambda x: spread(x, 2**40, 1, 1) + spread(x, 2**40, 1) + spread(x, 0),
    "a product": lambda x: spread(x, 2**32, 1) @ spread(x, 1, 2**32),
    "a batch": lambda x: nv.vmap(lambda _: nv.exp(spread(x, 2**32)))(spread(x, 2**32)),
    "a pad": lambda x: nv.pad(x.reshape(2, 3), 2**31),
    "a convolution's pad": lambda x: nv.conv1d(x.reshape(1, 6, 1), x.reshape(2, 3, 1), stride=2**62, padding=2**62),
    "a scan's rows": lambda x: nv.scan(lambda c, _: (c + 1, c), x, None, length=2**61)[1],
    "a loop's record": nv.grad(lambda x: nv.while_loop(lambda c: c[1] < 3, lambda c: c * c + 1, x, 2**62).sum()),
}


@plain_and_compiled
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_that_no_memory_holds_is_refused(way, name):
    with pytest.raises(MemoryError) as raised:
        nv.eval(way(TOO_LARGE[name])(nv.arange(6.0)))
    assert isinstance(raised.value, nv.Error)


@plain_and_compiled
def test_strides_and_steps_that_are_never_taken_may_have_any_size(way):
    def f(x):
        return [
            nv.as_strided(x, (1, 2), (2**70, 1), 3) + 1,
            nv.as_strided(x, (2, 1), (1, -(2**63)), 4).T @ nv.as_strided(x, (2, 1), (2, 2**62)),
            nv.as_strided(x, (0, 2), (2**62, 2**62), 2**62) + 1,
            nv.grad(lambda x: nv.as_strided(x, (1, 2), (2**70, 1)).sum() + x[:: -(2**70)].sum())(x),
            x.at[1::LARGEST].set(9),
            nv.while_loop(lambda c: c < 3, lambda c: c + 1, x[0], max_steps=2**64),
            nv.conv1d(x.reshape(1, 6, 1), x[:3].reshape(1, 3, 1), stride=2**62),
        ]

    want = [[[4, 5]], [[10]], [], [1, 1, 0, 0, 0, 1], [0, 9, 2, 3, 4, 5], 3, [[[5]]]]
    assert [y.tolist() for y in way(f)(nv.arange(6.0))] == want


@plain_and_compiled
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[i],
        lambda x, i: x[i, i],
        lambda x, i: x.at[i].add(1),
        lambda x, i: nv.dynamic_update_slice(x, x[:1], (i[0], 0)),
    ],
    ids=["rows", "elements", "scatter", "slice"],
)
def test_an_index_whose_offset_would_wrap_around_is_refused(way, f):
    for index in (2**62, LARGEST, -LARGEST - 1, 2**32, 2**64 - 1):
        with pytest.raises(IndexError):
            nv.eval(way(f)(nv.ones((2, 4)), nv.array(np.array([index]))))


def _sparse(x):
    values = np.asarray(x).reshape(-1)
    places = np.flatnonzero(values.view(np.bool_))
    return dict(zip(places.tolist(), values[places].tolist(), strict=True))


_ROWS = 2**31 // 4096 + 1  # which leave out the last three elements
# A function of the marked array, how to read its result, and what that must give.
WHOLE = {
    "element-wise": (lambda x: x * x, _sparse, {place: n * n for place, n in MARKS.items()}),
    "a reversed view": (lambda x: -x[::-1], _sparse, {N - 1 - place: -n for place, n in MARKS.items()}),
    "a strided view": (lambda x: nv.sign(x[::2]), _sparse, {2**30: 1, 2**30 + 500: 1, N // 2: 1}),
    "sum": (lambda x: x.sum(dtype=nv.int8), int, sum(MARKS.values())),
    "any": (lambda x: (x == 3).any(), bool, True),
    "max": (lambda x: x.max(), int, 9),
    "argmax": (lambda x: x.argmax(), int, 2**31 + 1000),
    "by columns": (lambda x: x[:-3].reshape(_ROWS, -1).max(0), _sparse, {0: 2, 3: 1, 1000: 9}),
    "by rows": (lambda x: x[:-3].reshape(_ROWS, -1).max(1), _sparse, {0: 1, _ROWS - 1: 9}),
    "scatter": (lambda x: x.at[nv.array([N - 1, N - 2, -1])].add(2), _sparse, MARKS | {N - 2: 2, N - 1: 7}),
    "concatenation": (lambda x: nv.concat([x[4:], x[:4]]), _sparse, {(p - 4) % N: n for p, n in MARKS.items()}),
    "top_k": (lambda x: nv.stack(nv.top_k(x, 2)), nv.Array.tolist, [[9, 3], [2**31 + 1000, N - 1]]),
}


@pytest.fixture
def _room():
    if host_memory()[1] < 10 << 30:
        pytest.skip("needs 10 GiB of free memory")


@pytest.mark.long
@pytest.mark.usefixtures("_room")
@plain_and_compiled
class TestEveryElement:
    @pytest.mark.parametrize("name", WHOLE)
    def test_op(self, way, name):
        f, read, want = WHOLE[name]
        assert read(way(f)(nv.asarray(zeros(N, np.int8, MARKS), copy=False))) == want

    def test_cumsum(self, way):
        sums = np.asarray(way(lambda x: nv.cumsum(spread(x, N // 16, 16), 1, nv.uint32))(nv.ones(2, nv.uint32)))
        assert (sums[::-4099] == np.arange(1, 17)).all()  # longer rows would take another GiB for their totals

    def test_products(self, way):
        marks = {5: 1, 2**31 + 7: 2, 2**31 + 4095: 3}
        x = nv.asarray(zeros(_ROWS * 4096, np.float32, marks).reshape(_ROWS, 4096), copy=False)
        w = np.arange(4096 * 20, dtype=np.float32).reshape(4096, 20)
        rows, column, far = way(lambda x, w: (x @ w[:, :2], x.T @ x[:, 7], x[:: 2**14] @ w))(x, nv.array(w))
        np.testing.assert_array_equal(far[-1], 2 * w[7] + 3 * w[4095])
        np.testing.assert_array_equal(np.asarray(rows)[[0, -1]], [w[5, :2], far[-1, :2]])
        assert (column[7].item(), column[4095].item(), column.sum().item()) == (4, 6, 10)


@pytest.mark.long
@pytest.mark.usefixtures("_room")
def test_counts_and_draws_of_every_element():
    """Only compiled, since the 64-bit temporaries would take 16 GiB each."""
    key, x = nv.random.key(1), nv.asarray(zeros(N, np.int8, MARKS), copy=False)
    assert nv.compile(lambda x: nv.count_nonzero(x == 0))(x).item() == N - len(MARKS)
    drawn = np.asarray(nv.compile(lambda key: nv.random.bits((N,), nv.uint8, key=key))(key))
    np.testing.assert_array_equal(drawn[:4099], nv.random.bits((4099,), nv.uint8, key=key))
    assert abs(drawn[2**31 :].mean() - 127.5) < 6
    assert (drawn[2**31 :] == drawn[:4099]).mean() < 0.02
