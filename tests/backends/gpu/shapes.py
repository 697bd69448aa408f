"""Functions and sizes that reach every form of kernel, and cross the edges of packs, warps, blocks and tiles."""

import numpy as np

import nuvec as nv


def _layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / nv.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain


def _scatter(how, count):
    return lambda x, values: getattr(x.at[nv.arange(count) * 7 % 11], how)(values)


def _quantized(dtype):
    def f(x, w):
        return nv.gather_qmm(x.astype(dtype), *nv.quantize(w.astype(dtype), 32), rhs_indices=[1, 0], group_size=32)

    return f


# By name: a function, its arguments' shapes, and their dtype if it is not float32.
EDGES = {
    "map in runs": (lambda x, y: x * y + x, [(257, 4), (4,)]),
    "map with a ragged end": (lambda x, y: x * y + x, [(1027,), (1027,)]),
    "map of views": (lambda x: x[::-1, 1:9].T * x[:, 2:10].T + nv.arange(6), [(6, 12)]),
    "map in runs with a strided side": (lambda x, y: x.T + y + nv.arange(8), [(8, 5), (5, 8)]),
    "map of a transpose": (lambda x, y: x.T + y, [(13, 34), (34, 13)]),
    "map of a transpose in runs": (lambda x, y: x.mT + y, [(2, 36, 13), (13, 36)]),
    "rows within a thread": (lambda x: x.sum(-1), [(258, 3)]),
    "rows within a warp": (nv.softmax, [(33, 29)]),
    "rows of a warp": (_layer_norm, [(2, 300), (300,)]),
    "rows of a block": (_layer_norm, [(2, 513), (513,)]),
    "rows of a block, padded to an eighth": (lambda x: x.sum(-1), [(1, 1100)]),
    "rows of two dtypes": (lambda x: x.argmax(-1), [(1, 1024)]),
    "rows of float64": (lambda x: x.sum(-1), [(2, 130)], np.float64),
    "rows of blocks": (lambda x: x.sum(), [(4096 + 70,)]),
    "columns within a thread": (lambda x: x.sum(1), [(2, 7, 130)]),
    "columns of a team": (lambda x: x.sum(0), [(131, 34)]),
    "columns of a warp": (lambda x: x.sum(0), [(700, 2)]),
    "columns of a small team": (lambda x: x.max(0), [(13, 5)], np.float64),
    "columns of merged axes": (lambda x: x.sum(0), [(13, 2, 5, 3)]),
    "columns across a transpose": (lambda x: x.T.sum(-1), [(9, 3, 20)]),
    "scatter with several owners": (_scatter("add", 43), [(11, 3), (43, 3)]),
    "scatter where the last wins": (_scatter("set", 43), [(11,), (43,)]),
    "scatter wider than a block": (_scatter("max", 2), [(11, 259), (2, 259)]),
    "sorted scatter": (_scatter("add", 259), [(11, 2), (259, 2)]),
    "matrix by vector": (nv.matmul, [(66, 260), (260,)]),
    "vector by matrix": (nv.matmul, [(515,), (515, 5)]),
    "batches of tiny matrices": (nv.matmul, [(2, 1, 3, 5), (3, 5, 2)], np.float64),
    "quantised weights and integers": (_quantized(nv.bfloat16), [(2, 64), (2, 3, 64)]),
    "quantised weights and floats": (_quantized(nv.float32), [(1, 32), (2, 2, 32)]),
    "tiles": (nv.matmul, [(17, 35), (35, 18)]),
    "tiles in runs": (nv.matmul, [(2, 9, 36), (2, 36, 12)], np.float64),
    "tiles of transposes": (lambda a, b: a.T @ b.T, [(33, 9), (10, 33)]),
    "tiles of transposes in runs": (lambda a, b: a.T @ b.T, [(8, 12), (9, 8)]),
    "tiles with k split": (nv.matmul, [(9, 259), (259, 8)]),
    "matrix by vector, fused": (lambda w, x: nv.maximum((w * 2) @ x, 0), [(64, 260), (260,)]),
    "gathered tiles, fused": (lambda w, x: w[nv.arange(41) * 7 % 5] @ x + x[0], [(5, 403), (403, 7)]),
    "tiles in runs, fused": (lambda x, w: x @ w.T + w[0], [(2, 128), (128, 128)], np.float16),
}

# Too large to simulate.
FULL_SIZE = {
    "large tiles in runs": (nv.matmul, [(1540, 516), (516, 1412)]),
    "large ragged tiles": (lambda a, b: a.T @ b.T, [(515, 1539), (1413, 515)]),
    "medium tiles": (nv.matmul, [(770, 600), (600, 771)]),
    "medium tiles of float64": (nv.matmul, [(1540, 516), (516, 1412)], np.float64),
    "large fused tiles": (lambda x, w: nv.maximum(x @ w.T + w[0, :1], 0), [(1540, 516), (1411, 516)], nv.bfloat16),
    "softmax of full rows": (nv.softmax, [(300, 4096)]),
    "embedding gradient": (_scatter("add", 50_000), [(11, 64), (50_000, 64)]),
}


INTEGER_PRODUCTS = [(np.uint32, nv.matmul, [(16, 270), (270, 16)]), (np.int64, nv.convolve, [(70,), (5,)])]


def arguments(shapes, dtype=np.float32):
    random = np.random.default_rng(3)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]
