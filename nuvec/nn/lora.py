"""Low-rank adaptation."""

from __future__ import annotations

import copy
from typing import Any

from nuvec._core.base.errors import InvalidTypeError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import finite_number, float_dtype, layer_input, positive_size, require_unstacked, widened
from nuvec.nn.dropout import Dropout
from nuvec.nn.init import fan_in_param
from nuvec.nn.linear import Linear
from nuvec.nn.module import Module
from nuvec.nn.quantized import QuantizedLinear


@define
class LoRA(Module):
    """`linear(x) + alpha / rank * dropout(x) @ lora_a @ lora_b`. It freezes `linear`, and starts equal to it.

    `linear` may be quantised. `alpha` defaults to `rank`, and `dtype`, which is that of the two factors, to that of
    the weight or its scales.

    >>> layer = nn.LoRA(nn.Linear(64, 32), rank=4)
    >>> list(layer.trainable_parameters())
    ['lora_a', 'lora_b']
    >>> layer.merge().weight.shape
    (32, 64)
    """

    linear: Linear | QuantizedLinear
    lora_a: Param
    lora_b: Param
    dropout: Dropout
    scale: float = field(skip=True)

    def __init__(
        self,
        linear: Linear | QuantizedLinear,
        rank: int = 8,
        alpha: float | None = None,
        dropout: float = 0.0,
        *,
        dtype: Any = None,
    ) -> None:
        with errors_of("LoRA"):
            if not isinstance(linear, Linear | QuantizedLinear):
                raise InvalidTypeError("", f"wraps an nn.Linear or nn.QuantizedLinear, not a {type(linear).__name__}")
            require_unstacked(linear.weight, 2)
            rank, dtype = positive_size(rank, "rank"), float_dtype(as_dtype(dtype, _floats(linear).dtype))
            self.scale = 1.0 if alpha is None else finite_number(alpha, "alpha") / rank
        (outputs, groups), device = _floats(linear).shape, linear.weight.device
        inputs = groups * (linear.group_size if isinstance(linear, QuantizedLinear) else 1)
        self.training, self.dropout = linear.training, Dropout(dropout).train(linear.training)
        self.lora_a = Param(fan_in_param((inputs, rank), inputs, dtype).to_device(device))
        self.lora_b = Param(ops.zeros((rank, outputs), dtype, device=device))
        self.linear = linear.freeze()

    @named_op("LoRA")
    def __call__(self, x: ArrayLike) -> Array:
        rows = layer_input(x, _floats(self.linear))
        base = self.linear(rows)
        return base + ((self.dropout(rows) @ self.lora_a * self.scale) @ self.lora_b).astype(base.dtype)

    def merge(self) -> Linear:
        """A new, trainable `Linear` that computes the same with one product. This layer stays as it is.

        A quantised weight comes back as floats, since rounding it again could drop the change.
        """
        merged = copy.deepcopy(self.linear.to_linear() if isinstance(self.linear, QuantizedLinear) else self.linear)
        change = (widened(self.lora_a) * self.scale) @ widened(self.lora_b)
        merged.weight.assign((merged.weight + change.T).astype(merged.weight.dtype))
        return merged.unfreeze()


def _floats(linear: Linear | QuantizedLinear) -> Param:
    return linear.scales if isinstance(linear, QuantizedLinear) else linear.weight
