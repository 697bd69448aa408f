"""The op table gives the CPU's bits."""

import pytest

from gpu.table_cases import IS_EXHAUSTIVE, PIECES, cases
from gpu.targets import assert_as_on_cpu, is_hardware, runs_on

_TOO_LARGE_TO_SIMULATE = ("matmul of large integers", "arange of many")  # other rows have the same ops
_MAX_SIMULATED = 1000
_THINNING = 31  # for every triple of special values; it is prime, and more than there are of them


@pytest.mark.parametrize("piece", PIECES)
@runs_on("simulator", "hardware")
def test_the_op_table_has_the_cpus_bits(piece):
    done = set()
    for row, args in cases(piece, large=is_hardware(), every_edge=IS_EXHAUSTIVE or is_hardware()):
        if not is_hardware() and row.name in _TOO_LARGE_TO_SIMULATE:
            continue
        if not is_hardware() and all(x.ndim == 1 and x.size > _MAX_SIMULATED for x in args):
            args = [x[::_THINNING] for x in args]
        uncompiled = row not in done or not row.is_traceable
        done.add(row)
        try:
            assert_as_on_cpu(row.function, *args, uncompiled=uncompiled, compiled=row.is_traceable)
        except Exception as error:
            error.add_note(f"in {row} of {', '.join(f'{x.dtype} {x.shape}' for x in args)}")
            raise
