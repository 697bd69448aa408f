"""Fourier transforms. They keep single precision."""

from nuvec.fft.short_time import istft, stft
from nuvec.fft.transforms import *

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "istft", "rfft", "rfft2", "rfftfreq", "rfftn", "stft",
]  # fmt: skip
__dir__ = __all__.copy
