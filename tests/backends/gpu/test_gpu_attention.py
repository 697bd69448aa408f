"""Attention, which the GPU runs block by block, has the bits of the CPU's own kernel."""

import numpy as np

import nuvec as nv
from gpu.targets import assert_as_on_cpu, runs_on


@runs_on("simulator", "hardware")
def test_windowed_attention_has_the_cpus_bits():
    def attend(q, k, v):
        return nv.nn.scaled_dot_product_attention(q, k, v, causal=True, window=70)

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in ((2, 1, 2), (1, 130, 2), (1, 130, 2))]
    arrays[1][0, 3, 0], arrays[2][0, 5, 1] = np.nan, np.inf  # outside the window
    assert np.isfinite(attend(*arrays)).all()
    assert_as_on_cpu(attend, *arrays, uncompiled=False)
