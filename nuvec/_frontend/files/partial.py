"""Tells what a load with `strict=False` left out."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence

from nuvec._core.base.errors import user_line
from nuvec._frontend.trees.nodes import shown


class PartialLoadWarning(UserWarning):
    """A load with `strict=False` did not match every path.

    `missing` lists the paths that kept their values, and `unexpected` the saved entries that were skipped.

    >>> import warnings
    >>> nv.save("bias.npz", {"bias": nv.ones(1)})
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = nv.load("bias.npz", like=nn.Linear(2, 1), strict=False)
    >>> caught[0].message.missing
    ['weight']
    """

    def __init__(self, message: str, missing: Sequence[str] = (), unexpected: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing, self.unexpected = list(missing), list(unexpected)


def listed(paths: Iterable[str]) -> str:
    return ", ".join(map(shown, paths))


def report_partial_load(op_name: str, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    parts = [f"missing, and left unchanged: {listed(missing)}"] if missing else []
    parts += [f"unexpected, and skipped: {listed(unexpected)}"] if unexpected else []
    if parts:
        warning = PartialLoadWarning(f"{op_name}: {'; '.join(parts)}", missing, unexpected)
        file, _, line = user_line().rpartition(":")
        warnings.warn_explicit(warning, PartialLoadWarning, file, int(line) if file else 0)
