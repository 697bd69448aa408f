"""How much memory arrays take."""

from __future__ import annotations

from nuvec._backends import host_memory
from nuvec._backends.backend import backend_for
from nuvec._backends.usage import Usage
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU, Device, checked_device
from nuvec._core.graph.node import live_values


def _usage(device: Device | None, op_name: str) -> Usage:
    chosen = context.settings.device if device is None else checked_device(device, op_name)
    if chosen is not CPU:
        return backend_for(chosen).queue().usage  # type: ignore[attr-defined, no-any-return]
    # Small arrays are NumPy's own. To count them as they come and go would slow down every small op.
    host_memory.usage.set_uncounted(host_memory.uncounted_bytes(live_values()))
    return host_memory.usage


def get_active_memory(device: Device | None = None) -> int:
    """The bytes that computed arrays and programs' buffers now hold on a device. Those kept for reuse do not count.

    >>> before = nv.get_active_memory()
    >>> x = nv.random.normal((1000, 1000)).eval()
    >>> round((nv.get_active_memory() - before) / 1e6)
    4
    """
    return _usage(device, "get_active_memory").active


def get_peak_memory(device: Device | None = None) -> int:
    """The most that `get_active_memory` has been since `reset_peak_memory`, or since the start.

    Memory is counted as it is allocated. On the CPU, arrays under 64 KiB and those that share another library's
    memory are counted at each of these queries instead.

    >>> nv.get_active_memory() <= nv.get_peak_memory()
    True
    """
    return _usage(device, "get_peak_memory").peak


def reset_peak_memory(device: Device | None = None) -> None:
    """Start `get_peak_memory` again from the memory that is active now.

    >>> nv.reset_peak_memory()
    """
    usage = _usage(device, "reset_peak_memory")
    usage.peak = usage.active
