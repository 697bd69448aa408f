"""The GPU's values."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from nuvec._backends.cuda.kernels.frame import RUN_ALIGNMENT
from nuvec._backends.cuda.memory import Block
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.graph.node import Type


class DeviceArray:
    """`address` is that of the first element. `strides` count elements, and are None if they lie in row-major order."""

    __slots__ = ("address", "block", "exported", "strides")
    exported: DeviceArray  # the copy that `__cuda_array_interface__` shows, once it has been asked for

    def __init__(self, block: Block, address: int, strides: Shape | None = None) -> None:
        self.block, self.address, self.strides = block, address, strides

    @property
    def is_aligned(self) -> bool:
        return self.address % RUN_ALIGNMENT == 0

    def layout(self, shape: Shape) -> Layout:
        return Layout.dense(shape) if self.strides is None else Layout(shape, self.strides)

    def viewed(self, layout: Layout, itemsize: int) -> DeviceArray:
        start = self.address + (layout.offset * itemsize if layout.size else 0)
        return DeviceArray(self.block, start, None if layout.is_dense() else layout.strides)

    def export_dlpack(self, kind: Type, **options: Any) -> Any:
        return import_module("nuvec._backends.cuda.exchange").export_dlpack(self, kind, **options)

    def cuda_array_interface(self, kind: Type, holder: object) -> Any:
        return import_module("nuvec._backends.cuda.exchange").cuda_array_interface(self, kind, holder)
