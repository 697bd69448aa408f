"""What a benchmark is."""

from typing import NamedTuple

import numpy as np


class Indices(NamedTuple):
    limit: int
    shape: tuple


class Case(NamedTuple):
    """The `kind` of a program of basic ops is "formula", "per_example", or "step", which trains on its loss.

    That of a model is "inference" or "training", and its `program` names the function with which each peer builds it.
    For "science", see that package.
    """

    title: str
    program: object
    inputs: object  # shapes of normal draws and `Indices`, or a function of a random generator
    flops: float = 0  # the least arithmetic, where an fma is two and a transcendental one
    target: float | None = None  # the ratio to reach
    weights: object = None  # a function of a random generator
    kind: str = "formula"
    dtype: type = np.float32
    peers: tuple | None = None  # if not all that can run its kind
    sizes: dict | None = None  # of a case that is a function of them
    in_means: bool = True
    tolerance: float = 2e-4  # between peers' results; a tenth of it counts relative to the largest
