"""The integer product of `primitives.quantization`. A task takes some rows of `x`, and a panel of the weights' rows."""

from nuvec._backends.cpu.kernels.quantized.plan import calls

__all__ = ["calls"]
