"""Sparse matrices in compressed rows, and SciPy's matrices as such."""

from __future__ import annotations

from math import prod
from typing import Any, NoReturn

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, bool_, int32, int64, is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives.elementwise import cast
from nuvec._core.primitives.views import expand, move_axis, reshape
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, is_scipy_sparse, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_node, device_of, from_numpy, promoted
from nuvec._frontend.trees.fields import define, field
from nuvec._frontend.trees.kinds import RecordKind
from nuvec._kernels.sparse import DATA, LEFT, RIGHT
from nuvec.sparse.products import sparse_product


@define
class csr_array:
    """A sparse matrix, from one of SciPy's or from `(data, indices, indptr)` and a `shape`.

    Row `i` has the entries `data[indptr[i]:indptr[i + 1]]`, in the columns that `indices` has there. They need not be
    sorted, and those in one place add up. It is a tree of these three arrays, and `data` has gradients. `A @ x` and
    `x @ A` take dense vectors, matrices and stacks of matrices, and raise if an index is out of range.

    >>> A = nv.sparse.csr_array(([1.0, 2.0, 3.0], [0, 2, 1], [0, 2, 3]), shape=(2, 3))
    >>> A @ nv.array([1.0, 10.0, 100.0])
    array([201.,  30.], dtype=float32)
    >>> nv.grad(lambda A: nv.sum(nv.array([1.0, 2.0]) @ A))(A).data
    array([1., 1., 2.], dtype=float32)
    """

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int] = field(skip=True)
    is_transposed: bool = field(skip=True)  # the arrays then describe columns, as in SciPy's `csc_array`

    ndim = 2
    __array_ufunc__ = None  # so that NumPy's operators give way to these

    def __init__(self, matrix: Any, /, shape: tuple[int, int] | None = None, dtype: Any = None) -> None:
        with errors_of("csr_array"):
            self.is_transposed = isinstance(matrix, csr_array) and matrix.is_transposed
            if is_scipy_sparse(matrix) or isinstance(matrix, csr_array):
                if shape is not None and as_shape(shape) != matrix.shape:
                    raise InvalidValueError("", f"the matrix has shape {matrix.shape}, not {shape}")
                shape = matrix.shape
            elif not (isinstance(matrix, tuple) and len(matrix) == 3 and shape is not None):
                fix = "for other forms, pass scipy.sparse.csr_array(...)"
                raise InvalidTypeError("", f"needs a SciPy matrix, or (data, indices, indptr) and shape=; {fix}")
            if len(extents := as_shape(shape)) != 2:
                raise InvalidValueError("", f"a sparse matrix has two axes, not shape {extents}")
            matrix = matrix if isinstance(matrix, tuple) else _arrays_of(matrix)
            self.shape, device = (extents[0], extents[1]), device_of(*matrix)
            self.data, self.indices, self.indptr = (
                x if isinstance(x, Array) else wrap(as_node(x, None, device)) for x in matrix
            )
            if dtype is not None:
                self.data = ops.astype(self.data, dtype)
            self._check()

    def _check(self) -> None:
        """Also at each product, since a tree's arrays can be replaced."""
        data, indices, indptr = map(as_node, (self.data, self.indices, self.indptr))
        if not all(is_integer(x.dtype) for x in (indices, indptr) if x.type.size):
            dtypes = f"{indices.dtype} and {indptr.dtype}"
            raise InvalidTypeError("", f"indices and indptr must be integers, not {dtypes}; update only the data")
        if data.ndim != 1 or data.shape != indices.shape:
            problem = f"data and indices must be vectors of one length, not of shapes {data.shape} and {indices.shape}"
            raise InvalidValueError("", f"{problem}; for a batch of matrices, use nv.vmap")
        if indptr.shape != (wanted := (self.shape[self.is_transposed] + 1,)):
            raise InvalidValueError("", f"for shape {self.shape}, indptr must have shape {wanted}, not {indptr.shape}")

    def _pattern(self, device: Device) -> tuple[Node, Node]:
        """`indices` and `indptr`, as `sparse_product` takes them."""
        self._check()
        nodes = (as_node(x, None, device) for x in (self.indices, self.indptr))
        indices, indptr = (expand(x if x.dtype is int32 else cast(x, int64), 0) for x in nodes)
        return indices, indptr

    def _with(self, data: Array, *, transpose: bool = False) -> csr_array:
        shape = self.shape[::-1] if transpose else self.shape
        values = data, self.indices, self.indptr, shape, self.is_transposed != transpose
        matrix: csr_array = _KIND.build(_KIND.fields, values)
        return matrix

    @property
    def dtype(self) -> DType:
        """That of `data`."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self.data.shape[-1]

    @property
    def T(self) -> csr_array:
        """The transpose, with the same three arrays."""
        return self._with(self.data, transpose=True)

    def toarray(self) -> Array:
        """The dense matrix.

        >>> nv.sparse.csr_array(([5.0], [1], [0, 1]), shape=(1, 2)).toarray()
        array([[0., 5.]], dtype=float32)
        """
        if self.is_transposed:
            return self.T.toarray().T
        with errors_of("toarray"):
            (height, width), device = self.shape, self.data.device
            ones, numbers = ops.ones((1, width, 1), int64, device=device), ops.arange(height, device=device)
            pattern = self._pattern(device)
            rows = sparse_product(*pattern, ones._read(), numbers[None, :, None]._read(), DATA, width)  # checks them
            zeros = ops.zeros(self.shape, self.dtype, device=device)
            dense: Array = zeros.at[wrap(rows)[0], wrap(pattern[0])[0]].add(self.data)
            return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InvalidTypeError("csr_array", "a dense array is needed here; write A @ x for a product, or A.toarray()")

    def __matmul__(self, other: ArrayLike) -> Array:
        return _matmul(self, other, False)

    def dot(self, other: ArrayLike) -> Array:
        """`self @ other`."""
        return _matmul(self, other, False)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return _matmul(self, other, True)

    def __mul__(self, factor: ArrayLike) -> csr_array:
        return self._with(self.data * _scalar(factor))

    def __truediv__(self, divisor: ArrayLike) -> csr_array:
        return self._with(self.data / _scalar(divisor))

    def __neg__(self) -> csr_array:
        return self._with(-self.data)

    __rmul__ = __mul__


_KIND = RecordKind(csr_array)


def _arrays_of(matrix: Any) -> tuple[Any, Any, Any]:
    if isinstance(matrix, csr_array):
        return matrix.data, matrix.indices, matrix.indptr
    rows = matrix.tocsr()
    return rows.data[: rows.nnz], rows.indices[: rows.nnz], rows.indptr


def from_scipy(matrix: Any, *, copy: bool = True) -> csr_array:
    """Compressed columns stay as they are, which saves sorting the entries."""
    if matrix.format == "csc":
        return from_scipy(matrix.T, copy=copy).T
    arrays = (wrap(from_numpy(x, context.settings.device, copy=copy)) for x in _arrays_of(matrix))
    return csr_array(tuple(arrays), matrix.shape)


@context.restoring
def scipy_product(matrix: Any, dense: Array, is_left: bool) -> Array:
    """If no transform needs the matrix later, the product is computed now, from the matrix's own memory."""
    node = dense._peek()
    is_plain = not (context.scopes or node.scopes or node.from_param)
    with context.changed(device=node.device):
        product = _matmul(from_scipy(matrix, copy=not is_plain), dense, is_left)
    return product.eval() if is_plain and not product.is_failed() else product


def _scalar(x: ArrayLike) -> Any:
    if isinstance(x, csr_array) or is_scipy_sparse(x) or as_node(x).ndim:
        raise InvalidTypeError("csr_array", "* and / take only a scalar; use @ for a product, or change the `data`")
    return x


@named_op("matmul")
def _matmul(matrix: csr_array, dense: ArrayLike, is_left: bool) -> Array:
    """`is_left` is said of the dense operand."""
    if isinstance(dense, csr_array) or is_scipy_sparse(dense):
        raise InvalidTypeError("", "one operand must be dense; write A @ (B @ x), or multiply the two in SciPy first")
    data, x = promoted((matrix.data, dense))
    axis, (rows, inner) = max(x.ndim - 2 + is_left, 0), matrix.shape[:: -1 if is_left else 1]
    if not x.ndim or x.shape[axis] != inner:
        first, second = (x.shape, matrix.shape) if is_left else (matrix.shape, x.shape)
        raise InvalidValueError("", f"shapes {first} and {second} do not fit: the inner sizes must be equal")
    indices, indptr = matrix._pattern(x.device)
    wide, turned = int64 if x.dtype is bool_ else x.dtype, move_axis(x, axis, 0)
    operands = expand(cast(data, wide), 0), reshape(cast(turned, wide), (1, inner, prod(turned.shape[1:])))
    role = (RIGHT, rows) if matrix.is_transposed != is_left else (LEFT, inner)
    product = cast(sparse_product(indices, indptr, *operands, *role), x.dtype)
    return wrap(move_axis(reshape(product, (rows, *turned.shape[1:])), 0, axis))
