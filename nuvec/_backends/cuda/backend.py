"""An NVIDIA GPU as a device. With NUMBA_ENABLE_CUDASIM=1, `gpu(0)` is simulated."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from nuvec._backends.backend import Backend, Runner
from nuvec._backends.cache import KERNEL_ENTRY, cached
from nuvec._backends.cuda import driver
from nuvec._backends.cuda.driver import Driver
from nuvec._backends.cuda.kernels.builder import Source
from nuvec._backends.cuda.memory import DeviceArray, Queue, pooled_size
from nuvec._backends.cuda.program import CudaProgram, Reports
from nuvec._backends.cuda.schedule import can_undo
from nuvec._backends.cuda.toolchain import is_simulated
from nuvec._compiler.block import Block, Tables
from nuvec._compiler.language import Buffer, Plan, View
from nuvec._compiler.native_dtypes import stored_layout, stored_type
from nuvec._compiler.planner import make_plan
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device, Stream
from nuvec._core.base.dtypes import NumpyArray, from_bits
from nuvec._core.base.errors import DeviceError
from nuvec._core.base.layout import Layout
from nuvec._core.control.checkpoint import BARRIER
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.sources import CONSTANT


class CudaBackend:
    def __init__(self, device: Device, driver: Driver) -> None:
        self.device, self.driver = device, driver
        driver.activate()
        self.reports = Reports(driver)
        self._functions: dict[Source, Any] = {}
        self._lock = threading.Lock()
        self._queues: list[Queue] = []
        self._spare_queues: list[Queue] = []
        self._queue_of: weakref.WeakKeyDictionary[Stream, Queue] = weakref.WeakKeyDictionary()

    def queue(self, stream: Stream | None = None) -> Queue:
        """The queue of a stream, or of this thread's default one. Makes the device current."""
        self.driver.activate()
        stream = stream or context.stream(self.device)
        try:
            return self._queue_of[stream]
        except KeyError:
            with self._lock:
                if stream not in self._queue_of:
                    spare = self._spare_queues
                    self._queue_of[stream] = queue = (
                        spare.pop() if spare else Queue(self.driver, self.device, self._queues)
                    )
                    weakref.finalize(stream, spare.append, queue)
            return self._queue_of[stream]

    def function(self, source: Source) -> Any:
        if source not in self._functions:
            self._functions[source] = self.driver.load(source)
        return self._functions[source]

    def upload(self, array: NumpyArray, queue: Queue) -> DeviceArray:
        value = queue.new_array(pooled_size(array.nbytes))
        if array.size:
            self.driver.upload(value.address, array, queue.stream)
        return value

    layout_key: Any = attrgetter("strides", "is_aligned")

    def compile(self, tape: Tape, layouts: Sequence[Any] | None = None, donatable: Collection[int] = ()) -> CudaProgram:
        keys = layouts or [(None, True)] * len(tape.input_types)
        pairs = zip(tape.input_types, keys, strict=True)
        given = [Layout.dense(x.shape) if strides is None else Layout(x.shape, strides) for x, (strides, _) in pairs]
        misaligned = [number for number, (_, is_aligned) in enumerate(keys) if not is_aligned]
        return CudaProgram(self, self.plan(tape, donatable, given), misaligned)

    def plan(self, tape: Tape, donatable: Collection[int], layouts: Sequence[Layout] | None = None) -> Plan:
        plan = make_plan(tape, layouts, donatable)
        return plan if can_undo(plan) else make_plan(tape, layouts)

    def assemble(self, plan: Plan) -> Plan:
        return plan

    def load(self, assembly: Plan) -> CudaProgram:
        return CudaProgram(self, assembly)

    def prepare(self, equation: Equation, types: Sequence[Type], by_program: Runner) -> Runner:
        return lambda *inputs: self._without_kernel(equation, inputs, types) or by_program(*inputs)

    def _without_kernel(self, equation: Equation, inputs: Sequence[DeviceArray], types: Sequence[Type]) -> Any:
        prim, params = equation.prim, equation.params
        if prim is BARRIER:
            return inputs
        if prim is CONSTANT:
            shape, dtype, _ = equation.types[0]
            element = self.upload(np.array(from_bits(params[0], dtype)), self.queue())
            return element.viewed(Layout.uniform(shape), dtype.itemsize)
        if prim.view is not None:
            layout = prim.view(inputs[0].layout(types[0].shape), equation.types[0].shape, *params)
            if layout is not None:
                return inputs[0].viewed(layout, types[0].dtype.itemsize)
        return None

    def is_dense(self, value: DeviceArray) -> bool:
        """Compiled programs also count on alignment."""
        return value.strides is None and value.is_aligned

    def dense(self, value: DeviceArray, array_type: Type) -> DeviceArray:
        """Always a copy."""

        def build() -> CudaProgram:
            plan = _copy_plan(array_type, value.layout(array_type.shape))
            return CudaProgram(self, plan, () if value.is_aligned else (0,))

        return cached((self, array_type, value.strides, value.is_aligned), build, KERNEL_ENTRY).run([value])[0]

    def from_host(self, array: NumpyArray, array_type: Type) -> DeviceArray:
        return self.upload(np.asarray(array, order="C"), self.queue())

    def to_host(self, value: DeviceArray, array_type: Type) -> NumpyArray:
        result = np.empty(array_type.shape, array_type.dtype)
        if result.size:
            value = value if value.strides is None else self.dense(value, array_type)
            self.driver.activate()
            self.driver.download(result, value.address, value.allocation.queue.stream)
        return result

    def synchronize(self, stream: Stream | None) -> None:
        queue = self.queue(stream)
        self.driver.synchronize(None if stream is None else queue.stream)


def _copy_plan(array_type: Type, layout: Layout) -> Plan:
    block = Block(Tables())
    stored = stored_type(array_type)
    source = View(Buffer(stored.dtype, stored.size, "input"), stored_layout(layout, array_type.dtype))
    copy = block.stored(source, stored).buffer
    steps = block.finish([copy])
    copy.home = "output"
    return Plan(Tape((array_type,), (), (0,)), steps, [array_type], [1], b"", 0, ())


@cache
def _simulator() -> Any:
    return import_module("nuvec._backends.cuda.simulator").Simulator()


def open_device(device: Device) -> Backend:
    if not is_simulated():
        return CudaBackend(device, driver.CudaDriver(device.index))
    if device.index:
        raise DeviceError("eval", f"there is no {device}: the simulator has only gpu(0)")
    return CudaBackend(device, _simulator())


def count_devices() -> int:
    try:
        return int(bool(_simulator())) if is_simulated() else driver.device_count()
    except DeviceError:
        return 0


def device_of(address: int) -> int:
    """The index of the GPU that holds an address."""
    return int((_simulator() if is_simulated() else driver).device_of(address))
