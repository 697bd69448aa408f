"""Chooses the kernel for a product."""

from __future__ import annotations

from collections.abc import Callable

from nuvec._backends.cpu.kernels.gemm import narrow, tiny
from nuvec._backends.cpu.kernels.gemm.blocked import blocked_call
from nuvec._backends.cpu.kernels.gemm.chains import MAX_COLUMNS
from nuvec._backends.cpu.kernels.gemm.product import Product, describe
from nuvec._backends.cpu.kernels.gemm.sweep import is_swept, sweep_call
from nuvec._backends.cpu.kernels.launches import launch_time
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._compiler.language import Buffer, Matmul
from nuvec._core.base.sizes import estimate, is_at_most
from nuvec._core.scalar.orders import MATMUL_BLOCK

_LARGE_BATCH = 16  # enough products to be worth a kernel for their shape


def matmul_call(step: Matmul, a: int, b: int, address: Callable[[Buffer, int], int]) -> Call:
    """`a` and `b` are the addresses of the factors' first elements."""
    p = describe(step, a, b, address)
    call, launches = _call(p), (fused.launch for fused in step.fused if fused)
    return call._replace(nanoseconds=call.nanoseconds + sum(map(launch_time, launches)))


def _call(p: Product) -> Call:
    if _is_tiny(p):
        return tiny.tiny_call(p)
    if (p.m, p.n) == (1, 1):
        return _dot_call(p)
    if 1 in (p.m, p.n):
        return _matrix_vector_call(p if p.n == 1 else p.transposed())
    if narrow.is_streamed(p.transposed()):  # a linear layer on a small batch
        return narrow.streamed_call(p.transposed(), transposes_result=True)
    if is_swept(p):
        return sweep_call(p)
    return narrow.rows_call(p) if _is_narrow(p) else blocked_call(p)


def _dot_call(p: Product) -> Call:
    if p.batch and p.batch[-1].extent > min(p.k // MATMUL_BLOCK, p.lanes - 1):
        return narrow.dots_call(p)
    return narrow.long_dots_call(p)


def _matrix_vector_call(p: Product) -> Call:
    if p.a_row == p.itemsize and p.m > p.lanes:
        return (blocked_call if p.a_prologue and p.a_prologue.groups else sweep_call)(p.transposed())
    if p.a_step == p.b_step == p.itemsize and 2 * p.m <= min(p.k // MATMUL_BLOCK, p.lanes):
        return narrow.long_dots_call(p)
    return narrow.rows_call(p)


def _is_tiny(p: Product) -> bool:
    is_long_vector = p.n == 1 and p.m > tiny.MAX_EXTENT and p.a_row != p.itemsize
    deepest = p.lanes - 1 if (p.m, p.n) == (1, 1) or is_long_vector else tiny.MAX_DEPTH
    longest = tiny.MAX_EXTENT * (2 if is_long_vector else 1)
    return estimate(p.products) >= _LARGE_BATCH and all(map(is_at_most, (p.m, p.n, p.k), (longest, longest, deepest)))


def _is_narrow(p: Product) -> bool:
    """Whether vectors are better filled with rows of the result than with its columns."""
    if not (is_at_most(p.n, min(MAX_COLUMNS, p.lanes // 2)) and p.m >= p.lanes):
        return False
    return (p.a_row == p.itemsize and not p.a_prologue) or (p.a_step == p.itemsize and p.k >= p.lanes)
