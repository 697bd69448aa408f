"""Nothing piles up in a long run. These count objects; `bench/soak.py` measures the bytes."""

import gc
import linecache
import tracemalloc
import weakref

import llvmlite.binding as llvm
import numpy as np
import pytest
from promotion import forget_kernels

import nuvec as nv
from nuvec import nn
from nuvec._backends import cache, host_memory
from nuvec._backends.cpu import codegen, loader
from nuvec._core.graph.node import Node
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees import kinds
from nuvec._runtime import unread

pytestmark = pytest.mark.filterwarnings("ignore:.*retraces again and again")


def alive(cls):
    gc.collect()
    return sum(type(item) is cls for item in gc.get_objects())


def test_another_integer_on_each_call_keeps_only_the_newest_traces():
    f, x = nv.compile(lambda x, n: x * n, cache_capacity=4), nv.ones(8)
    traces = alive(Trace)
    for n in range(2, 42):
        assert [f(x, n).tolist() for _ in range(3)] == [[n] * 8] * 3
    assert alive(Trace) <= traces + 4 and not any(name.startswith("<nuvec") for name in linecache.cache)


def test_a_dropped_function_takes_its_traces_and_captures_with_it():
    def used(n):
        captured = nv.array(np.full(8, n, np.float32))
        f = nv.compile(lambda x: x * captured)
        assert [f(nv.ones(8)).tolist() for _ in range(3)] == [[n] * 8] * 3
        return weakref.ref(f), weakref.ref(captured), weakref.ref(captured._node.value)

    traces, references = alive(Trace), [reference for n in range(20) for reference in used(n)]
    assert alive(Trace) <= traces and not any(reference() is not None for reference in references)


def test_a_total_that_is_never_read_keeps_a_bounded_graph():
    total, before = nv.zeros(2), alive(Node)
    for _ in range(15_000):
        total += 1
    assert alive(Node) < before + 10_000 and total.tolist() == [15_000] * 2


def read_first(batch):
    assert all(batch[row].sum().item() >= 0 for row in range(3))
    return batch.mean()


def evaluated_later(batch):
    mean = (made := nv.full(batch.shape, batch[0, 0].item()) + 0).mean()
    made.eval()
    return mean


ONE, double = nv.Param(1.0), nv.compile(lambda x: x * 2)
UNREAD = {
    "mean": nv.mean,
    "element": lambda batch: batch[0, 0],
    "product": lambda batch: batch[0] @ nv.ones(128) / 128,
    "of a compiled result": lambda batch: double(batch).max() / 2,
    "value beside a gradient": lambda batch: nv.value_and_grad(lambda w: (batch * w).mean())(1.0)[0],
    "with a parameter": lambda batch: (batch * ONE).mean(),
    "of a batch that was read": read_first,
    "of a batch that is evaluated later": evaluated_later,
}


@pytest.mark.parametrize("case", UNREAD)
def test_unread_results_keep_a_bounded_part_of_their_inputs(case, monkeypatch):
    def results(count):
        return [UNREAD[case](nv.array(np.full((128, 128), i, np.float32))) for i in range(count)]

    for name in ("MAX_QUEUED_BYTES", "MAX_EXEMPT_BYTES"):
        monkeypatch.setattr(unread, name, 1 << 19)
    monkeypatch.setattr(unread, "_exempt", unread.deque())
    nv.eval(results(12))  # which compiles the kernels
    monkeypatch.setattr(host_memory, "_pool", host_memory._Pool())
    tracemalloc.start()
    try:
        kept, peak = results(300), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * 128 * 128 * 4 and [result.item() for result in kept] == list(range(300))


def test_the_cache_of_uncompiled_ops_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 16)
    for size in range(1_001, 1_031):
        x = nv.array(np.zeros(size, np.float32))
        assert [nv.exp(x).sum().item() for _ in range(12)] == [size] * 12
    assert len(cache.entries) <= 16


def test_classes_that_are_made_and_dropped_go_but_structures_stay_equal(monkeypatch):
    def made():
        return nv.define(type("Made", (nn.Module,), {}))()

    monkeypatch.setattr(kinds, "_MAX_RECENT", 8)
    kept, dropped = made(), made()
    structure, reference = nv.tree.structure(kept), weakref.ref(type(dropped))
    for tree in [dropped, *(made() for _ in range(10))]:
        assert nv.tree.leaves(tree) == []
    del dropped
    gc.collect(), gc.collect()  # first the kind, then its class
    assert reference() is None and nv.tree.structure(kept) == structure


def some_kernel():
    forget_kernels()
    nv.compile(nv.exp)(nv.arange(99.0))
    generate, spec = next(key for key, entry in cache.entries.items() if isinstance(entry.value, loader.Routine))
    return generate(*spec)


def test_code_and_its_engine_go_when_nothing_refers_to_them(monkeypatch):
    module, engines = some_kernel(), weakref.WeakValueDictionary()
    monkeypatch.setattr(loader, "_LIBRARIES_PER_ENGINE", 1)
    for number in range(6):
        assert loader.link(module, ["kernel"], {})["kernel"]
        engines[number] = next(reversed(loader._loaded.values()))[1]
    assert list(engines) == [5]
    assert nv.exp(nv.zeros(99) + nv.arange(99.0) * 0).tolist() == [1] * 99


def test_the_pool_keeps_few_sizes_and_little_that_is_idle(monkeypatch):
    monkeypatch.setattr(host_memory, "_pool", pool := host_memory._Pool())
    monkeypatch.setattr(host_memory, "_SPARE_BYTES", 1 << 20)
    for size in range(1 << 16, 1 << 20, 997):
        host_memory.allocate((size,), nv.uint8)
        assert sum(block.size for blocks in pool._idle.values() for block in blocks) <= 1 << 20
    assert len(pool._idle) <= 4 * 8 + 1


def test_a_compile_frees_llvms_passes_and_context(monkeypatch):
    def counted(cls):
        dispose = cls._dispose
        monkeypatch.setattr(cls, "_dispose", lambda self: freed.append(cls) or dispose(self))
        return cls

    freed, source = [], str(some_kernel())
    wanted = [counted(llvm.newpassmanagers.NewPassManager), counted(llvm.ContextRef)]
    assert codegen.compile_object(source) and freed == wanted
