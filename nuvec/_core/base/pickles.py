"""Migrates pickles of the first release, which name classes and functions by the modules that held them then."""

from __future__ import annotations

import sys
from types import ModuleType

from nuvec._core.base.lazy import imported

_RELEASED_MODULES = {
    "nuvec": "arrays backends base files linalg.spectra nn.declared ode ops profiling settings structure transforms",
    "nuvec.arrays": "array failures handle inspection",
    "nuvec.backends": "cpu cpu.runtime cpu.runtime.threads timing",
    "nuvec.base": "devices errors",
    "nuvec.files": "checkpoints spellings",
    "nuvec.ops": "binning bit_views calculus comparisons complex_parts contraction convolution creation cumulative "
    "dtypes elementwise extending hadamard indexing joining log_space logic matrices nan_skipping padding "
    "partial_products pooling products quantiles ranges reductions rounding searching sets shapes signals sorting "
    "statistics transcendental windows",
    "nuvec.structure": "fields kinds",
    "nuvec.transforms": "branches checkpoints compiling compiling.compiled compiling.decorators custom derivatives "
    "loops mapping shapes user_kernels",
}
_HOMES = {  # of the names that `nuvec` does not export
    "nuvec.linalg": "eig eigh eigvals eigvalsh lstsq matrix_rank pinv svd svdvals",
    "nuvec.linalg.spectral": "EigResult SVDResult",
    "nuvec.tree": "register",
    "nuvec._backends.timing": "Label Timings",
    "nuvec._core.base.errors": "AxisError Failure FileError InvalidIndexError InvalidTypeError InvalidValueError "
    "NanError OutOfMemoryError RangeError TooLargeError TraceError TreeError",
    "nuvec._frontend.arrays.handle": "Handle",
    "nuvec._frontend.ops.inspection": "FloatInfo IntegerInfo",
    "nuvec._frontend.ops.sets": "UniqueAll UniqueCounts UniqueInverse",
    # cloudpickle stores a script's class with the methods that `define` gave it, and they call these.
    "nuvec._frontend.trees.fields": "_set_defaults",
    "nuvec.nn.module": "_is_declared_param",
}


class _ReleasedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        home = next((module for module, names in _HOMES.items() if name in names.split()), "nuvec")
        if home == "nuvec" and name not in sys.modules[home].__all__:
            raise AttributeError(name)
        return getattr(imported(home), name)


def register_released_modules() -> None:
    for package, modules in _RELEASED_MODULES.items():
        sys.modules.update({f"{package}.{name}": _ReleasedModule(f"{package}.{name}") for name in modules.split()})
