"""Public names that compute no array: the standard's inspection, and NumPy's print options, which arrays follow."""

from numpy import dtype as Dtype
from numpy import get_printoptions, iscomplexobj, printoptions, set_printoptions

from nuvec._core.base.devices import new_stream
from nuvec._frontend.arrays.array import API_VERSIONS, ArrayLike
from nuvec._frontend.arrays.inspection import (
    __array_namespace_info__,
    broadcast_shapes,
    device_count,
    is_available,
    ndim,
    shape,
    size,
)

__all__ = [
    "ArrayLike",
    "Dtype",
    "__array_api_version__",
    "__array_namespace_info__",
    "broadcast_shapes",
    "device_count",
    "get_printoptions",
    "is_available",
    "iscomplexobj",
    "ndim",
    "new_stream",
    "printoptions",
    "set_printoptions",
    "shape",
    "size",
]

__array_api_version__ = API_VERSIONS[-1]
