"""A program as text for people, in the manner of Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from nuvec._njit.ir import ENDLESS, Block, Op, Program, Value, may_stop

_INFIX = {"add": "+", "accumulate": "+", "sub": "-", "mul": "*", "scale": "*", "both": "*", "div": "/", "quot": "//"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_FORMS = {name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}
_FORMS |= {"neg": "-{}", "not": "~{}", "select": "{1} if {0} else {2}", "load": "{}[{}]", "store": "{}[{}] = {}"}
_FORMS |= {"alloc": "empty({})", "add_to": "{}[{}] += {}"}


def program_lines(program: Program) -> list[str]:
    text = _Text()
    inputs, outputs = (text.listed([x.pointer for x in own]) for own in (program.inputs, program.outputs))
    return [f"inputs {inputs}; outputs {outputs}; extents {text.listed(program.extents)}", *text.block(program.body)]


class _Text:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._uses = Counter[str]()

    def name(self, x: Value) -> str:
        if x.block is None:
            return "undefined" if x.is_undefined else str(x.number)
        if x not in self._names:
            stem = x.name if x.name.isidentifier() else "t"
            self._names[x] = f"{stem}.{self._uses[stem]}" if self._uses[stem] or stem == "t" else stem
            self._uses[stem] += 1
        return self._names[x]

    def listed(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def _assigned(self, targets: Sequence[Value], sources: Sequence[Value]) -> list[str]:
        return [f"{self.listed(targets)} = {self.listed(sources)}"] if targets else []

    def block(self, block: Block) -> Iterator[str]:
        for op in block.ops:
            if op.name == "if":
                for head, inner in zip((f"if {self.name(op.args[0])}:", "else:"), op.blocks, strict=True):
                    lines = [*self.block(inner), *self._assigned(op.results, inner.results)]
                    yield from _indented(head, lines) if lines or head != "else:" else ()
            elif op.name == "loop":
                yield from self._loop(op)
            else:
                args = [*map(self.name, op.args)]
                call = _FORMS[op.name].format(*args) if op.name in _FORMS else f"{_title(op)}({', '.join(args)})"
                yield f"{self.listed(op.results)} = {call}" if op.results else call

    def _loop(self, op: Op) -> Iterator[str]:
        (block,) = op.blocks
        self._names |= {x: self.name(param) for x, param in zip(op.results[1:], block.params[1:], strict=True)}
        yield from self._assigned(block.params[1:], op.args[1:])
        lines = [*self.block(block), *self._assigned(block.params[1:], block.results[1:])]
        trips = "count()" if op.args[0].number == ENDLESS else f"range({self.name(op.args[0])})"
        if may_stop(block):
            lines += [f"{self.name(op.results[0])} = {self.name(block.params[0])} + 1"]
            lines += [f"if {self.name(block.results[0])}: break"]
        yield from _indented(f"for {self.name(block.params[0])} in {trips}:", lines)


def _title(op: Op) -> str:
    return op.detail.function.__name__ if op.name == "call" else op.detail.name if op.name == "cast" else op.name


def _indented(head: str, lines: Sequence[str]) -> list[str]:
    return [head, *(f"    {line}" for line in lines or ["pass"])]
