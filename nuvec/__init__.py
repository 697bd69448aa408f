"""Arrays, gradients and compiled training steps in pure Python, accelerated by Numba.

A name is imported when it is first used, so that a program waits only for the parts that it needs.
"""

import os as _os
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import euler_gamma

import nuvec._core.base.cpython as _cpython  # noqa: F401 (refuses an interpreter that it does not serve)
import nuvec._core.base.lazy as _lazy
import nuvec._core.base.pickles as _pickles
from nuvec._core.base.devices import Device, Stream, cpu, gpu
from nuvec._core.base.dtypes import bool_, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from nuvec._core.base.errors import DeviceError, Error

if TYPE_CHECKING:
    from nuvec import (
        autograd,
        data,
        debug,
        distributed,
        fast,
        fft,
        linalg,
        net,
        nn,
        optim,
        optimize,
        random,
        sparse,
        special,
        stats,
        testing,
        tree,
    )
    from nuvec._backends.cpu.runtime.threads import get_num_threads, set_num_threads
    from nuvec._core.base.dtypes import bfloat16
    from nuvec._frontend.arrays.failures import deferred_errors
    from nuvec._frontend.files.checkpoints import load, save, save_safetensors, savez, savez_compressed
    from nuvec._frontend.files.unpacking import PartialLoadWarning
    from nuvec._frontend.memory import get_active_memory, get_peak_memory, reset_peak_memory
    from nuvec._frontend.ode import OdeEvent, OdeSolution, odeint
    from nuvec._frontend.ops import *
    from nuvec._frontend.ops.inspection import __array_api_version__, __array_namespace_info__
    from nuvec._frontend.profiling import Profile, profile
    from nuvec._frontend.settings import (
        async_eval,
        default_device,
        default_dtype,
        default_stream,
        devices,
        disable_compile,
        enable_compile,
        eval,
        fast_matmul,
        set_default_device,
        set_default_dtype,
        set_default_stream,
        stream,
        synchronize,
    )
    from nuvec._frontend.transforms.branches import cond, switch
    from nuvec._frontend.transforms.callbacks import pure_callback
    from nuvec._frontend.transforms.compiling.compiled import Compiled, compile, compile_flat, compile_mut
    from nuvec._frontend.transforms.custom import checkpoint, custom_function
    from nuvec._frontend.transforms.derivatives import (
        grad,
        hessian,
        jacfwd,
        jacrev,
        jvp,
        linearize,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from nuvec._frontend.transforms.loops import fori_loop, scan, while_loop
    from nuvec._frontend.transforms.mapping import vmap
    from nuvec._frontend.transforms.prefixes import associative_scan
    from nuvec._frontend.transforms.shapes import eval_shape
    from nuvec._frontend.transforms.to_numba import njit
    from nuvec._frontend.transforms.user_kernels import kernel
    from nuvec._frontend.transforms.vectorizing import apply_along_axis, piecewise, vectorize
    from nuvec._frontend.trees.fields import define, field
    from nuvec._onnx.export import export_onnx
    from nuvec.linalg.polynomials import polyfit

__version__ = "0.1.0"

# Other libraries' spellings.
bool = bool_
newaxis = None

# `tests/api/generate.py` writes this table and `__all__` from the imports above.
_NAMES_BY_MODULE = {  # all others are in `ops`
    "": "autograd data debug distributed fast fft linalg net nn optim optimize random sparse special stats testing "
    "tree",
    "_backends.cpu.runtime.threads": "get_num_threads set_num_threads",
    "_core.base.dtypes": "bfloat16",
    "_frontend.arrays.failures": "deferred_errors",
    "_frontend.files.checkpoints": "load save save_safetensors savez savez_compressed",
    "_frontend.files.unpacking": "PartialLoadWarning",
    "_frontend.memory": "get_active_memory get_peak_memory reset_peak_memory",
    "_frontend.ode": "OdeEvent OdeSolution odeint",
    "_frontend.profiling": "Profile profile",
    "_frontend.settings": "async_eval default_device default_dtype default_stream devices disable_compile "
    "enable_compile eval fast_matmul set_default_device set_default_dtype set_default_stream "
    "stream synchronize",
    "_frontend.transforms.branches": "cond switch",
    "_frontend.transforms.callbacks": "pure_callback",
    "_frontend.transforms.compiling.compiled": "Compiled compile compile_flat compile_mut",
    "_frontend.transforms.custom": "checkpoint custom_function",
    "_frontend.transforms.derivatives": "grad hessian jacfwd jacrev jvp linearize stop_gradient value_and_grad vjp",
    "_frontend.transforms.loops": "fori_loop scan while_loop",
    "_frontend.transforms.mapping": "vmap",
    "_frontend.transforms.prefixes": "associative_scan",
    "_frontend.transforms.shapes": "eval_shape",
    "_frontend.transforms.to_numba": "njit",
    "_frontend.transforms.user_kernels": "kernel",
    "_frontend.transforms.vectorizing": "apply_along_axis piecewise vectorize",
    "_frontend.trees.fields": "define field",
    "_onnx.export": "export_onnx",
    "linalg.polynomials": "polyfit",
}
if not TYPE_CHECKING:  # a type checker would take it to allow every name
    __getattr__, __dir__ = _lazy.lazy_names(globals(), _NAMES_BY_MODULE, "_frontend.ops")
_pickles.register_released_modules()

if "PMI_FD" in _os.environ:  # a rank of an MPI job, for which the others would wait if it failed before joining them
    import nuvec._core.base.launcher as _launcher

    if _launcher.is_overlooked():
        _launcher.end_job_on_exception()

__all__ = [
    "Array", "ArrayLike", "Compiled", "Device", "DeviceError", "Dtype", "Error", "OdeEvent", "OdeSolution", "Param",
    "PartialLoadWarning", "Profile", "Stream", "__array_api_version__", "__array_namespace_info__", "abs", "absolute",
    "acos", "acosh", "add", "addmm", "all", "allclose", "amax", "amin", "angle", "any", "append", "apply_along_axis",
    "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin",
    "argpartition", "argsort", "argwhere", "around", "array", "array_equal", "array_split", "as_strided", "asarray",
    "ascontiguousarray", "asin", "asinh", "associative_scan", "astype", "async_eval", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "autograd", "average", "avg_pool", "bartlett", "bfloat16", "bincount",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "blackman", "block", "block_masked_mm", "bool", "bool_", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "can_cast", "cbrt", "ceil", "checkpoint", "choose", "clip", "column_stack", "compile",
    "compile_flat", "compile_mut", "complex64", "complex128", "complexfloating", "compress", "concat", "concatenate",
    "cond", "conj", "conjugate", "contiguous", "conv1d", "conv2d", "conv3d", "conv_general", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "convolve", "copy", "copysign", "corrcoef", "correlate", "cos", "cosh",
    "count_nonzero", "cov", "cpu", "cross", "cummax", "cummin", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "custom_function", "data", "debug", "default_device", "default_dtype", "default_stream",
    "deferred_errors", "define", "deg2rad", "degrees", "delete", "dequantize", "device_count", "devices", "diag",
    "diag_indices", "diagflat", "diagonal", "diff", "digamma", "digitize", "disable_compile", "distributed", "divide",
    "divmod", "dot", "dsplit", "dstack", "dynamic_slice", "dynamic_update_slice", "e", "einsum", "einsum_path", "empty",
    "empty_like", "enable_compile", "equal", "erf", "erfc", "erfinv", "euler_gamma", "eval", "eval_shape", "exp",
    "exp2", "expand_dims", "expm1", "export_onnx", "eye", "fabs", "fast", "fast_matmul", "fft", "field",
    "fill_diagonal", "finfo", "flatnonzero", "flatten", "flip", "fliplr", "flipud", "float16", "float32", "float64",
    "floating", "floor", "floor_divide", "fmax", "fmin", "fmod", "fori_loop", "frexp", "from_dlpack", "fromfunction",
    "full", "full_like", "gather_mm", "gather_qmm", "generic", "geomspace", "get_active_memory", "get_num_threads",
    "get_peak_memory", "get_printoptions", "gpu", "grad", "gradient", "greater", "greater_equal", "hadamard_transform",
    "hamming", "hanning", "heaviside", "hessian", "histogram", "histogram2d", "hsplit", "hstack", "hypot", "identity",
    "iinfo", "imag", "indices", "inexact", "inf", "inner", "insert", "int8", "int16", "int32", "int64", "integer",
    "interp", "intersect1d", "invert", "is_available", "isclose", "iscomplexobj", "isdtype", "isfinite", "isin",
    "isinf", "isnan", "isneginf", "isposinf", "issubdtype", "ix_", "jacfwd", "jacrev", "jvp", "kernel", "kron", "ldexp",
    "left_shift", "less", "less_equal", "lexsort", "lgamma", "linalg", "linearize", "linspace", "load", "log", "log1p",
    "log2", "log10", "log_softmax", "logaddexp", "logcumsumexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logspace", "logsumexp", "matmul", "matrix_transpose", "max", "max_pool", "maximum", "mean",
    "median", "meshgrid", "min", "minimum", "minmax", "mod", "moveaxis", "multiply", "nan", "nan_to_num", "nanargmax",
    "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile", "nanprod",
    "nanquantile", "nanstd", "nansum", "nanvar", "ndim", "negative", "net", "new_stream", "newaxis", "nextafter",
    "njit", "nn", "nonzero", "not_equal", "number", "odeint", "one_hot", "ones", "ones_like", "optim", "optimize",
    "outer", "pad", "partition", "percentile", "permute_dims", "pi", "piecewise", "polyfit", "polygamma", "polyval",
    "positive", "pow", "power", "printoptions", "prod", "profile", "promote_types", "ptp", "pure_callback",
    "put_along_axis", "quantile", "quantize", "quantized_matmul", "rad2deg", "radians", "random", "ravel",
    "ravel_multi_index", "real", "reciprocal", "remainder", "repeat", "reset_peak_memory", "reshape", "resize",
    "result_type", "right_shift", "rint", "roll", "rot90", "round", "rsqrt", "save", "save_safetensors", "savez",
    "savez_compressed", "scan", "searchsorted", "segmented_mm", "select", "set_default_device", "set_default_dtype",
    "set_default_stream", "set_num_threads", "set_printoptions", "setdiff1d", "setxor1d", "shape", "sigmoid", "sign",
    "signbit", "signedinteger", "sin", "sinc", "sinh", "size", "slice", "slice_update", "sliding_window_view",
    "softmax", "sort", "sparse", "special", "split", "sqrt", "square", "squeeze", "stack", "stats", "std",
    "stop_gradient", "stream", "subtract", "sum", "swapaxes", "switch", "synchronize", "take", "take_along_axis", "tan",
    "tanh", "tensordot", "testing", "tile", "top_k", "topk", "trace", "transpose", "trapezoid", "tree", "tri", "tril",
    "tril_indices", "triu", "triu_indices", "true_divide", "trunc", "uint8", "uint16", "uint32", "uint64", "unflatten",
    "union1d", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unravel_index",
    "unsignedinteger", "unstack", "unwrap", "value_and_grad", "vander", "var", "vdot", "vecdot", "vectorize", "view",
    "vjp", "vmap", "vsplit", "vstack", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip
