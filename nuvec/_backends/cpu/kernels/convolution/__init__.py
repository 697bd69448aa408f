"""Convolution as a GEMM that reads the image in place, through tables of offsets. It adds as a matmul does."""

from nuvec._backends.cpu.kernels.convolution.plan import calls

__all__ = ["calls"]
