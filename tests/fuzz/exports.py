"""Runs a program in ONNX Runtime, with one of its sizes free. Rounding differs, so a jump can raise a false alarm."""

import tempfile
from pathlib import Path

import numpy as np
from export.runs import Exported, RunError, as_pairs

import nuvec as nv
from fuzz.writer import MAX_SIZE, filled


def _plain(x):
    """ONNX Runtime cannot take or give NumPy's bfloat16."""
    return x.astype(nv.float32) if x.dtype == nv.bfloat16 else x


def _tamed(x):
    """Without the largest finite floats, whose sums overflow or not by their order."""
    return np.where(np.isfinite(x) & (np.abs(x) > 1e4), 3, x).astype(x.dtype) if x.dtype.kind == "f" else x


def _assert_close(results, wanted, tolerance):
    for got, want in zip(results, (as_pairs(np.asarray(x)) for x in wanted), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=1))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def compare_export(program, seed):
    f, rng, counts, inputs = program.function(), np.random.default_rng(seed), program.counts, program.inputs

    def exported(*arrays):
        with nv.random.using(nv.random.key(0)):
            results = f(*(x.astype(y.dtype) for x, y in zip(arrays, inputs, strict=True)))
        return list(map(_plain, nv.tree.leaves(results)))

    shapes = [() if is_fixed else x.shape for x, is_fixed in zip(inputs, program.is_fixed, strict=True)]
    old = int(rng.choice(sorted({n for shape in shapes for n in shape}) or [2]))
    axes = {place: [axis for axis, n in enumerate(shape) if n == old] for place, shape in enumerate(shapes)}
    sizes = [old, 1, 2, old + 1, 2 * old + 3]
    with tempfile.TemporaryDirectory() as folder:
        for dynamic_axes in (axes, None):
            try:
                model = Exported(Path(folder, "fuzz.onnx"), exported, *map(_plain, inputs), dynamic_axes=dynamic_axes)
                break
            except nv.Error as error:
                if "ONNX has no op" in str(error):
                    counts["programs with an op that ONNX lacks"] += 1
                    return
                if dynamic_axes is None:
                    raise
                counts["programs that need plain sizes"] += 1
                sizes = [old]
    halves = any(name in program.source for name in ("float16", "quantize"))
    tolerance = 0.05 if halves else 1e-3 if any(n in program.source for n in ("float32", "complex64")) else 1e-5
    for new in dict.fromkeys(sizes):
        resized = [tuple(new if n == old else n for n in shape) for shape in shapes]
        if new == old or max(map(np.prod, resized)) <= 2 * MAX_SIZE:
            triples = zip(inputs, shapes, resized, strict=True)
            args = [_tamed(_plain(x if a == b else filled(rng, b, x.dtype, "ordinary"))) for x, a, b in triples]
            _compare(model, exported, args, tolerance, counts, new == old)


def _compare(model, f, args, tolerance, counts, is_example):
    try:
        try:
            wanted = [np.asarray(x) for x in f(*map(nv.array, args))]
        except Exception:
            wanted = None
        try:
            results = model(*args)
        except RunError as error:
            is_foreseen = wanted is None or (not is_example and "does not take these sizes" in str(error))
            assert is_foreseen, error
            counts["runs that fail in both" if wanted is None else "sizes that only nuvec takes"] += 1
            return
        wanted = wanted or nv.compile(f)(*map(nv.array, args))  # what failed must have been dead code
        _assert_close(results, wanted, tolerance)
        counts["runs compared in ONNX Runtime"] += 1
    except Exception as error:
        error.add_note(f"exported, with shapes {[x.shape for x in args]}")
        raise
