"""NumPy's and MLX's everyday functions. They are built from ops that have fuller rows, so each takes one dtype."""

import warnings

import numpy as np

import nuvec as nv
from op_table.row import Row, ones

VECTOR, MATRIX = [[(5,)], [(0,)]], [[(3, 4)], [(0, 4)]]
ANY_RANK = [*MATRIX, [()]]
PAIR = [[(3, 4), (3, 4)], [(0, 4), (0, 4)], [(2,), (2,)], [(), ()]]
PLACES = np.array([[2, 0], [1, -1], [0, 3]])
LABELS = np.array([2, 0, 3, 2, 1])
ROUNDED = {"tolerance": 16, "cancels": True}
FLAT = {"is_smooth": False}
UNTRACED = {"is_smooth": False, "is_traceable": False}


def with_non_finite(form):
    def special(dtype):
        values = np.array([np.nan, 1, -np.inf, 0, 2, np.nan, 3, -1, np.inf, 0, 4], dtype)
        return tuple(entry if isinstance(entry, np.ndarray) else np.resize(values, entry) for entry in form)

    return special


def row(name, call, forms=MATRIX, reference=None, *, errors=(), **options):
    """`call` takes the namespace first. Without a `reference` it is spelt the same for NumPy."""

    def quiet_reference(*args):
        with warnings.catch_warnings(action="ignore"):  # about slices that are empty or all NaN
            return reference(*args) if reference else call(np, *args)

    invalid = [error if isinstance(error, tuple) else (error, ValueError) for error in errors]
    defaults = {"dtypes": (nv.float64,), "special": with_non_finite(forms[0]), "invalid": invalid}
    return Row(name, lambda *args: call(nv, *args), quiet_reference, forms, **(defaults | options))


def plain(name, *args, forms=MATRIX, keywords=None, **options):
    """The function of this name, on the sample's arrays and then `args`."""
    return row(
        name, lambda xp, *arrays: getattr(xp, name.split()[0])(*arrays, *args, **keywords or {}), forms, **options
    )


def joined(name, forms=PAIR):
    errors = [lambda: getattr(nv, name)([]), lambda: getattr(nv, name)([ones(2, 3), ones(3, 2)])]
    return row(name, lambda xp, x, y: getattr(xp, name)([x, y]), forms, errors=errors)


def made(name, *args, error, **options):
    """An op without array arguments, in the default float."""

    def call(xp, x):
        return getattr(xp, name)(*args)

    defaults = {"dtypes": (nv.float32,), "special": None, "errors": [(lambda: getattr(nv, name)(*error), TypeError)]}
    return row(name, call, [[()]], **(defaults | options))


def on_integers(name, call, form, reference=None, **options):
    return row(name, call, [form], reference, dtypes=(nv.int64,), special=None, **options)


def put_along(x, places, values):
    x = x.copy()
    np.put_along_axis(x, places, values, 1)
    return x


def strided(x):
    return np.lib.stride_tricks.as_strided(x.ravel()[3:], (2, 3), (2 * x.itemsize, -x.itemsize))


def first_number(name):
    return lambda x: np.where(np.isnan(x).all(1), -1, getattr(np, name)(np.where(np.isnan(x).all(1)[:, None], 0, x), 1))


def bad_axis(name, *args):
    return [(lambda: getattr(nv, name)(ones(2), *args, axis=1), IndexError)]


SHAPES = [
    plain("copy", forms=ANY_RANK),
    plain("ascontiguousarray", forms=ANY_RANK),
    plain("contiguous", forms=ANY_RANK, reference=np.copy),
    plain("ravel", "F", forms=ANY_RANK, errors=[lambda: nv.ravel(ones(2), "K")]),
    plain(
        "unflatten",
        1,
        (2, -1),
        reference=lambda x: x.reshape(len(x), 2, 2),
        errors=[lambda: nv.unflatten(ones(3), 0, (2, 2))],
    ),
    *(plain(f"atleast_{rank}d", forms=[[(3,)], *ANY_RANK]) for rank in (1, 2, 3)),
    plain("flipud", errors=[lambda: nv.flipud(ones())]),
    plain("fliplr", errors=[lambda: nv.fliplr(ones(2))]),
    plain("rot90", -1, errors=[lambda: nv.rot90(ones(2, 2), 1, (0,))]),
    *map(joined, ("hstack", "vstack", "dstack", "column_stack")),
    row("block", lambda xp, x, y: xp.block([[x, y], [y, x]]), PAIR, errors=[lambda: nv.block([[ones(1)], ones(1)])]),
    plain("append", forms=PAIR, errors=bad_axis("append", ones(2))),
    plain("array_split", 3, -1, errors=[lambda: nv.array_split(ones(2), 0)]),
    plain("hsplit", 2, errors=[lambda: nv.hsplit(ones(3), 2)]),
    plain("dsplit", 2, forms=[[(2, 1, 4)], [(0, 1, 2)]], errors=[lambda: nv.dsplit(ones(2, 2), 2)]),
    plain("resize", (2, 7), forms=ANY_RANK, errors=[lambda: nv.resize(ones(2), -1)]),
    plain("diagflat", 1, forms=ANY_RANK, errors=[(lambda: nv.diagflat(ones(2), 0.5), TypeError)]),
    plain("vsplit", [1], errors=[lambda: nv.vsplit(ones(3, 2), 2)]),
    plain("meshgrid", forms=[[(3,), (4,)], [(0,), ()]], errors=[lambda: nv.meshgrid(ones(2), indexing="yx")]),
    plain("pad reflect", ((2, 1), (0, 3)), "reflect", forms=MATRIX[:1], errors=[lambda: nv.pad(ones(0), 1, "reflect")]),
    plain("pad edge", (2, 1), "edge", forms=[[(5,)], [(1,)]]),
    plain("pad wrap many times", (12, 1), "wrap", forms=[[(5,)], [(1,)]]),
]
INDEXING = [
    row(
        "put_along_axis",
        lambda xp, x, places, values: nv.put_along_axis(x, places, values, 1),
        [[(3, 4), PLACES, (3, 2)], [(0, 4), PLACES[:0], ()]],
        put_along,
        errors=[(lambda: nv.put_along_axis(ones(2), [2], 0, 0), IndexError)],
    ),
    row(
        "slice",
        lambda xp, x, start: nv.slice(x, start, (1,), (2, 2)),
        [[(3, 4), np.array([2])]],
        lambda x, start: x[:2, start[0] : start[0] + 2],
        errors=[lambda: nv.slice(ones(3), [0, 0], (0,), (1,))],
    ),
    row(
        "slice_update",
        lambda xp, x, new, start: nv.slice_update(x, new, start, (0,)),
        [[(5,), (2,), np.array([2])]],
        lambda x, new, start: np.concatenate([x[: start[0]], new, x[start[0] + 2 :]]),
        errors=[(lambda: nv.slice_update(ones(3), ones(2), [2], (0,)), IndexError)],
    ),
    plain(
        "as_strided",
        (2, 3),
        (2, -1),
        3,
        forms=MATRIX[:1],
        reference=strided,
        errors=[(lambda: nv.as_strided(ones(3), (2,), (3,)), IndexError)],
    ),
    plain(
        "sliding_window_view",
        2,
        1,
        reference=lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, 1),
        errors=[lambda: nv.sliding_window_view(ones(3), 4)],
    ),
    row(
        "compress",
        lambda xp, x: xp.compress([True, False, True], x, 1),
        errors=[(lambda: nv.compress([0, 1], ones(1)), IndexError)],
    ),
    row(
        "choose",
        lambda xp, i, x, y: xp.choose(i, [x, y]),
        [[LABELS % 2, (5,), ()]],
        errors=[(lambda: nv.choose([2], [1, 1]), IndexError)],
    ),
    row(
        "select", lambda xp, x: xp.select([x > 1, x > 0], [x, -x], 7), ANY_RANK, errors=[lambda: nv.select([True], [])]
    ),
    plain("delete", [0, -1], 1, errors=[(lambda: nv.delete(ones(2), 2), IndexError)]),
    row(
        "insert",
        lambda xp, x, y: xp.insert(x, [3, 0], y),
        [[(5,), (2,)], [(3,), ()]],
        errors=[(lambda: nv.insert(ones(2), 3, 0), IndexError)],
    ),
    on_integers("ix_", lambda xp, i: xp.ix_(i, [True, False, True]), [LABELS], errors=[lambda: nv.ix_([[0]])]),
    on_integers(
        "unravel_index",
        lambda xp, i: xp.unravel_index(i, (2, 3)),
        [LABELS],
        errors=[lambda: nv.unravel_index([0], (-1,))],
    ),
    on_integers(
        "ravel_multi_index",
        lambda xp, i: xp.ravel_multi_index((i, i), (4, 5)),
        [LABELS],
        errors=[lambda: nv.ravel_multi_index(([0],), (2, 2))],
    ),
]
SEARCHING = [
    plain("nonzero", errors=[lambda: nv.nonzero(ones())], **UNTRACED),
    plain("argwhere", forms=ANY_RANK, **UNTRACED),
    plain("flatnonzero", forms=ANY_RANK, **UNTRACED),
    row(
        "flatnonzero with a size",
        lambda xp, x: nv.flatnonzero(x > 0, size=3, fill_value=9),
        [*VECTOR, [(12,)]],
        lambda x: np.append(np.flatnonzero(x > 0), [9] * 3)[:3],
        errors=[lambda: nv.flatnonzero(ones(2), size=-1)],
        **FLAT,
    ),
    plain("count_nonzero", forms=ANY_RANK, errors=bad_axis("count_nonzero"), **FLAT),
    *(
        plain(name, 1, reference=first_number(name), errors=bad_axis(name), **FLAT)
        for name in ("nanargmax", "nanargmin")
    ),
    on_integers(
        "bincount",
        lambda xp, i: xp.bincount(i, minlength=6),
        [LABELS],
        is_traceable=False,
        errors=[(lambda: nv.bincount([0.5]), TypeError)],
    ),
    row(
        "bincount with weights",
        lambda xp, i, w: nv.bincount(i, w, length=3),
        [[LABELS, (5,)]],
        lambda i, w: np.bincount(i, w, 3)[:3],
        **ROUNDED,
    ),
]
STATISTICS = [
    *(
        plain(f"nan{name}", -1, errors=bad_axis(f"nan{name}"), **ROUNDED)
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "cumsum", "cumprod")
    ),
    row(
        "max with where",
        lambda xp, x: xp.max(x, 1, where=x < 1, initial=-2),
        [*MATRIX, [(2, 0)]],
        errors=[lambda: nv.max(ones(2), where=[True, False])],
    ),
    plain("minmax", -1, reference=lambda x: (x.min(-1), x.max(-1)), errors=[lambda: nv.minmax(ones(0))]),
    plain("ptp", -1, errors=[lambda: nv.ptp(ones(0))]),
    row(
        "average",
        lambda xp, x, w: xp.average(x, 1, w),
        [[(3, 4), (4,)], [(0, 4), (4,)]],
        domain=(1, 3),
        errors=[lambda: nv.average(ones(2, 3), 0, ones(3))],
        **ROUNDED,
    ),
    plain("cov", forms=[[(3, 4)], [(5,)]], errors=[lambda: nv.cov(ones(2, 2, 2))], **ROUNDED),
    plain("corrcoef", forms=[[(3, 4)]], errors=[lambda: nv.corrcoef(ones(2, 2, 2))], **ROUNDED),
    plain("trace", 1, errors=[lambda: nv.trace(ones(2))], **ROUNDED),
    plain("diff", 2, keywords={"prepend": 0.5}, forms=VECTOR, errors=[lambda: nv.diff(ones(2), -1)]),
    plain("unwrap", keywords={"period": 2.5}, forms=VECTOR, special=None, errors=bad_axis("unwrap"), **ROUNDED),
    plain("gradient", 0.5, forms=[[(5,)], [(2,)]], errors=[lambda: nv.gradient(ones(1))]),
    plain("trapezoid", forms=[[(5,), (5,)], [(0,), (0,)]], errors=bad_axis("trapezoid"), **ROUNDED),
    plain("polyval", forms=[[(3,), (4,)], [(0,), ()]], special=None, errors=[lambda: nv.polyval(1, 1)]),
    plain("vander", 3, forms=VECTOR, errors=[lambda: nv.vander(ones(2, 2))], **ROUNDED),
]
PATTERNS = [
    made("identity", 3, error=[1.5]),
    made("tri", 3, 4, -1, error=[1.5]),
    made("tril_indices", 3, 1, 4, error=[1.5]),
    made("triu_indices", 3, 1, 4, error=[1.5]),
    made("diag_indices", 3, error=[1.5]),
    made("fromfunction", lambda i, j: i * 2 - j, (2, 3), error=[abs, (1.5,)]),
    made("indices", (2, 3), error=[(1.5,)]),
    *(made(name, 6, error=[1.5], **ROUNDED) for name in ("hanning", "hamming", "blackman", "bartlett")),
    made("logspace", -1, 2, 5, error=["0", 1], tolerance=2),
    made("geomspace", -1, -8, 5, error=["0", 1], tolerance=2),
    plain("linspace between arrays", 4, forms=[[(3,), ()], [(0,), (0,)]], special=None, **ROUNDED),
    on_integers(
        "one_hot",
        lambda xp, i: nv.one_hot(i, 3),
        [LABELS],
        lambda i: np.eye(4)[i, :3],
        errors=[(lambda: nv.one_hot([0.5], 2), TypeError)],
    ),
]
ROWS = [*SHAPES, *INDEXING, *SEARCHING, *STATISTICS, *PATTERNS]
