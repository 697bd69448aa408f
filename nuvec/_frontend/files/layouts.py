"""Decides whether a file's weights are laid out as ours or as PyTorch's. Modules know how to convert their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import attrs

from nuvec._core.base.errors import FileError, InvalidValueError
from nuvec._frontend.files.contents import Contents, Tensor
from nuvec._frontend.trees.flat import Flat, join
from nuvec._frontend.trees.kinds import ModuleBase, kind_of

Layout: TypeAlias = Literal["nuvec", "torch"] | None
Tensors: TypeAlias = dict[str, Tensor]


def require_layout(layout: Any, op_name: str) -> None:
    if not (layout is None or (isinstance(layout, str) and layout in ("nuvec", "torch"))):
        raise InvalidValueError(op_name, f"layout must be 'torch', or 'nuvec', which is also MLX's, not {layout!r}")


def in_our_layout(contents: Contents, like: Any, layout: Layout) -> Contents:
    stored = contents.tensors if layout else contents.of_unknown_layout()
    if layout == "nuvec" or not (layout or stored):
        return contents
    if layout == "torch" and contents.classes:
        raise FileError("", "nuvec saved it from its own layers, so its layout is not PyTorch's; leave out layout=")
    flat, tensors = Flat(like, "load"), dict(stored)
    modules = list(_outer_modules(like, ""))
    for path, module in modules:
        put_under(path, module._from_torch(take_under(path, tensors)), tensors)
    if layout is None:
        _require_one_reading(stored, tensors, flat)
        return contents
    if not modules:
        raise InvalidValueError("load", "layout='torch' converts the weights of layers, but `like` holds no nn.Module")
    return attrs.evolve(contents, tensors=tensors)


def _outer_modules(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, ModuleBase):
        yield path, item
    elif tree_kind := kind_of(type(item)):
        for key, value in zip(*tree_kind.split(item), strict=True):
            if not tree_kind.is_static(key):
                yield from _outer_modules(value, join(path, key))


def _require_one_reading(stored: Tensors, converted: Tensors, like: Flat) -> None:
    """Many of PyTorch's files do not say whose they are, so only a shape that fits our layout alone settles it."""
    shapes = {path: leaf.shape for path, leaf in zip(like.paths, like.leaves, strict=True)}
    changed = [path for path, tensor in converted.items() if tensor is not stored.get(path)]
    if changed and not any(
        path in stored and stored[path].shape == shapes.get(path) != converted[path].shape for path in changed
    ):
        problem = f"it may hold PyTorch's weights, where '{changed[0]}' has another name or order of elements"
        fix = "pass layout='torch' to load_weights or nv.load, or layout='nuvec' for weights from nuvec or MLX"
        raise FileError("", f"{problem}; {fix}")


def take_under(path: str, tensors: Tensors) -> Tensors:
    """Removes those under `path`, and gives them by the rest of their names."""
    prefix = f"{path}." if path else ""
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def put_under(path: str, new: Tensors, tensors: Tensors) -> None:
    for name, tensor in new.items():
        if tensors.setdefault(join(path, name), tensor) is not tensor:
            raise FileError("", f"it holds '{join(path, name)}' both under that name and under PyTorch's")
