"""Sparse matrices. SciPy's work in `A @ x` and `x @ A` too."""

from nuvec.sparse.csr import csr_array

__all__ = ["csr_array"]
__dir__ = __all__.copy
