"""Matmul is close to NumPy in float64, and has exactly the bits of its documented order of summation."""

import numba
import numpy as np
import pytest
from numba.extending import intrinsic

import nuvec as nv

BLOCK = 256
DTYPES = [np.float32, np.float64]


@intrinsic
def fma(typing_context, a, b, c):
    return a(a, a, a), lambda context, builder, signature, args: builder.fma(*args)


@numba.njit
def fill_in_order(a, b, out, zero):
    for m in range(out.shape[0]):
        for n in range(out.shape[1]):
            for start in range(0, a.shape[1], BLOCK):
                chain = zero
                for k in range(start, min(start + BLOCK, a.shape[1])):
                    chain = fma(a[m, k], b[k, n], chain)
                out[m, n] = chain if start == 0 else out[m, n] + chain


def ordered_matmul(a, b):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]).copy() for x in (a, b))
    out = np.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    for index in np.ndindex(batch):
        fill_in_order(a[index], b[index], out[index], a.dtype.type(0))
    return out


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))


def assert_is_product(actual, a, b):
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    roundings = min(a.shape[-1], BLOCK) + a.shape[-1] // BLOCK
    bound = roundings * np.finfo(a.dtype).eps * (np.abs(wide_a) @ np.abs(wide_b))
    assert np.all(np.abs(np.asarray(actual) - wide_a @ wide_b) <= bound)
    assert_same_bits(actual, ordered_matmul(a, b))


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def surrounded_by_nan(values):
    return np.pad(values, [(0, 0)] * (values.ndim - 2) + [(1, 1), (3, 2)], constant_values=np.nan)


# Each layout is how NumPy stores the values, and the view that gives them back.
LAYOUTS = {
    "dense": (lambda x: x, lambda x: x),
    "transposed": (lambda x: x.swapaxes(-1, -2), lambda x: x.swapaxes(-1, -2)),
    "window": (surrounded_by_nan, lambda x: x[..., 1:-1, 3:-2]),
    "reversed": (lambda x: x[..., ::-1, ::-1].repeat(2, axis=-1), lambda x: x[..., ::-1, ::-2]),
}


def multiply(a, b, a_layout="dense", b_layout="dense"):
    (store_a, view_a), (store_b, view_b) = LAYOUTS[a_layout], LAYOUTS[b_layout]
    stored = nv.array(np.ascontiguousarray(store_a(a))), nv.array(np.ascontiguousarray(store_b(b)))
    return nv.compile(lambda x, y: view_a(x) @ view_b(y))(*stored)


SHAPES = {
    "one element": (1, 1, 1),
    "outer product": (9, 1, 16),
    "short dot": (1, 37, 1),
    "long dot": (1, 19 * BLOCK + 5, 1),
    "few long rows": (2, 8 * BLOCK, 1),
    "matrix-vector": (37, 2 * BLOCK + 19, 1),
    "vector-matrix": (1, BLOCK + 11, 1101),
    "three columns": (37, BLOCK + 3, 3),
    "ragged panel": (13, BLOCK + 1, 74),
    "packed operands": (101, 2 * BLOCK + 7, 202),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SHAPES)
def test_every_layout_gives_the_same_bits(name, dtype):
    m, k, n = SHAPES[name]
    a, b = normal((m, k), dtype, 1), normal((k, n), dtype, 2)
    expected = multiply(a, b)
    assert_is_product(expected, a, b)
    pairs = [(layout, layout) for layout in LAYOUTS] + [("dense", "transposed"), ("transposed", "dense")]
    for a_layout, b_layout in pairs[1:]:
        assert_same_bits(multiply(a, b, a_layout, b_layout), expected)


def test_sizes_around_the_edges_of_tiles_and_blocks():
    sizes = [(m, BLOCK + 2, 64) for m in range(2, 16)]
    sizes += [(9, 5, n) for n in (2, 15, 16, 17, 32, 47, 48, 63, 65, 128)]
    sizes += [(m, k, n) for k in (15, 16, BLOCK - 1, BLOCK, 2 * BLOCK) for m, n in ((7, 16), (20, 1), (1, 40), (1, 1))]
    for m, k, n in sizes:
        a, b = normal((m, k), seed=1), normal((k, n), seed=2)
        assert_is_product(nv.array(a) @ nv.array(b), a, b)
        assert_is_product(nv.array(a) @ nv.array(b.T.copy()).T, a, b)


@pytest.mark.parametrize("layout", ["dense", "transposed", "window"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        ((70, 3, 3), (70, 3, 3), np.float32),
        ((2, 1, 4, 5), (1, 67, 5, 2), np.float64),
        ((21, 1, 3), (21, 3, 1), np.float32),
        ((21, 1, 300), (21, 300, 1), np.float32),
        ((3, 20, 40), (3, 40, 1), np.float32),
        ((3, 1, 40), (3, 40, 50), np.float32),
        ((2, 3, 9, 300), (300, 16), np.float32),
        ((9, 20), (2, 3, 20, 74), np.float32),
        ((2, 1, 3, 9, 20), (4, 1, 20, 16), np.float32),
    ],
)
def test_batches(a_shape, b_shape, dtype, layout):
    a, b = normal(a_shape, dtype, 1), normal(b_shape, dtype, 2)
    assert_is_product(multiply(a, b, layout, layout), a, b)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((1, 300), (300, 1)), ((9, 1), (1, 16)), ((1, 1), (300, 16))])
def test_broadcast_rows_and_columns(a_shape, b_shape):
    a, b = normal(a_shape, seed=1), normal(b_shape, seed=2)
    product = nv.broadcast_to(nv.array(a), (9, 300)) @ nv.broadcast_to(nv.array(b), (300, 16))
    assert_is_product(product, np.broadcast_to(a, (9, 300)), np.broadcast_to(b, (300, 16)))


def test_a_row_has_the_same_bits_alone_or_in_a_batch():
    x, weights = nv.array(normal((50, 784))), nv.array(normal((74, 784)))
    together = np.asarray(x @ weights.T)
    assert_same_bits(x[7] @ weights.T, together[7])
    assert_same_bits(x[7:10] @ weights.T, together[7:10])
    assert_same_bits(x @ weights[3], together[:, 3])
    assert_same_bits(x[7] @ weights[3], together[7, 3])


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(("m", "k", "n"), [(150, 600, 330), (1100, 260, 202), (900, 300, 1), (1, 300, 2500)])
def test_threads_do_not_change_the_bits(m, k, n):
    a, b = normal((m, k), seed=1), normal((k, n), seed=2)
    expected = ordered_matmul(a, b)
    for threads in (1, 2, 5):
        nv.set_num_threads(threads)
        for layout in ("dense", "transposed"):
            assert_same_bits(multiply(a, b, layout, layout), expected)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("name", ["long dot", "matrix-vector", "vector-matrix", "three columns", "ragged panel"])
def test_signed_zeros_and_infinities(name, layout):
    m, k, n = SHAPES[name]
    a, b = np.full((m, k), -1e-30, np.float32), np.full((k, n), 1e-30, np.float32)
    assert_same_bits(multiply(a, b, layout, layout), np.full((m, n), -0.0, np.float32))  # every fma underflows
    assert_same_bits(multiply(a * 0, b, layout, layout), np.zeros((m, n), np.float32))  # chains start at +0.0
    a[-1, -1] = np.inf
    assert_same_bits(multiply(a, b, layout, layout), ordered_matmul(a, b))


@pytest.mark.parametrize("n", [21, 24, 37, 40])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_panels_of_three_vectors(n, layout):
    a, b = normal((131, 300)), normal((300, n))
    assert_is_product(multiply(a, b, b_layout=layout), a, b)


@pytest.mark.parametrize(("k", "n"), [(131, 8), (131, 24), (2 * BLOCK + 3, 16), (2 * BLOCK + 3, 45)])
def test_a_tall_matrix_that_streams_past_a_narrow_one(k, n):
    a, b = normal((2, 503, k)), normal((2, k, n))
    assert_is_product(multiply(a, b), a, b)


@pytest.mark.parametrize("rows", [5, 16, 29])
def test_a_few_rows_fill_the_lanes_beside_a_transposed_weight(rows):
    x, weight, layer = normal((rows, 389)), normal((401, 389)), nv.compile(lambda x, w: x @ w.T)
    weight[3, 5] = np.inf  # which meets the zeros that pad the rows
    assert "matmul of (401, 389) and (389," in layer.explain(x, weight)
    assert_same_bits(layer(x, weight), ordered_matmul(x, weight.T))
