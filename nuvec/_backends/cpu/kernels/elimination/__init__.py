"""Large Cholesky and LU factorisations and triangular solves, in place on one matrix.

Entries that are not final yet are held negated, so that every update adds, as the GEMM does. An update is a matmul in
the order of `nuvec._core.scalar.orders`, and the blocks depend only on the matrix's size and dtype. So no bit depends
on the threads, the vector width, the number of right-hand sides, or which kernel makes an update.
"""

from nuvec._backends.cpu.kernels.elimination.plan import calls

__all__ = ["calls"]
