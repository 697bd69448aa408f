"""A kernel that is written once runs on both devices. This one has what small factorisations need."""

import sys
from unittest import mock

import numpy as np
import pytest
from gpu.targets import GPU, assert_as_on_cpu, is_hardware, needs_extra, on_gpu, runs_on
from helpers import run_python
from scipy.linalg import lu_factor

import nuvec as nv
from nuvec._compiler.language import View
from nuvec._core.graph.node import apply_multi, outputs
from nuvec._core.graph.primitive import Primitive
from nuvec._frontend.arrays.array import wrap
from nuvec._kernels import tasks

LARGEST = 6


def _lu(task):
    """Gaussian elimination with partial pivoting. Each lane has a matrix of its own, and so pivots of its own."""
    builder, (source, result), (size,) = task.builder, task.arrays, task.sizes
    a = task.local(source.pointer.dtype, (LARGEST, LARGEST))
    with builder.loop(0, size) as i, builder.loop(0, size) as j:
        a[i, j] = source[i, j, task.span]
    with builder.loop(0, size) as k:
        pivot, largest = builder.variable(k.spread(task.span.lanes)), builder.variable(abs(a[k, k]))
        with builder.loop(k + 1, size) as i:
            is_larger = abs(a[i, k]) > largest.get()
            pivot.set(is_larger.select(i, pivot.get()))
            largest.set(is_larger.select(abs(a[i, k]), largest.get()))
        with builder.when(pivot.get().ne(k).any()), builder.loop(0, size) as j:
            a[k, j], a[pivot.get(), j] = a[pivot.get(), j], a[k, j]
        with builder.loop(k + 1, size) as i:
            a[i, k] /= a[k, k]
            with builder.loop(k + 1, size) as j:
                a[i, j] -= a[i, k] * a[k, j]
    with builder.loop(0, size) as i, builder.loop(0, size) as j:
        result[i, j, task.span] = a[i, j]


def _overrun(task):
    source, result = task.arrays
    result[0, 0, task.span] = source[task.sizes[0] * 1000, 0, task.span]


def _local_overrun(task):
    source, result = task.arrays
    result[0, 0, task.span] = task.local(source.pointer.dtype, (2,))[task.sizes[0],]


def jobs(step, vector_bytes):
    arrays = [View(buffer, layout.pick([1, 2, 0])) for buffer, layout in (*step.inputs, *step.outputs)]
    size, _, batch = arrays[0].layout.shape
    lanes = vector_bytes // arrays[0].buffer.dtype.itemsize
    yield tasks.Job(*step.params, (), arrays, [size], (batch,), lanes, batch * size**3)


_PRIMITIVE = Primitive("lu", multi=True, kernels="of_this_test")


def factored(x, kernel=_lu):
    node = x._read()
    return wrap(outputs(apply_multi(_PRIMITIVE, [node], (kernel,), [node.type]))[0])


def registered():
    return mock.patch.object(tasks, "imported", lambda name: mock.Mock(jobs=jobs))


def matrices(batch, size, dtype):
    return np.random.default_rng(size).standard_normal((batch, size, size)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pivoting_lu_across_a_batch_agrees_with_lapack(dtype):
    for batch, size in [(1, 2), (19, 3), (2000, 6)]:
        a = matrices(batch, size, dtype)
        with registered():
            found = np.asarray(factored(nv.array(a)))
        np.testing.assert_allclose(found, [lu_factor(one)[0] for one in a], atol=300 * np.finfo(dtype).eps)


@on_gpu
def test_the_same_kernel_has_the_same_bits_on_the_gpu():
    with registered():
        assert_as_on_cpu(factored, matrices(130, 5, np.float32))


@needs_extra
@pytest.mark.skipif(not is_hardware(), reason="the simulator cannot compile")
def test_the_same_kernel_compiles_for_the_gpu(tmp_path):
    from gpu.test_gpu_machine_code import check_all, sources

    with registered():
        wanted = sources(factored, [matrices(130, 5, np.float32)])
    assert len(wanted) == 1
    check_all(wanted, tmp_path)


def test_the_checked_mode_accepts_local_arrays():
    program = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        import nuvec as nv
        from test_builder import factored, registered

        with registered():
            print(factored(nv.array([[[1.0, 2.0], [4.0, 4.0]]] * 3))[2].tolist())
    """
    assert run_python(program, NUVEC_CHECKED="1").strip() == "[[4.0, 4.0], [0.25, 1.0]]"


@pytest.mark.parametrize("kernel", [_overrun, _local_overrun])
@runs_on("simulator")
def test_the_simulator_refuses_an_access_out_of_bounds(kernel):
    with registered(), pytest.raises(nv.DeviceError, match="out of bounds"):
        factored(nv.array(matrices(3, 2, np.float32), device=GPU), kernel).eval()
