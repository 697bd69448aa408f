"""Matrix multiplication. Every kernel here adds in the order that `nuvec._core.scalar.orders` fixes."""

from nuvec._backends.cpu.kernels.gemm.plan import matmul_call

__all__ = ["matmul_call"]
