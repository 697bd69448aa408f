"""ONNX Runtime gives what the op table's references do, so no kernel of nuvec's is compiled here."""

import zlib
from contextlib import suppress

import attrs
import numpy as np
import pytest
from op_table import ROWS
from op_table.row import COMPLEX

import nuvec as nv
from export.runs import Exported

LACKING = {
    **dict.fromkeys(["linalg.eigh", "linalg.eigvalsh", "linalg.sqrtm", "linalg.logm"], "eigh"),
    **dict.fromkeys(["linalg.eig", "linalg.eigvals"], "eig"),
    **dict.fromkeys(["linalg.svd", "linalg.pinv", "linalg.lstsq", "polyfit"], "svd"),
    **dict.fromkeys(["linalg.svdvals", "linalg.matrix_rank", "linalg.cond"], "svdvals"),
    **dict.fromkeys(["linalg.matrix_norm ord=2", "linalg.matrix_norm ord=nuc"], "svdvals"),
}
TRACEABLE = [row for row in ROWS if row.is_traceable or row.name == "from_dlpack"]
EXPORTED = [row for row in TRACEABLE if row.name not in LACKING]
LOSE_AN_AXIS_OF_1 = {"squeeze", "cov", "corrcoef"}
NEED_PLAIN_SIZES = {
    *("avg_pool", "conv_general", "conv_transpose3d"),  # that size is also the taps' or the groups'
    *("einsum i,ij,jk,->k", "linalg.multi_dot"),  # the order of the products depends on it
    *("fill_diagonal", "insert", "lexsort", "linalg.block_diag", "linalg.lu_solve", "polyval"),
}
LOOSER, LEAST_TOLERANCE = 4, 16  # than a row's own tolerance, in units of epsilon. An exact row stays exact


def first_dtype(row):
    return nv.float32 if nv.float32 in row.dtypes else row.dtypes[0]


def assert_right(row, results, args):
    results = [
        np.ascontiguousarray(next(results)).view(x.dtype)[..., 0] if x.dtype in COMPLEX else next(results)
        for x in row.expected(args)
    ]
    tolerance = row.tolerance and max(LOOSER * row.tolerance, LEAST_TOLERANCE)
    attrs.evolve(row, tolerance=tolerance).assert_right(results, args)


def check_samples(path, row, samples):
    results = iter(Exported(path, lambda samples: [row.function(*args) for args in samples], samples)(samples))
    for args in samples:
        assert_right(row, results, args)


@pytest.mark.parametrize("row", EXPORTED, ids=repr)
def test_a_row_in_float32_and_one_other_dtype(row, tmp_path):
    dtypes = dict.fromkeys([first_dtype(row), row.dtypes[zlib.crc32(row.name.encode()) % len(row.dtypes)]])
    check_samples(tmp_path / "row.onnx", row, [args for dtype in dtypes for args in row.samples(dtype)])


@pytest.mark.long
@pytest.mark.parametrize("row", EXPORTED, ids=repr)
def test_a_row_in_every_dtype_and_on_large_samples(row, tmp_path):
    for dtype in row.dtypes:
        check_samples(tmp_path / "row.onnx", row, row.samples(dtype) + row.large_samples(dtype))


@pytest.mark.parametrize("row", [row for row in ROWS if row.name in LACKING], ids=repr)
def test_an_op_that_onnx_lacks_is_named(row, tmp_path):
    with pytest.raises(nv.Error, match=f"export_onnx: ONNX has no op for {LACKING[row.name]};"):
        nv.export_onnx(tmp_path / "row.onnx", row.function, *row.samples(first_dtype(row))[0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("row", [row for row in ROWS if row not in TRACEABLE], ids=repr)
def test_a_shape_that_depends_on_values_is_refused_as_under_compile(row, tmp_path):
    with pytest.raises(nv.Error, match="traced"):
        nv.export_onnx(tmp_path / "row.onnx", row.function, *map(nv.array, row.samples(first_dtype(row))[0]))


def resized_samples(row, old, sizes):
    """With other sizes in place of `old`, as far as both the op and its reference take them."""
    for new in sizes:
        form = [x if isinstance(x, np.ndarray) else tuple(new if n == old else n for n in x) for x in row.forms[0]]
        with suppress(Exception):
            (args,) = attrs.evolve(row, forms=[form]).ordinary_samples(first_dtype(row))
            types = [(x.shape, x.dtype) for x in nv.tree.leaves(nv.eval_shape(row.function, *map(nv.array, args)))]
            if types == [(x.shape, x.dtype) for x in row.expected(args)]:
                yield args


def test_the_rows_at_other_sizes_than_the_examples(tmp_path):
    """Every axis that has the first sample's first size is free."""
    tried, fixed = 0, set()
    for row in EXPORTED:
        shapes = [() if isinstance(x, np.ndarray) else x for x in row.forms[0]]
        old = next((n for shape in shapes for n in shape if n > 1), 0)
        if not old or not (samples := list(resized_samples(row, old, (old + 1, 2 * old + 7)))):
            continue
        axes = {place: [axis for axis, n in enumerate(shape) if n == old] for place, shape in enumerate(shapes)}
        example = row.ordinary_samples(first_dtype(row))[0]
        try:
            model = Exported(tmp_path / "row.onnx", row.function, *example, dynamic_axes=axes)
        except nv.Error as error:
            assert "cannot be a free axis" in str(error)
            fixed.add(row.name)
            continue
        for args in [*samples, *(resized_samples(row, old, [1]) if row.name not in LOSE_AN_AXIS_OF_1 else ())]:
            assert_right(row, iter(model(*args)), args)
        tried += 1
    assert tried > 500 and fixed == NEED_PLAIN_SIZES
