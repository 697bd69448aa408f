"""Kernels that are more than a map or a reduction, written once for every device."""
