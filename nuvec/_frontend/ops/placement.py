"""Which device an op's host data goes to: that of its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.devices import Device
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.operands import as_node


def device_of(*values: Any) -> Device | None:
    return next((x.device for x in values if isinstance(x, Array)), None)


def on_one_device(arrays: Sequence[ArrayLike]) -> list[Node]:
    """Each in its own dtype. Those that have no device yet go where the others are."""
    device = device_of(*arrays)
    return [as_node(x, None, device) for x in arrays]
