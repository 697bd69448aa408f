"""What the rest of nuvec needs from a device. A value is the back end's own kind of array, and never changes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

from nuvec._compiler.language import Plan
from nuvec._core.base.devices import CPU, Device, Stream
from nuvec._core.base.dlpack import resolved
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.forks import fork
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.tape import Equation, Tape

Runner: TypeAlias = Callable[..., Any]


class Program(Protocol):
    plan: Plan

    @property
    def results(self) -> Sequence[int]:
        """Places among the arguments of `native`, followed by what it returns."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The tape's outputs, from its inputs. A failed check raises its error; inputs are never written."""

    def owns_memory(self, value: Any) -> bool:
        """Whether all who can see the value's memory refer to the value."""

    def prepare(self, inputs: Sequence[Any], donated: Sequence[bool]) -> list[Any]:
        """The arguments of `native`. `donated` says, for each of the plan's reuses, if its input may be written."""

    @property
    def native(self) -> Callable[..., Sequence[Any]]: ...

    def undo(self, arrays: Sequence[Any]) -> None:
        """Take back the writes of a call on these arguments, however far it came."""


class Backend(Protocol):
    def layout_key(self, value: Any) -> Hashable:
        """All that a program depends on of how the value lies in memory."""

    def compile(self, tape: Tape, layouts: Sequence[Any] | None = None, donatable: Collection[int] = ()) -> Program:
        """Inputs are dense, unless `layouts` has their keys. The plan's `reuses` are among the `donatable` inputs."""

    def plan(self, tape: Tape, donatable: Collection[int]) -> Plan:
        """With `assemble` and `load`, the steps of `compile` for dense inputs. The first two take symbolic sizes."""

    def assemble(self, plan: Plan) -> Any: ...

    def load(self, assembly: Any) -> Program: ...

    def prepare(self, equation: Equation, types: Sequence[Type], by_program: Runner) -> Runner:
        """One op as a function of values of the given types, in any layouts. Where it needs a kernel, that is
        `by_program`. For a `multi` primitive it gives a sequence.
        """

    def is_dense(self, value: Any) -> bool: ...

    def dense(self, value: Any, array_type: Type) -> Any: ...

    def from_host(self, array: NumpyArray, array_type: Type) -> Any: ...

    def to_host(self, value: Any, array_type: Type) -> NumpyArray: ...

    def synchronize(self, stream: Stream | None) -> None:
        """Wait for one stream, or for all of this device's."""


@cache
def backend_for(device: Device) -> Backend:
    """Raises a `DeviceError` for a device that is absent."""
    module = imported("nuvec._backends.cpu.backend" if device is CPU else "nuvec._backends.cuda.backend")
    return module.open_device(device)  # type: ignore[no-any-return]


def import_foreign(array: Any, *, copy: bool) -> Node:
    """Another library's GPU array, through DLPack or `__cuda_array_interface__`."""
    exchange = imported("nuvec._backends.cuda.exchange")
    return exchange.import_array(resolved(array), copy=copy)  # type: ignore[no-any-return]


def count_gpus() -> int:
    return int(imported("nuvec._backends.cuda.backend").count_devices())


def numba_function(*args: Any) -> Any:
    """See `for_numba`."""
    with fork.lock:
        return imported("nuvec._backends.cpu.for_numba").numba_function(*args)
