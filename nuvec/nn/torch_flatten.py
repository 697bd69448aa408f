"""Finds the weights that follow a flattened image. PyTorch flattens it by channel, and we by pixel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from nuvec._frontend import ops
from nuvec._frontend.trees.flat import join
from nuvec.nn import activations
from nuvec.nn.activation_layers import GELU, GLU, PReLU, _Activation
from nuvec.nn.adaptive_pooling import _AdaptivePool
from nuvec.nn.convolution import _Filters
from nuvec.nn.dropout import Dropout
from nuvec.nn.linear import Identity, Linear
from nuvec.nn.lora import LoRA
from nuvec.nn.module import Module
from nuvec.nn.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from nuvec.nn.pooling import _Pool
from nuvec.nn.reshaping import Flatten
from nuvec.nn.sequential import Sequential
from nuvec.nn.upsample import Upsample

_NORMS = BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
_KEEPING_CHANNELS = (*_NORMS, _Activation, GELU, PReLU, Dropout, Identity, _Pool, _AdaptivePool, Upsample)
_FUNCTIONS = ops.tanh, ops.sigmoid, *(getattr(activations, name) for name in activations.__all__ if name != "glu")


def _steps(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The layers, in the order of the fields. None stands for code that may do anything between two of them."""
    if isinstance(item, Sequential) and type(item).__call__ is Sequential.__call__:
        for place, layer in enumerate(item.layers):
            yield from _steps(layer, join(path, f"layers.{place}"))
    elif isinstance(item, LoRA):
        yield join(path, "linear"), item.linear
    elif isinstance(item, Module) and (children := Module.children(item)):
        for name, child in children.items():
            yield path, None
            yield from _steps(child, join(path, name))
        yield path, None
    else:
        yield path, item


def _keeps_channels(layer: Any) -> bool:
    return (isinstance(layer, _KEEPING_CHANNELS) and not isinstance(layer, GLU)) or any(layer is f for f in _FUNCTIONS)


def after_flatten(model: Module) -> Iterator[tuple[str, int | None]]:
    """The path of each array whose last axis is a flattened image, with its channels, or None if they are in doubt."""
    steps = list(_steps(model, ""))
    layers = [layer for _, layer in steps]
    weighted = [place for place, layer in enumerate(layers) if isinstance(layer, _Filters | Linear)]
    for start, end in pairwise(weighted):
        convolution, *between, linear = layers[start : end + 1]
        flattens = [place for place in range(start, end) if isinstance(layers[place], Flatten)]
        if not (flattens and isinstance(convolution, _Filters) and isinstance(linear, Linear)):
            continue
        flatten, channels = layers[flattens[0]], convolution.weight.shape[-convolution._rank - 2]
        is_whole = flatten.start_axis in (1, -convolution._rank - 1) and flatten.end_axis in (-1, convolution._rank + 1)
        is_pooled = any(isinstance(layer, _AdaptivePool) and set(layer.output_size) == {1} for layer in between)
        if not is_whole or is_pooled or linear.weight.shape[-1] == channels:
            continue
        is_certain = all(isinstance(layer, Flatten) or _keeps_channels(layer) for layer in between)
        if is_certain and channels == 1:
            continue
        if any(isinstance(layer, GroupNorm) and layer.num_groups > 1 for layer in layers[flattens[0] : end]):
            is_certain = False  # its groups are runs of neighbours
        yield join(steps[end][0], "weight"), channels if is_certain else None
        for path, layer in steps[flattens[0] : end] if is_certain else ():
            if isinstance(layer, (*_NORMS, PReLU)):
                yield from ((join(path, name), channels) for name in ("weight", "bias", "running_mean", "running_var"))
