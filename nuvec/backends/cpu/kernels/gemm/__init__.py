"""Matrix multiplication. Every kernel here adds in the order that `nuvec.scalar.orders` fixes."""

from nuvec.backends.cpu.kernels.gemm.plan import matmul_calls

__all__ = ["matmul_calls"]
