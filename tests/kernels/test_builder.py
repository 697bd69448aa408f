"""A kernel that is written once runs on both devices."""

from unittest import mock

import numpy as np
import pytest
from gpu.targets import GPU, assert_as_on_cpu, is_hardware, needs_extra, on_gpu, runs_on
from helpers import noise, run_python

import nuvec as nv
from nuvec import linalg as la
from nuvec._compiler.language import View
from nuvec._core.graph.node import apply_multi, outputs
from nuvec._core.graph.primitive import Primitive
from nuvec._frontend.arrays.array import wrap
from nuvec._kernels import tasks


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


_PRIMITIVE = Primitive("overrun", multi=True, kernels="of_this_test")


def overrun(x, kernel):
    node = x._read()
    return wrap(outputs(apply_multi(_PRIMITIVE, [node], (kernel,), [node.type]))[0])


def factorised(a):
    return la.solve(a, a.mT), la.cholesky(a, throw=False), la.det(a), la.qr(a), la.eigh(a), la.svdvals(a[..., 1:, :])


@on_gpu
@pytest.mark.parametrize("shape", [(3, 5, 5), pytest.param((260, 3, 3), marks=pytest.mark.long)], ids=str)
def test_small_factorisations_have_the_same_bits_on_the_gpu(shape):
    assert_as_on_cpu(factorised, np.asarray(noise(*shape)) + 3 * np.eye(shape[-1], dtype=np.float32), uncompiled=False)


@pytest.mark.long
@needs_extra
@pytest.mark.skipif(not is_hardware(), reason="the simulator cannot compile")
def test_small_factorisations_compile_for_the_gpu(tmp_path):
    from gpu.test_gpu_machine_code import check_all, sources

    check_all(sources(lambda a: (la.solve(a, a), la.eigh(a)), [np.ones((130, 5, 5))]), tmp_path)


def test_the_checked_mode_accepts_local_arrays():
    program = "import nuvec as nv; print(nv.linalg.lu_factor([[[1.0, 2.0], [4.0, 4.0]]] * 9)[0][2].tolist())"
    assert run_python(program, NUVEC_CHECKED="1").strip() == "[[4.0, 4.0], [0.25, 1.0]]"


@pytest.mark.parametrize("kernel", [_overrun, _local_overrun])
@runs_on("simulator")
def test_the_simulator_refuses_an_access_out_of_bounds(kernel):
    registered = mock.patch.object(tasks, "imported", lambda name: mock.Mock(jobs=jobs))
    with registered, pytest.raises(nv.DeviceError, match="out of bounds"):
        overrun(nv.array(np.ones((3, 2, 2)), device=GPU), kernel).eval()
