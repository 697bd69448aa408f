"""Reads Numba's typed IR of a function into a program, with the functions that it calls inlined."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from numba import types

from nuvec._core.base.dtypes import bool_
from nuvec._core.base.errors import class_for
from nuvec._core.base.tuples import tuple_leaves
from nuvec._njit import calls, control_flow, substitutes, values
from nuvec._njit.arrays import Array
from nuvec._njit.control_flow import Code, Flag, Guard, Repeat, Run, Test
from nuvec._njit.ir import ENDLESS, INDEX, Block, Buffer, Builder, Kind, Program, Unsupported, Value
from nuvec._njit.library import BUILTINS, Call
from nuvec._njit.signatures import Form
from nuvec._njit.typed import iterator_of, kind_of, source_of, typed, without_none
from nuvec._njit.values import Items, Unknown, converted, is_data, pack, unpack, unpack_from

Variables = dict[Hashable, Any]  # by Numba's names, and the flags of `control_flow`

_END, _RESULT = -1, "$result"
_TEXTS = (types.UnicodeType, types.StringLiteral, types.ExceptionInstance)


def read_kernel(
    name: str, function: Any, signature: Sequence[Any], inputs: Sequence[Form], outputs: Sequence[Form], returns: bool
) -> Program:
    """The results of its body are the extents of what the function returns."""
    builder = Builder(name)
    shapes = [[builder.parameter(INDEX).at_least(0) for _ in range(rank)] for _, rank in (*inputs, *outputs)]
    pointers = [builder.parameter(Kind(dtype, "pointer")) for dtype, _ in (*inputs, *outputs)]
    given = [*map(Array.dense, pointers, shapes)]
    buffers, targets = [Buffer(x.base, x.shape) for x in given], given[len(inputs) :]
    for target in targets:
        target.base.name = "result"
    args: list[Any] = [x if x.ndim else x.get([]) for x in given[: len(inputs)]]
    filled = [Array.empty(builder, x.dtype, x.shape).fill(lambda _: builder.const(0)) for x in targets if not returns]
    defaults = [values.constant(builder, x.value) for x in signature[len(args) + len(filled) :]]
    result = _inline(builder, (), function, signature, [*args, *filled, *defaults])
    for target, part in zip(targets, tuple_leaves(result) if returns else filled, strict=True):
        if isinstance(part, Unknown):
            raise Unsupported(part.what)
        if isinstance(part, Array):
            builder.body.results += part.shape
            for own, wanted in zip(part.shape, target.shape, strict=True):
                builder.fail_if(own.ne(wanted), "a result has another shape than expected; give it with out=")
        target.fill(part.get if isinstance(part, Array) else lambda _, number=part: number)  # type: ignore[misc]
    return Program(builder, [n for shape in shapes for n in shape], buffers[: len(inputs)], buffers[len(inputs) :])


def _inline(
    builder: Builder, callers: tuple[Any, ...], function: Any, kinds: Sequence[Any], args: Sequence[Any]
) -> Any:
    if source_of(function) in callers:
        raise Unsupported("a recursive call")
    line = builder.line
    try:
        return _Reader(builder, (*callers, source_of(function)), function, kinds, args).result
    except Unsupported as reason:
        reason.line = reason.line or builder.line
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # Numba takes more forms than are known here
        raise Unsupported(f"this line ({type(error).__name__}: {error})", builder.line) from error
    finally:
        builder.line = line


class _Reader:
    def __init__(
        self, builder: Builder, callers: tuple[Any, ...], function: Any, kinds: Sequence[Any], args: Sequence[Any]
    ) -> None:
        self._builder, self._args, self._inline = builder, args, functools.partial(_inline, builder, callers)
        if (key := (function, *kinds)) not in builder.functions:
            builder.functions[key] = typed(function, kinds)
        self._blocks, numba_types, self._signatures, self._options = builder.functions[key]
        self._types = dict[Hashable, Any](numba_types.items())
        self._is_checked = bool(self._options.get("boundscheck"))
        self._variables: Variables = {}
        self._trips: dict[int, Value] = {}  # of the loops that are being read, by their headers
        self._label, self._shared = 0, set[Hashable]([_RESULT])  # the variables that one block leaves for another
        self._iterators = {label: name for label, block in self._blocks.items() if (name := iterator_of(block))}
        successors = {_END: [], **{label: self._scan(block) for label, block in self._blocks.items()}}
        self._run(control_flow.structured(successors, min(self._blocks), _END, self._iterators))
        if _RESULT not in self._variables:
            raise Unsupported("a function that never returns")
        self.result = self._variables[_RESULT]

    def _scan(self, block: Sequence[Any]) -> list[int]:
        assigned = set[str]()
        for statement in block:
            read = [x.name for x in statement.list_vars()]
            if kind_of(statement) == "Assign":
                read.remove(statement.target.name)
            self._shared |= {*read} - assigned
            assigned |= {statement.target.name} if kind_of(statement) == "Assign" else set()
        if kind_of(block[-1]) == "Return":
            self._types[_RESULT] = self._types[block[-1].value.name]
            return [_END]
        return [*block[-1].get_targets()]

    def _run(self, code: Code) -> None:
        for part in code:
            match part:
                case Run(label) if label != _END:
                    for statement in self._blocks[label]:
                        self._label = label
                        self._statement(statement)
                case Flag(name, value):
                    self._variables[name], self._types[name] = self._builder.const(value, bool_), types.boolean
                    self._shared.add(name)
                case Test(label, then, otherwise):
                    self._branch(values.truth(self._get(self._blocks[label][-1].cond)), then, otherwise)
                case Guard(flag, then, otherwise):
                    self._branch(self._variables[flag], then, otherwise)
                case Repeat():
                    self._repeat(part)

    def _branch(self, condition: Value, then: Code, otherwise: Code) -> None:
        if condition.block is None:
            return self._run(then if condition.number else otherwise)
        before, sides = self._variables, list[tuple[Block, Variables]]()
        for code in (then, otherwise):
            self._variables = dict(before)
            with self._builder.block() as block:
                self._run(code)
            sides.append((block, self._variables))
        (_, first), (_, second) = sides
        changed = [name for name in first | second if name in self._shared and first.get(name) is not second.get(name)]
        merged = [name for name in changed if is_data(self._types[name])]
        for block, variables in sides:
            block.results = self._packed(merged, variables)
        results = iter(self._builder.join(condition, sides[0][0], sides[1][0]))
        self._variables = first | second | {name: unpack_from(self._types[name], results) for name in merged}
        for name in changed:
            if name not in merged and name in first and name in second and first[name] != second[name]:
                self._variables[name] = Unknown(f"a {self._types[name]} that a branch chooses")
        return None

    def _packed(self, names: Sequence[Hashable], variables: Variables) -> list[Value]:
        found = (variables.get(name) or unpack(self._types[name], self._builder.undefined) for name in names)
        return [value for x in found for value in pack(x)]

    def _assigned(self, code: Code) -> Iterator[Hashable]:
        for part in control_flow.walk(code):
            if isinstance(part, Flag):
                self._types[part.name] = types.boolean
                yield part.name
            elif isinstance(part, Run):
                names = (x.target.name for x in self._blocks[part.label] if kind_of(x) == "Assign")
                yield from (name for name in names if name in self._shared)

    def _repeat(self, loop: Repeat) -> None:
        builder, before, assigned = self._builder, self._variables, [*dict.fromkeys(self._assigned(loop.body))]
        carried = [name for name in assigned if is_data(self._types[name])]
        if loop.header in self._iterators:
            iterator = values.taken(builder, before.get(self._iterators[loop.header]))
        else:
            iterator = Items(builder.const(ENDLESS), lambda trip: None)

        def bind(parts: Iterator[Value]) -> Variables:
            return {name: _named(unpack_from(self._types[name], parts), name) for name in carried}

        def body(trip: Value, carries: list[Value]) -> list[Value]:
            self._variables, self._trips[loop.header] = before | bind(iter(carries)), trip
            self._run(loop.body)
            del self._trips[loop.header]
            for name in assigned:
                if name not in carried and name in before and before[name] != self._variables[name]:
                    raise Unsupported(f"a {self._types[name]} that changes in a loop")
            return [self._variables[loop.stop], *self._packed(carried, self._variables)]

        finals = builder.loop(iterator.count, self._packed(carried, before), body)[1:]
        self._variables |= bind(iter(finals))
        iterator.finish()

    def _get(self, variable: Any) -> Any:
        if variable.name in self._variables:
            return self._variables[variable.name]
        return self._undefined(self._types[variable.name])

    def _given(self, variable: Any) -> Any:
        return values.unwrapped(self._get(variable))

    def _undefined(self, numba_type: Any) -> Any:
        if is_data(numba_type):
            return unpack(numba_type, self._builder.undefined)
        return Unknown("a variable that may have no value")

    def _statement(self, statement: Any) -> None:
        filename, kind = statement.loc.filename, kind_of(statement)
        if is_users := filename not in (substitutes.__file__, "<nuvec adapter>") and statement.loc.line:
            self._builder.line = f"{filename}:{statement.loc.line}"
        if kind == "Assign":
            name, result = statement.target.name, self._types[statement.target.name]
            value = converted(self._builder, self._value(statement.value, result), result)
            self._variables[name] = _named(value, is_users and name)
        elif kind in ("SetItem", "StaticSetItem"):
            target, key = self._given(statement.target), self._key(statement)
            calls.set_item(target, key, self._given(statement.value), self._is_checked)
        elif kind == "Return":
            self._variables[_RESULT] = self._get(statement.value)
        elif kind in ("StaticRaise", "DynamicRaise") and statement.exc_class is not None:
            text = "".join(f": {x}" for x in (statement.exc_args or ())[:1] if isinstance(x, str))
            self._builder.fail(
                f"the kernel raised {statement.exc_class.__name__}{text}", class_for(statement.exc_class)
            )
        elif kind not in ("Del", "Print", "Jump", "Branch"):
            raise Unsupported("a try block" if "Try" in kind else f"a statement of the kind {kind}")

    def _key(self, node: Any) -> Any:
        if kind_of(node) in ("getitem", "SetItem"):
            return self._given(node.index)
        # A static index may be a placeholder, as it is for a closure's variable.
        return values.constant(self._builder, node.index) if node.index_var is None else self._given(node.index_var)

    def _value(self, node: Any, result: Any) -> Any:
        builder, kind = self._builder, kind_of(node)
        match kind:
            case "Var":
                return self._get(node)
            case "Arg":
                return self._args[node.index]
            case "Const" | "Global" | "FreeVar":
                return values.constant(builder, node.value)
            case "null" | "undef":
                return self._undefined(result)
            case "cast" | "exhaust_iter":
                return self._get(node.value) if kind == "cast" else self._unpacked(self._given(node.value), node.count)
            case "build_list" if is_data(result):
                return BUILTINS["list"](Call(builder, result), tuple(map(self._get, node.items)))
            case "build_tuple" | "build_list" if node.items or kind == "build_tuple":  # such a list cannot change
                return tuple(map(self._get, node.items))
            case "getiter":
                return values.items(builder, self._given(node.value))
            case "iternext" if self._label in self._trips:
                return self._get(node.value).at(self._trips[self._label]), builder.const(True, bool_)
            case "iternext":
                return self._undefined(result.first_type), builder.const(False, bool_)
            case "pair_first" | "pair_second":
                return self._get(node.value)[kind == "pair_second"]
            case _ if isinstance(result, _TEXTS) and kind not in ("getitem", "static_getitem", "getattr"):
                return Unknown("a string that the function makes")
            case "getattr":
                owner_type = without_none(self._types[node.value.name])
                return calls.attribute(builder, self._given(node.value), owner_type, node.attr, result)
            case "getitem" | "static_getitem":
                return calls.get_item(self._given(node.value), self._key(node), self._is_checked)
            case "unary" | "binop" | "inplace_binop":
                return self._operator(node, result)
            case "arrayexpr":
                return self._array_expression(node.expr, result)
            case "call":
                return self._call(node, result)
        raise Unsupported(f"a value of type {result}")

    def _unpacked(self, x: Any, count: int) -> tuple[Any, ...]:
        if isinstance(x, tuple):
            return x
        found = values.taken(self._builder, x)
        self._builder.fail_if(found.count.ne(count), f"the number of values to unpack is not {count}")
        return tuple(found.at(self._builder.const(place)) for place in range(count))

    def _operator(self, node: Any, result: Any) -> Any:
        variables = [node.value] if node.op == "unary" else [node.lhs, node.rhs]
        operands, kinds = [*map(self._get, variables)], [without_none(self._types[x.name]) for x in variables]
        function = node.immutable_fn if node.op == "inplace_binop" else node.fn
        if all(isinstance(x, Value) for x in operands) and self._signatures.get(node) is not None:
            operands = [*converted(self._builder, tuple(operands), types.Tuple(self._signatures[node].args))]
            if function.__name__ in ("floordiv", "mod") and self._options.get("error_model") != "numpy":
                self._builder.fail_if(operands[1].eq(0), "the kernel raised ZeroDivisionError")
        return calls.operate(Call(self._builder, result, kinds), function, operands, node.op == "inplace_binop")

    def _array_expression(self, tree: Any, result: Any) -> Any:
        """Numba has fused these element-wise operations into one loop, and so do we."""
        operands: list[Any] = []

        def compiled(node: Any) -> Callable[[Sequence[Value]], Value]:
            if not isinstance(node, tuple):
                operands.append(values.unwrapped(self._value(node, None)))
                return operator.itemgetter(len(operands) - 1)
            function, parts = calls.element_function(node[0], len(node[1]), self._inline), [*map(compiled, node[1])]
            if function is None:
                raise Unsupported(f"{calls.known_name(node[0]) or node[0].__name__} in an expression of arrays")
            return lambda elements: function(*(part(elements) for part in parts))

        whole = compiled(tree)
        return Call(self._builder, result).mapped(lambda *elements: whole(elements), operands)

    def _call(self, node: Any, result: Any) -> Any:
        args, kinds = [*map(self._get, node.args)], [self._types[x.name] for x in node.args]
        if node.vararg is not None:
            args, kinds = [*args, *self._get(node.vararg)], [*kinds, *self._types[node.vararg.name]]
        options = {key: (self._get(x), self._types[x.name]) for key, x in dict(node.kws).items()}
        function, signature = self._get(node.func), self._signatures[node]
        if isinstance(function, Unknown):
            raise Unsupported(function.what)
        site = calls.Site(function, self._types[node.func.name], args, kinds, options, signature)
        made = calls.call(self._builder, site, signature.return_type, self._inline)
        return converted(self._builder, made, signature.return_type)


def _named(x: Any, name: Hashable) -> Any:
    """Gives a value its variable's name, for `explain`."""
    value = x.base if isinstance(x, Array) else x
    if isinstance(value, Value) and value.block is not None and isinstance(name, str) and name[0] != "$":
        value.name = value.name or name.partition(".")[0]
        if value.op is not None and value.op.name == "load" and value.op.args[0].op is None:  # an input's number
            value.op.args[0].name = value.op.args[0].name or value.name
    return x
