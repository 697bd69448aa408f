"""A user's module, which only a process that has chosen between simulator and hardware may import."""

from numba import cuda


@cuda.jit
def add_scaled(x, factor, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] += x[i] * factor
