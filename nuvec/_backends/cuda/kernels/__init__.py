"""Prints launches and matmuls as flat `numba.cuda` source. Nothing here needs CUDA."""
