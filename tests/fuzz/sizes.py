"""Runs a program with `shapeless=True` at other sizes than those that it was written for."""

from math import inf, prod
from unittest import mock

import numpy as np
from helpers import assert_same

import nuvec as nv
from fuzz.writer import MAX_SIZE, filled
from nuvec._backends import families
from nuvec._frontend.transforms.compiling.compiled import without_retrace_warning

EDGES = (2, 3, 4, 5, 8, 15, 16, 17, 32, 33, 63, 64, 65, 128, 255, 256, 257, 512, 1024, 4095, 4096, 4097, 8192, 8193)
_TRIES, _RUNS = 16, 8


def _resized(program, rng):
    """Inputs in which one or two of the sizes, wherever they occur, are others. None if they would be too large."""
    free = [x for x, is_fixed in zip(program.inputs, program.is_fixed, strict=True) if not is_fixed]
    sizes, new = sorted({n for x in free for n in x.shape if n > 1}) or [2], {}
    for old in map(int, rng.choice(sizes, rng.integers(1, 3))):
        edges = [n for n in EDGES if n <= 8 * old + 64]
        new[old] = int(rng.choice([0, 1, old - 1, old + 1, old + 1, 2 * old, *rng.choice(edges, 6)]))
    shapes = [tuple(new.get(n, n) for n in x.shape) for x in program.inputs]
    triples = zip(program.inputs, shapes, program.is_fixed, strict=True)
    if max(map(prod, shapes)) <= 2 * MAX_SIZE and prod(new.values()) <= 64 * prod(new):
        return [x if is_fixed else filled(rng, shape, x.dtype, "ordinary") for x, shape, is_fixed in triples]


def _raises(function, *args):
    try:
        function(*args)
    except Exception:
        return True
    return False


def compare_sizes(program, seed, outcome):
    """One plan and one table serve all the sizes that pass their guards, however far apart."""
    f, rng, counts = program.function(), np.random.default_rng(seed), program.counts
    compiled, runs = without_retrace_warning(nv.compile(f, shapeless=True)), 0  # sizes 0 and 1 take many traces
    for inputs in filter(None, [program.inputs, *(_resized(program, rng) for _ in range(_TRIES))]):
        try:
            try:
                results = nv.tree.leaves(nv.eval_shape(f, *map(nv.array, inputs)))
            except Exception:  # the program does not fit these sizes, which a guard must notice
                assert _raises(outcome, compiled, inputs), "sizes that do not fit were taken"
                counts["sizes refused"] += 1
                continue
            try:
                want = outcome(f, inputs) if all(x.size <= 8 * MAX_SIZE for x in results) else None
            except nv.Error:  # such as an index out of range
                continue
            if want is not None:
                traces = compiled.cache_info().misses
                with mock.patch.dict(families.REACH, plan=inf, table=inf):
                    assert_same(outcome(compiled, inputs), want)
                counts["sizes compared bit for bit"] += 1
                counts["of them without a new trace"] += traces == compiled.cache_info().misses
                if (runs := runs + 1) > _RUNS:
                    break
        except Exception as error:
            error.add_note(f"shapeless, with shapes {[x.shape for x in inputs]}")
            raise
    counts["programs that need plain sizes"] += bool(compiled._needs_plain_sizes)
