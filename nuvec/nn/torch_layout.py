"""Gives PyTorch's weights the names and layouts of our layers.

A layer's rule changes the tensors under its path, which are not read yet. What a rule does not know stays as it is,
and the load then reports it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, singledispatch

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, accumulator
from nuvec._core.base.errors import FileError
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.files.contents import Tensor
from nuvec._frontend.files.layouts import Tensors, put_under, take_under
from nuvec.nn.attention import MultiHeadAttention
from nuvec.nn.cells import Elman, Gated, Recurrence
from nuvec.nn.convolution import _Conv, _ConvTranspose
from nuvec.nn.linear import Bilinear
from nuvec.nn.lora import LoRA
from nuvec.nn.members import members
from nuvec.nn.module import Module
from nuvec.nn.normalization import BatchNorm, LayerNorm
from nuvec.nn.recurrent import GRU, LSTM, RNN
from nuvec.nn.sequential import Sequential
from nuvec.nn.torch_flatten import after_flatten
from nuvec.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer, _Stack


def from_torch(model: Module, tensors: Tensors) -> Tensors:
    tensors = _by_layer(model, tensors)
    for path, channels in after_flatten(model):
        if path in tensors and channels is None:
            tensors[path] = tensors[path]._replace(read=partial(_refuse_flatten, path))
        elif channels is not None:
            _reorder(tensors, path, partial(_by_pixel, channels))
    return tensors


def _by_pixel(channels: int, x: NumpyArray) -> NumpyArray:
    return x.reshape(*x.shape[:-1], channels, -1).swapaxes(-1, -2).reshape(x.shape)


def _refuse_flatten(path: str) -> NumpyArray:
    problem = f"'{path}' follows an nn.Flatten, whose order of channels and pixels is not PyTorch's"
    fix = "put the layers from the last convolution to it in one nn.Sequential, where it can be reordered"
    raise FileError("", f"{problem}; {fix}, or flatten with nv.moveaxis(x, -1, 1).reshape(len(x), -1)")


def _by_layer(module: Module, tensors: Tensors) -> Tensors:
    _convert(module, tensors)
    for path, child in Module.children(module).items():
        put_under(path, _by_layer(child, take_under(path, tensors)), tensors)
    return tensors


def _rename(tensors: Tensors, new_names: dict[str, str]) -> None:
    """A name also stands for all that lies under it."""
    for old, new in new_names.items():
        put_under(new, take_under(old, tensors), tensors)
        if old in tensors:
            put_under("", {new: tensors.pop(old)}, tensors)


def _viewed(tensor: Tensor, view: Callable[[NumpyArray], NumpyArray]) -> Tensor:
    try:
        shape = view(np.broadcast_to(False, tensor.shape)).shape
    except (ValueError, IndexError):  # it is of another layer, or unreadable, which the load reports
        return tensor
    return tensor._replace(shape=shape, read=lambda: view(tensor.read()))


def _reorder(tensors: Tensors, name: str, view: Callable[[NumpyArray], NumpyArray]) -> None:
    if name in tensors:
        tensors[name] = _viewed(tensors[name], view)


@singledispatch
def _convert(layer: Module, tensors: Tensors) -> None:
    """Most layers store what PyTorch's do."""


@_convert.register
def _(layer: Sequential, tensors: Tensors) -> None:
    _rename(tensors, {str(place): f"layers.{place}" for place in range(len(layer.layers))})


@_convert.register
def _(layer: _Conv, tensors: Tensors) -> None:
    _reorder(tensors, "weight", lambda x: np.moveaxis(x, -layer._rank - 1, -1))


@_convert.register
def _(layer: _ConvTranspose, tensors: Tensors) -> None:
    def by_outputs(x: NumpyArray) -> NumpyArray:
        """From (in, out / groups, *window) to (out, *window, in / groups)."""
        stack, (_, outputs, *window) = x.shape[: -layer._rank - 2], x.shape[-layer._rank - 2 :]
        grouped = np.moveaxis(x.reshape(*stack, layer.groups, -1, outputs, *window), -layer._rank - 2, -1)
        return grouped.reshape(*stack, layer.groups * outputs, *window, -1)

    _reorder(tensors, "weight", by_outputs)


@_convert.register
def _(layer: Bilinear, tensors: Tensors) -> None:
    _reorder(tensors, "weight", lambda x: x.swapaxes(-1, -2))


@_convert.register
def _(layer: BatchNorm, tensors: Tensors) -> None:
    tensors.pop("num_batches_tracked", None)


@_convert.register
def _(layer: LoRA, tensors: Tensors) -> None:
    _rename(tensors, {"weight": "linear.weight", "bias": "linear.bias"})


@_convert.register
def _(layer: MultiHeadAttention, tensors: Tensors) -> None:
    projections = "query_proj", "key_proj", "value_proj"
    _rename(tensors, {f"{name[0]}_proj_weight": f"{name}.weight" for name in projections})
    for part in ("weight", "bias"):
        if (packed := tensors.pop(f"in_proj_{part}", None)) is not None:
            for place, name in enumerate(projections):
                put_under(name, {part: _third(packed, place)}, tensors)


def _third(tensor: Tensor, place: int) -> Tensor:
    return _viewed(tensor, lambda x: np.split(x, 3)[place])


@_convert.register
def _(layer: TransformerEncoderLayer | TransformerDecoderLayer, tensors: Tensors) -> None:
    if "self_attn.in_proj_weight" in tensors and not any(name.endswith("bias") for name in tensors):
        # PyTorch's bias=False drops them all, and ours only those of the attention.
        for name, part in members(layer):
            if name.endswith(".bias") and name.count(".") == 1 and part is not None:
                tensors[name] = _zeros_like(part)
    own = "attention" if isinstance(layer, TransformerEncoderLayer) else "self_attention"
    _rename(tensors, {"self_attn": own, "multihead_attn": "cross_attention"} | {f"norm{n}": f"ln{n}" for n in "123"})


@_convert.register
def _(stack: _Stack, tensors: Tensors) -> None:
    _rename(tensors, {"norm": "ln"})
    if "layers.0.self_attn.in_proj_weight" in tensors and isinstance(stack.ln, LayerNorm):
        if "ln.weight" not in tensors:
            problem = f"its {type(stack).__name__} has no last norm, and ours has one"
            tensors["ln.weight"] = Tensor.unreadable(FileError("", f"{problem}; set its `ln` to nn.Identity()"))
        elif (bias := stack.ln.bias) is not None and not any(name.endswith("bias") for name in tensors):
            tensors["ln.bias"] = _zeros_like(bias)


def _zeros_like(array: Array) -> Tensor:
    return Tensor(array.shape, array.dtype, lambda: np.zeros(array.shape, array.dtype))


@_convert.register
def _(layer: Recurrence, tensors: Tensors) -> None:
    """Each level and direction is a layer of its own here, which then gets the names of PyTorch's cell."""
    levels: list[Recurrence] = [layer, *layer.above] if isinstance(layer, RNN | GRU | LSTM) else []
    for depth, level in enumerate(levels):
        path = f"above.{depth - 1}." if depth else ""
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
            _rename(tensors, {f"{name}_l{depth}": path + name})
            if getattr(level, "reverse", None) is not None:
                _rename(tensors, {f"{name}_l{depth}_reverse": f"{path}reverse.{name}"})
    for_input, for_state = ("Wxh", "Whh") if isinstance(layer, Elman) else ("Wx", "Wh")
    _rename(tensors, {"weight_ih": for_input, "weight_hh": for_state})
    first, second = tensors.get("bias_ih"), tensors.get("bias_hh")
    if first is None or second is None or first.shape != second.shape or len(first.shape) != 1:
        return
    del tensors["bias_ih"], tensors["bias_hh"]
    if isinstance(layer, Gated):  # only its new gate needs the two biases apart
        put_under("", {"b": _sum(first, second, first.shape[0] // 3 * 2), "bhn": _third(second, 2)}, tensors)
    else:
        put_under("", {"bias": _sum(first, second, first.shape[0])}, tensors)


def _sum(first: Tensor, second: Tensor, count: int) -> Tensor:
    """`first` plus the start of `second`. Half floats are rounded only if the layer has them too."""
    dtype = accumulator(first.dtype)

    def read() -> NumpyArray:
        total = first.read().astype(dtype)
        total[:count] += second.read()[:count].astype(dtype)
        return total

    return Tensor(first.shape, dtype, read, also_fits=(first.dtype.name, *first.also_fits))
