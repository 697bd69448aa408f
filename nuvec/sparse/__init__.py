"""Sparse matrices. SciPy's work in `A @ x` and `x @ A` too."""

from nuvec.sparse.csr import csr_array
from nuvec.sparse.iterative import cg, gmres

__all__ = ["cg", "csr_array", "gmres"]
__dir__ = __all__.copy
