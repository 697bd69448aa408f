"""Refuses draws from NumPy's, Python's and PyTorch's generators in a trace, which would repeat them on every run."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any, TypeVar

import numpy as np

from nuvec._core.base.errors import TraceError, user_line
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.captures.objects import Owner, owner_of_module
from nuvec._frontend.transforms.captures.probes import pickled

T = TypeVar("T")

_MAKERS = frozenset("default_rng RandomState SeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64 Random".split())  # noqa: SIM905
_ENTROPY = _MAKERS | {"SystemRandom", "secrets", "urandom"}


def without_host_draws(op_name: str, found: Discovery, trace: Callable[[], T]) -> T:
    """Run `trace`, whose function `found` describes. A generator that it makes from a seed is a constant."""
    generators = dict(found.generators)
    if threading.active_count() == 1:  # so nobody else draws from the global ones, which a library may use unseen
        for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
            if (generator := getattr(sys.modules.get(module), name, None)) is not None:
                generators.setdefault(id(generator), (module.removesuffix(".mtrand"), generator))
    if (torch := sys.modules.get("torch")) is not None and any(place.value() is torch for place, _ in found.probes):
        generators[id(torch)] = "torch", torch
    states = [(label, generator, _state(generator)) for label, generator in generators.values()]
    is_watched = sys.getprofile() is None and not _ENTROPY.isdisjoint(found.mentions)
    seeded: list[str] = []
    try:
        if is_watched:
            sys.setprofile(lambda *event: seeded.append("a generator without a seed") if _is_entropy(*event) else None)
        result = trace()
    finally:
        if is_watched:
            sys.setprofile(None)
    for source in (*seeded, *(f"'{label}'" for label, generator, state in states if _state(generator) != state)):
        problem = f"the function draws from {source} while it is traced, so each run would get the same numbers"
        raise TraceError(op_name, f"{problem}; use nv.random, or draw outside and pass the array in", user_line())
    return result


def traced_once(op_name: str, f: Any, arguments: Iterable[Any], trace: Callable[[], T]) -> T:
    """`without_host_draws` for a loop's body or a mapped function, given the leaves and containers that it gets."""
    return without_host_draws(op_name, Discovery().run([("self", f)], dict.fromkeys(map(type, arguments))), trace)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):  # which pickles slowly
        state = generator.get_state(legacy=False)
        return pickled((state["state"], state["has_gauss"]))
    return generator.get_rng_state().numpy().tobytes() if isinstance(generator, ModuleType) else pickled(generator)


def _is_entropy(frame: FrameType | None, event: str, called: Any) -> bool:
    """Whether this profiler's event is the user's code asking the system for a seed, through `random` or not."""
    if event != "c_call" or frame is None:
        return False
    is_unseeded = (
        frame.f_code.co_qualname == "Random.seed" and called.__name__ == "seed" and frame.f_locals["a"] is None
    )
    if not is_unseeded and called.__name__ != "urandom":
        return False
    while frame is not None and frame.f_globals.get("__name__") in ("random", "secrets"):
        frame = frame.f_back
    return frame is not None and owner_of_module(frame.f_globals) is Owner.USER
