"""Built-in functions that make a program's result nodes and handles, for calls so short that Python would dominate.

Each has as `self` a tuple that starts with an array of words. Those of `to_nodes` are an *entry*, which describes one
program. Those of `to_handles` are a hash table of entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.runtime.native_driver import array_data, is_held_once
from nuvec._core.base import cpython

TYPE_SLOT, READY_SLOT, VALUE_SLOT = range(3)  # where a node has these fields; all descriptions start with them
# Words of an entry. After the header come a record for each result, and then the `Type` of each argument.
PROGRAM, RESULTS, NODE_CLASS, HASH, ARGUMENTS, GIVES_TUPLE, READS, LAST_USED = range(3, 11)
# Words of a table. After the header come its slots, each an entry or null.
FALLBACK, BLOCKERS, CALLS, HITS, HANDLE_CLASS, NODE_SLOT, ABSENT, MARK_NAME, NO_MARK, MASK, HEADER_WORDS = range(3, 14)
# READS points to a count, and then to these words for each piece of Python state that must stay as it is.
_HOW, _HOLDER, _KEY, _EXPECTED, _READ_WORDS = range(5)
DICT_ITEM, ITEM, ATTRIBUTE, SIZE = range(4)  # how it is read
# A result's record has its `Type` and then its spare nodes. One that nothing else holds is used again.
SPARE_NODES = 2
_RECORD_WORDS = 1 + SPARE_NODES

MAX_ARGUMENTS = 16
_MULTIPLIER = 0x2545F4914F6CDD1D  # of the hash: odd, with well mixed bits
PYTHON_SYMBOLS = (
    "PyDict_GetItem",
    "PyErr_Clear",
    "PyList_GetItem",
    "PyLong_AsSsize_t",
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
    _define_attempt(module.function("attempt", ["ptr", "ptr", "ptr", "i64"], "ptr"))
    _define_to_handles(module.function("to_handles", ["ptr", "ptr", "i64", "ptr"], "ptr"))
    return module


def hash_of(addresses: Iterable[int]) -> int:
    """Of the arguments' types, as `to_handles` computes it."""
    total = 0
    for address in addresses:
        total = (total + address) * _MULTIPLIER % (1 << 64)
    return total >> 32


def _words(bound: Value) -> Value:
    return array_data(bound.fn.call("PyTuple_GetItem", [bound, 0], "ptr"))


class _Description:
    def __init__(self, words: Value) -> None:
        self.fn, self.words = words.fn, words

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

    def node_of(self, handle: Value, leave_if: Callable[[Value], None]) -> Value:
        leave_if((handle + cpython.CLASS).load("ptr").ne(self.pointer(HANDLE_CLASS)))
        node = self.slot(handle, NODE_SLOT).load("ptr")
        leave_if(node.eq(0))
        return node

    def fill(self, instance: Value, word: int, content: Value) -> None:
        slot = self.slot(instance, word)
        old = slot.load("ptr")
        self.fn.call("Py_IncRef", [content])
        slot.store(content)
        self.fn.call("Py_DecRef", [old])


def _define_to_nodes(fn: Function) -> None:
    """A METH_FASTCALL function. It takes what the program takes, and gives a tuple of nodes in place of arrays."""
    bound, values, count = fn.params
    fn.ret(_run(_Description(_words(bound)), values, count))


def _run(call: _Description, values: Value, count: Value) -> Value:
    fn, null = call.fn, call.fn.const(0, "ptr")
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
    return results


def _define_to_handles(fn: Function) -> None:
    """A METH_FASTCALL | METH_KEYWORDS function from handles to a handle or a tuple of them.

    It tries the entries that have the hash of its arguments' types, while the set of blockers is empty. Other calls go
    to the fallback.
    """
    bound, args, count, keywords = fn.params
    table, total = _Description(_words(bound)), fn.variable(0)

    def fall_back_if(condition: Value) -> None:
        with fn.when(condition):
            fn.ret(fn.call("PyObject_Vectorcall", [table.pointer(FALLBACK), args, count, keywords], "ptr"))

    fall_back_if(keywords.ne(0) | fn.call("PySet_Size", [table.pointer(BLOCKERS)], "i64").ne(0))
    with fn.loop(0, count) as index:
        node = table.node_of(args.at(index).load("ptr"), fall_back_if)
        total.set((total.get() + table.slot(node, READY_SLOT).load()) * _MULTIPLIER)
    hashed = total.get().binary("lshr", 32)
    place = fn.variable(hashed & table.number(MASK))
    with fn.forever():
        entry = table.pointer(place.get() + HEADER_WORDS)
        fall_back_if(entry.eq(0))
        with fn.when(_Description(entry).number(HASH).eq(hashed)):
            result = fn.call("attempt", [table.words, entry, args, count], "ptr")
            with fn.when(result.ne(table.pointer(ABSENT))):
                fn.ret(result)
        place.set(place.get() + 1)


def _define_attempt(fn: Function) -> None:
    """Runs an entry on ready handles of its types, none computed from a `Param`, if the Python state that it read is
    the same. Else it gives the marker for what is absent.
    """
    table, call = map(_Description, fn.params[:2])
    args, count = fn.params[2:]

    def miss_if(condition: Value) -> None:
        with fn.when(condition):
            fn.ret(table.pointer(ABSENT))

    def address(function: str, holder: Value, key: Value) -> Value:
        """That of an attribute or item, or of the marker for an absent one. It is only compared."""
        found = fn.call(function, [holder, key], "ptr")
        with fn.when(found.eq(0)):
            fn.call("PyErr_Clear", [])
        if function != "PyDict_GetItem":  # which lends its reference
            fn.call("Py_DecRef", [found])
        return found.eq(0).select(table.pointer(ABSENT), found)

    miss_if(count.ne(call.number(ARGUMENTS)))
    reads = call.pointer(READS)
    with fn.loop(0, reads.load()) as index:
        how, holder, key, expected = (reads.at(index * _READ_WORDS + w + 1) for w in (_HOW, _HOLDER, _KEY, _EXPECTED))
        for way, function in (
            (DICT_ITEM, "PyDict_GetItem"),
            (ITEM, "PyObject_GetItem"),
            (ATTRIBUTE, "PyObject_GetAttr"),
        ):
            with fn.when(how.load().eq(way)):
                miss_if(address(function, holder.load("ptr"), key.load("ptr")).ne(expected.load("ptr")))
        with fn.when(how.load().eq(SIZE)):
            miss_if(fn.call("PyObject_Size", [holder.load("ptr")], "i64").ne(expected.load()))
    values, types = fn.stack(f"[{MAX_ARGUMENTS} x ptr]"), call.record(call.number(RESULTS))
    with fn.loop(0, count) as index:
        node = table.node_of(args.at(index).load("ptr"), miss_if)
        miss_if(call.slot(node, READY_SLOT).load("ptr").ne(call.pointer(index + types)))
        miss_if(address("PyObject_GetAttr", node, table.pointer(MARK_NAME)).ne(table.pointer(NO_MARK)))
        values.at(index).store(call.slot(node, VALUE_SLOT).load("ptr"))
    hits, last_used = table.pointer(HITS), call.pointer(LAST_USED)
    last_used.store(fn.call("PyLong_AsSsize_t", [fn.call("PyList_GetItem", [table.pointer(CALLS), 0], "ptr")], "i64"))
    for counter in (last_used.at(1), hits):
        counter.store(hits.load() + 1)

    with fn.loop(0, count) as index:  # another thread may change a handle while the program runs
        fn.call("Py_IncRef", [values.at(index).load("ptr")])
    results = _run(call, values, count)
    with fn.loop(0, count) as index:
        fn.call("Py_DecRef", [values.at(index).load("ptr")])

    with fn.loop(0, results.eq(0).select(0, call.number(RESULTS))) as index:
        handle = table.new(HANDLE_CLASS, results)
        table.fill(handle, NODE_SLOT, fn.call("PyTuple_GetItem", [results, index], "ptr"))
        with fn.when(call.number(GIVES_TUPLE).eq(0)):
            fn.call("Py_DecRef", [results])
            fn.ret(handle)
        fn.call("PyTuple_SetItem", [results, index, handle], "i32")
    fn.ret(results)
