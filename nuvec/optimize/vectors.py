"""From the user's trees, function and options to what the methods take: one vector, a tape and `Options`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from nuvec._core.base.checks import as_number
from nuvec._core.base.dtypes import DType, float32, is_complex, is_inexact, promote, real_dtype
from nuvec._core.base.errors import InvalidValueError, TreeError
from nuvec._core.control.lists import pick, spread
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.tape import Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import concat, reshape, slice_axis
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.transforms.bodies import NUMBERS, body_device, trace_body
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.solver_tapes import with_parameters
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._frontend.trees.hidden import refuse_hidden_arrays
from nuvec._frontend.trees.matching import matching_leaves
from nuvec.optimize.iteration import Options


class Packing:
    """A tree's numbers as one vector, in which a complex leaf is two real ones unless `keeps_complex`.

    Frozen `Param`s and a module's integers stay out of it.
    """

    def __init__(self, name: str, tree: Any, near: Any, *, keeps_complex: bool = False) -> None:
        self.name, self.flat, self._keeps_complex = name, Flat(tree, name, numbers=NUMBERS), keeps_complex
        refuse_hidden_arrays(self.flat)
        self.device = body_device((self.flat.leaves, near))
        with errors_of(name):
            self._nodes = [as_node(leaf, None, self.device) for leaf in self.flat.leaves]
        rows = zip(self.flat.leaves, self._nodes, self.flat.in_module, strict=True)
        self._is_free = [
            not getattr(leaf, "frozen", False) and (is_inexact(x.dtype) or not own) for leaf, x, own in rows
        ]
        self._free = pick(self.flat.leaves, self._is_free)
        self.dtype = self._widened(promoted(self._free, floating=True)[0].dtype if self._free else float32)
        self.size = sum(x.type.size * self._count_parts(x) for x in pick(self._nodes, self._is_free))

    def _widened(self, *dtypes: DType) -> DType:
        dtype = reduce(promote, dtypes, float32)
        return dtype if self._keeps_complex else real_dtype(dtype)

    def _count_parts(self, like: Node) -> int:
        return 1 + (is_complex(like.dtype) and not self._keeps_complex)

    def packed(self, other: Any = None, what: str = "") -> Array:
        """The tree's own vector, or that of another like it, in `dtype` or a wider one."""
        leaves = matching_leaves(self.flat.structure, other, self.name, what) if what else self.flat.leaves
        parts: list[Node] = []
        for path, like, leaf in pick(zip(self.flat.paths, self._nodes, leaves, strict=True), self._is_free):
            with errors_of(self.name):
                x = promoted([leaf, wrap(zeros(Type((), self.dtype, self.device)))], device=self.device)[0]
            if x.shape != like.shape or self._count_parts(x) > self._count_parts(like):
                raise TreeError(self.name, f"{what} at {shown(path)} is {x.type}, but should be like {like.type}")
            parts += [ew.real(x), ew.imag(x)] if self._count_parts(like) == 2 else [x]
        dtype = self._widened(*(x.dtype for x in parts))
        return wrap(concat([reshape(ew.cast(x, dtype), (x.type.size,)) for x in parts], 0))

    def unpacked(self, vector: Array) -> Any:
        whole, start, found = vector._read(), 0, []
        for like in pick(self._nodes, self._is_free):
            runs = [(start, start := start + like.type.size) for _ in range(self._count_parts(like))]
            parts = [reshape(slice_axis(whole, 0, *run), like.shape) for run in runs]
            found.append(ew.make_complex(*parts) if parts[1:] else parts[0])
        return self.flat.rebuilt(x or fixed for x, fixed in zip(spread(found, self._is_free), self._nodes, strict=True))

    def traced(self, function: Callable[[Any], Sequence[Array]]) -> tuple[Tape, list[Array]]:
        """From the vector and parameters to what the function gives for such a tree, to which `dtype` is widened."""

        def results(nodes: list[Node]) -> list[Node]:
            found = function(self.unpacked(wrap(nodes[0])))
            return [ew.cast(x._read(), self._widened(self.dtype, *(y.dtype for y in found))) for x in found]

        trace = partial(trace_body, self.name, self.device, [Type((self.size,), self.dtype, self.device)], results)
        body = traced_once(self.name, function, self.flat.objects, trace)
        if (widest := body.recording.tape.output_types[1].dtype) is not self.dtype:
            self.dtype = widest
            return self.traced(function)
        return with_parameters(body, self.device)


def options_of(name: str, defaults: Options, **given: Any) -> Options:
    """`given` has the public name and the value of each field in turn. None stands for the default."""
    values = list(defaults)
    for place, (key, value) in enumerate(given.items()):
        if value is not None:
            with errors_of(name):
                values[place] = number = as_number(value, key) if key.endswith("tol") else as_int(value, key)
            least, bound = (0, 1 if key == "rtol" else float("inf")) if key.endswith("tol") else (1, 1 << 63)
            if not least <= number < bound:
                raise InvalidValueError(name, f"{key} must be at least {least} and below {bound}, not {value}")
    return Options._make(values)
