"""Builds the GPU's kernels for the steps of a plan. Nothing here needs CUDA."""
