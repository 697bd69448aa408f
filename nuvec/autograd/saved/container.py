"""The file itself: a signature, a JSON header, and the weights' bytes."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nuvec._backends.host_memory import allocate
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import bool_, is_float, is_inexact, uint8
from nuvec._core.base.errors import FileError
from nuvec._core.control.lists import split
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.schema import Fields, require
from nuvec._core.graph.tape import trace
from nuvec._core.graph.variables import Draws
from nuvec._frontend.arrays.operands import from_numpy
from nuvec._frontend.files.staging import replacing
from nuvec._frontend.transforms.keys import MASK, position_type
from nuvec._runtime.evaluate import to_host
from nuvec.autograd.blueprint import Blueprint, Port
from nuvec.autograd.saved.bodies import built, described
from nuvec.autograd.saved.variants import Variants

SIGNATURE, VERSION = b"\x89nvgraph", 2
MAX_HEADER_BYTES = 1 << 26
_FORMS = {"array": None, "list": list, "tuple": tuple}


def write(path: Path, blueprint: Blueprint, weights: Sequence[Node], trainable: Sequence[bool]) -> None:
    def port(name: str | None, array_type: Type) -> dict[str, Any]:
        return {"name": name, "dtype": array_type.dtype.name, "shape": array_type.shape}

    if blueprint.variants:
        computation = blueprint.variants.fields()
    else:  # version 1, which older releases read too
        draws = [{"distance": leaf.distance, "training": leaf.training} for leaf in blueprint.draws]
        computation = {"draws": draws, "body": described(blueprint.whole_tape)}
    contents = [np.ascontiguousarray(to_host(node)).reshape(-1).view(uint8) for node in weights]
    stored = zip(blueprint.weights, trainable, contents, strict=True)
    header = {
        "version": VERSION if blueprint.variants else 1,
        "inputs": [port(*x) for x in blueprint.inputs],
        "weights": [port(*x) | {"trainable": flag, "crc32": zlib.crc32(raw.data)} for x, flag, raw in stored],
        "returns": next(name for name, form in _FORMS.items() if form is blueprint.form),
        **computation,
    }
    if blueprint.statistics:
        header["statistics"] = [{"weights": x.weights, "momentum": float(x.momentum)} for x in blueprint.statistics]
    text = json.dumps(header, separators=(",", ":")).encode()
    _require_header_size(len(text))
    _blueprint(_parsed(text), CPU)  # never write what could not be read
    with replacing(path) as staged, staged.open("wb") as file:
        file.writelines([SIGNATURE, len(text).to_bytes(8, "little"), text, *(raw.data for raw in contents)])


def read(path: Path, device: Device) -> tuple[Blueprint, list[Node], list[bool]]:
    with path.open("rb") as file:
        start, size = file.read(16), os.fstat(file.fileno()).st_size
        require(SIGNATURE.startswith(start[:8]), "it is no graph file; nv.load reads files of arrays")
        require(len(start) == 16, "it is cut short, before its header")
        _require_header_size(length := int.from_bytes(start[8:], "little"))
        require(16 + length <= size, "it is cut short, within its header")
        blueprint, trainable, checksums = _blueprint(_parsed(file.read(length)), device)
        needed, present = sum(port.type.nbytes for port in blueprint.weights), size - 16 - length
        require(present >= needed, f"it is cut short: its weights take {needed} bytes, but {present} follow the header")
        require(present == needed, f"it has {present - needed} bytes that belong to no weight")
        pairs = zip(blueprint.weights, checksums, strict=True)
        return blueprint, [_weight(file, port.type, checksum) for port, checksum in pairs], trainable


def _require_header_size(length: int) -> None:
    require(length <= MAX_HEADER_BYTES, f"its header of {length} bytes is past the limit of {MAX_HEADER_BYTES}")


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise FileError("", f"its header is damaged: {error}") from None


def _port(fields: Fields, device: Device) -> Port:
    port = Port(None if fields.is_null("name") else fields.text("name"), Type(fields.shape(), fields.dtype(), device))
    fields.finish()
    return port


def _draws(fields: Fields) -> Draws:
    distance = None if fields.is_null("distance") else fields.integer("distance", 0, MASK)
    leaf = Draws(distance, None if fields.is_null("training") else fields.flag("training"))
    fields.finish()
    return leaf


def _blueprint(header: Any, device: Device) -> tuple[Blueprint, list[bool], list[int]]:
    """With each weight's flag and checksum."""
    fields = Fields(header)
    version = fields.integer("version", 1)
    require(version <= VERSION, f"it has format version {version}, and this nuvec reads up to {VERSION}; upgrade nuvec")
    given, stored = ([*map(Fields, fields.take(name, list))] for name in ("inputs", "weights"))
    trainable, checksums = [x.flag("trainable") for x in stored], [x.integer("crc32") for x in stored]
    inputs, weights = ([_port(x, device) for x in part] for part in (given, stored))
    for port, flag in zip(weights, trainable, strict=True):
        require(is_inexact(port.type.dtype) or not flag, f"a weight of {port.type.dtype} cannot be trainable")
    build = partial(blueprint_of, weights=weights, form=_FORMS[fields.choice("returns", _FORMS)], device=device)
    if version > 1:
        variants = Variants.read(fields, inputs, build)
        fields.finish()
        variants.check()
        return variants.for_shapes([port.type.shape for port in inputs]), trainable, checksums
    body, drawn = fields.take("body", dict), fields.take("draws", list)
    statistics = fields.take("statistics", list) if "statistics" in header else ()
    fields.finish()
    layers = [_layer(Fields(x), len(weights)) for x in statistics]
    return build(inputs, body, drawn, range(len(weights)), layers=layers), trainable, checksums


@context.restoring
def blueprint_of(
    inputs: Sequence[Port],
    body: Any,
    drawn: Sequence[Any],
    used: Sequence[Any],
    *,
    weights: Sequence[Port],
    form: type | None,
    device: Device,
    layers: Sequence[tuple[tuple[int, ...], float]] = (),
) -> Blueprint:
    """From JSON. `used` has the places of the weights that the body takes."""
    require(all(type(place) is int and 0 <= place < len(weights) for place in used), "it uses a weight that it lacks")
    types = [*(port.type for port in (*inputs, *weights)), *[position_type(device)] * len(drawn)]

    def outputs(nodes: Nodes) -> Nodes:
        given, stored, positions = split(nodes, len(inputs), len(weights))
        return built(body, [*given, *(stored[place] for place in used), *positions])

    try:
        with context.changed(device=device, watch_nans=False):
            tape, captured, _ = trace("Graph.load", types, outputs)
    except RecursionError:
        raise FileError("", "its header is nested too deeply") from None
    count = len(tape.outputs) - 3 * len(layers)
    require(count > 0 and (form or count == 1), f"it cannot return {count} arrays that way")
    blueprint = Blueprint(tape, inputs, weights, [_draws(Fields(x)) for x in drawn], captured, form, layers)
    for layer in blueprint.statistics:
        array_types = [*(weights[place].type for place in layer.weights), *(tape.types[v] for v in layer.seen)]
        fits = all(t.shape == array_types[0].shape and is_float(t.dtype) for t in array_types)
        require(fits and layer.result in blueprint.modes, "its running statistics do not fit its outputs")
    return blueprint


def _layer(fields: Fields, weights: int) -> tuple[tuple[int, ...], float]:
    places, momentum = fields.integers("weights", 2, 0, weights - 1), fields.take("momentum", float)
    require(0 <= momentum <= 1, f"a momentum of {momentum} is not from 0 to 1")
    fields.finish()
    return places, momentum


def _weight(file: BinaryIO, array_type: Type, checksum: int) -> Node:
    values = allocate(array_type.shape, array_type.dtype)
    raw = values.reshape(-1).view(uint8)
    require(file.readinto(raw.data) == raw.size, "it is cut short")  # type: ignore[attr-defined]
    require(zlib.crc32(raw.data) == checksum, "a weight is damaged: its checksum is wrong")
    require(array_type.dtype is not bool_ or raw.max(initial=0) <= 1, "a weight of bools has a byte above 1")
    return from_numpy(values, array_type.device, copy=False)
