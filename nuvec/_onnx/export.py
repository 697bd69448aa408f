"""`nv.export_onnx`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.errors import Error, TraceError, user_line
from nuvec._core.base.lazy import imported
from nuvec._frontend.files.disk import as_path, errors_about
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.compiling.calls import FlatCall, direct_names, parameter_names
from nuvec._frontend.transforms.compiling.exploring import checked_axes
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import leaf_paths
from nuvec._onnx.lowering import OP_NAME
from nuvec._onnx.variants import Variants, tied_axes


class MissingLibraryError(Error, ImportError):
    """An optional dependency is not installed."""


def export_onnx(
    path: str | os.PathLike[str], f: Callable[..., Any], *examples: Any, dynamic_axes: Mapping[int, Any] | None = None
) -> None:
    """Write a function or a model as an ONNX file, for inputs like `examples`. It needs `pip install nuvec[onnx]`.

    As under `nv.compile`, `f` cannot read values. It may not change its arguments or draw from the global random key,
    so put a model in `eval()`. Loops and branches stay loops and branches.

    **Names.** Each array among the examples, which may be trees, is an input, named by its parameter and its path.
    Other values are constants. The result is `output`, or `output.0` and so on, and a dict or a record names its
    own. The arrays that `f` holds or captures are initializers, named by their paths. A complex array has a last axis
    for its two parts. Weights of about 2 GB and more go to a file beside the model, `<name>.<random>.data`. An old
    model is replaced only once the new one is whole.

    **Free axes.** `dynamic_axes` maps an example's position to the axes whose sizes may change, as in `{0: [0, 1]}`;
    for a tree, those of each array. Axes that `f` needs to be equal share a name. Where `f` acts on a size, as in
    `if x.shape[0] > 8`, each side is traced. An axis that it needs as a plain number, as `len(x)` does, is refused.
    The model checks all else that was assumed, and takes a size of 0 only where the example has one. A run that breaks
    this fails, as does one in which nuvec would raise. ONNX has no assertion, so the reason is a failing node's name.

    **Ops.** The file has opset 21, or 26 if an op needs the bits of a float. What ONNX lacks is spelled in other ops.
    Eigenvalues, singular values, callbacks, kernels and collectives cannot be, and raise an error that names them.
    Results differ from nuvec's by rounding. 16-bit floats are computed as float32, and rounded after each op.

    >>> nv.export_onnx("linear.onnx", nn.Linear(2, 3), nv.ones((4, 2)), dynamic_axes={0: [0]})
    >>> import onnxruntime
    >>> onnxruntime.InferenceSession("linear.onnx").run(["output"], {"x": np.ones((7, 2), "float32")})[0].shape
    (7, 3)
    """
    path = as_path(path, OP_NAME)
    require_callable(f, OP_NAME)
    if context.scopes:
        raise TraceError(OP_NAME, f"cannot be used inside {context.scopes[-1].name}; call it outside", user_line())
    try:
        imported("onnx")
    except ModuleNotFoundError:
        raise MissingLibraryError(OP_NAME, "it needs the onnx library: pip install 'nuvec[onnx]'") from None
    call = FlatCall(OP_NAME, direct_names(f), parameter_names(f), examples, {})
    types = [node.type for node in call.argument_nodes]
    for error in (node.error for node in call.argument_nodes if node.error is not None):
        raise error.fresh()

    def trace(*given: Any) -> Trace:
        return traced_once(OP_NAME, f, [], lambda: Trace(f, call, *given))

    groups = tied_axes(trace, types, [] if dynamic_axes is None else _free_axes(call, dynamic_axes))
    variants = Variants(trace, call, groups)
    variants.explore(tuple(types[place].shape[axis] for (place, axis), *_ in groups))
    with errors_about(path, OP_NAME):
        name = getattr(f, "__name__", None) or type(f).__name__
        imported("nuvec._onnx.writing").write(path, variants.finished(), str(name))


def _free_axes(call: FlatCall, dynamic_axes: Any) -> list[tuple[int, int]]:
    """By the arrays' places among all those of the examples."""
    counts = [len(leaf_paths(part)) for part in call.key.parts[call.key.named :]]
    places = [range(stop - count, stop) for count, stop in zip(counts, accumulate(counts), strict=True)]
    ranks = [node.ndim for node in call.argument_nodes]
    found = set()
    for position, _ in checked_axes(OP_NAME, dynamic_axes, [min((ranks[n] for n in own), default=0) for own in places]):
        for place in places[position]:
            own = checked_axes(OP_NAME, {0: dynamic_axes[position]}, [ranks[place]])
            found |= {(place, axis) for _, axis in own}
    return sorted(found)
