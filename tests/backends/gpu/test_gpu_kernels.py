"""Each form of kernel has the CPU's bits at its edges."""

from unittest import mock

import numpy as np
import pytest

import nuvec as nv
from gpu.shapes import EDGES, FULL_SIZE, INTEGER_PRODUCTS, arguments
from gpu.targets import GPU, assert_as_on_cpu, is_installed, on_driver, on_gpu, runs_on
from nuvec._backends.cuda.kernels import builder, products, tiles
from nuvec._compiler.planner import make_plan
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import trace
from nuvec._frontend.arrays.array import wrap


@pytest.mark.parametrize("name", EDGES)
@on_gpu
def test_edges(name):
    f, *form = EDGES[name]
    assert_as_on_cpu(f, *arguments(*form), uncompiled=False)


@pytest.mark.parametrize("name", [name for name in EDGES if name.endswith("fused")])
def test_a_matmul_takes_in_its_neighbours(name):
    f, *form = EDGES[name]
    types = [Type(x.shape, x.dtype, GPU) for x in arguments(*form)]
    with nv.stream(GPU):
        plan = make_plan(trace("test", types, lambda nodes: [f(*map(wrap, nodes))._read()]).tape)
    assert any(plan.steps[-1].prologues) and plan.steps[-1].epilogue


@on_gpu
def test_a_fused_gather_reads_nothing_after_a_bad_index():
    w, x = (nv.array(values, device=GPU) for values in arguments([(5, 400), (400, 1)]))
    with pytest.raises(IndexError):
        nv.compile(lambda w, x, i: w[i] @ x)(w, x, nv.full((41,), 10**9, device=GPU)).eval()


@pytest.mark.parametrize("name", FULL_SIZE)
@runs_on("hardware")
def test_full_sizes(name):
    f, *form = FULL_SIZE[name]
    assert_as_on_cpu(f, *arguments(*form))


@pytest.mark.parametrize(("tile", "m", "k", "n"), [("LARGE", 129, 7, 68), ("MEDIUM", 35, 20, 63), ("SMALL", 9, 290, 8)])
@runs_on("simulator", "hardware")
def test_each_tile_without_a_split_of_k(tile, m, k, n):
    with mock.patch.multiple(products, choose_tile=lambda product: getattr(tiles, tile), _MAX_PARTIAL_BYTES=0):
        assert_as_on_cpu(nv.matmul, *arguments([(m, k), (k, n)]), uncompiled=False)


@pytest.mark.parametrize(("dtype", "f", "shapes"), INTEGER_PRODUCTS)
@runs_on("simulator", "hardware")
def test_integer_products_wrap(dtype, f, shapes):
    arrays = (np.random.default_rng(0).integers(-(2**62), 2**62, shape).astype(dtype) for shape in shapes)
    with nv.fast_matmul():
        assert_as_on_cpu(f, *arrays, uncompiled=False)


@pytest.mark.parametrize("n", [1, 9])
@on_gpu
def test_padding_keeps_a_chain_that_underflows_to_negative_zero(n):
    a, b = np.full((9, 3), -1e-30, np.float32), np.full((3, n), 1e-30, np.float32)
    assert np.signbit(nv.matmul(a, b)).all()
    assert_as_on_cpu(nv.matmul, a, b, uncompiled=False)


@pytest.mark.parametrize(
    "name",
    ["map of views", "rows of a warp", "columns of a small team", "scatter where the last wins", "tiles of transposes"],
)
@on_gpu
def test_indices_of_64_bits(name):
    f, *form = EDGES[name]
    with mock.patch.object(builder, "_NARROW_LIMIT", 0):
        assert_as_on_cpu(f, *arguments(*form), uncompiled=False)


@on_gpu
def test_a_view_that_is_not_aligned():
    def f(x):
        part = x[1:33].eval()
        return (
            part + part,
            nv.compile(nv.square)(part),
            part.reshape(4, 8) @ part.reshape(8, 4),
            part.reshape(4, 8).T.reshape(-1),
        )

    assert_as_on_cpu(f, *arguments([(40,)]), compiled=False)


@pytest.mark.skipif(not is_installed("hypothesis"), reason="needs hypothesis")
@pytest.mark.parametrize("first", range(0, 8, 4))
@on_driver
def test_random_programs(first):
    from fuzz.recipes import Recipe, Step, write

    for seed in range(first, first + 4):
        kinds = ("arithmetic", "view", "reduction", "update", "join", "pointwise", "product", "gather")
        steps = [Step(kind, seed) for kind in kinds]
        nest = Step(("scan", "while_loop", "cond", "grad")[seed % 4], seed, tuple(steps[:4]))
        program = write(Recipe(seed, "float32", "tiny", "ordinary", (*steps[seed % 2 :: 2], nest, *steps[2:5])))
        assert_as_on_cpu(program.function(), *program.inputs)


@pytest.mark.parametrize(("tile", "m", "k", "n"), [("LARGE", 132, 276, 68), ("MEDIUM", 35, 275, 65)])
@on_driver
def test_large_tiles_in_every_layout_and_over_two_blocks_of_k(tile, m, k, n):
    with mock.patch.multiple(products, choose_tile=lambda product: getattr(tiles, tile), _MAX_PARTIAL_BYTES=0):
        assert_as_on_cpu(nv.matmul, *arguments([(m, k), (k, n)]), uncompiled=False)
        assert_as_on_cpu(lambda a, b: a.T @ b.T, *arguments([(k, m), (n, k)]), uncompiled=False)
