"""What the rest of nuvec needs from a device. A value is the back end's own kind of array, and never changes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol, TypeAlias

from nuvec._compiler.language import Plan
from nuvec._core.base.devices import CPU, Device, Stream
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.tape import Equation, Tape

Runner: TypeAlias = Callable[..., Any]


class Program(Protocol):
    plan: Plan

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The tape's outputs, from dense inputs. A failed check raises its error; inputs are never written."""


class Backend(Protocol):
    def compile(self, tape: Tape, donatable: Collection[int] = ()) -> Program:
        """The plan's `reuses`, if the back end has any, are among the `donatable` inputs."""

    def prepare(self, equation: Equation, types: Sequence[Type]) -> Runner:
        """One op, uncompiled, as a function of values of the given types. Neither they nor its result need be dense.

        For a `multi` primitive it gives a sequence.
        """

    def is_dense(self, value: Any) -> bool: ...

    def dense(self, value: Any, kind: Type) -> Any: ...

    def from_host(self, array: NumpyArray, kind: Type) -> Any: ...

    def to_host(self, value: Any, kind: Type) -> NumpyArray: ...

    def synchronize(self, stream: Stream | None) -> None:
        """Wait for one stream, or for all of this device's."""


@cache
def backend_for(device: Device) -> Backend:
    """Raises a `DeviceError` for a device that is absent."""
    module = import_module("nuvec._backends.cpu.backend" if device is CPU else "nuvec._backends.cuda.backend")
    return module.open_device(device)  # type: ignore[no-any-return]


def import_foreign(array: Any, *, copy: bool) -> Node:
    """Another library's GPU array, through DLPack or `__cuda_array_interface__`."""
    return import_module("nuvec._backends.cuda.backend").import_foreign(array, copy=copy)  # type: ignore[no-any-return]


def count_gpus() -> int:
    return int(import_module("nuvec._backends.cuda.backend").count_devices())


def single_op_tape(equation: Equation, types: Sequence[Type]) -> Tape:
    count = len(types)
    numbered = equation._replace(inputs=tuple(range(count)), effect=equation.prim.multi and equation.effect)
    return Tape(tuple(types), (numbered,), tuple(range(count, count + len(equation.types))))
