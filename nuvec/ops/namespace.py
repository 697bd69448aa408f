"""The names that make `nuvec` an array API namespace, and NumPy's print options, which arrays follow."""

from numpy import get_printoptions, printoptions, set_printoptions

from nuvec.arrays.array import API_VERSIONS
from nuvec.arrays.inspection import __array_namespace_info__, broadcast_shapes, ndim, shape, size

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "broadcast_shapes",
    "get_printoptions",
    "ndim",
    "printoptions",
    "set_printoptions",
    "shape",
    "size",
]

__array_api_version__ = API_VERSIONS[-1]
