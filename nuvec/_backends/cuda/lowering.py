"""Walks kernel source, and emits NVVM IR for each line."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nuvec._backends.cuda.instructions import OPS, Pack, call, literal, register_type
from nuvec._core.base.dtypes import int32, int64

_REGISTERS = {"cuda.threadIdx.x": "llvm.nvvm.read.ptx.sreg.tid.x", "cuda.blockIdx.x": "llvm.nvvm.read.ptx.sreg.ctaid.x"}


def emit_kernel(builder: Any, text: str, words: Sequence[Any]) -> None:
    """Append the kernel's body to a function. `words` are its int64 arguments."""
    *constants, function = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    lowering = _Lowering(builder, function)
    for parameter, word in zip(function.args.args, words, strict=True):
        lowering.values[parameter.arg] = Pack(int64, [word])
    lowering.run([*constants, *function.body])
    lowering.finish()


class _Lowering:
    """A name that is assigned once stands for its value. Any other gets stack slots, which NVVM makes registers."""

    def __init__(self, builder: Any, function: ast.FunctionDef) -> None:
        self.values: dict[str, Pack] = {}
        self._builder, self._slots = builder, dict[str, Pack]()
        self._assignments = Counter(_assigned(function.body))
        self._end = builder.append_basic_block("end")
        self._loop_ends: list[Any] = []

    def finish(self) -> None:
        self._builder.branch(self._end)
        self._builder.position_at_end(self._end)

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(name)], value=value):
                    self._assign(name, self._value(value))
                case ast.Expr(value):
                    self._value(value)
                case ast.If(test, body):
                    with self._builder.if_then(self._value(test).lanes[0]):
                        self.run(body)
                case ast.While(test, body):
                    self._loop(test, body)
                case ast.Return():
                    self._builder.branch(self._end)
                case ast.Break():
                    self._builder.branch(self._loop_ends[-1])
                case _:
                    assert isinstance(statement, ast.Pass)

    def _loop(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        builder = self._builder
        head, inside, end = (builder.append_basic_block(name) for name in ("head", "inside", "after"))
        builder.branch(head)
        builder.position_at_end(head)
        if isinstance(test, ast.Constant):
            builder.branch(inside)
        else:
            builder.cbranch(self._value(test).lanes[0], inside, end)
        builder.position_at_end(inside)
        self._loop_ends.append(end)
        self.run(body)
        builder.branch(head)
        builder.position_at_end(self._loop_ends.pop())

    def _assign(self, name: str, pack: Pack) -> None:
        if self._assignments[name] < 2:
            self.values[name] = pack
            return
        if name not in self._slots:
            with self._builder.goto_entry_block():
                self._slots[name] = Pack(pack.dtype, [self._builder.alloca(lane.type) for lane in pack.lanes])
        for lane, slot in zip(pack.lanes, self._slots[name].lanes, strict=True):
            self._builder.store(lane, slot)

    def _value(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Name(name) if name in self._slots:
                dtype, slots = self._slots[name]
                return Pack(dtype, [self._builder.load(slot) for slot in slots])
            case ast.Name(name):
                return self.values[name]
            case ast.Constant(value):
                return value
            case ast.Call(ast.Name("literal"), args):
                return literal(*map(self._value, args))
            case ast.Call(op, args):
                return OPS[op.id if isinstance(op, ast.Name) else ast.unparse(op)](
                    self._builder, *map(self._value, args)
                )
        return Pack(int32, [call(self._builder, _REGISTERS[ast.unparse(expression)], register_type(int32))])


def _assigned(statements: Sequence[ast.stmt]) -> list[str]:
    names = []
    for statement in statements:
        if isinstance(statement, ast.If | ast.While):
            names += _assigned(statement.body)
        elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            names.append(statement.targets[0].id)
    return names
