"""Writes a graph as an ONNX file. Only this module imports `onnx`."""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from nuvec._core.base.dtypes import NumpyArray
from nuvec._frontend.files.staging import part_of, replacing
from nuvec._onnx.builder import Body, Dims, Op, Value

_OPSET, _OPSET_OF_BITCAST = 21, 26
MAX_INLINE_BYTES = (1 << 31) - (1 << 26)  # protobuf's limit, less room for the nodes
_MIN_EXTERNAL_BYTES = 1 << 12  # shape inference must be able to read the small ones
_ALIGNMENT = 1 << 16  # so that a runtime can map the weights, on any system


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


class _Writer:
    def __init__(self, top: Body) -> None:
        self._needed: set[Value] = set()
        self._names: dict[Value, str] = {}
        self._taken, self._counts = set[tuple[bool, str]](), Counter[str]()
        self.stored: dict[str, NumpyArray] = {}
        self.opset = _OPSET
        self._ops: dict[Body, list[Op]] = {}
        self._find_needed(top)
        for value, _ in (*top.inputs, *top.outputs):  # they have the first claim to a name
            self._name(value)

    def _find_needed(self, body: Body) -> None:
        self._needed.update(value for value, _ in body.outputs)
        self._ops[body] = []
        for op in reversed(body.ops):
            if not self._needed.isdisjoint(op.outputs):
                self._ops[body].append(op)
                self._needed.update(filter(None, op.inputs))
                for attribute in op.attributes.values():
                    if isinstance(attribute, Body):
                        self._find_needed(attribute)

    def _unique(self, wanted: str, *, of_node: bool = False) -> str:
        name = wanted = _text(wanted)
        while (of_node, name) in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add((of_node, name))
        return name

    def _name(self, value: Value | None, hint: str = "constant") -> str:
        if value is None:
            return ""
        if value not in self._names:
            self._names[value] = self._unique(value.name or f"/{hint}")
            if value.contents is not None:
                self.stored[self._names[value]] = value.contents()
        return self._names[value]

    def _declared(self, value: Value, dims: Dims) -> onnx.ValueInfoProto:
        shape = None if dims is None else [_text(x) if isinstance(x, str) else x for x in dims]
        return helper.make_tensor_value_info(
            self._name(value, "input"), helper.np_dtype_to_tensor_dtype(value.dtype), shape
        )

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            return self.graph(value, self._unique("body", of_node=True))
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    def graph(self, body: Body, name: str) -> onnx.GraphProto:
        graph = onnx.GraphProto(name=name, input=[self._declared(*pair) for pair in body.inputs])
        for op_type, inputs, attributes, outputs, label in reversed(self._ops[body]):
            node = graph.node.add(op_type=op_type, name=self._unique(label or op_type, of_node=True))
            node.input.extend(map(self._name, inputs))
            node.attribute.extend(helper.make_attribute(key, self._attribute(x)) for key, x in attributes.items())
            node.output.extend(self._name(x, op_type) for x in outputs)
            self.opset = _OPSET_OF_BITCAST if op_type == "BitCast" else self.opset
        graph.output.extend(self._declared(*pair) for pair in body.outputs)
        return graph


def write(path: Path, top: Body, name: str) -> None:
    writer = _Writer(top)
    graph = writer.graph(top, _text(name))
    opsets = [helper.make_opsetid("", writer.opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    model.producer_name = "nuvec"
    with suppress(PackageNotFoundError):
        model.producer_version = version("nuvec")
    is_large = model.ByteSize() + sum(array.nbytes for array in writer.stored.values()) > MAX_INLINE_BYTES
    location = f"{_text(path.resolve().name)}.{secrets.token_hex(4)}.data"  # the old model needs its own until the end
    with replacing(path, _data_files) as new:
        for label, array in writer.stored.items():
            tensor = model.graph.initializer.add(name=label, dims=array.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            if is_large and array.nbytes >= _MIN_EXTERNAL_BYTES:
                _append(part_of(new, location), array, tensor)
            else:
                tensor.raw_data = array.tobytes()
        new.write_bytes(model.SerializeToString())


def _append(path: Path, array: NumpyArray, tensor: onnx.TensorProto) -> None:
    """Straight from the array, where `onnx.save_model` would first copy all weights into the model."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for key, value in (("location", path.name), ("offset", file.tell()), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        file.write(array.ravel().view(np.uint8).data)
    tensor.data_location = onnx.TensorProto.EXTERNAL


def _data_files(path: Path) -> Sequence[Path]:
    """Those that an earlier export wrote for the model at `path`."""
    pattern = re.compile(re.escape(_text(path.name)) + r"\.[0-9a-f]{8}\.data")
    with suppress(OSError, DecodeError):
        if found := [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]:
            tensors = onnx.load_model_from_string(path.read_bytes()).graph.initializer
            named = {entry.value for tensor in tensors for entry in tensor.external_data}
            return [file for file in found if file.name in named]
    return []
