"""The cases of scientific computing, a file for each subject.

A file's `CASES` are functions of sizes, each of which returns a `Case` of the kind "science". Its `program` maps each
peer that takes part to a function, which imports that peer, takes the case's weights, and returns the function to time.
That one gives an array or a sequence of them. Libraries on top of JAX count as "jax". `OTHER_SIZES` names more runs.
"""

from importlib import import_module
from pkgutil import iter_modules

_SUBJECTS = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
SCIENCE = {case.__name__: case for subject in _SUBJECTS for case in subject.CASES}
OTHER_SIZES = [name for subject in _SUBJECTS for name in subject.OTHER_SIZES]
