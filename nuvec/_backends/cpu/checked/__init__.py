"""The checked mode, `NUVEC_CHECKED=1`, in which a kernel that would touch memory outside its buffers fails instead.

A pointer carries the number of its buffer in its top bits, so it cannot stray into a neighbour either. `guards.py`
sends every access of a kernel through `reach` (`bounds.py`), and `table.py` tells that what each call may touch.
"""

import os

CHECKED = os.environ.get("NUVEC_CHECKED", "").strip() not in ("", "0")

TAG_SHIFT = 48
UNTAGGED, SCRATCH_TAG, FIRST_BUFFER_TAG = range(3)
