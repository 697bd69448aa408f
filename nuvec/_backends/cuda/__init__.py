"""The GPU back end: the same plans as `numba.cuda` kernels."""
