"""Several small, independent calls as one launch, in which each keeps a range of blocks. A launch costs more than most
small kernels do.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from nuvec._backends.cuda.kernels.source import WARP, Call, Source

_MAX_BLOCKS, _MAX_THREADS = 1024, 256
_MAX_LINES = 700  # a long kernel has many registers, which would slow its neighbours down
_MAX_PARTS = 8
_SHARED = re.compile(r"(shared_\w+)\((\d+)\)")


def merged_calls(calls: Sequence[Call]) -> list[Call]:
    """In an order that makes equal waves share their machine code."""
    small = sorted(filter(_can_merge, calls), key=lambda call: call.source.text)
    groups = [small[first : first + _MAX_PARTS] for first in range(0, len(small), _MAX_PARTS)]
    return [call for call in calls if not _can_merge(call)] + [
        _merged(group) if len(group) > 1 else group[0] for group in groups
    ]


def _can_merge(call: Call) -> bool:
    """Spare threads of a merged launch end at once, which is safe beside barriers and shuffles only for whole warps."""
    text = call.source.text
    if call.threads % WARP and ("syncthreads" in text or "shuffle" in text):
        return False
    return text.count("\n") <= _MAX_LINES and call.blocks <= _MAX_BLOCKS and call.threads <= _MAX_THREADS


def _merged(calls: Sequence[Call]) -> Call:
    """Each part's arguments follow its first block, the block after its last, and its count of threads."""
    header, parameters, lines, args, blocks = [], ["frame"], [], [], 0
    for part, call in enumerate(calls):
        renamed = partial(re.sub, r"\b([cpv]\d+)\b", rf"\1_{part}")
        constants, signature, body = re.split(r"^def \w+\((.*)\):\n", renamed(call.source.text), flags=re.MULTILINE)
        header.append(constants)
        parameters += [f"first{part}", f"end{part}", f"threads{part}", *signature.split(", ")[1:]]
        args += [blocks, blocks + call.blocks, call.threads, *call.args]
        blocks += call.blocks
        block = f"sub(to_int32(cuda.blockIdx.x), to_int32(first{part}))"
        lines += [
            f"    if lt(to_int32(cuda.blockIdx.x), to_int32(end{part})):",
            f"        if lt(to_int32(cuda.threadIdx.x), to_int32(threads{part})):",
            *(f"        {line}" for line in body.replace("cuda.blockIdx.x", block).splitlines()),
            "        return",
        ]
    text = "".join(header) + "\n".join([f"def merged_kernel({', '.join(parameters)}):", *lines, ""])
    shared_bytes = max((int(size) for _, size in _SHARED.findall(text)), default=0)
    source = Source("merged_kernel", _SHARED.sub(rf"\1({shared_bytes})", text), _MAX_THREADS, len(parameters))
    return Call(source, blocks, max(call.threads for call in calls), tuple(args))
