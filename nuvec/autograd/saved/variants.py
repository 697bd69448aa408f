"""The bodies of a graph with free axes. Each serves the sizes that pass its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from nuvec._core.base.errors import FileError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import plain
from nuvec._core.graph.node import with_sizes
from nuvec._core.graph.schema import Fields, require, require_size
from nuvec._frontend.transforms.compiling.exploring import Sizes
from nuvec.autograd.blueprint import Blueprint, Port
from nuvec.autograd.saved.formulas import evaluated, filled

Build: TypeAlias = Callable[..., Blueprint]  # from the inputs, and the JSON of a variant's body, draws and weights

MAX_VARIANTS = 32
_KEPT_BLUEPRINTS = 64


class Variant:
    def __init__(self, entry: Any, axes: int) -> None:
        self.entry, fields = entry, Fields(entry)
        self.sizes, self._formulas = fields.integers("sizes", axes), fields.take("formulas", list)
        self._guards = []
        for guard in map(Fields, fields.take("guards", list)):
            self._guards.append((guard.take("test", dict, bool), guard.text("text")))
            guard.finish()
        self._contents = [fields.take("body", dict), fields.take("draws", list), fields.take("weights", list)]
        fields.finish()

    def broken_guard(self, sizes: Sizes) -> str | None:
        table = evaluated(self._formulas, sizes)
        return next((text for test, text in self._guards if filled(test, table) is not True), None)

    def contents(self, sizes: Sizes) -> Any:
        return filled(self._contents, evaluated(self._formulas, sizes))


class Variants:
    """`axes` has an input's place and one of its axes. Blueprints are put in the mode `training`, unless it is None."""

    def __init__(
        self,
        inputs: Sequence[Port],
        axes: Sequence[Shape],
        made: Sequence[Variant],
        build: Build,
        training: bool | None,
    ) -> None:
        self.inputs, self.axes, self.made, self._build, self.training = inputs, axes, made, build, training
        self._blueprint = lru_cache(_KEPT_BLUEPRINTS)(self._for_sizes)

    @classmethod
    def read(cls, fields: Fields, inputs: Sequence[Port], build: Build) -> Variants:
        axes = [Fields({"free": pair}).integers("free", 2) for pair in fields.take("free", list)]
        are_known = all(place < len(inputs) and axis < len(inputs[place].type.shape) for place, axis in axes)
        require(are_known and len(set(axes)) == len(axes), "its free axes are not distinct axes of its inputs")
        entries = fields.take("variants", list)
        require(0 < len(entries) <= MAX_VARIANTS, f"it has {len(entries)} variants, not 1 to {MAX_VARIANTS}")
        training = None if fields.is_null("training") else fields.flag("training")
        return cls(inputs, axes, [Variant(entry, len(axes)) for entry in entries], build, training)

    def fields(self) -> dict[str, Any]:
        return {"free": self.axes, "training": self.training, "variants": [variant.entry for variant in self.made]}

    def check(self) -> None:
        """Builds each variant for its own sizes, so that damage shows before a call."""
        for number, variant in enumerate(self.made):
            require(variant.broken_guard(variant.sizes) is None, f"variant {number} does not take its own sizes")
            self._built(variant, variant.sizes)

    def in_mode(self, training: bool) -> Variants:
        return Variants(self.inputs, self.axes, self.made, self._build, training)

    def for_shapes(self, shapes: Sequence[Shape]) -> Blueprint:
        """It is for the caller to check the other axes."""
        for place in {place for place, _ in self.axes}:
            if len(shapes[place]) != (rank := len(self.inputs[place].type.shape)):
                raise InvalidValueError("Graph", f"input {place} must have {rank} axes, not shape {shapes[place]}")
        return self._blueprint(tuple(plain(shapes[place][axis]) for place, axis in self.axes))

    def _for_sizes(self, sizes: Sizes) -> Blueprint:
        for variant in self.made:
            if variant.broken_guard(sizes) is None:
                try:
                    return self._built(variant, sizes)
                except FileError as error:
                    raise InvalidValueError("Graph", f"{self._refusal(sizes)}: {error.detail}") from None
        assumed = self.made[0].broken_guard(sizes)
        raise InvalidValueError("Graph", f"{self._refusal(sizes)}: it was traced for {assumed}")

    def _refusal(self, sizes: Sizes) -> str:
        return f"the graph does not take shapes {' and '.join(str(port.type.shape) for port in self._ports(sizes))}"

    def _ports(self, sizes: Sizes) -> list[Port]:
        types = with_sizes([port.type for port in self.inputs], self.axes, sizes)
        return [Port(port.name, array_type) for port, array_type in zip(self.inputs, types, strict=True)]

    def _built(self, variant: Variant, sizes: Sizes) -> Blueprint:
        for port in (ports := self._ports(sizes)):
            require_size(port.type.shape)
        blueprint = self._build(ports, *variant.contents(sizes))
        blueprint = blueprint if self.training is None else blueprint.in_mode(self.training)
        blueprint.variants = self
        return blueprint
