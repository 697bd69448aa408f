"""Shuffling, batching and prefetching. Each loader can be iterated again, for the next epoch."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from nuvec import random, tree
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec._core.base.layout import ceil_div
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.files.packing import static_values
from nuvec._frontend.trees.flat import Flat, leaves_within, shown
from nuvec._frontend.trees.foreign import as_tree
from nuvec.nn.checks import positive_size

__all__ = ["Batches", "Prefetch"]
__dir__ = __all__.copy

_END = object()


class Batches:
    """Batches of the rows of `data`: a tree of arrays, tensors or NumPy data, all of one length. Each is such a tree.

    Only a batch's rows are copied, so a memory-mapped file may be larger than memory. With `shuffle`, each epoch draws
    an order from the global key, or from `key` and `epoch`, which counts them and may be assigned. `drop_last` leaves
    out a last batch that is smaller, for which a compiled step would trace again.

    >>> batches = nv.data.Batches({"x": np.ones((5, 3)), "y": np.arange(5)}, 2, shuffle=True)
    >>> len(batches), [batch["x"].shape for batch in batches]
    (3, [(2, 3), (2, 3), (1, 3)])
    """

    epoch: int = 0

    def __init__(
        self, data: Any, batch_size: int, shuffle: bool = False, *, drop_last: bool = False, key: ArrayLike = None
    ) -> None:
        with errors_of("Batches"):
            self._size = positive_size(batch_size, "batch_size")
            if key is not None and not shuffle:
                raise InvalidValueError("", "a key needs shuffle=True")
        self._data, self._shuffles, self._drops_last = as_tree(data, "Batches"), bool(shuffle), bool(drop_last)
        self._rows, self._key = _count_rows(self._data), None if key is None else random.fold_in(key, 0)

    def __len__(self) -> int:
        return self._rows // self._size if self._drops_last else ceil_div(self._rows, self._size)

    def __iter__(self) -> Iterator[Any]:
        """It draws at once, and not on the thread that may prefetch the batches."""
        key = None if self._key is None else random.fold_in(self._key, self.epoch)
        order = np.asarray(random.permutation(self._rows, key=key)) if self._shuffles and self._rows else None
        self.epoch += 1
        parts = (slice(number * self._size, (number + 1) * self._size) for number in range(len(self)))
        taken = partial(self._taken, context.settings.device)
        return (taken(part if order is None else order[part]) for part in parts)

    def _taken(self, device: Device, rows: Any) -> Any:
        return tree.map(
            lambda x: ops.array(x[rows], device=None if isinstance(x, Array) else device).eval(), self._data
        )


def _count_rows(data: Any) -> int:
    flat = Flat(data, "Batches")
    for path, value, is_setting in static_values(flat.structure):
        if value is not None and not is_setting:
            problem = f"the data has a {type(value).__name__} at {shown(path)}, which has no rows to take"
            raise TreeError("Batches", f"{problem}; make each column one array")
    lengths = {path: leaf.shape[:1] for path, leaf in zip(flat.paths, flat.leaves, strict=True)}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise InvalidValueError("Batches", f"needs arrays whose first axes have one size, not {lengths}")
    return int(flat.leaves[0].shape[0])


class Prefetch:
    """The items of any iterable, such as `Batches` or a `DataLoader`, of which a thread keeps the next `size` ready.

    Tensors and NumPy data in them become arrays on the default device. An error is raised at the item that caused it.
    Over an iterator, a further loop goes on where the last one stopped, unless its `__iter__` does more than
    `return self`: that begins a new epoch.

    >>> list(nv.data.Prefetch(np.full(1, number) for number in range(2)))
    [array([0], dtype=int64), array([1], dtype=int64)]
    """

    _last: _Prefetching | None = None  # over a source that is its own iterator

    def __init__(self, source: Iterable[Any], size: int = 2) -> None:
        with errors_of("Prefetch"):
            self._source, self._size = source, positive_size(size, "size")
        if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise InvalidTypeError("Prefetch", f"needs an iterable, not a {type(source).__name__}")

    def __len__(self) -> int:
        if not isinstance(self._source, Sized):
            raise InvalidTypeError("Prefetch", f"a {type(self._source).__name__} has no length")
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._source, Iterator):
            return _Prefetching(iter(self._source), self._size)
        if self._last is not None:
            if not _may_rewind(self._source):
                return self._last
            self._last.close(wait=True)  # or its thread could take an item of the new epoch
        self._last = _Prefetching(iter(self._source), self._size)
        return self._last


def _may_rewind(items: Iterator[Any]) -> bool:
    """Python's own iterators never do, nor does one whose `__iter__` is just `return self`."""
    start = type(items).__iter__
    return isinstance(start, FunctionType) and start.__code__.co_code != Iterator.__iter__.__code__.co_code


class _Prefetching(Iterator[Any]):
    def __init__(self, items: Iterator[Any], size: int) -> None:
        settings = context.settings._asdict()  # those of a `with` block hold only in its own thread
        self._worker = ThreadPoolExecutor(1, "nuvec-prefetch", initializer=lambda: context.override(settings))
        self._fetch = partial(_fetched, items)
        self._ahead = deque(self._worker.submit(self._fetch) for _ in range(size))

    def __next__(self) -> Any:
        if not self._ahead:
            raise StopIteration
        if self._ahead[0].exception() is None and self._ahead[0].result() is _END:
            self.close()
            raise StopIteration
        self._ahead.append(self._worker.submit(self._fetch))
        return self._ahead.popleft().result()

    def close(self, wait: bool = False) -> None:
        self._ahead = deque()
        self._worker.shutdown(wait=wait, cancel_futures=True)

    __del__ = close


def _fetched(items: Iterator[Any]) -> Any:
    """With copies of all arrays, since the source may write its next item into the same ones."""
    item = as_tree(next(items, _END), "Prefetch")
    if leaves_within(item, (Array,)):
        item = tree.map(lambda x: x.copy() if isinstance(x, Array) else x, item)
    return as_tree(item, "Prefetch", lambda x: x if x.dtype.kind in "OSU" else ops.array(x).eval())
