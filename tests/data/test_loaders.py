"""Our loaders, and the batches of others. tests/peers has PyTorch's and Hugging Face's own."""

import threading
from collections import UserDict
from itertools import islice

import numpy as np
import pytest
from helpers import Counted

import nuvec as nv
from nuvec.data import Batches, Prefetch

ROWS = np.arange(10)


def epoch(loader):
    return [batch.tolist() for batch in loader]


def test_each_epoch_has_every_row_once_in_a_new_order():
    loader = Prefetch(Batches({"x": nv.array(ROWS)[:, None] * 2, "y": ROWS, "mask": None}, 4, shuffle=True))
    first, second = ([(batch["x"], batch["y"]) for batch in loader] for _ in range(2))
    for batches in (first, second):
        x, y = map(nv.concat, zip(*batches, strict=True))
        assert sorted(y.tolist()) == ROWS.tolist() and x[:, 0].tolist() == (2 * y).tolist()
    assert (
        len(loader) == 3 and [len(y) for _, y in first] == [4, 4, 2] and first[0][1].tolist() != second[0][1].tolist()
    )


def test_the_order_follows_the_seed_or_the_key_and_the_epoch():
    assert epoch(Batches(ROWS, 4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert epoch(Batches(ROWS[:0], 4, shuffle=True)) == []
    orders = []
    for wrap in (iter, Prefetch):
        nv.random.seed(1)
        orders.append(epoch(wrap(Batches(ROWS, 4, shuffle=True))))
    assert orders[0] == orders[1]
    whole, resumed = (Batches(ROWS, 4, shuffle=True, key=nv.random.key(0)) for _ in range(2))
    resumed.epoch = 1
    assert epoch(whole) != epoch(whole) == epoch(resumed)


def test_prefetch_works_ahead_and_raises_in_turn():
    is_ahead = threading.Event()

    def items():
        yield {"x": ROWS, "names": np.array(["a"])}
        is_ahead.set()
        raise OSError("unreadable")

    loader = iter(Prefetch(items()))
    assert isinstance(next(loader)["x"], nv.Array) and is_ahead.wait(60)
    with pytest.raises(OSError, match="unreadable"):
        next(loader)


def test_prefetch_runs_the_source_with_the_loops_settings():
    with nv.default_dtype(nv.float64):
        assert [x.dtype for x in Prefetch(nv.ones(1) for _ in range(1))] == [nv.float64]


def test_a_further_loop_over_an_iterator_skips_nothing():
    loader = Prefetch(map(int, "012x45"))
    assert next(iter(loader)) == 0 and list(islice(loader, 2)) == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        list(loader)
    assert list(loader) == [4, 5] and not list(loader)


def test_a_hand_written_iterator_that_does_not_rewind_skips_nothing():
    class Onward:
        rest = iter(range(4))

        def __iter__(self):
            """It goes on."""
            return self

        def __next__(self):
            return next(self.rest)

    loader = Prefetch(Onward())
    assert next(iter(loader)) == 0 and list(loader) == [1, 2, 3]


def test_an_iterator_that_rewinds_gives_each_epoch_whole():
    class Rewinding:
        def __iter__(self):
            self.rest = iter(range(4))
            return self

        def __next__(self):
            return next(self.rest)

    loader = Prefetch(Rewinding())
    assert next(iter(loader)) == 0 and list(loader) == list(loader) == [0, 1, 2, 3]


def test_prefetch_keeps_each_item_as_it_was():
    other = threading.Event()

    def items():
        own, host = nv.zeros(1), np.zeros(1)
        for number in range(2):
            own[0] = host[0] = number
            yield {"own": own, "host": host, "names": np.array(["a"]), "other": other}

    first, second = Prefetch(items())
    assert [item[name].item() for item in (first, second) for name in ("own", "host")] == [0, 0, 1, 1]
    assert first["names"] == ["a"] and first["other"] is other


def test_a_loop_that_is_left_ends_its_thread():
    before = set(threading.enumerate())
    for _ in Prefetch(iter(int, 1)):
        (worker,) = set(threading.enumerate()) - before
        break
    worker.join(60)
    assert not worker.is_alive()


class Tensor:
    """Another library's."""

    def __init__(self, values):
        self.__dlpack_device__, self._values = values.__dlpack_device__, values

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)


def test_tensors_and_mappings_go_into_compiled_calls():
    def add(total, batch, scale):
        total += (batch.ids * batch["mask"] * scale[0]).sum()

    total, step = nv.array(0), nv.compile_mut(counted := Counted(add))
    for start in range(4):
        batch = UserDict(ids=Tensor(ROWS + start), mask=ROWS % 2)
        step(total, batch, scale=[Tensor(np.array(2))])
    assert total == 2 * sum(25 + 5 * start for start in range(4)) and counted.runs == 1
    assert "multiply" in step.explain(total, batch, scale=[Tensor(np.array(2))])


def test_a_mapping_is_read_by_its_own_rules():
    class Doubling(dict):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    assert nv.compile(lambda batch: batch["x"])(Doubling(x=ROWS)).tolist() == (2 * ROWS).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Batches((ROWS, ROWS[1:]), 2), "first axes have one size"),
        (lambda: Batches((ROWS, ROWS.tolist()), 2), "int at '1.0', which has no rows"),
        (lambda: Batches(ROWS, 0), "batch_size must be at least 1"),
        (lambda: Batches(ROWS, 2, key=nv.random.key(0)), "needs shuffle=True"),
        (lambda: Prefetch(3), "needs an iterable"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
