"""How a module prints: a row for each layer with its parameter count, and the totals."""

from __future__ import annotations

import reprlib
from itertools import groupby
from typing import Any, NamedTuple

import attrs

from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.trees.kinds import UNSET, ModuleBase, kind_of
from nuvec._frontend.trees.nodes import join
from nuvec.nn.members import members


class _Row(NamedTuple):
    text: str
    total: int = 0
    frozen: int = 0


def _shown(value: Any) -> str:
    return getattr(value, "__name__", None) or reprlib.repr(value)


def _settings(module: Any) -> list[str]:
    kind = kind_of(type(module))
    assert kind is not None
    hidden = kind.modes | {field.name for field in attrs.fields(type(module)) if not field.repr}
    pairs = [(key, value) for key, value in zip(*kind.split(module), strict=True) if kind.is_static(key)]
    return [f"{key}={_shown(value)}" for key, value in pairs if key not in hidden and value is not UNSET]


def _rows(module: Any, path: str, first_paths: dict[int, str]) -> list[_Row]:
    """The module's own row, which counts all inside it, and then the indented rows of its layers."""
    if id(module) in first_paths and any(isinstance(value, Array) for _, value in members(module)):
        return [_Row(f"tied to {first_paths[id(module)] or 'the model'}")]
    first_paths[id(module)] = path
    parts, own, layers = [], [], []
    for name, value in members(module, deep=False):
        if isinstance(value, ModuleBase):
            layers.append((name, _rows(value, join(path, name), first_paths)))
        elif isinstance(value, Param) and id(value) in first_paths:
            parts.append(f"{name} tied to {first_paths[id(value)]}")
        elif isinstance(value, Array):
            parts.append(f"{name}={value.shape}")
            if isinstance(value, Param):
                first_paths[id(value)] = join(path, name)
                own.append(_Row("", value.size, value.size * value.frozen))
        elif callable(value):
            layers.append((name, [_Row(_shown(value))]))
        elif value is not None and value is not UNSET:
            parts.append(f"{name}={_shown(value)}")
    counted = [*own, *(rows[0] for _, rows in layers)]
    text = f"{type(module).__name__}({', '.join(parts + _settings(module))})"
    result = [_Row(text, sum(row.total for row in counted), sum(row.frozen for row in counted))]
    # Like neighbours in a list are shown once.
    for (_, (head, *rest)), run in groupby(layers, lambda layer: (layer[0].rpartition(".")[0] or layer[0], layer[1])):
        names = [name for name, _ in run]
        label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}, each"
        result += [row._replace(text=f"  {row.text}") for row in (head._replace(text=f"{label}: {head.text}"), *rest)]
    return result


def summary(module: Any) -> str:
    rows = _rows(module, "", {})
    arrays = {id(value): value for _, value in members(module) if isinstance(value, Array)}.values()
    if not arrays:
        return "\n".join(row.text for row in rows)
    _, total, frozen = rows[0]
    digits, lines = len(f"{total:,}"), []
    for text, count, fixed in rows:
        note = "" if not fixed else "  [frozen]" if fixed == count else f"  [{fixed:,} frozen]"
        lines.append((f"{count:,}" if count else "").rjust(digits) + f"  {text}{note}")
    totals = f"{total:,} parameters: {total - frozen:,} trainable, {frozen:,} frozen"
    if buffered := sum(array.size for array in arrays if not isinstance(array, Param)):
        totals += f"; {buffered:,} values in buffers"
    dtypes = ", ".join(sorted({str(array.dtype) for array in arrays}))
    return "\n".join([*lines, f"{totals}; {_in_units(sum(array.nbytes for array in arrays))} of {dtypes}"])


def _in_units(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} bytes"
