"""The short-time Fourier transform, with MLX's arguments."""

from __future__ import annotations

from nuvec._core.base.dtypes import is_complex, is_half, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.elementwise import widen
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec.fft.transforms import Norm, fft, ifft, irfft, resized, rfft

_MIN_ENVELOPE = 1e-11  # below it no frame covers a sample


def _framing(
    like: Array, n_fft: int, hop_length: int | None, win_length: int | None, window: ArrayLike
) -> tuple[int, Array]:
    """The hop, and the window in the middle of a frame."""
    size = as_int(n_fft, "n_fft")
    hop = size // 4 if hop_length is None else as_int(hop_length, "hop_length")
    if window is None:
        weights = ops.ones(size if win_length is None else win_length, real_dtype(like.dtype), device=like.device)
    else:
        weights = wrap(as_node(window, None, like.device))
    if hop < 1 or weights.ndim != 1 or not 0 < weights.size <= size:
        found = f"a hop of {hop} and a window of shape {weights.shape}"
        raise InvalidValueError("", f"needs a positive hop and a window of 1 to n_fft={size} points, not {found}")
    spare = size - weights.size
    return hop, ops.pad(weights, [(spare // 2, spare - spare // 2)])


def _places(frames: int, hop: int, weights: Array) -> Array:
    return ops.arange(frames, device=weights.device)[:, None] * hop + ops.arange(weights.size, device=weights.device)


@op
def stft(
    x: ArrayLike,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike = None,
    center: bool = True,
    pad_mode: str = "reflect",
    norm: Norm = "backward",
    onesided: bool | None = None,
) -> Array:
    """The spectra of windowed frames of the last axis, with shape (..., frequencies, frames).

    Frames have `n_fft` points and start `hop_length` apart, by default a quarter of that. `center` pads both ends by
    half a frame. The window defaults to `win_length` ones, and `onesided` to whether `x` is real.

    >>> nv.fft.stft(nv.ones(64), n_fft=16, window=nv.hanning(16)).shape
    (9, 17)
    """
    signal = wrap(widen(as_float(x)))
    hop, weights = _framing(signal, n_fft, hop_length, win_length, window)
    if center and signal.ndim:
        signal = ops.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(n_fft // 2, n_fft // 2)], pad_mode)
    if not signal.ndim or signal.shape[-1] < n_fft:
        raise InvalidValueError("", f"a signal of shape {signal.shape} is shorter than one frame of {n_fft}")
    frames = signal[..., _places(1 + (signal.shape[-1] - n_fft) // hop, hop, weights)] * weights
    is_halved = not is_complex(frames.dtype) if onesided is None else onesided
    return (rfft if is_halved else fft)(frames, norm=norm).mT


@op
def istft(
    stft_matrix: ArrayLike,
    n_fft: int | None = None,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike = None,
    center: bool = True,
    norm: Norm = "backward",
    onesided: bool | None = None,
    length: int | None = None,
) -> Array:
    """The inverse of `stft`, by adding up overlapping frames. It is cut or padded to `length`, if that is given.

    >>> nv.fft.istft(nv.fft.stft(nv.ones(64), n_fft=16)).shape
    (64,)
    """
    source = as_float(stft_matrix)
    spectra, is_halved = wrap(widen(source)).mT, onesided is None or onesided
    count, terms = spectra.shape[-2:]
    size = (2 * (terms - 1) if is_halved else terms) if n_fft is None else n_fft
    hop, weights = _framing(spectra, size, hop_length, win_length, window)
    if not count or terms != (size // 2 + 1 if is_halved else size):
        raise InvalidValueError("", f"{count} frames of {terms} frequencies do not fit n_fft={size}")
    frames, places = (irfft if is_halved else ifft)(spectra, size, norm=norm) * weights, _places(count, hop, weights)

    def overlapped(parts: Array) -> Array:
        total = ops.zeros((*parts.shape[:-2], size + hop * (count - 1)), parts.dtype, device=parts.device)
        summed: Array = total.at[..., places].add(parts)
        return summed

    envelope = overlapped(ops.broadcast_to(weights * weights, places.shape))
    signal = overlapped(frames) / ops.where(abs(envelope) > _MIN_ENVELOPE, envelope, 1)
    signal = signal.astype(source.dtype) if is_half(source.dtype) and is_halved else signal
    margin = size // 2 if center else 0
    points = signal.shape[-1] - 2 * margin if length is None else as_int(length, "length")
    return wrap(resized(signal[..., margin:]._read(), (*signal.shape[:-1], points)))
