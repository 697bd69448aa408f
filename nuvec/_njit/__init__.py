"""Derivatives of users' `@njit` functions.

`reader` turns Numba's typed IR into a program of scalar ops, loads and stores (`ir`), in which an array is a pointer,
an offset, a shape and strides. `forward` and `reverse` derive programs from programs. The CPU's back end prints them.
"""
