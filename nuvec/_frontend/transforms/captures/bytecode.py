"""The access paths in a function's bytecode, such as `config["rate"]` or `self.encoder.scale`.

Only exact patterns make a path longer or its use narrower. Bytecode that is not understood ends the path early with
its value used whole, which guards more and never less.
"""

from __future__ import annotations

import dis
import enum
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Use(enum.Enum):
    WHOLE = enum.auto()  # the value goes on to other code
    LENGTH = enum.auto()
    STORE = enum.auto()  # only an attribute or item of it is assigned


class Step(NamedTuple):
    is_attribute: bool
    key: Any


GET = Step(True, "get")  # `mapping.get(key)` is this step and then the item's


class Path(NamedTuple):
    is_global: bool
    name: str
    steps: tuple[Step, ...]
    use: Use


class Summary(NamedTuple):
    """Of one code object, without those nested in it."""

    paths: tuple[Path, ...]
    attributes: frozenset[str]  # those that it reads outside its paths, and its strings, which may name one
    imports: tuple[tuple[str, int], ...]  # with the level of a relative import
    nested: tuple[types.CodeType, ...]
    rebinds: bool  # it assigns to a global or nonlocal name


class _Instruction(NamedTuple):
    op: str
    arg: Any = None


_SKIPPED = {"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "LOAD_CLOSURE"}
_ALIASES = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"], "global"),
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"], "variable"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "attribute"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "store attribute"),
    "BINARY_SUBSCR": "item",
}
_LOADS = ("global", "variable", "constant")
_END = _Instruction("end")


def _instructions(code: types.CodeType) -> Iterator[_Instruction]:
    """In one spelling for all versions of Python."""
    cells = {*code.co_cellvars, *code.co_freevars}
    for found in dis.get_instructions(code):
        if found.is_jump_target:  # no pattern may span it: in `(a if flag else b).scale`, the step is not b's alone
            yield _Instruction("label")
        if "LOAD_FAST" in found.opname:  # two may be fused into one. That of a cell only builds a closure
            names = found.argval if isinstance(found.argval, tuple) else (found.argval,)
            if found.opname.startswith("STORE"):
                yield _Instruction("STORE_FAST", names[0])
                names = names[1:]
            yield from (_Instruction("closure" if name in cells else "variable", name) for name in names)
        elif found.opname == "BINARY_OP" and found.argrepr == "[]":
            yield _Instruction("item")
        elif found.opname not in _SKIPPED:
            yield _Instruction(_ALIASES.get(found.opname, found.opname), found.argval)


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        self.code = list(_instructions(code))
        self.resolved: set[int] = set()  # the attributes in paths, and `getattr` or `hasattr` of a constant

    def at(self, place: int) -> _Instruction:
        return self.code[place] if 0 <= place < len(self.code) else _END

    def ops(self, start: int, count: int) -> list[str]:
        return [self.at(place).op for place in range(start, start + count)]

    def ends_call(self, place: int, given: int) -> bool:
        """Whether a call comes here, or after one more plain argument, with `given` arguments before those."""
        return self.at(place) == ("CALL", given) or (
            self.at(place).op in _LOADS and self.at(place + 1) == ("CALL", given + 1)
        )

    def path(self, start: int) -> Path:
        steps, place = [], start + 1
        while True:
            here, following = self.at(place), self.at(place + 1)
            if here == ("attribute", "get") and following.op == "constant" and self.ends_call(place + 2, 1):
                steps += [GET, Step(False, following.arg)]
            elif here.op == "attribute":
                steps.append(Step(True, here.arg))
                self.resolved.add(place)
                place += 1
                continue
            elif self.ops(place, 2) == ["constant", "item"]:
                steps.append(Step(False, here.arg))
                place += 2
                continue
            elif here == ("COPY", 1) and following.op == "attribute":  # as in `self.calls += 1`
                steps.append(Step(True, following.arg))
            elif self.ops(place, 4) == ["constant", "COPY", "COPY", "item"]:
                steps.append(Step(False, here.arg))
            elif self.is_getattr(start, place):
                self.resolved.add(start - 1)
                steps.append(Step(True, here.arg))
            return Path(self.at(start).op == "global", self.at(start).arg, tuple(steps), self.use(start, place))

    def is_getattr(self, start: int, end: int) -> bool:
        is_named = self.at(end).op == "constant" and isinstance(self.at(end).arg, str)
        is_called = self.at(start - 1) in (("global", "getattr"), ("global", "hasattr"))
        return is_named and is_called and self.ends_call(end + 1, 2)

    def use(self, start: int, end: int) -> Use:
        if self.at(start - 1) == ("global", "len") and self.at(end) == ("CALL", 1):
            return Use.LENGTH
        is_item_stored = self.at(end).op in _LOADS and self.at(end + 1).op == "STORE_SUBSCR"
        return Use.STORE if is_item_stored or self.at(end).op == "store attribute" else Use.WHOLE


@functools.lru_cache(4096)
def summary_of(code: types.CodeType) -> Summary:
    reader = _Reader(code)
    numbered = list(enumerate(reader.code))
    paths = {place: reader.path(place) for place, (op, _) in numbered if op in ("global", "variable")}
    constants = [part for c in code.co_consts for part in (c if isinstance(c, tuple | frozenset) else (c,))]
    loose = [instruction for place, instruction in numbered if place not in reader.resolved]
    attributes = {arg for op, arg in loose if op in ("attribute", "IMPORT_FROM", "LOAD_SUPER_ATTR")}
    stores = [arg for op, arg in reader.code if op.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"))]
    rebound = {name for arg in stores for name in (arg if isinstance(arg, tuple) else (arg,))}
    # After `self = self.parent`, a path from `self` leads through another object.
    attributes.update(*(attributes_in(path.steps) for path in paths.values() if path.name in rebound))
    return Summary(
        tuple(path for place, path in paths.items() if place not in reader.resolved),
        frozenset(attributes | {c for c in constants if isinstance(c, str) and c.isidentifier()}),
        tuple((arg, reader.at(place - 2).arg or 0) for place, (op, arg) in numbered if op == "IMPORT_NAME"),
        tuple(c for c in code.co_consts if isinstance(c, types.CodeType)),
        any(op == "STORE_GLOBAL" or (op == "STORE_DEREF" and arg in code.co_freevars) for op, arg in reader.code),
    )


def attributes_in(steps: Iterable[Step]) -> set[str]:
    return {step.key for step in steps if step.is_attribute}


def global_names(code: types.CodeType) -> list[str]:
    """Those of nested functions too."""
    summary = summary_of(code)
    own = [path.name for path in summary.paths if path.is_global]
    return list(dict.fromkeys([*own, *(name for nested in summary.nested for name in global_names(nested))]))


def attribute_names(code: types.CodeType) -> list[str]:
    """Those of nested functions too, in a fixed order."""
    summary = summary_of(code)
    in_paths = [attributes_in(path.steps) for path in summary.paths]
    return sorted(summary.attributes.union(*in_paths, *map(attribute_names, summary.nested)))
