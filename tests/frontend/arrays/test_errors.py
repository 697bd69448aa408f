"""Errors at the call, and failed arrays."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from op_table import ROWS
from ways import both_ways

import nuvec as nv

# Their rows ask the argument for its dtype or device themselves.
READ_ONLY_A_TYPE = {"zeros", "ones", "full", "empty", "arange", "linspace", "eye", "to_device"}
READ_ONLY_A_TYPE |= {"identity", "tri", "tril_indices", "triu_indices", "diag_indices", "indices", "fromfunction"}
READ_ONLY_A_TYPE |= {"hanning", "hamming", "blackman", "bartlett", "logspace", "geomspace"}
READ_ONLY_A_TYPE |= {"fft.fftfreq", "fft.rfftfreq"}


def failed():
    with nv.deferred_errors():
        return nv.ones((2, 3)) @ nv.ones((4, 5))


def failed_on_evaluation():
    x = nv.ones(3)[nv.array([1, 8])]
    with pytest.raises(IndexError):
        x.eval()
    return x


@both_ways
def test_an_error_gives_the_op_the_shapes_and_a_fix(way):
    with pytest.raises(ValueError, match=r"^matmul: shapes \(2, 3\) and \(4, 5\).*transpose or reshape") as raised:
        way(nv.matmul)(nv.ones((2, 3)), nv.ones((4, 5)))
    assert isinstance(raised.value, nv.Error)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.op_name, str(copy)) == (type(raised.value), "matmul", str(raised.value))


def test_a_number_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError, match="add: 300 does not fit int8"):
        nv.ones(2, nv.int8) + 300
    with pytest.raises(ValueError, match="no negative powers"):
        nv.arange(3) ** -1


@pytest.mark.parametrize(
    "call",
    [
        lambda: nv.zeros((0, 2**70)),
        lambda: nv.zeros((1,) * 70),
        lambda: nv.zeros(2, "i4,,"),
        lambda: nv.arange(0, 1e300, 1e-300),
        lambda: nv.diag(nv.ones(2), 2**30),
        lambda: nv.var(nv.ones(2), ddof="1"),
        lambda: nv.linalg.norm(nv.ones((2, 2)), [1]),
        lambda: nv.asarray(np.ones(2, ">f4"), copy=False),
        lambda: nv.set_default_dtype(None),
    ],
)
def test_odd_arguments_get_our_own_errors(call):
    with pytest.raises(nv.Error):
        call()


def test_an_unknown_operand_gets_its_turn():
    class Other:
        def __radd__(self, x):
            return "mine"

    assert nv.ones(2) + Other() == "mine"
    assert (nv.ones(2) == "text") is False


def test_a_failed_array_remembers_the_op_and_the_line():
    with nv.deferred_errors():
        x, line = nv.ones(2) + nv.ones(3), inspect.currentframe().f_lineno
    assert x.is_failed()
    assert "failed" in repr(x)
    with pytest.raises(ValueError, match=rf"^add: .*test_errors\.py:{line}\)"):
        x.check()
    good = nv.ones(2)
    assert good.check() is good


@pytest.mark.parametrize(
    "read", [nv.eval, nv.Array.item, nv.Array.tolist, float, bool, str, np.asarray, np.from_dlpack]
)
def test_reading_a_failed_array_raises(read):
    with pytest.raises(ValueError, match=r"^matmul"):
        read(failed())


@pytest.mark.parametrize(("make", "op_name"), [(failed, "matmul"), (failed_on_evaluation, "index")])
def test_every_op_passes_a_failure_on(make, op_name):
    bad = make()
    for row in ROWS:
        args = row.samples(row.dtypes[-1])[0]
        first = row.op == "sparse.csr_array"  # its constructor gives no array that could fail, so it raises
        for position in range(first, 0 if row.op in READ_ONLY_A_TYPE else len(args)):
            results = row.function(*(bad if i == position else nv.array(x) for i, x in enumerate(args)))
            for result in nv.tree.leaves(results):
                assert result.is_failed(), row
                with pytest.raises(nv.Error, match=f"^{op_name}"):
                    result.check()


def test_the_first_error_is_kept():
    with nv.deferred_errors():
        later = nv.reshape(failed(), (7, 7)) + nv.ones(2).sum(5)
    with pytest.raises(ValueError, match=r"^matmul"):
        later.check()


def test_parts_of_a_failed_array_can_be_unpacked():
    first, second = nv.split(failed(), 2)
    third, fourth = nv.broadcast_arrays(failed(), nv.ones(2))
    assert all(x.is_failed() for x in (first, second, third, fourth))


def test_a_failure_in_place_sticks_to_the_handle_only_when_deferred():
    x = nv.zeros(2)
    with pytest.raises(IndexError):
        x[5] = 1
    assert x.tolist() == [0, 0]
    with nv.deferred_errors():
        x[5] = 1
    x += 1
    assert x.is_failed()


def test_a_compiled_function_of_a_failed_array_is_failed_and_not_cached():
    f = nv.compile(lambda x, y: (x * 2, y + 1))
    bad, good = f(failed(), nv.ones(2))
    assert (bad.is_failed(), good.tolist(), f.cache_info().currsize) == (True, [2, 2], 0)


def test_a_failure_found_by_evaluating_sticks_to_what_depends_on_it():
    table = nv.arange(3.0) * 2
    picked = table[nv.array([5])]
    result = picked + 1
    assert not result.is_failed()
    for _ in range(2):
        with pytest.raises(IndexError, match="index 5"):
            result.tolist()
    assert [x.is_failed() for x in (picked, result, result * 2, table)] == [True, True, True, False]
    assert table.tolist() == [0, 2, 4]


def test_deferring_ends_with_its_block_and_stays_on_its_thread():
    def invalid():
        return nv.ones(2) + nv.ones(3)

    with nv.deferred_errors(), ThreadPoolExecutor(1) as pool:
        with nv.deferred_errors():
            assert invalid().is_failed()
        assert invalid().is_failed()
        assert isinstance(pool.submit(invalid).exception(), ValueError)
    with pytest.raises(ValueError, match="broadcast"):
        invalid()


def test_a_call_without_a_result_raises_even_when_deferred():
    with nv.deferred_errors():
        for call, argument in [
            (nv.random.seed, 0.5),
            (nv.random.set_state, nv.ones(2)),
            (nv.random.set_state, failed()),
        ]:
            with pytest.raises(nv.Error):
                call(argument)


def test_failure_passes_through_transformers_clipping_and_tangents():
    with nv.deferred_errors():
        bad = nv.ones(2) + nv.ones(3)
    results = [
        nv.nn.TransformerEncoder(1, 4, 2)(bad),
        nv.optim.clip_grad_norm([nv.ones(2), bad], 1.0),
        nv.optim.clip_grad_value([bad], 1.0),
        nv.jvp(nv.sin, [bad], [nv.ones(2)]),
        nv.jvp(nv.sin, [nv.ones(2)], [bad])[1],
    ]
    assert all(x.is_failed() for x in nv.tree.leaves(results))


@pytest.mark.parametrize(
    "call",
    [
        lambda: nv.array(range(10**15)),
        lambda: nv.array([range(10**30)]),
        lambda: nv.sum([[[0.0] * 10**5] * 10**5] * 10**5),
        lambda: nv.ones(2)[range(10**15)],
        lambda: nv.zeros(range(10**15)),
        lambda: nv.ones(2).transpose(range(10**15)),
        lambda: nv.zeros((10**12, 0)).tolist(),
    ],
)
def test_sequences_that_cannot_fit_are_refused_before_they_are_walked(call):
    with pytest.raises(MemoryError) as raised:
        call()
    assert isinstance(raised.value, nv.Error)
