"""Errors for values that would leave a transform. They name the call that wanted them, and what to write instead."""

from __future__ import annotations

import builtins
import dis
import sys
from types import FrameType, ModuleType
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.errors import TraceError
from nuvec._core.graph.scope import LIBRARIES

CONVERSIONS = ("float", "complex", "asarray", "export")  # the ways to read that other code takes, unseen by the user
_NAMED = (*LIBRARIES, "math.")
_PASSING_ON = (*LIBRARIES, "nuvec._frontend.arrays.", "nuvec._frontend.ops.methods.", "nuvec.autograd.variable.")
_OUR_NAMES = {  # where ours is not at the same path
    "array": "array([...])",
    "interpolate.interp1d": "interp",
    "optimize.curve_fit": "optimize.least_squares",
    **dict.fromkeys(["integrate.odeint", "integrate.solve_ivp"], "odeint"),
    **dict.fromkeys(["optimize.brentq", "optimize.fsolve", "optimize.newton"], "optimize.root"),
    **{path: path.partition(".")[2] for path in ("integrate.trapezoid", "signal.convolve", "signal.correlate")},
}


def _public_name(value: Any, written: str = "") -> str:
    """Such as "scipy.linalg.expm", whatever it was imported as. An object that has none goes by its class."""
    if isinstance(value, ModuleType):
        return value.__name__
    for item in (value, type(value)):
        name = str(getattr(item, "__name__", written))
        home = str(getattr(item, "__module__", "scipy.special")).partition("._")[0]  # its ufuncs name no module
        if f"{home}.".startswith(_NAMED) and getattr(sys.modules.get(home), name, ...) is item:
            return f"{home}.{name}"
    return written


def _activity(frame: FrameType) -> tuple[str, str]:
    """The name of the frame's instruction, and the dotted name with which its expression starts.

    A function that is written in C has no frame, so only its caller can tell which it is.
    """
    *earlier, now = (step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti)
    *_, start = starts = [step.positions and step.positions[::2] for step in (*earlier, now)]  # lines and columns
    loads = (step.argval for step, at in zip(earlier, starts, strict=False) if at == start and "LOAD" in step.opname)
    root, *attributes = [name for name in loads if isinstance(name, str)] or [""]
    value = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}.get(root)
    return now.opname, ".".join([_public_name(value, root), *attributes])


def _way_out(name: str) -> str:
    library, _, path = name.replace("ndarray.", "").partition(".")
    found: Any = sys.modules["nuvec"] if f"{library}.".startswith(_NAMED) else None
    for part in _OUR_NAMES.get(path, path).removesuffix("([...])").split("."):
        found = getattr(found, part, None)
    if callable(found):
        return f"use nv.{_OUR_NAMES.get(path, path)}"
    return "use nuvec's functions, or call it through nv.pure_callback(f, like, *args)"


def _reader(how: str, function: Any) -> tuple[str, str, str]:
    """What wants the values, unless that is plain Python; the way out; and the user's line."""
    frame, name, is_direct = sys._getframe(), _public_name(function), True
    while frame.f_back and (module := f"{frame.f_globals.get('__name__')}.").startswith(("nuvec.", *LIBRARIES)):
        is_direct &= module.startswith(_PASSING_ON)  # else the user gave the function itself to a transform
        if is_direct:
            name = _public_name(frame.f_globals.get(frame.f_code.co_name)) or name
        frame = frame.f_back
    instruction, written = _activity(frame) if is_direct else ("", "")
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    if how in CONVERSIONS and instruction.startswith("STORE"):
        return "an assignment into a NumPy array", "make that array with nv.zeros, or use nv.array([...])", line
    if how == "asarray" and instruction.startswith("BINARY") and not written.startswith("scipy."):
        return "an index or in-place operator of a NumPy array", "make that array an nv.array first", line
    if instruction.startswith("BINARY") and written.startswith("scipy.sparse."):
        return "this operator of a SciPy matrix", "write A @ x, or use nv.sparse.csr_array", line
    is_foreign = written.startswith(LIBRARIES) if name else how in CONVERSIONS and not hasattr(builtins, written)
    if "CALL" in instruction and is_foreign:
        name = written
    return name, _way_out(name), line


def _noted(error: TraceError) -> TraceError:
    if context.scopes:
        context.scopes[-1].refusal = error
    return error


def lost_gradient(op_name: str, how: str, function: Any = None) -> TraceError:
    """`how` is "float", "item", "asarray" and so on. `function` is NumPy's, if it told us of the call."""
    reader, fix, line = _reader(how, function)
    fix += " in an nv.custom_function with a rule" * ("pure_callback" in fix)
    problem = f"{reader or f'{how}()'} would get only the values of this array, and its gradient would be lost"
    return _noted(TraceError(op_name, f"{problem}; {fix}, or read nv.stop_gradient(x) if that is meant", line))


def refuse_foreign_read(op_name: str, how: str, function: Any) -> None:
    """Likewise for an array that has no values yet. The user's own `if` is left to the evaluator's error."""
    reader, fix, line = _reader(how, function)
    if reader:
        problem = f"the value of a traced array cannot be read, and {reader} needs it"
        raise _noted(TraceError(op_name, f"{problem}; {fix}", line))
