"""An array that memory cannot hold is refused before anything is written."""

import sys

import pytest
from helpers import run_python


@pytest.mark.skipif(sys.platform == "win32", reason="the size of memory is not looked up there")
def test_too_large_an_array_raises_a_memory_error():
    """With a limit of 200 MiB put in the system's place, so that a fault here does no harm."""
    run_python("""
        import pytest, nuvec as nv
        from nuvec._core.base import limits
        limits.host_memory = lambda: (200 << 20, 200 << 20)
        x, half = nv.arange(10_000.0), nv.arange(3_500.0)
        calls = [
            lambda: nv.zeros((10**4, 10**4)),
            lambda: nv.zeros((10**8, 10**8)),
            lambda: nv.ones(10**11).sum(),
            lambda: nv.arange(10**8)[0],
            lambda: (x[:, None] * x).sum(),
            lambda: nv.tile(x, 10**4)[0],
            lambda: nv.repeat(x[:2], [10**8, 1]),
            lambda: nv.pad(x, 10**8)[0],
            lambda: nv.concat([x] * 10**4)[0],
            lambda: x[None][nv.zeros(10**4, nv.int64)][0],
            lambda: nv.triu_indices(10**4),
            lambda: nv.split(nv.zeros(0), 10**6),
            lambda: nv.array_split(x, range(10**6)),
            lambda: nv.unstack(nv.zeros((10**6, 0))),
            lambda: nv.concat(nv.zeros((10**6, 0))),
            lambda: nv.deferred_errors()(nv.split)(x, 10**6 + 1),
            lambda: nv.compile(lambda x: x[:, None] * x)(x),
            lambda: nv.compile(lambda x, y: (x[:, None] * y, x[:, None] + y))(x, half),
        ]
        for call in calls:
            with pytest.raises(MemoryError) as raised:
                nv.eval(call())
            assert isinstance(raised.value, nv.Error)
        assert (x + 1)[0].item() == 1
    """)
