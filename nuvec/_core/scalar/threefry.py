"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from __future__ import annotations

from nuvec._core.scalar.code import Scalar

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key0: Scalar, key1: Scalar, counter0: Scalar, counter1: Scalar) -> tuple[Scalar, Scalar]:
    """Two random uint32 words from four uint32 words."""
    schedule = (key0, key1, key0 ^ key1 ^ _PARITY)
    left, right = counter0 + key0, counter1 + key1
    for done in range(1, 21):
        rotation = _ROTATIONS[(done - 1) % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if done % 4 == 0:
            injection = done // 4
            left = left + schedule[injection % 3]
            right = right + (schedule[(injection + 1) % 3] + injection)
    return left, right
