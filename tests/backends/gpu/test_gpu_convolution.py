"""Convolutions and their gradients, which the GPU makes of matmuls, have the bits of the CPU's own kernels."""

import numpy as np
import pytest

import nuvec as nv
from gpu.targets import assert_as_on_cpu, runs_on


@pytest.mark.parametrize(("channels", "filters", "groups"), [(30, 2, 1), (4, 4, 4)])
@runs_on("simulator", "hardware")
def test_a_pooled_convolution_and_its_gradients_have_the_cpus_bits(channels, filters, groups):
    def loss(x, w):
        return nv.square(nv.max_pool(nv.conv2d(x, w, (2, 1), 1, 1, groups), 2, 1)).sum()

    random = np.random.default_rng(0)
    shapes = (1, 3, 2, channels), (filters, 3, 3, channels // groups)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    assert_as_on_cpu(nv.value_and_grad(loss, (0, 1)), *arrays, uncompiled=False)
