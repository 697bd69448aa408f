"""Default dtype, device and stream, and waiting for work. A `with` block holds for its own thread only."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nuvec._backends.backend import backend_for, count_gpus
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU, Device, Stream, checked_device, gpu
from nuvec._core.base.dtypes import DType, canonical, is_float
from nuvec._core.base.errors import InvalidTypeError
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.trees.flat import leaves_within
from nuvec._runtime.evaluate import evaluate


def _float_dtype(dtype: Any, op_name: str) -> DType:
    chosen = canonical(dtype, op_name)
    if not is_float(chosen):
        raise InvalidTypeError(op_name, f"the default must be a real float type, not {chosen}")
    return chosen


def set_default_dtype(dtype: Any) -> None:
    """Set the float type of Python floats, layers and draws, for all threads.

    >>> nv.set_default_dtype(nv.float64)
    >>> nn.Linear(2, 3).weight.dtype
    dtype('float64')
    >>> nv.set_default_dtype(nv.float32)
    """
    context.set_default("default_float", _float_dtype(dtype, "set_default_dtype"))


def default_dtype(dtype: Any) -> AbstractContextManager[None]:
    """`set_default_dtype` for the length of a `with` block, and for this thread only.

    >>> with nv.default_dtype(nv.float64):
    ...     x = nv.array(0.1)
    >>> x
    array(0.1, dtype=float64)
    """
    return context.changed(default_float=_float_dtype(dtype, "default_dtype"))


def fast_matmul(enabled: bool = True) -> AbstractContextManager[None]:
    """In this block a GPU may use cuBLAS with TF32: faster, but with other bits than the CPU's.

    >>> with nv.fast_matmul():
    ...     y = nv.ones((2, 2)) @ nv.ones((2, 2))
    """
    return context.changed(fast_matmul=bool(enabled))


def disable_compile() -> None:
    """Have compiled functions run their Python at every call, in all threads, so that it can print and be debugged.

    >>> nv.disable_compile()
    >>> nv.compile(lambda x: print(x))(nv.ones(1))
    array([1.], dtype=float32)
    >>> nv.enable_compile()
    """
    context.set_default("compiles", False)


def enable_compile() -> None:
    """Undo `disable_compile`. Functions still have their traces.

    >>> nv.enable_compile()
    """
    context.set_default("compiles", True)


def devices() -> list[Device]:
    """The CPU, and then every GPU that can be used.

    >>> nv.devices()[0]
    cpu()
    """
    return [CPU, *map(gpu, range(count_gpus()))]


def default_device() -> Device:
    """Where new arrays go.

    >>> nv.default_device()
    cpu()
    """
    return context.settings.device


def set_default_device(device: Device) -> None:
    """Put new arrays on `device`. An absent one raises `DeviceError` only when something is evaluated there.

    The main thread chooses for all threads. Any other chooses for itself, so that each can drive its own GPU.

    >>> nv.set_default_device(nv.gpu(0))
    >>> nv.ones(2).device
    gpu(0)
    >>> nv.set_default_device(nv.cpu())
    """
    device = checked_device(device, "set_default_device")
    if threading.current_thread() is threading.main_thread():
        context.set_default("device", device)
    else:
        context.override({"device": device})


def default_stream(device: Device | None = None) -> Stream:
    """The stream on which work for `device`, or for the default device, is queued.

    >>> nv.default_stream(nv.cpu()).device
    cpu()
    """
    return context.stream(checked_device(device or default_device(), "default_stream"))


def set_default_stream(stream: Stream) -> None:
    """Queue work on `stream`, and make its device the default.

    >>> nv.set_default_stream(nv.default_stream(nv.cpu()))
    """
    if not isinstance(stream, Stream):
        raise InvalidTypeError("set_default_stream", f"needs a Stream, not {stream!r}; see nv.default_stream(device)")
    context.streams[stream.device] = stream
    set_default_device(stream.device)


@contextmanager
def stream(stream_or_device: Stream | Device) -> Iterator[None]:
    """Make a stream, or a device's default stream, the default for the length of a `with` block.

    >>> with nv.stream(nv.gpu(0)):
    ...     x = nv.ones(2)
    >>> x.device
    gpu(0)
    """
    chosen = stream_or_device
    if not isinstance(chosen, Stream):
        chosen = default_stream(checked_device(chosen, "stream"))
    before = default_stream(chosen.device)
    context.streams[chosen.device] = chosen
    try:
        with context.changed(device=chosen.device):
            yield
    finally:
        context.streams[chosen.device] = before


def async_eval(*trees: Any) -> None:
    """Start computing every array in the trees. On the CPU the work is done when this returns.

    >>> x = nv.ones(2) * 2
    >>> nv.async_eval(x)
    """
    evaluate([leaf._peek() for leaf in leaves_within(trees)])


def eval(*trees: Any) -> None:
    """Compute every array in the trees, and wait for them.

    >>> model = nn.Linear(2, 3)
    >>> nv.eval(model, [nv.ones(2) * 2])
    """
    arrays: list[Array] = leaves_within(trees)
    evaluate([array._peek() for array in arrays])
    for device in {array.device for array in arrays} - {CPU}:
        backend_for(device).synchronize(None)


def synchronize(stream: Stream | Device | None = None) -> None:
    """Wait for the work on a stream, on a device, or else on the default stream.

    >>> nv.synchronize(nv.cpu())
    """
    if isinstance(stream, Device):
        backend_for(stream).synchronize(None)
    elif stream is None or isinstance(stream, Stream):
        stream = stream or default_stream()
        backend_for(stream.device).synchronize(stream)
    else:
        raise InvalidTypeError("synchronize", f"needs a Stream, a Device or None, not {stream!r}")
