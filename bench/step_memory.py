"""Prints the peak resident bytes that one peer's transformer step adds, and those of the whole process. Linux only.

Freed memory must go back to the system, which MALLOC_MMAP_THRESHOLD_=65536 sees to.
"""

import ctypes
import gc
import re
import sys
from pathlib import Path

from bench import peers
from bench.cases import make_data


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def main(peer):
    convert, build = peers.load(peer)
    weights, batches = make_data("transformer")
    step = build("transformer", [convert(array) for array in weights])
    inputs = [[convert(array) for array in batch] for batch in batches]
    for batch in inputs:
        step(*batch)
    whole = _status("VmHWM")
    if peer == "nuvec":  # its pool would hide the step's buffers
        sys.modules["nuvec._backends.host_memory"]._pool._trim(0, 0)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    for batch in inputs:
        step(*batch)
    print(_status("VmHWM") - before, whole)


if __name__ == "__main__":
    main(sys.argv[1])
