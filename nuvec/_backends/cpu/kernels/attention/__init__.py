"""Attention and its gradient as one kernel each, with the bits of `nuvec.nn.blockwise`."""

from nuvec._backends.cpu.kernels.attention.passes import calls

__all__ = ["calls"]
