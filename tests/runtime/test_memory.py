"""The queries of active and peak memory."""

import gc

import numpy as np
import pytest

import nuvec as nv


@pytest.mark.parametrize("size", [4000, 4_000_000])
def test_an_array_counts_once_until_it_is_dropped(size):
    gc.collect()
    nv.reset_peak_memory()
    start = nv.get_active_memory()
    x = nv.array(np.ones(size, np.uint8))
    view = x[1:].eval()
    assert size <= nv.get_active_memory() - start < 1.2 * size
    del x, view
    assert nv.get_active_memory() == start and size <= nv.get_peak_memory() - start < 1.2 * size
    nv.reset_peak_memory()
    assert nv.get_peak_memory() == start


def test_the_peak_has_what_came_and_went_between_queries():
    nv.reset_peak_memory()
    nv.array(np.ones(1 << 22, np.uint8))
    assert nv.get_peak_memory() - nv.get_active_memory() >= 1 << 22


@pytest.mark.parametrize("size", [2000, 200_000])
def test_so_does_an_uncompiled_result(size):
    x = nv.array(np.ones(size, np.uint8))
    gc.collect()
    start = nv.get_active_memory()
    joined = nv.concat([x, x]).eval()
    views = [nv.as_strided(joined, (size, 100), (1, 1)).eval(), nv.zeros((size, 100)).eval()]
    assert 2 * size <= nv.get_active_memory() - start < 2.4 * size
    del joined, views
    assert nv.get_active_memory() == start
    nv.reset_peak_memory()
    nv.concat([x] * 40).eval()  # too many parts for a kernel, so NumPy allocates it
    assert nv.get_peak_memory() - start >= 40 * size
