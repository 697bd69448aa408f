"""Trainable functions, built from combinators."""

from nuvec.net.combinators import Net
from nuvec.net.sources import Constant, Input, Weight

__all__ = ["Constant", "Input", "Net", "Weight"]
__dir__ = __all__.copy
