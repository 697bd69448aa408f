"""Products of a sparse matrix and a vector."""

from functools import lru_cache

import numpy as np

from bench.case import Case


@lru_cache(1)
def _matrix(rows, entries, band, skew):
    """Columns are within `band` of the diagonal. With a `skew` of 2, the rows' lengths have a heavy tail."""
    import scipy.sparse

    rng = np.random.default_rng(0)
    lengths = np.full(rows, entries) if skew == 1 else np.minimum(entries * rng.pareto(1.2, rows) / 4, rows).astype(int)
    indices = (np.repeat(np.arange(rows), lengths) + rng.integers(-band, band, lengths.sum())) % rows
    pattern = indices.astype(np.int32), np.cumsum([0, *lengths], dtype=np.int32)
    return scipy.sparse.csr_array((rng.standard_normal(len(indices)), *pattern), (rows, rows)).sorted_indices()


def _case(title, with_nuvec, with_scipy, sizes, target=None):
    def convert():
        import nuvec as nv

        matrix, compiled = nv.sparse.csr_array(_matrix(*sizes)), nv.compile(with_nuvec)
        return lambda x: compiled(matrix, x)

    rows, entries, band, skew = sizes
    return Case(
        f"{title}, {rows:,} {'uneven ' * (skew > 1)}rows of {entries} in a band of {band:,}, float64",
        {"nuvec": convert, "scipy": lambda: lambda x: with_scipy(_matrix(*sizes), x)},
        [(rows,)],
        flops=2 * rows * entries,
        target=target,
        kind="science",
        dtype=np.float64,
    )


def sparse_product(rows=10**6, entries=5, band=1000, skew=1):
    return _case("Sparse matrix times vector", lambda a, x: a @ x, lambda a, x: a @ x, (rows, entries, band, skew), 1.3)


def sparse_transposed(rows=10**6, entries=5, band=1000, skew=1):
    return _case("Vector times sparse matrix", lambda a, x: x @ a, lambda a, x: a.T @ x, (rows, entries, band, skew))


def sparse_gradient(rows=10**6, entries=5, band=1000, skew=1):
    def with_nuvec(a, x):
        import nuvec as nv

        by_matrix, by_x = nv.grad(lambda a, x: nv.sum((a @ x) ** 2) / 2, (0, 1))(a, x)
        return by_matrix.data, by_x

    def with_scipy(a, x):
        y = a @ x
        return np.repeat(y, np.diff(a.indptr)) * x[a.indices], a.T @ y

    return _case("Gradient of a sparse product", with_nuvec, with_scipy, (rows, entries, band, skew))


CASES = [sparse_product, sparse_transposed, sparse_gradient]
OTHER_SIZES = ["sparse_product:entries=10,band=500000", "sparse_product:entries=10,skew=2", "sparse_product:rows=10000"]
