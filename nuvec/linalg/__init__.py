"""Linear algebra on matrices and batches of them."""

from nuvec._frontend.ops import matmul, matrix_transpose, outer, tensordot, vecdot
from nuvec.linalg.factors import cho_factor, cholesky, lu, lu_factor, qr
from nuvec.linalg.functions import expm, logm, sqrtm
from nuvec.linalg.lapack import LinAlgError, set_num_threads
from nuvec.linalg.least_squares import lstsq, matrix_rank, pinv
from nuvec.linalg.norms import cond, matrix_norm, norm, vector_norm
from nuvec.linalg.products import cross, diagonal, multi_dot, trace
from nuvec.linalg.spectral import eig, eigh, eigvals, eigvalsh, svd, svdvals
from nuvec.linalg.structured import block_diag, toeplitz
from nuvec.linalg.systems import *
from nuvec.linalg.tridiagonal import solve_tridiagonal

__all__ = [
    "LinAlgError", "block_diag", "cho_factor", "cho_solve", "cholesky", "cholesky_inv", "cond", "cross", "det",
    "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "expm", "inv", "logm", "lstsq", "lu", "lu_factor", "lu_solve",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv",
    "qr", "set_num_threads", "slogdet", "solve", "solve_triangular", "solve_tridiagonal", "sqrtm", "svd", "svdvals",
    "tensordot", "tensorinv", "tensorsolve", "toeplitz", "trace", "tri_inv", "vecdot", "vector_norm",
]  # fmt: skip
__dir__ = __all__.copy
