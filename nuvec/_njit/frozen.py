"""Numba freezes globals when it compiles. A derivative reads them later, and must not see other values.

The IR names an array or a module itself, which may have changed since, and the IR of a copy has today's numbers too.
Only the machine code has the frozen values. So its constants are compared with those of a second compilation.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

import numba
import numpy as np

from nuvec._njit.ir import Unsupported

_FROZEN_BYTES = 10**6
_GLOBALS = ("Global", "FreeVar")
_LIBRARIES = ("numpy", "numba", "nuvec", "math", "cmath", "random", "operator")
# Arrays and floats. The integers in optimised code vary from one compilation to the next.
_CONSTANTS = re.compile(r'(?m)^@"?\.const\.array\.data.* (c".*")| (0x[0-9A-F]{16}|-?\d\.\d+e[+-]\d+)\b')


def is_frozen(x: Any) -> bool:
    """Whether Numba copies a global array. It reads any other where it is."""
    return x.flags.forc and x.nbytes <= _FROZEN_BYTES  # type: ignore[no-any-return]


def require_same_globals(function: Any, compiled: Any, read: Any) -> None:
    """`compiled` is Numba's result that runs, and `read` the one whose IR is read: the same, or that of a copy."""
    statements = (x for block in read.type_annotation.blocks.values() for x in block.body)
    found = {x.target.name: x.value.value for x in statements if type(getattr(x, "value", None)).__name__ in _GLOBALS}
    then, now = (getattr(x.type_annotation, "typemap", {}) for x in (compiled, read))
    # An integer's type holds its value.
    is_same = all(then[name] == now[name] for name, x in found.items() if isinstance(x, int) and name in then)
    if is_same and any(_may_differ(x, read is not compiled) for x in found.values()):
        is_twin = read is not compiled and not function.targetoptions.get("parallel")
        twin = read if is_twin else _compiled_again(function, compiled)
        is_same = twin is not None and _constants(twin) == _constants(compiled)
    if not is_same:
        code, fix = function.py_func.__code__, "call its recompile(), or pass them as arguments"
        what = f"a function whose globals have changed since Numba compiled it ({fix})"
        raise Unsupported(what, f"{code.co_filename}:{code.co_firstlineno}")


def _may_differ(x: Any, is_copy: bool) -> bool:
    if isinstance(x, tuple):
        return any(_may_differ(part, is_copy) for part in x)
    if inspect.ismodule(x):
        return x.__name__.partition(".")[0] not in _LIBRARIES
    return is_frozen(x) if isinstance(x, np.ndarray) else is_copy and isinstance(x, float | np.floating)


def _compiled_again(function: Any, compiled: Any) -> Any:
    copy = numba.jit(**function.targetoptions, locals=function.locals)(function.py_func)
    try:
        copy.compile(compiled.signature)
    except Exception:  # a global has another type
        return None
    return copy.overloads[compiled.signature.args]


def _constants(compiled: Any) -> set[tuple[str, str]]:
    return {*_CONSTANTS.findall(str(compiled.library._get_module_for_linking()))}
