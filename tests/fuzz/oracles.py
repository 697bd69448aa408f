"""What a result is compared with: NumPy in double precision, loops in Python, and finite differences."""

import warnings

import numpy as np

import nuvec as nv
from nuvec._core.base.dtypes import float_info, is_half, is_inexact

_MAX_REFERENCE_SIZE = 40_000  # some references loop in Python
# NumPy gives a part of the factor, or passes NaN to a LAPACK routine that refuses it. The reference for a dilated
# input multiplies by the zeros in its gaps.
_NO_JUDGE_OF_NAN = "linalg.cholesky", "linalg.lstsq", "polyfit", "conv_general"


class WrongValue(AssertionError):
    """The last line of a program disagrees with NumPy."""


def wide(x):
    return np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _is_tame(x):
    """No product of a few such values overflows or underflows. NaN and infinities are fine if the dtype is real."""
    sizes = np.abs(wide(x))
    limit = float(float_info(x.dtype).max) ** 0.2 if is_inexact(x.dtype) else 1e4
    sizes = sizes[(sizes != 0) & (np.isfinite(sizes) | (x.dtype.kind == "c"))]
    return bool(np.all((sizes < limit) & (sizes > limit**-1.5)))


def _nudged(x, rng):
    if not is_inexact(x.dtype):
        return x
    return (wide(x) * (1 + 2 * float(float_info(x.dtype).eps) * rng.choice([-1, 1], x.shape))).astype(x.dtype)


def agrees_with_numpy(row, operands, results):
    """Raises on a difference, and gives False where NumPy is no judge."""
    args, rng = [np.asarray(x) for x in operands], np.random.default_rng(0)
    is_exact = not row.tolerance and all(x.dtype.kind != "c" for x in args)
    if any(x.size > _MAX_REFERENCE_SIZE for x in args):
        return False
    if row.op in _NO_JUDGE_OF_NAN and not all(np.isfinite(wide(x)).all() for x in args):
        return False
    if row.op == "linalg.lu" and not args[0].size:  # for an empty batch, SciPy leaves the pivots no length
        return False
    with warnings.catch_warnings(action="ignore"):
        if not (is_exact or all(map(_is_tame, args))):
            return False
        try:
            wanted = row.expected(args)
            nearby = [wanted] if is_exact else [row.expected([_nudged(x, rng) for x in args]) for _ in range(3)]
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return False
        for got, want, *others in zip(map(np.asarray, results), wanted, *nearby, strict=True):
            if row.op == "linalg.lstsq" and not want.size:  # for a deficient matrix, NumPy leaves out the residuals
                return False
            if got.shape != want.shape:
                raise WrongValue(f"shape {got.shape}, but NumPy gives {want.shape}")
            if any(other.shape != want.shape for other in others):
                return False
            if is_inexact(got.dtype):
                dtype = want.dtype if is_half(want.dtype) else got.dtype  # the coarser, where the op sets its own
                wrong = _far(row, got.astype(dtype), want.astype(dtype), others, is_exact)
                is_long = row.op.startswith("xp.prod") and args[0].size > 1000 * got.size
                if is_long or (row.op.endswith("prod") and np.isinf(got).any()):  # it overflowed, and then met a zero
                    wrong &= ~(np.isnan(got) & (want == 0))
            else:
                wrong = (got != want) & all(np.array_equal(other, want) for other in others)
            if wrong.any():
                given = [x[wrong][:4] if x.shape == got.shape else x.ravel()[:12] for x in args]
                raise WrongValue(f"{row} of {given} gives {got[wrong][:4]}, but NumPy {want[wrong][:4]}")
    return True


def _far(row, got, want, others, is_exact):
    """Where it is beyond the row's tolerance, and beyond what a rounding of the arguments would change."""
    info, got, want = float_info(got.dtype), wide(got), wide(want)
    spread = np.max([np.nan_to_num(np.abs(wide(other) - want), nan=np.inf) for other in others], 0)
    scale = np.abs(want)
    if row.cancels or got.dtype.kind == "c":
        finite = np.isfinite(want)
        scale, spread = scale[finite].max(initial=1), spread[finite].max(initial=0)
    units = min(4 * max(row.tolerance, 4), 0.05 / float(info.eps))
    allowed = 0 if is_exact else units * float(info.eps) * (scale + float(info.tiny)) + 8 * spread
    wrong = np.where(np.isfinite(want), ~(np.abs(got - want) <= allowed) & np.isfinite(allowed), got != want)
    return wrong & ~(np.isnan(got) & np.isnan(want)) & (np.isfinite(want) | np.isfinite(got) | is_exact)


class InPython:
    """Loops, branches and batches as their definitions."""

    @staticmethod
    def scan(f, carry, xs, reverse):
        rows = []
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, row = f(carry, xs[i])
            rows.append(row)
        return carry, nv.tree.stack(rows[:: -1 if reverse else 1])

    @staticmethod
    def cond(condition, if_true, if_false, *operands):
        return (if_true if condition else if_false)(*operands)

    @staticmethod
    def while_loop(test, body, value, max_steps):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def fori_loop(start, stop, body, value, max_steps):
        for i in range(start, int(stop)):
            value = body(nv.array(i), value)
        return value

    @staticmethod
    def vmap(f, in_axes):
        def example(args, i):
            return [x if axis is None else nv.take(x, i, axis=axis) for x, axis in zip(args, in_axes, strict=True)]

        return lambda *args: nv.tree.stack([f(*example(args, i)) for i in range(args[0].shape[in_axes[0]])])

    compile = checkpoint = staticmethod(lambda f: f)


def derivatives_agree(f, point, rng):
    """`jvp` against differences wherever those settle, and `vjp` against `jvp`. Gives False if they settle nowhere."""

    def direction(x):
        return rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else 0)

    def at(step):
        return [wide(y) for y in f(*(nv.array(wide(x) + step * d) for x, d in zip(point, tangents, strict=True)))]

    tangents = [np.asarray(direction(x)) for x in point]
    values, slopes = nv.jvp(f, point, [nv.array(d) for d in tangents])
    cotangents, total, size, is_judged = [], 0, 0, False
    for y, slope, *near in zip(values, map(wide, slopes), *map(at, (1e-5, -1e-5, 1e-6, -1e-6)), strict=True):
        center, coarse, fine = wide(y), (near[0] - near[1]) / 2e-5, (near[2] - near[3]) / 2e-6
        allowed = 1e-5 * (1 + np.abs(fine)) + 1e-8 * np.abs(center)
        bend = np.abs(near[2] + near[3] - 2 * center) / 1e-6
        is_settled = (np.abs(coarse - fine) < allowed) & (bend < 10 * allowed) & np.isfinite(slope)
        wrong = is_settled & (np.abs(slope - fine) > 100 * allowed)
        assert not wrong.any(), f"jvp gives {slope[wrong][:4]}, but finite differences give {fine[wrong][:4]}"
        cotangents.append(np.where(is_settled, direction(y), 0))
        terms = (np.conj(cotangents[-1]) * slope)[is_settled].real
        total, size, is_judged = total + terms.sum(), size + np.abs(terms).sum(), is_judged or terms.any()
        size += 1e-8 * np.abs(slope[np.isfinite(slope)]).max(initial=0)  # near a pole, rounding errors grow as much
    gradients = nv.vjp(f, *point)[1]([nv.array(c).astype(y.dtype) for c, y in zip(cotangents, values, strict=True)])
    got = sum(np.vdot(wide(g), d).real for g, d in zip(gradients, tangents, strict=True))
    assert not np.isfinite(got) or abs(got - total) <= 1e-5 * (1 + size), f"vjp gives {got}, but jvp gives {total}"
    return bool(is_judged)
