"""Prints map, row, column and scatter kernels as loops over explicit vectors."""
