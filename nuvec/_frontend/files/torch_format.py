"""What `torch.save` writes, read by PyTorch's own restricted unpickler, and PyTorch's tensors in memory."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, canonical
from nuvec._core.base.errors import FileError, InvalidTypeError
from nuvec._core.base.lazy import imported
from nuvec._frontend.files.contents import Contents, Tensor, is_plain
from nuvec._frontend.trees.flat import join, shown


def read(path: Path, open_files: ExitStack, verify: bool) -> Contents:
    file = open_files.enter_context(path.open("rb"))
    try:
        torch = imported("torch")
    except ModuleNotFoundError:
        raise FileError("", "reading PyTorch's format needs PyTorch: pip install torch") from None
    if torch.__version__ < "2.6":
        raise FileError("", f"PyTorch {torch.__version__} can be made to run code from a file; upgrade it to 2.6")
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except pickle.UnpicklingError as error:
        problem = "it is damaged, or holds objects that only running code from it could rebuild"
        raise FileError("", f"{problem}; save only tensors and Python's numbers, as in a state_dict()") from error
    except Exception as error:  # damage raises many unrelated types
        raise FileError("", "it is cut short, damaged, TorchScript or no file of torch.save") from error
    contents = Contents()
    for name, item in entries(saved):
        if name in contents.tensors or name in contents.values:
            raise FileError("", f"two of its entries have the path {shown(name)}")
        if item is None or is_plain(item):
            contents.values[name] = item
        elif is_tensor(item):
            contents.tensors[name] = as_tensor(name, item)
        elif not isinstance(item, torch.dtype | torch.device):
            contents.tensors[name] = Tensor.unsupported(name, type(item).__name__)
    return contents


def entries(item: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if id(item) in above:
        raise FileError("", f"{shown(path)} contains itself")
    if isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from entries(value, join(path, key), (*above, id(item)))
    else:
        yield path, item


def is_tensor(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensor(name: str, tensor: Any) -> Tensor:
    """Each read is a copy, since tensors may share their memory."""
    torch, code = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return Tensor.unreadable(FileError("", f"tensor '{name}' has no values: it is lazy, or on the meta device"))
    is_float8 = code.startswith("float8")
    try:
        dtype = canonical("float32" if is_float8 else code)
    except InvalidTypeError:
        return Tensor.unsupported(name, code)

    def elements() -> NumpyArray:
        dense = tensor.detach().cpu().to_dense()
        dense = dense.float() if is_float8 else dense.view(torch.int16) if code == "bfloat16" else dense
        return np.array(dense.numpy(force=True), order="C").view(dtype)

    halves = () if not is_float8 else ("bfloat16",) if "e8m0" in code else ("bfloat16", "float16")
    return Tensor(tuple(tensor.shape), dtype, elements, also_fits=halves)
