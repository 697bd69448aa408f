"""What an algorithm on a small matrix is written against, so that one source gives both unrolled code and loops.

The `Workspace` here unrolls: indices are Python's and elements stay in registers. The one in `nuvec._kernels.matrices`
emits loops, and so runs the body of a `for` once. What an iteration hands to the next must therefore be in a cell or an
array. Either way an element may be a vector, with a lane for each matrix of a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.dtypes import DType, float64, int64
from nuvec._core.scalar.code import Code, Scalar, select

Index: TypeAlias = Any  # an int, or a scalar of the kernel
Local: TypeAlias = Any  # an array that takes subscripts; a cell takes `()`
Elements: TypeAlias = Callable[..., Scalar]  # an input or a result, as a function of its indices


class Outcome(NamedTuple):
    results: Sequence[Elements]
    failed: Scalar | None = None  # raises, or else makes the results NaN
    spoiled: Scalar | None = None  # makes them NaN


class Algorithm(NamedTuple):
    """`run(workspace, *inputs, *options)` computes one matrix's results, in float64 whatever the dtype."""

    run: Callable[..., Outcome]
    work: float  # roughly, the multiplications for each element of the matrix, over its shorter side
    by_columns: bool = False  # it sees one column of its last input and of its result

    def write(
        self, w: Workspace, inputs: Sequence[Elements], options: Sequence[Any], outputs: Sequence[Output]
    ) -> None:
        def widened(read: Elements) -> Elements:
            return lambda *at: (x := read(*at)).cast(float64 if x.dtype.kind == "f" else int64)

        results, failed, spoiled = self.run(w, *map(widened, inputs), *options)
        if failed is not None and w.check is not None:
            w.check(~w.any(failed))
        elif failed is not None:
            spoiled = failed if spoiled is None else failed | spoiled
        for result, (shape, dtype, store) in zip(results, outputs, strict=True):
            for at in w.indices(shape):
                x = result(*at)
                store(at, (x if spoiled is None else select(spoiled, float("nan"), x)).cast(dtype))


class Output(NamedTuple):
    shape: Sequence[Index]
    dtype: DType
    store: Callable[[tuple[Index, ...], Scalar], None]


def pick(condition: Scalar | bool, if_true: Scalar, if_false: Scalar | float) -> Scalar:
    """`select`, whose condition may compare indices."""
    if isinstance(condition, Scalar):
        return select(condition, if_true, if_false)
    return if_true if condition else if_true.like(if_false)


class Workspace:
    """For a first input of `rows` and `columns`. `check` takes whether all is well, if a failure is to raise."""

    def __init__(self, code: Code, shape: Sequence[Index], check: Callable[[Any], object] | None) -> None:
        self.code, (self.rows, self.columns), self.check = code, shape, check
        self.is_wide, self.zero = self.rows < self.columns, code.literal(0, float64)

    def range(self, start: Index, stop: Index) -> Iterable[Index]:
        return range(start, stop)

    def down(self, start: Index, stop: Index) -> Iterator[Index]:
        """The same indices, from the last to the first."""
        for i in self.range(start, stop):
            yield start + stop - 1 - i

    def across(self, start: Index, stop: Index) -> Iterable[Index]:
        """Independent columns of local arrays, up to the last, which may be taken a vector at a time."""
        return self.range(start, stop)

    def when(self, condition: Any) -> Iterable[None]:
        """Runs once or not at all. The condition compares indices."""
        return [None] if condition else []

    def indices(self, shape: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        if not shape:
            yield ()
            return
        for outer in self.indices(shape[:-1]):
            for i in self.range(0, shape[-1]):
                yield (*outer, i)

    def number(self, index: Index) -> Scalar:
        return index.cast(int64) if isinstance(index, Scalar) else self.code.literal(index, int64)

    def zeros(self, *shape: Index, dtype: DType = float64) -> Local:
        places = range(shape[0]) if len(shape) == 1 else product(*map(range, shape))
        return dict.fromkeys(places, self.code.literal(0, dtype))

    def cell(self, initial: Scalar) -> Local:
        return {(): initial}

    def swap(self, array: Local, row: Index, other: Scalar, *columns: Index) -> None:
        """Exchanges two rows, of which `other` is not the earlier. A vector has no `columns`."""
        for at in list(array):
            if (number := at[0] if columns else at) > row:
                here, is_other = (row, at[1]) if columns else row, other.eq(number)
                x, y = array[here], array[at]
                array[here], array[at] = select(is_other, y, x), select(is_other, x, y)

    def repeat(self, *changed: Local) -> Iterator[None]:
        """A loop that only `leave_unless` ends. Nothing may be changed before that is called."""
        code, places = self.code, [(array, at) for array in changed for at in array]
        variables = [code.effect("variable", array[at].dtype, [self.spread(array[at])]) for array, at in places]

        def read() -> None:
            for (array, at), variable in zip(places, variables, strict=True):
                array[at] = code.effect("get", variable.dtype, [variable])

        with code.block("loop"):
            read()
            yield
            for (array, at), variable in zip(places, variables, strict=True):
                code.effect("set", variable.dtype, [variable, self.spread(array[at])])
        read()

    def leave_unless(self, condition: Scalar) -> None:
        """The loop goes on while any lane needs it, and must leave the others as they are."""
        self.code.effect("exit_unless", args=[self.any(condition)])

    def any(self, condition: Scalar) -> Scalar:
        return condition

    def spread(self, x: Scalar) -> Scalar:
        return x

    def copy(self, elements: Elements, *shape: Index) -> Local:
        array = self.zeros(*shape)
        for at in self.indices(shape):
            array[at if len(at) > 1 else at[0]] = elements(*at)
        return array

    def argmax(self, key: Elements, start: Index, stop: Index) -> Scalar:
        """The first of the largest."""
        best, place = self.cell(key(start)), self.cell(self.number(start))
        for i in self.range(start + 1, stop):
            is_better = (x := key(i)) > best[()]
            best[()], place[()] = select(is_better, x, best[()]), select(is_better, self.number(i), place[()])
        return place[()]  # type: ignore[no-any-return]
