"""QR, eigenvalues and singular values of small matrices, by Householder's reflections and QR sweeps.

See `nuvec._compiler.workspace` for how they are written. A lane that a sweep does not concern gets rotations by no
angle. Those change only the signs of zeros, which nothing reads and no result keeps.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from nuvec._compiler.workspace import Algorithm, Elements, Index, Local, Outcome, Workspace, pick
from nuvec._core.base.dtypes import bool_
from nuvec._core.scalar.code import Scalar, fma, select
from nuvec._core.scalar.float_tools import at_most
from nuvec._kernels.elimination import exponent, two_to

_EPS = 2.0**-53
_SCALED_EXPONENT = 470  # of the largest element, which leaves the most room below it for squares
_TINY_SQUARE, _NEGLIGIBLE_SQUARE = 2.0**-960, 2.0**-900
_STRICT_SWEEPS, _MAX_SWEEPS = 100, 300  # for one value. After the first, only its error beside the largest counts
_DOUBLINGS = 13  # of the tolerance's square, which takes it to that of LAPACK's SVD
_SHIFTED_RANGE = 2.0**11  # a shift would spoil the small singular values of a block with a wider one
_GENERIC_RATIO = 0.7390851  # of the weights of a sum that no vector with a pattern makes zero


def _larger(a: Scalar, b: Scalar) -> Scalar:
    return select(a > b, a, b)


def _length(a: Scalar, b: Scalar) -> Scalar:
    return fma(a, a, b * b).unary("sqrt")


def _signed(size: Scalar, like: Scalar) -> Scalar:
    return select(like < 0, -size, size)


class _Reflections:
    """Each is `I - tau * outer(v, v)`. Number k begins at element `k + skip`, where its v is 1."""

    def __init__(self, w: Workspace, count: Index, length: Index, skip: int = 0) -> None:
        self._w, self._count, self._length, self._skip = w, count, length, skip
        self.vectors, self.taus = w.zeros(count, length), w.zeros(count)

    def find(self, k: Index, x: Elements) -> Scalar:
        """The one that leaves only the first element of `x`, which it gives. Signs are LAPACK's."""
        w, first = self._w, k + self._skip
        head = x(first)
        largest, has_tail, squares = w.cell(abs(head)), w.cell(w.code.literal(False, bool_)), w.cell(w.zero)
        for i in w.range(first + 1, self._length):
            largest[()], has_tail[()] = _larger(abs(x(i)), largest[()]), has_tail[()] | x(i).ne(0)
        scale = two_to(-(power := exponent(largest[()])))
        for i in w.range(first + 1, self._length):
            squares[()] = fma(scaled := x(i) * scale, scaled, squares[()])
        alpha = head * scale
        beta = -_signed(fma(alpha, alpha, squares[()]).unary("sqrt"), alpha)
        self.taus[k] = select(has_tail[()], (beta - alpha) / beta, 0)
        self.vectors[k, first], factor = alpha.like(1), select(has_tail[()], 1 / (alpha - beta), 0)
        for i in w.range(first + 1, self._length):
            self.vectors[k, i] = x(i) * scale * factor
        return pick(has_tail[()], beta * two_to(power), head)

    def combination(self, k: Index, x: Elements) -> Scalar:
        """`tau * dot(v, x)`."""
        total = self._w.cell(x(k + self._skip))
        for i in self._w.range(k + self._skip + 1, self._length):
            total[()] = fma(self.vectors[k, i], x(i), total[()])
        return total[()] * self.taus[k]  # type: ignore[no-any-return]

    def reflect_columns(self, k: Index, a: Local, start: Index, stop: Index) -> None:
        for j in self._w.across(start, stop):
            amount = -self.combination(k, lambda i: a[i, j])  # noqa: B023
            for i in self._w.range(k + self._skip, self._length):
                a[i, j] = fma(self.vectors[k, i], amount, a[i, j])

    def product(self, count: Index, columns: Index) -> Local:
        """The first columns of the product of the first `count`."""
        w = self._w
        q = w.zeros(self._length, columns)
        for i in w.range(0, columns):
            q[i, i] = w.zero.like(1)
        for k in w.down(0, count):
            self.reflect_columns(k, q, k + self._skip, columns)
        return q

    def product_as_rows(self, count: Index, columns: Index) -> Local:
        q = self.product(count, columns)
        return self._w.copy(lambda i, j: q[j, i], columns, self._length)


def _qr(w: Workspace, a: Elements, mode: str) -> Outcome:
    m, n = w.rows, w.columns
    steps = m if w.is_wide else n
    r, reflections = w.copy(a, m, n), _Reflections(w, steps, m)
    for k in w.range(0, steps):
        head = reflections.find(k, lambda i: r[i, k])  # noqa: B023
        reflections.reflect_columns(k, r, k + 1, n)
        r[k, k] = head
    q = reflections.product(steps, m if mode == "complete" else steps)
    return Outcome([lambda i, j: q[i, j], lambda i, j: pick(i <= j, r[i, j], 0)])


class _Scale(NamedTuple):
    factor: Scalar  # a power of two
    largest: Scalar  # of the scaled elements
    is_spoiled: Scalar


def _scale(w: Workspace, a: Local, m: Index, n: Index) -> _Scale:
    """In place. A matrix that is not finite becomes zero."""
    largest, is_finite = w.cell(w.zero), w.cell(w.code.literal(True, bool_))
    for at in w.indices((m, n)):
        largest[()], is_finite[()] = _larger(abs(a[at]), largest[()]), is_finite[()] & (abs(a[at]) < inf)
    factor = two_to(at_most(_SCALED_EXPONENT - exponent(largest[()]), 1022))
    for j in w.across(0, n):
        for i in w.range(0, m):
            a[i, j] = select(is_finite[()], a[i, j] * factor, 0)
    return _Scale(factor, largest[()] * factor, ~is_finite[()])


class _Band:
    """A diagonal `d`, and `e[k]` beside it between `d[k - 1]` and `d[k]`. Rotations also turn the rows of `bases`."""

    def __init__(self, w: Workspace, n: Index) -> None:
        self._w, self._n, self.d, self.e = w, n, w.zeros(n), w.zeros(n)
        self.bases: list[tuple[Local, Index]] = []  # each with its number of columns
        self.failed = w.cell(w.code.literal(False, bool_))

    def read(self, a: Local) -> None:
        self.d[0] = a[0, 0]
        for k in self._w.range(1, self._n):
            self.d[k], self.e[k] = a[k, k], a[k - 1, k]

    def _is_coupled(self, k: Index, tolerance: Scalar | float, floor: Scalar) -> Scalar:
        """Both limits are squares. The first is relative to the neighbours."""
        e: Scalar = self.e[k]
        return e * e > fma(abs(self.d[k - 1] * self.d[k]), tolerance, floor)

    def sweeps(self, scale: _Scale) -> Iterator[tuple[Scalar, Index]]:
        """The first and last rows of each block to sweep. A lane that is done has them equal.

        The tolerance grows from sweep to sweep, since rounding keeps equal values slightly coupled.
        """
        w, rounding = self._w, fma(scale.largest * _EPS**2, scale.largest, _NEGLIGIBLE_SQUARE)
        for last in w.down(1, self._n):
            count = w.cell(w.number(0))
            for _ in w.repeat(count, self.d, self.e, *(basis for basis, _ in self.bases)):
                tolerance = two_to(at_most(count[()], _DOUBLINGS)) * _EPS**2
                floor = select(count[()] < _STRICT_SWEEPS, _NEGLIGIBLE_SQUARE, rounding)
                w.leave_unless(self._is_coupled(last, tolerance, floor) & (count[()] < _MAX_SWEEPS))
                first = w.cell(w.number(0))
                for k in w.range(1, last + 1):
                    first[()] = select(self._is_coupled(k, tolerance, floor), first[()], w.number(k))
                count[()] += 1
                yield first[()], last
            self.failed[()] |= self._is_coupled(last, 2**_DOUBLINGS * _EPS**2, rounding)

    def rotation(self, is_active: Scalar, f: Scalar, g: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The cosine and sine that turn `(f, g)` into `(r, 0)`, and r."""
        square = fma(f, f, g * g)
        turns, r = is_active & (square > _TINY_SQUARE), square.unary("sqrt")
        return select(turns, f / r, 1), select(turns, g / r, 0), select(turns, r, f)

    def turn(self, number: int, k: Index, c: Scalar, s: Scalar) -> None:
        for basis, columns in self.bases[number : number + 1]:
            for j in self._w.across(0, columns):
                x, y = basis[k, j], basis[k + 1, j]
                basis[k, j], basis[k + 1, j] = fma(c, x, s * y), fma(c, y, -s * x)

    def close(self, k: Index, first: Scalar, x: Scalar) -> None:
        """Sets `e[k]` if it is inside the block."""
        self.e[k] = select(first < self._w.number(k), x, self.e[k])

    def sort(self, key: Elements) -> None:
        """So that the key descends."""
        w = self._w
        for k in w.range(0, self._n - 1):
            place = w.argmax(key, k, self._n)
            w.swap(self.d, k, place)
            for basis, columns in self.bases:
                w.swap(basis, k, place, columns)

    def signs(self) -> Local:
        """For the rows of the first basis. They do not depend on how many sweeps it took, and so change smoothly."""
        w, signs = self._w, self._w.zeros(self._n)
        for basis, columns in self.bases[:1]:
            for k in w.range(0, self._n):
                total = w.cell(w.zero)
                for j in w.range(0, columns):
                    total[()] = fma(total[()], _GENERIC_RATIO, basis[k, j])
                signs[k] = _signed(w.zero.like(1), total[()])
        return signs


def _tridiagonal(w: Workspace, a: Local, vectors: bool) -> _Band:
    n = w.rows
    band, reflections, p = _Band(w, n), _Reflections(w, n, n, skip=1), w.zeros(n)
    v = reflections.vectors
    for k in w.range(0, n - 2):
        a[k, k + 1] = reflections.find(k, lambda i: a[k, i])  # noqa: B023
        for j in w.across(k + 1, n):
            p[j] = reflections.combination(k, lambda i: a[i, j])  # noqa: B023
        half = reflections.combination(k, lambda i: p[i]) * -0.5
        for j in w.across(k + 1, n):
            p[j] = fma(half, v[k, j], p[j])
        for j in w.across(k + 1, n):
            v_j, p_j = -v[k, j], -p[j]
            for i in w.range(k + 1, n):
                a[i, j] += fma(v[k, i], p_j, p[i] * v_j)
    band.read(a)
    band.bases = [(reflections.product_as_rows(n - 2, n), n)] if vectors else []
    return band


def _eigh(w: Workspace, a: Elements, vectors: bool) -> Outcome:
    n = w.rows
    given = w.zeros(n, n)
    for i in w.range(0, n):
        for j in w.range(0, i + 1):
            given[i, j] = given[j, i] = a(i, j)
    # Small eigenvalues of a graded matrix stay accurate if its large end comes first.
    flips = abs(given[0, 0]) < abs(given[n - 1, n - 1])
    work = w.copy(lambda i, j: select(flips, given[n - 1 - i, n - 1 - j], given[i, j]), n, n)
    scale = _scale(w, work, n, n)
    band = _tridiagonal(w, work, vectors)
    d, e = band.d, band.e
    for first, last in band.sweeps(scale):
        half = (d[last - 1] - d[last]) * 0.5
        shift = d[last] - e[last] * e[last] / (half + _signed(_length(half, e[last]), half))  # Wilkinson's
        # The shift is explicit, as in Pal, Walker and Kahan's sweep, so that nothing cancels in a graded matrix.
        cosine, sine, pivot = w.cell(w.zero.like(1)), w.cell(w.zero), w.cell(d[0] - shift)
        for k in w.range(0, last):
            is_active, before = first <= w.number(k), cosine[()] * pivot[()]
            c, s, r = band.rotation(is_active, pivot[()], e[k + 1])
            band.close(k, first, sine[()] * r)
            pivot[()], cosine[()], sine[()] = fma(c, d[k + 1] - shift, -s * (cosine[()] * e[k + 1])), c, s
            d[k] = select(is_active, before + fma(-c, pivot[()], d[k + 1]), d[k])
            band.turn(0, k, c, s)
        d[last] = select(first < w.number(last), fma(cosine[()], pivot[()], shift), d[last])
        band.close(last, first, sine[()] * pivot[()])
    band.sort(lambda k: -d[k])
    signs = band.signs()

    def vector(i: Index, k: Index) -> Scalar:
        basis = band.bases[0][0]
        return select(flips, basis[k, n - 1 - i], basis[k, i]) * signs[k] + 0.0  # type: ignore[no-any-return]

    results: list[Elements] = [lambda k: d[k] / scale.factor + 0.0, vector]
    return Outcome(results[: 1 + vectors], band.failed[()], scale.is_spoiled)


def _bidiagonal(w: Workspace, a: Local, m: Index, n: Index, left_columns: Index | None) -> _Band:
    band, left, right = _Band(w, n), _Reflections(w, n, m), _Reflections(w, n, n, skip=1)
    for k in w.range(0, n):
        head = left.find(k, lambda i: a[i, k])  # noqa: B023
        left.reflect_columns(k, a, k + 1, n)
        a[k, k] = head
        for _ in w.when(k + 2 < n):
            a[k, k + 1] = right.find(k, lambda j: a[k, j])  # noqa: B023
            for i in w.range(k + 1, m):
                amount = -right.combination(k, lambda j: a[i, j])  # noqa: B023
                for j in w.across(k + 1, n):
                    a[i, j] = fma(right.vectors[k, j], amount, a[i, j])
    band.read(a)
    if left_columns is not None:
        band.bases = [(right.product_as_rows(n - 2, n), n), (left.product_as_rows(n, left_columns), m)]
    return band


def _singular_shift(w: Workspace, band: _Band, first: Scalar, last: Index) -> Scalar:
    """The smaller singular value of the last two rows, or zero."""
    d, e = band.d, band.e
    smallest, largest = w.cell(abs(d[last])), w.cell(abs(d[last]))
    for k in w.range(0, last):
        is_inside, size = first <= w.number(k), abs(d[k])
        smallest[()] = select(is_inside & (size < smallest[()]), size, smallest[()])
        largest[()] = select(is_inside, _larger(_larger(size, abs(e[k + 1])), largest[()]), largest[()])
    f, g, h = abs(d[last - 1]), e[last], abs(d[last])
    return pick(smallest[()] * _SHIFTED_RANGE > largest[()], 2 * f * h / (_length(f + h, g) + _length(f - h, g)), 0)


def _svd(w: Workspace, a: Elements, full: bool | None = None) -> Outcome:
    """Without `full`, only the values. A sweep without a shift is Demmel and Kahan's, in which nothing cancels."""
    m, n = (w.columns, w.rows) if w.is_wide else (w.rows, w.columns)
    work = w.copy((lambda i, j: a(j, i)) if w.is_wide else a, m, n)
    scale = _scale(w, work, m, n)
    band = _bidiagonal(w, work, m, n, None if full is None else m if full else n)
    d, e = band.d, band.e
    for first, last in band.sweeps(scale):
        shift = _singular_shift(w, band, first, last)
        cosine, sine, lead, is_unshifted = w.cell(w.zero.like(1)), w.cell(w.zero), w.cell(w.zero), shift.eq(0)
        for k in w.range(0, last):
            starts, is_active, here = first.eq(w.number(k)), first <= w.number(k), d[k]
            f, bulge, beside = lead[()], sine[()] * e[k + 1], cosine[()] * e[k + 1]
            # Without a shift the two rows are parallel, and the longer one gives the angle.
            by_row = starts | (is_unshifted & (abs(cosine[()]) > abs(sine[()])))
            shifted = select(is_unshifted, here, (abs(here) - shift) * (_signed(shift.like(1), here) + shift / here))
            c, s, _ = band.rotation(is_active, select(by_row, shifted, f), select(by_row, beside, bulge))
            band.close(k, first, fma(c, f, s * bulge))
            band.turn(0, k, c, s)
            here, beside = fma(c, here, s * beside), select(is_unshifted, 0, fma(c, beside, -s * here))
            bulge, below = s * d[k + 1], c * d[k + 1]
            c, s, d[k] = band.rotation(is_active, here, bulge)
            cosine[()], sine[()], lead[()], d[k + 1] = c, s, fma(c, beside, s * below), fma(c, below, -s * beside)
            band.turn(1, k, c, s)
        band.close(last, first, lead[()])
    band.sort(lambda k: abs(d[k]))
    results: list[Elements] = [lambda k: abs(d[k]) / scale.factor]
    if full is not None:
        (right, _), (left, _) = band.bases
        signs, left_signs = band.signs(), w.copy(lambda k: w.zero.like(1), m)
        for k in w.range(0, n):
            left_signs[k] = _signed(signs[k], d[k])
        rows: list[Elements] = [
            lambda k, i: left[k, i] * left_signs[k] + 0.0,
            lambda k, j: right[k, j] * signs[k] + 0.0,
        ]
        of_u, vh = rows[::-1] if w.is_wide else rows
        results = [lambda i, k: of_u(k, i), *results, vh]
    return Outcome(results, band.failed[()], scale.is_spoiled)


QR, EIGH, SVD = Algorithm(_qr, 2), Algorithm(_eigh, 6), Algorithm(_svd, 12)
