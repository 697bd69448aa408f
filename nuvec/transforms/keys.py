"""Where draws without a key get theirs.

The state is one 64-bit position. Each draw moves it by a fixed odd step and uses it as its Threefry key. So a trace
that draws n times moves the position by a known amount, and needs no kernel and no output for that.
"""

from __future__ import annotations

import secrets

from nuvec.backends.evaluate import to_host
from nuvec.base.context import context
from nuvec.base.devices import Device
from nuvec.base.dtypes import uint64
from nuvec.base.errors import TraceError, user_line
from nuvec.graph.node import Node, Type
from nuvec.graph.scope import innermost_abstract
from nuvec.primitives.elementwise import add
from nuvec.primitives.sources import full
from nuvec.primitives.views import transfer

STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that nearby seeds never meet
MASK = (1 << 64) - 1


def position_type(device: Device) -> Type:
    return Type((), uint64, device)


class KeySource:
    """The position is `base + offset`. A `vmap` that starts after `start` would give all examples the same draws."""

    def __init__(self, base: Node | None, offset: int, start: int) -> None:
        self.base, self.offset, self.start = base, offset, start
        self.was_read = False

    def _refuse_unmapped(self) -> None:
        if any(scope.name == "vmap" and scope.start > self.start for scope in context.scopes):
            fix = "map over keys from nv.random.split, and pass key=key or use `with nv.random.using(key)`"
            raise TraceError("vmap", f"a draw from an unmapped key would repeat in every example; {fix}", user_line())

    def position(self, device: Device) -> Node:
        self._refuse_unmapped()
        self.was_read = True
        if self.base is None:
            node = full(position_type(device), self.offset)
            node.is_draw = True
            return node
        return transfer(add(self.base, self.offset) if self.offset else self.base, device)

    def draw(self, device: Device) -> Node:
        self._refuse_unmapped()
        self.advance(STEP)
        return self.position(device)

    def advance(self, distance: int) -> None:
        self.offset = (self.offset + distance) & MASK

    def move_to(self, position: Node) -> None:
        """Outside a trace the position is computed at once, so that a failure never gets stuck in it."""
        self._refuse_unmapped()
        if innermost_abstract() is None:
            self.base, self.offset = None, int(to_host(position))
        else:
            self.base, self.offset = position, 0


def key_source() -> KeySource:
    if context.random is None:
        context.random = KeySource(None, secrets.randbits(64), 0)
    return context.random  # type: ignore[no-any-return]
