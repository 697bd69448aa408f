"""Users' own Numba functions as ops."""

import gc

import numba
import numpy as np
import pytest
from helpers import assert_same, noise, run_python
from transform_checks import assert_compiles

import nuvec as nv
from nuvec.testing import check_gradients

X, Y = noise(5, dtype=np.float64), noise(5, seed=1, dtype=np.float64)


@numba.njit
def fill_product(x, y, out):
    for i in range(len(x)):
        out[i] += x[i] * x[i] * y[i]


@numba.njit
def running_sum(x):
    return np.cumsum(x)


@numba.njit
def checked_roots(x, out):
    for i in range(len(x)):
        out[i] = 1.0
        if x[i] < 0:
            raise ValueError("no root of", x[i])
        out[i] = np.sqrt(x[i])


def product_jvp(primals, tangents):
    (x, y), (dx, dy) = primals, tangents
    return 2 * x * y * dx + x * x * dy


def product_vjp(primals, cotangent, output):
    x, y = primals
    return 2 * x * y * cotangent, output / y * cotangent


product, roots = nv.kernel(fill_product), nv.kernel(checked_roots)


@pytest.mark.parametrize("size", [0, 5, 70_000])
def test_outputs_start_as_zeros_at_any_size_and_layout(size):
    x, y = noise(size, 2, dtype=np.float64), noise(size, dtype=np.float64)
    got = assert_compiles(lambda x, y: product(product(x[::-1, 1], y), nv.broadcast_to(y.sum(), y.shape)), x, y)
    inner = np.asarray(x)[::-1, 1] ** 2 * np.asarray(y)
    np.testing.assert_allclose(got, inner**2 * float(y.sum()), rtol=1e-14)
    assert len(fill_product.signatures) == 1


def test_several_outputs_scalars_and_defaults():
    @nv.kernel(out=lambda x, bins, *_: (nv.zeros(bins, nv.int32), nv.zeros((), nv.bool), np.empty(x.shape[::-1])))
    @numba.njit
    def histogram(x, bins, width, flip, counts, is_mixed, scaled, extra=10):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                counts[min(int(abs(x[i, j]) / width), bins - 1)] += 1
                scaled[j, i] = (-x[i, j] if flip else x[i, j]) * width + extra
        is_mixed[()] = x[0, 0] * x[0, 1] < 0

    x = np.float32([[0.05, -0.15, 0.25], [0.12, 7, 0]])
    counts, is_mixed, scaled = assert_compiles(lambda x, flip: histogram(x, 3, 0.1, flip), x, nv.array(True))
    assert (counts.tolist(), counts.dtype, is_mixed.item()) == ([2, 2, 2], nv.int32, True)
    np.testing.assert_array_equal(scaled, -x.T.astype(np.float64) * 0.1 + 10)
    assert histogram.__name__ == "histogram"


def test_returned_values_take_their_types_from_numba():
    @nv.kernel
    @numba.njit
    def pieces(scale, matrix, vector):
        return matrix.T, vector[::-1], vector[0] * scale, vector[0] > 0, 7

    arguments = (0.1, np.float32([[1, 2], [3, 4]]), np.int16([5, 6, 7]))
    want = (arguments[1].T, arguments[2][::-1], np.float64(0.5), np.True_, np.int64(7))
    assert_same(assert_compiles(pieces, *arguments), want)


def test_a_returned_shape_is_checked_and_out_may_narrow_it():
    @numba.njit
    def tail(x):
        return x[int(x[0] == x[0]) :]

    for f in (nv.kernel(tail), nv.compile(nv.kernel(tail))):
        with pytest.raises(ValueError, match=r"tail: the result has shape \(4,\), but should have \(5,\).*out="):
            f(X).eval()
    assert_same(nv.kernel(tail, out=lambda x: x[1:].astype(nv.float32))(X), X[1:].astype(nv.float32))
    for out in (lambda x: x.sum(), lambda x: (x, x), lambda x: nv.arange(4)):
        with pytest.raises(TypeError, match="returns a float64 array of rank 1, but out gives"):
            nv.kernel(tail, out=out)(X)


def test_returned_arrays_are_freed():
    script = """
        import numba, nuvec as nv
        from numba.core.runtime import rtsys
        double = nv.kernel(numba.njit(lambda x: (x.copy(), 1.0)))
        nv.fori_loop(0, 100, lambda i, x: double(x)[0], nv.ones(3)).eval()
        print(*rtsys.get_allocation_stats()[:2])
    """
    assert run_python(script, NUMBA_NRT_STATS="1").split() == ["100", "100"]


def test_a_function_declared_with_a_signature_works():
    @nv.kernel
    @numba.njit("void(float64[:], float64[:])", error_model="numpy")
    def invert(x, out):
        out[0] = 1 / x[0]

    assert invert(np.zeros(2)).tolist() == [np.inf, 0]


def test_a_loop_calls_it_natively_and_never_in_place():
    @nv.kernel
    @numba.njit
    def rotate(x, out):
        for i in range(len(x)):
            out[i] = x[i - 1]

    loop = nv.compile(lambda x: nv.fori_loop(0, 1002, lambda i, x: rotate(x), x))
    np.testing.assert_array_equal(loop(X), np.roll(X, 1002))
    assert "kernel rotate" in loop.explain(X) and "callback" not in loop.explain(X)
    gc.collect()
    np.testing.assert_array_equal(loop(Y), np.roll(Y, 1002))


def test_an_exception_keeps_its_message_and_changes_nothing():
    with pytest.raises(nv.Error, match=r"checked_roots: the kernel raised ValueError.*no root of.*-4\.0"):
        roots(np.array([1.0, -4.0])).eval()

    @nv.compile_mut
    def step(state):
        state["count"] += 1
        state["x"] = nv.fori_loop(0, 2, lambda i, x: roots(x) - 3, state["x"])

    state = {"count": nv.array(0), "x": nv.array(np.array([144.0, 1.0]))}
    with pytest.raises(ValueError, match=r"no root of.*-2\.0"):
        step(state)
    assert (state["count"].item(), state["x"].tolist()) == (0, [144, 1])
    state["x"][1] = 49
    step(state)
    assert (state["count"].item(), state["x"].tolist()) == (1, [0, -1])


def test_numbas_own_exceptions_keep_their_kind():
    pick = nv.kernel(numba.njit(boundscheck=True)(lambda x, i: x[i] / i))
    with pytest.raises(IndexError, match="out of bounds") as caught:
        pick(X, 5).eval()
    assert isinstance(caught.value, nv.Error)
    with pytest.raises(nv.Error, match="ZeroDivisionError"):
        pick(X, 0).eval()


def test_a_function_keeps_its_own_options():
    pick = nv.kernel(numba.njit(inline="always", boundscheck=True, error_model="numpy")(lambda x, i: x[i] / i))
    assert np.isinf(pick(X, 0).item())
    with pytest.raises(IndexError, match="out of bounds"):
        pick(X, 5).eval()
    with pytest.raises(TypeError, match="object mode"):
        nv.kernel(numba.jit(forceobj=True)(lambda x: x))(X)


def test_a_returned_array_of_rank_0_and_complex_numbers():
    total = nv.kernel(numba.njit(lambda z, w: (np.array(z[0] * w), z)))
    assert_same(total(np.complex64([1j, 2]), np.complex64(2j)), (np.complex64(-2), np.complex64([1j, 2])))


def test_a_failure_that_does_not_repeat_is_still_an_error():
    @numba.njit
    def seed():
        np.random.seed(1)  # the first two draws are 0.42 and 0.72

    @nv.kernel
    @numba.njit
    def moody(x, out):
        if np.random.random() < 0.5:
            raise ValueError

    failing = moody(X)
    seed()
    with pytest.raises(nv.Error, match=r"moody: the kernel failed.*must be pure"):
        failing.eval()


def set_item(x, out):
    x[0] = 1


def add_in_place(x, out):
    x += 1


def set_flat_item(x, out):
    x.flat[len(x) - 1] = 1


@pytest.mark.parametrize("function", [set_item, add_in_place, set_flat_item])
def test_writing_to_an_input_is_an_error_at_the_call(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: .*inputs are read-only"):
        nv.kernel(numba.njit(function))(X)


def test_a_typing_error_is_raised_at_the_call_or_deferred():
    with pytest.raises(nv.Error, match=r"fill_product: Numba cannot compile .*a float64 scalar"):
        product(X, 2.0)
    with nv.deferred_errors():
        failed = product(X, 2.0)
    assert failed.is_failed() and product(failed, X).is_failed()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv.kernel(lambda x: x), "numba.njit"),
        (lambda: nv.kernel(numba.njit(lambda *xs: xs[0])), "name each parameter"),
        (lambda: nv.kernel(fill_product, out=(5,)), "out must be a function"),
        (lambda: nv.kernel(fill_product, out=lambda x, y: x.shape)(X, Y), "out must give an array"),
        (lambda: nv.kernel(fill_product, grid=(1, 1)), "cuda.jit"),
        (lambda: product(X), r"parameters \(x, y, out\), but the call needs 1 for inputs and 1 for outputs"),
        (lambda: product(X, y=Y), "by position"),
        (lambda: product(X, "y"), "input 1 must be an array or a number"),
        (lambda: product(), "at least one input"),
        (lambda: product(X, Y.to_device(nv.gpu(0))), "arrays are on"),
        (lambda: product(X.to_device(nv.gpu(0)), Y), "@njit kernel cannot take arrays on"),
        (lambda: nv.kernel(numba.njit(lambda x: None))(X), "must return an array"),
        (lambda: nv.kernel(numba.njit(lambda x: x[x > 0].reshape(1, -1)))(X), "rank 2, whose shape is known only"),
    ],
)
def test_misuse_names_the_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


@pytest.mark.parametrize("rules", [["jvp"], ["vjp"], ["jvp", "vjp"]])
def test_either_rule_gives_both_modes_to_second_order(rules):
    op = nv.kernel(fill_product)
    for name in rules:
        getattr(op, name)({"jvp": product_jvp, "vjp": product_vjp}[name])
    check_gradients(op, X, Y)

    def loss(f):
        return lambda x: nv.scan(lambda c, y: (nv.tanh(f(c, y)), None), x, nv.stack([X, Y]))[0].sum()

    np.testing.assert_allclose(nv.compile(nv.hessian(loss(op)))(X), nv.hessian(loss(lambda x, y: x * x * y))(X))


def test_rules_may_call_kernels_and_skip_python_numbers():
    @nv.kernel
    @numba.njit
    def scaled_sum(x, scale):
        return np.cumsum(x) * scale

    scaled_sum.jvp(lambda primals, tangents: scaled_sum(tangents[0], primals[1]))
    check_gradients(lambda x: scaled_sum(x * x, 0.1), X, modes="forward")
    with pytest.raises(nv.Error, match=r"no vjp rule.*calls it on the derivative.*@scaled_sum.vjp"):
        nv.jacrev(lambda x: scaled_sum(x, 0.1))(X)
    scaled_sum.vjp(lambda primals, cotangent, _: (scaled_sum(cotangent[::-1], primals[1])[::-1], None))
    check_gradients(lambda x: scaled_sum(x * x, 0.1), X)


def test_an_integer_input_and_output_get_no_derivative():
    @nv.kernel
    @numba.njit
    def square_at(x, i):
        return x[i] * x[i], i + 1

    square_at.jvp(lambda primals, tangents: (2 * (primals[0] * tangents[0])[primals[1]], None))
    check_gradients(square_at, X, nv.array(3))


def test_vmap_loops_without_a_rule_and_uses_one_if_given():
    rows = noise(3, 5, dtype=np.float64)
    op = nv.kernel(fill_product).vjp(product_vjp)
    assert_same(assert_compiles(nv.vmap(op, (1, None)), rows.T, Y), nv.stack([op(row, Y) for row in rows]))
    gradient = nv.grad(lambda x: op(x, Y).sum())
    assert_same(assert_compiles(nv.vmap(gradient), rows), nv.stack([gradient(row) for row in rows]))
    check_gradients(nv.vmap(op, (0, None)), rows, Y, order=1)

    summed = nv.kernel(running_sum).vmap(lambda x, axis: (nv.cumsum(x, 1), 0))
    batched = nv.compile(nv.vmap(summed))
    np.testing.assert_allclose(batched(rows), np.cumsum(np.asarray(rows), 1))
    assert "running_sum" not in batched.explain(rows)


def test_a_cuda_kernel_refuses_cpu_arrays():
    script = """
        import nuvec as nv
        from numba import cuda

        @nv.kernel(grid=(1, 4))
        @cuda.jit
        def double(x, out):
            out[cuda.grid(1)] = 2 * x[cuda.grid(1)]

        print(double(nv.ones(4, device=nv.gpu(0))).device is nv.gpu(0))
        try:
            double(nv.ones(4))
        except nv.DeviceError as error:
            print(error)
    """
    printed = run_python(script, NUMBA_ENABLE_CUDASIM="1")
    assert printed.startswith("True\ndouble: a @cuda.jit kernel cannot take arrays on")
