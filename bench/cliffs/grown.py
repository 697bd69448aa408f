"""Stand-ins for the rows of the op table whose sizes are written into their calls, and so cannot be grown.

Each is a function, and its arguments from the rows and columns: a shape to fill, or an array. None is a row that does
no work at any size.
"""

import numpy as np

import nuvec as nv

_KEY = np.uint32([1, 2])


def _places(shape, extent):
    return np.random.default_rng(0).integers(extent, size=shape)


def _matrix(rows, columns):
    return [(rows, columns)]


def _side(columns):
    """For cubic work: about 64."""
    return columns - 192


def _made(make):
    """An op without array arguments. An empty array carries the sizes and the dtype."""
    return lambda x: make(*x.shape[:2], x.dtype), lambda rows, columns: [(rows, columns, 0)]


def _vector_made(make, *arguments):
    return _made(lambda rows, columns, dtype: make(*arguments, rows * columns))


def _indexed(name, index):
    """`index` gives a subscript from the shape of an array of three axes."""

    def box(rows, columns):
        return rows // 4, 4, columns

    def with_values(rows, columns):
        return [box(rows, columns), np.empty(box(rows, columns))[index(*box(rows, columns))].shape]

    return {
        f"index by {name}": (lambda x: x[index(*x.shape)], lambda rows, columns: [box(rows, columns)]),
        f"index set by {name}": (lambda x, values: x.at[index(*x.shape)].set(values), with_values),
        f"index add by {name}": (lambda x, values: x.at[index(*x.shape)].add(values), with_values),
    }


def _combined_in_a_slice(kind):
    return lambda x, y: getattr(x.at[1:, ::2], kind)(y), lambda rows, columns: [(rows, columns), ((columns + 1) // 2,)]


def _combined_by_rows(kind):
    return lambda x, places, y: getattr(x.at[places], kind)(y), lambda r, c: [(r, c), _places(r, r), (r, c)]


def _block_masked(a, b):
    return nv.block_masked_mm(a, b, 32, mask_lhs=np.eye(-(-len(a) // 32)) > 0)


def _of_large_integers(a, b):
    """Small values would let an int64 product run in float64."""
    return (a << 50 if a.dtype == nv.int64 else a) @ b


def _tensor(columns):
    return _side(columns), 1, _side(columns)


_IDLE = ("tile no times", "diagonal 9", "arange of nothing", "index by integers")
_EMPTY_INDICES = ("an empty slice", "an empty list", "False")
_COMBINED = ("add", "subtract", "multiply", "min", "max")
_WINDOWS = ("hanning", "hamming", "blackman", "bartlett")

GROWN = {
    **dict.fromkeys([*_IDLE, *(f"index by {name}" for name in _EMPTY_INDICES)]),
    "less across signs": (nv.less, lambda r, c: [_places((r, c), 9) - 4, (r, c)]),
    # Shapes
    "squeeze one axis": (lambda x: nv.squeeze(x, -2), lambda r, c: [(r, 1, c)]),
    "broadcast_to": (lambda x: nv.broadcast_to(x, (2, *x.shape)), _matrix),
    "broadcast_arrays": (lambda x, y: nv.broadcast_arrays(x, y, x > y), lambda r, c: [(r, 1), (c,)]),
    "resize": (lambda x: nv.resize(x, (len(x) + 7, x.shape[1])), _matrix),
    "as_strided": (lambda x: nv.as_strided(x, (len(x) - 1, x.shape[1] + 1), (x.shape[1], 1)), _matrix),
    # Indices
    **_indexed("steps", lambda a, b, c: np.s_[::2, ::-1, c:0:-3]),
    **_indexed("neighbouring lists", lambda a, b, c: np.s_[:, _places((b, 1), b), _places(c, c)]),
    **_indexed("separated lists", lambda a, b, c: np.s_[_places(a * c, a), ::-1, _places(a * c, c)]),
    **_indexed("an integer and a list", lambda a, b, c: np.s_[:, 1, _places(c, c)]),
    **_indexed("a NumPy mask", lambda a, b, c: _places((a, b), 2) > 0),
    **_indexed("a NumPy mask and a slice", lambda a, b, c: np.s_[1:, np.arange(b) != 1]),
    **{f"index {kind} in a slice": _combined_in_a_slice(kind) for kind in _COMBINED},
    **{f"index {kind} by an array": _combined_by_rows(kind) for kind in ("set", *_COMBINED)},
    "index by an array on the last axis": (lambda x, places: x[..., places], lambda r, c: [(r, c), _places(c, c)]),
    "take_along_axis": (nv.take_along_axis, lambda r, c: [(r, c), _places((r, c), c)]),
    "put_along_axis": (lambda x, *rest: nv.put_along_axis(x, *rest, 1), lambda r, c: [(r, c), _places((r, c), c), ()]),
    "dynamic_slice": (
        lambda x, starts: nv.dynamic_slice(x, starts, (len(x) - 2, x.shape[1] - 1)),
        lambda r, c: [(r, c), np.array([2, 1])],
    ),
    "slice": (lambda x, start: nv.slice(x, start, [0], (len(x) - 2, x.shape[1])), lambda r, c: [(r, c), np.array([1])]),
    # Searches
    "flatnonzero with a size": (lambda x: nv.flatnonzero(x, size=x.size), _matrix),
    "interp": (
        lambda x, heights: nv.interp(x, np.linspace(-3, 3, 50, dtype=np.float32), heights),
        lambda r, c: [(r, c), (50,)],
    ),
    # Ops that make arrays
    "zeros": _made(lambda r, c, dtype: nv.zeros((r, c), dtype)),
    "ones": _made(lambda r, c, dtype: nv.ones((r, c), dtype)),
    "full": _made(lambda r, c, dtype: nv.full((r, c), 7, dtype)),
    "full of an array": (lambda x: nv.full((2, *x.shape), x), _matrix),
    "eye": _made(lambda r, c, dtype: nv.eye(r, c, 1, dtype=dtype)),
    "identity": _made(lambda r, c, dtype: nv.identity(c, dtype)),
    "tri": _made(lambda r, c, dtype: nv.tri(r, c, -1, dtype=dtype)),
    "tril_indices": _made(lambda r, c, dtype: nv.tril_indices(r, 1, c)),
    "triu_indices": _made(lambda r, c, dtype: nv.triu_indices(c, 1, r)),
    "diag_indices": _vector_made(nv.diag_indices),
    "indices": _made(lambda r, c, dtype: nv.indices((r, c), dtype)),
    "fromfunction": _made(lambda r, c, dtype: nv.fromfunction(lambda i, j: i * 2 - j, (r, c), dtype=dtype)),
    "arange": _made(lambda r, c, dtype: nv.arange(7 * r * c, 0, -7, dtype)),
    "arange in the default float": _made(lambda r, c, dtype: nv.arange(float(r * c))),
    "arange of floats": _made(lambda r, c, dtype: nv.arange(0.5, 0.3 * r * c, 0.3, dtype)),
    "linspace": _made(lambda r, c, dtype: nv.linspace(1, 40, r * c, dtype=dtype)),
    "linspace without the end": _made(lambda r, c, dtype: nv.linspace(1, 0, r * c, False, dtype)),
    "logspace": _made(lambda r, c, dtype: nv.logspace(-1, 2, r * c, dtype=dtype)),
    "geomspace": _made(lambda r, c, dtype: nv.geomspace(-1, -8, r * c, dtype=dtype)),
    **{name: _vector_made(getattr(nv, name)) for name in _WINDOWS},
    "random.permutation": (lambda x, key: nv.random.permutation(x, key=key), lambda r, c: [(r * c,), _KEY]),
    "random.choice": (lambda x, key: nv.random.choice(x, len(x), key=key), lambda r, c: [(r * c,), _KEY]),
    "random.split": (lambda x, key: nv.random.split(key, len(x) * x.shape[1]), lambda r, c: [(r, c, 0), _KEY]),
    # Products
    "matmul of vectors": (nv.matmul, lambda r, c: [(r * c,)] * 2),
    "matmul of large integers": (_of_large_integers, lambda r, c: [(_side(c), _side(c))] * 2),
    "vecdot": (nv.vecdot, lambda r, c: [(r, c), (c,)]),
    "vdot": (nv.vdot, lambda r, c: [(r, c), (r * c,)]),
    "outer": (nv.outer, lambda r, c: [(r,), (c,)]),
    "kron": (nv.kron, lambda r, c: [(r // 16, c), (4, 4)]),
    "cross": (nv.cross, lambda r, c: [(r * c // 3, 3)] * 2),
    "linalg.cross": (lambda x, y: nv.linalg.cross(x, y, axis=-2), lambda r, c: [(r // 3, 3, c)] * 2),
    "hadamard_transform": (nv.hadamard_transform, lambda r, c: [(r + c, 256)]),
    "block_masked_mm": (_block_masked, lambda r, c: [(_side(c), _side(c))] * 2),
    "linalg.cholesky": (lambda x: nv.linalg.cholesky(x + 999 * nv.eye(len(x))), lambda r, c: [(_side(c), _side(c))]),
    "linalg.tensorinv": (lambda x: nv.linalg.tensorinv(x, 2), lambda r, c: [_tensor(c)]),
    "linalg.tensorsolve": (nv.linalg.tensorsolve, lambda r, c: [_tensor(c), _tensor(c)[:2]]),
    "fft.fftfreq": _vector_made(nv.fft.fftfreq),
    "fft.rfftfreq": _vector_made(nv.fft.rfftfreq),
    "fft.stft": (lambda x: nv.fft.stft(x, 256), lambda r, c: [(r * c // 8,)]),
}
