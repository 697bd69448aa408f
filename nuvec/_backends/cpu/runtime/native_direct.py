"""Built-in functions that make a program's result nodes and handles, for calls so short that Python would dominate.

Both have as `self` a tuple that starts with a description of the call.
"""

from __future__ import annotations

from collections.abc import Iterator

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.runtime.native_driver import array_data, is_held_once
from nuvec._core.base import cpython

# Words of a description. After them come a record for each result, and then the `Type` of each argument.
PROGRAM, RESULTS, NODE_CLASS, TYPE_SLOT, READY_SLOT, VALUE_SLOT = range(6)
FALLBACK, BLOCKERS, HITS, ARGUMENTS, GIVES_TUPLE, HANDLE_CLASS, NODE_SLOT = range(6, 13)
READS, ABSENT, MARK_NAME, NO_MARK, HEADER_WORDS = range(13, 18)
# READS points to a count, and then to these words for each piece of Python state that must stay as it is.
_HOW, _HOLDER, _KEY, _EXPECTED, _READ_WORDS = range(5)
DICT_ITEM, ITEM, ATTRIBUTE, SIZE = range(4)  # how it is read
# A result's record has its `Type` and then its spare nodes. One that nothing else holds is used again.
SPARE_NODES = 2
_RECORD_WORDS = 1 + SPARE_NODES

MAX_ARGUMENTS = 16
PYTHON_SYMBOLS = (
    "PyDict_GetItem",
    "PyErr_Clear",
    "PyObject_GetAttr",
    "PyObject_GetItem",
    "PyObject_Size",
    "PyObject_Vectorcall",
    "PySet_Size",
    "PyTuple_GetItem",
    "PyTuple_SetItem",
    "PyType_GenericAlloc",
    "Py_DecRef",
    "Py_IncRef",
)


def direct_module() -> Module:
    module = KernelBuilder().module
    _define_to_nodes(module.function("to_nodes", ["ptr", "ptr", "i64"], "ptr"))
    _define_to_handles(module.function("to_handles", ["ptr", "ptr", "i64", "ptr"], "ptr"))
    return module


class _Description:
    def __init__(self, bound: Value) -> None:
        self.fn, self.words = bound.fn, array_data(bound.fn.call("PyTuple_GetItem", [bound, 0], "ptr"))

    def number(self, word: int) -> Value:
        return self.words.at(word).load()

    def pointer(self, word: int | Value) -> Value:
        return self.words.at(word).load("ptr")

    def slot(self, instance: Value, word: int) -> Value:
        return instance + self.number(word)

    def record(self, result: Value) -> Value:
        return result * _RECORD_WORDS + HEADER_WORDS

    def free_spares(self, result: Value) -> Iterator[Value]:
        for place in range(1, _RECORD_WORDS):
            spare = self.pointer(self.record(result) + place)
            with self.fn.when(is_held_once(spare)):
                yield spare

    def new(self, class_word: int, results: Value) -> Value:
        """An instance with empty slots. If there is no memory for it, the function drops `results` and fails."""
        instance = self.fn.call("PyType_GenericAlloc", [self.pointer(class_word), 0], "ptr")
        with self.fn.when(instance.eq(0)):
            self.fn.call("Py_DecRef", [results])
            self.fn.ret(instance)
        return instance

    def fill(self, instance: Value, word: int, content: Value) -> None:
        slot = self.slot(instance, word)
        old = slot.load("ptr")
        self.fn.call("Py_IncRef", [content])
        slot.store(content)
        self.fn.call("Py_DecRef", [old])


def _define_to_nodes(fn: Function) -> None:
    """A METH_FASTCALL function. It takes what the program takes, and gives a tuple of nodes in place of arrays."""
    bound, values, count = fn.params
    call, null = _Description(bound), fn.const(0, "ptr")
    with fn.loop(0, call.number(RESULTS)) as index:
        for spare in call.free_spares(index):
            call.fill(spare, VALUE_SLOT, null)  # so that the program may use that array again
    results = fn.call("entry", [call.pointer(PROGRAM), values, count], "ptr")
    with fn.loop(0, results.eq(0).select(0, call.number(RESULTS))) as index:
        node = fn.variable(null)
        for spare in call.free_spares(index):
            node.set(spare)
        fn.call("Py_IncRef", [node.get()])
        with fn.when(node.get().eq(0)):
            node.set(call.new(NODE_CLASS, results))
            for word in (TYPE_SLOT, READY_SLOT):
                call.fill(node.get(), word, call.pointer(call.record(index)))
        call.fill(node.get(), VALUE_SLOT, fn.call("PyTuple_GetItem", [results, index], "ptr"))
        fn.call("PyTuple_SetItem", [results, index, node.get()], "i32")
    fn.ret(results)


def _define_to_handles(fn: Function) -> None:
    """A METH_FASTCALL | METH_KEYWORDS function from handles to a handle or a tuple of them.

    It takes ready handles of the described types while the set of blockers is empty and the Python state that was read
    is the same. Other calls go to the fallback, as do arrays that were computed from a `Param`.
    """
    bound, args, count, keywords = fn.params
    call = _Description(bound)

    def fall_back_if(condition: Value) -> None:
        with fn.when(condition):
            fn.ret(fn.call("PyObject_Vectorcall", [call.pointer(FALLBACK), args, count, keywords], "ptr"))

    def address(function: str, holder: Value, key: Value) -> Value:
        """That of an attribute or item, or of the marker for an absent one. It is only compared."""
        found = fn.call(function, [holder, key], "ptr")
        with fn.when(found.eq(0)):
            fn.call("PyErr_Clear", [])
        if function != "PyDict_GetItem":  # which lends its reference
            fn.call("Py_DecRef", [found])
        return found.eq(0).select(call.pointer(ABSENT), found)

    fall_back_if(keywords.ne(0) | count.ne(call.number(ARGUMENTS)))
    fall_back_if(fn.call("PySet_Size", [call.pointer(BLOCKERS)], "i64").ne(0))
    reads = call.pointer(READS)
    with fn.loop(0, reads.load()) as index:
        how, holder, key, expected = (reads.at(index * _READ_WORDS + w + 1) for w in (_HOW, _HOLDER, _KEY, _EXPECTED))
        for way, function in (
            (DICT_ITEM, "PyDict_GetItem"),
            (ITEM, "PyObject_GetItem"),
            (ATTRIBUTE, "PyObject_GetAttr"),
        ):
            with fn.when(how.load().eq(way)):
                fall_back_if(address(function, holder.load("ptr"), key.load("ptr")).ne(expected.load("ptr")))
        with fn.when(how.load().eq(SIZE)):
            fall_back_if(fn.call("PyObject_Size", [holder.load("ptr")], "i64").ne(expected.load()))
    values, types = fn.stack(f"[{MAX_ARGUMENTS} x ptr]"), call.record(call.number(RESULTS))
    with fn.loop(0, count) as index:
        handle = args.at(index).load("ptr")
        fall_back_if((handle + cpython.CLASS).load("ptr").ne(call.pointer(HANDLE_CLASS)))
        node = call.slot(handle, NODE_SLOT).load("ptr")
        fall_back_if(node.eq(0))
        fall_back_if(call.slot(node, READY_SLOT).load("ptr").ne(call.pointer(index + types)))
        fall_back_if(address("PyObject_GetAttr", node, call.pointer(MARK_NAME)).ne(call.pointer(NO_MARK)))
        values.at(index).store(call.slot(node, VALUE_SLOT).load("ptr"))
    call.pointer(HITS).store(call.pointer(HITS).load() + 1)

    with fn.loop(0, count) as index:  # another thread may change a handle while the program runs
        fn.call("Py_IncRef", [values.at(index).load("ptr")])
    results = fn.call("to_nodes", [bound, values, count], "ptr")
    with fn.loop(0, count) as index:
        fn.call("Py_DecRef", [values.at(index).load("ptr")])

    with fn.loop(0, results.eq(0).select(0, call.number(RESULTS))) as index:
        handle = call.new(HANDLE_CLASS, results)
        call.fill(handle, NODE_SLOT, fn.call("PyTuple_GetItem", [results, index], "ptr"))
        with fn.when(call.number(GIVES_TUPLE).eq(0)):
            fn.call("Py_DecRef", [results])
            fn.ret(handle)
        fn.call("PyTuple_SetItem", [results, index, handle], "i32")
    fn.ret(results)
