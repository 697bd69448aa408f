"""Every error is an `Error` and also the built-in that NumPy would raise."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = sys.modules["nuvec"].__path__[0] + os.sep


class Error(Exception):
    """The base of all nuvec errors, each of which is also the built-in that NumPy would raise.

    `op_name` is the op or transform that failed. The other attributes, and the wording of messages, are internal.

    >>> try:
    ...     nv.ones(2) + nv.ones(3)
    ... except nv.Error as error:
    ...     print(error.op_name, isinstance(error, ValueError))
    add True
    """

    is_inherited = False  # raised by using a failed array, so the op's result is failed too

    def __init__(self, op_name: str, detail: str, where: str | None = None) -> None:
        super().__init__(detail)
        self.op_name, self.detail, self.where = op_name, detail, where

    def __str__(self) -> str:
        return f"{self.op_name}: {self.detail}" + (f" (at {shown_line(self.where)})" if self.where else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op_name, self.detail, self.where)

    def fresh(self, *, inherited: bool = False) -> Error:
        """A copy without a traceback, so that a stored error can be raised many times."""
        copy = type(self)(self.op_name, self.detail, self.where)
        copy.is_inherited = inherited
        return copy


class InvalidValueError(Error, ValueError):
    """A shape or an argument's value does not fit the op."""


class InvalidTypeError(Error, TypeError):
    """A dtype or an argument's type does not fit the op."""


class InvalidAttributeError(Error, AttributeError):
    """An attribute is missing that another library has."""


class InvalidIndexError(Error, IndexError):
    """An index is out of range or malformed."""


class AxisError(Error, ValueError, IndexError):
    """An axis is out of range."""


class RangeError(Error, OverflowError, ValueError):
    """A Python number does not fit the dtype it must take."""


class FileError(Error, ValueError):
    """A file is damaged or does not fit what it is loaded into."""


class TreeError(Error, ValueError, TypeError):
    """A tree has the wrong structure or holds something it cannot."""


class TraceError(Error, TypeError, ValueError, RuntimeError):
    """A function does something that a transform cannot follow."""


class NanError(Error, FloatingPointError):
    """An op made a NaN inside `nv.debug.nans()`."""


class DeviceError(Error, RuntimeError):
    """A device is absent or fails, or arrays are on different devices."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An array does not fit the device's memory. It may fit later, so this does not stick to the array."""


def refused_memory(op_name: str, error: MemoryError) -> Error:
    """Our error for a `MemoryError` that NumPy or Python raised."""
    if isinstance(error, Error):
        return error
    return OutOfMemoryError(op_name, f"{str(error) or 'the system refused more memory'}; free some, or work in pieces")


def class_for(raised: type[BaseException]) -> type[Error]:
    """Ours, for an exception of a user's kernel."""
    if issubclass(raised, IndexError):
        return InvalidIndexError
    return InvalidTypeError if issubclass(raised, TypeError) else InvalidValueError


class TooLargeError(Error, ValueError, MemoryError):
    """A shape is too large for any memory."""


class Failure(NamedTuple):
    """An error that only running the program can find. `{}` in the template stands for the offending value."""

    kind: type[Error]
    op_name: str
    template: str
    where: str | None = None

    def error(self, culprit: Any) -> Error:
        return self.kind(self.op_name, self.template.replace("{}", str(culprit), 1), self.where)


def user_line() -> str:
    """The file and line of the innermost caller outside nuvec."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith((_PACKAGE, "<nuvec")):
            return f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"


def shown_line(line: str) -> str:
    """A `user_line` for people. A notebook's cell goes by the name that tracebacks give it, not by its hidden file."""
    path, _, number = line.rpartition(":")
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)  # old versions lack it
    cell = name_of and name_of(path)
    return f"{' '.join(cell)}, line {number}" if cell else line
