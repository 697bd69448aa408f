"""`einsum` against NumPy, exact integer products, and the Fourier transforms at sizes that the op table lacks."""

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec.autograd import Graph, no_grad


def random_contraction(random):
    sizes = dict(zip("abcdE", random.integers(1, 4, 5), strict=True))
    terms = ["".join(random.choice(list(sizes), random.integers(4))) for _ in range(random.integers(1, 5))]
    batches = [[(), (2,), (1,), (3, 1)][random.integers(4)] for _ in terms]
    arrays = []
    for term, batch in zip(terms, batches, strict=True):
        own = {label: size if random.random() < 0.85 else 1 for label, size in sizes.items()}
        arrays.append(random.integers(-3, 4, (*batch, *(own[label] for label in term))).astype(np.float32))
    used = sorted(set("".join(terms)))
    output = "".join(random.permutation(used)[: random.integers(len(used) + 1)])
    left = ",".join("..." * bool(batch) + term for term, batch in zip(terms, batches, strict=True))
    return left + (f"->{output}..." if random.random() < 0.7 else ""), arrays


def test_random_contractions_equal_numpy():
    random = np.random.default_rng(0)
    for _ in range(150):
        subscripts, arrays = random_contraction(random)
        got, want = np.asarray(nv.einsum(subscripts, *arrays)), np.einsum(subscripts, *arrays)
        np.testing.assert_array_equal(got, want, subscripts, strict=True)


def test_sublists_and_paths():
    a, b, c = noise(2, 30), noise(30, 40), noise(40, 1)
    path, report = nv.einsum_path("ij,jk,kl", a, b, c)
    assert path == [(1, 2), (0, 1)]
    assert "FLOP" in report
    assert_same(nv.einsum(a, [0, 1], b, [1, 2], c, [2, 3]), a @ (b @ c))
    assert_same(nv.einsum(a, [..., 1], b, [1, 2], [2, ...]), (a @ b).T)
    for optimize in (False, [(0, 1), (0, 1)], ["einsum_path", (0, 1), (0, 1)]):
        assert_same(nv.einsum("ij, jk, kl -> il", a, b, c, optimize=optimize), a @ b @ c)


@pytest.mark.parametrize("subscripts", ["ij->ii", "ij->k", "i", "ijk", "i1", "i,j", "ii", "i..j", "ij->i->i"])
def test_bad_subscripts(subscripts):
    with pytest.raises(ValueError, match=r"^einsum: "):
        nv.einsum(subscripts, nv.ones((2, 3)))


@pytest.mark.parametrize("optimize", ["fastest", [(0, 2)], [(0, 0)], [], 3])
def test_bad_paths(optimize):
    with pytest.raises(ValueError, match="optimize is"):
        nv.einsum("i,i", nv.ones(2), nv.ones(2), optimize=optimize)


@pytest.mark.parametrize(("subscripts", "shape"), [("bi,ij->bj", (300, 5)), ("bi,bi->b", (1, 300)), ("...i,i", (300,))])
def test_a_row_has_the_same_bits_in_any_batch(subscripts, shape):
    x, w = noise(7, 300), noise(*shape, seed=1)
    assert_same(nv.einsum(subscripts, x[:1], w), nv.einsum(subscripts, x, w)[:1])


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint64])
def test_large_integer_products_wrap(dtype):
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (random.integers(info.min, info.max, shape, dtype, endpoint=True) for shape in ((20, 255), (255, 30)))
    a[0], b[:, 0] = info.max, info.max
    np.testing.assert_array_equal(np.asarray(nv.matmul(a, b)), a @ b, strict=True)


def test_int64_products_on_both_sides_of_what_float64_holds():
    b = np.full((255, 30), -(2**22) - 1)
    edge = 2**53 // (255 * (2**22 + 1))
    a = np.stack([np.full((20, 255), size) for size in (3, edge - 1, edge + 1, edge + 2, 2**60 + 1)])
    np.testing.assert_array_equal([nv.compile(nv.matmul)(one, b) for one in a], a @ b, strict=True)
    np.testing.assert_array_equal(np.asarray(nv.matmul(np.tile(a[1], (7, 1)), b))[:20], a[1] @ b, strict=True)
    np.testing.assert_array_equal(np.asarray(nv.compile(nv.vmap(nv.matmul, (0, None)))(a, b)), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_product_in_a_graph_file(dtype, tmp_path):
    a = np.arange(-1250, 1250, dtype=dtype).reshape(50, 50)
    Graph.trace(lambda x: x @ x, nv.array(a)).save(tmp_path / "square.nvgraph")
    with no_grad():
        np.testing.assert_array_equal(Graph.load(tmp_path / "square.nvgraph")(a), a @ a)


@pytest.mark.parametrize(("m", "k", "n"), [(300, 1, 301), (9, 1100, 9), (8, 12, 700)])
def test_integer_products_with_their_neighbours(m, k, n):
    def f(a, b):
        return ((a + 1) @ b.T) >> 3

    a, b = (np.random.default_rng(0).integers(-(2**31), 2**31 - 1, (rows, k), np.int32) for rows in (m, n))
    np.testing.assert_array_equal(np.asarray(nv.compile(f)(a, b)), f(a, b), strict=True)


def test_cross_products_in_the_plane():
    assert nv.cross([1, 2], [3, 4]).tolist() == -2
    assert nv.linalg.cross([1, 2], [3, 4]).tolist() == [0, 0, -2]


def test_only_vecdot_and_vdot_conjugate():
    a, b = np.array([1 + 2j, 3j]), np.array([2 - 1j, 1 + 1j])
    for name in ("vecdot", "vdot", "dot", "inner", "matmul"):
        assert getattr(nv, name)(a, b).item() == getattr(np, name)(a, b)


@pytest.mark.parametrize("size", [12, 20, 28, 24])
def test_other_sizes_of_hadamard_transform_are_orthogonal(size):
    matrix = np.asarray(nv.hadamard_transform(np.eye(size), 1))
    assert (abs(matrix) == 1).all()
    np.testing.assert_array_equal(matrix @ matrix.T, size * np.eye(size))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_long_transforms_keep_single_precision(name, norm):
    x = np.asarray(noise(3, 45, 64))
    x = x if name == "rfftn" else x + 1j * x[::-1]
    ours = getattr(nv.fft, name)
    got, want = ours(x, axes=(1, 2), norm=norm), getattr(np.fft, name)(x * np.float64(1), axes=(1, 2), norm=norm)
    assert got.dtype == (nv.float32 if name == "irfftn" else nv.complex64)
    np.testing.assert_allclose(np.asarray(got), want, atol=1e-6 * abs(want).max())
    assert_same(ours(x[1], norm=norm), got[1])


def test_complex_derivatives_of_transforms():
    z = nv.array(np.asarray(noise(3, 4)) * np.exp(1j * np.arange(4)))
    nv.testing.check_gradients(lambda z: (nv.fft.ifft2(z), nv.fft.irfft2(z), nv.fft.hfft(z, 7, norm="ortho")), z)


def test_istft_undoes_stft():
    x, window = noise(2, 100), np.hanning(12).astype(np.float32)
    back = nv.fft.istft(nv.fft.stft(x, 16, window=window), window=window, length=100)
    np.testing.assert_allclose(np.asarray(back), np.asarray(x), atol=1e-5)
