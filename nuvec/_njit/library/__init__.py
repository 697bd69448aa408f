"""NumPy's functions and methods of arrays, and Python's built-ins, as loops.

Each takes a `Call` and then its own arguments, by their usual names. A form that is not here stays Numba's (`opaque`).
"""

from nuvec._njit.library import making, reducing
from nuvec._njit.library.entries import BUILTINS, NUMPY, Call
from nuvec._njit.library.python import LIST_METHODS, extend

__all__ = ["BUILTINS", "LIST_METHODS", "NUMPY", "Call", "extend", "making", "reducing"]
