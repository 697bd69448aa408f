"""cuBLAS with TF32, for matmuls that were made inside `nv.fast_matmul()`."""

from __future__ import annotations

import ctypes
import threading
import warnings
from ctypes import POINTER, byref, c_double, c_float, c_int, c_longlong, c_void_p
from functools import cache
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

from nuvec._backends.cuda.kernels.factors import Factor, Product
from nuvec._core.base.errors import DeviceError
from nuvec._core.base.layout import Layout

_PLAIN, _TRANSPOSED = 0, 1
_DEFAULT_ALGORITHM = -1
# By item size: the scalar's type, CUDA_R_32F or CUDA_R_64F, and CUBLAS_COMPUTE_32F_FAST_TF32 or CUBLAS_COMPUTE_64F.
_TYPES: dict[int, tuple[Any, int, int]] = {4: (c_float, 0, 77), 8: (c_double, 1, 70)}
_MATRIX: list[Any] = [c_void_p, c_int, c_int, c_longlong]  # address, type, leading dimension, batch stride
_INT_LIMIT = 2**31

_lock = threading.Lock()  # threads may share a stream, and so its handle
_handles: dict[int, c_void_p] = {}


class _Operand(NamedTuple):
    operation: int
    leading: int
    batch_stride: int


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)
    except (OSError, RuntimeError):
        message = "nv.fast_matmul() found no cuBLAS and uses nuvec's own kernels; `pip install nvidia-cublas` adds it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    library.cublasCreate_v2.argtypes = [POINTER(c_void_p)]
    library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    scaled_product = [c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX]
    sizes: list[Any] = [c_int] * 5  # the two operations, then m, n and k
    library.cublasGemmStridedBatchedEx.argtypes = [c_void_p, *sizes, *scaled_product, c_int, c_int, c_int]
    return library


def _checked(status: int) -> None:
    if status:
        raise DeviceError("matmul", f"cuBLAS failed with status {status}; leave nv.fast_matmul() to do without it")


def _operand(product: Product, factor: Factor, *, rows_are_k: bool) -> _Operand | None:
    """A factor as a column-major matrix whose rows run along k, or else across it."""
    batch = Layout(product.batch, factor.batch_strides).reshape((prod(product.batch),))
    axes = [(factor.k, factor.k_stride), (factor.extent, factor.stride)][:: 1 if rows_are_k else -1]
    for operation, ((length, step), (count, leading)) in ((_PLAIN, axes), (_TRANSPOSED, axes[::-1])):
        leading = length if count == 1 else leading
        if batch and batch.strides[0] >= 0 and (step == 1 or length == 1) and length <= leading < _INT_LIMIT:
            return _Operand(operation, leading, batch.strides[0])
    return None


class Gemm(NamedTuple):
    """cuBLAS is column-major, so it computes the transposed result: B's transpose times A's."""

    product: Product
    first: _Operand
    second: _Operand

    @staticmethod
    def of(product: Product) -> Gemm | None:
        """None if cuBLAS is missing or cannot read these layouts."""
        first, second = _operand(product, product.b, rows_are_k=False), _operand(product, product.a, rows_are_k=True)
        fits = max(product.a.extent, product.b.extent, product.k, prod(product.batch)) < _INT_LIMIT
        return Gemm(product, first, second) if first and second and fits and _library() else None

    def run(self, a: int, b: int, out: int, stream: int) -> None:
        library, (product, first, second) = _library(), self
        scalar, element, compute = _TYPES[product.dtype.itemsize]
        m, n = product.a.extent, product.b.extent
        with _lock:
            if stream not in _handles:
                handle = c_void_p()
                _checked(library.cublasCreate_v2(byref(handle)))
                _checked(library.cublasSetStream_v2(handle, stream))
                _handles[stream] = handle
            status = library.cublasGemmStridedBatchedEx(
                *(_handles[stream], first.operation, second.operation, n, m, product.k, byref(scalar(1))),
                *(b, element, first.leading, first.batch_stride),
                *(a, element, second.leading, second.batch_stride),
                *(byref(scalar(0)), out, element, n, m * n),
                *(prod(product.batch), compute, _DEFAULT_ALGORITHM),
            )
        _checked(status)
