"""The parts of complex numbers. Real arrays count as having no imaginary part."""

from __future__ import annotations

from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.transcendental import atan2
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.ops.pointwise import ANY, unary
from nuvec._frontend.ops.transcendental import degrees

__all__ = ["angle", "conj", "conjugate", "imag", "real"]

real = unary("real", ANY, ew.real, "The real part.")
imag = unary("imag", ANY, ew.imag, "The imaginary part.")
conj = unary("conj", ANY, ew.conj, "The complex conjugate.")


@op
def angle(z: ArrayLike, /, deg: bool = False) -> Array:
    """The angle from the positive real axis, from -pi to pi, or in degrees if `deg`.

    >>> nv.angle([1j, -1], deg=True)
    array([ 90., 180.], dtype=float32)
    """
    node = as_float(z)
    radians = wrap(atan2(ew.imag(node), ew.real(node)))
    return degrees(radians) if deg else radians


# Other libraries' spellings.
conjugate = conj
