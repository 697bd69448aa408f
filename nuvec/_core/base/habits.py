"""Errors for PyTorch's spellings. Each is of the class that Python would raise, and names nuvec's spelling."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from nuvec._core.base.cpython import is_looking_up_method
from nuvec._core.base.errors import InvalidAttributeError, InvalidTypeError


def _table(advice: dict[str, str]) -> dict[str, str]:
    """Names that share their advice are separated by spaces."""
    return {name: text for names, text in advice.items() for name in names.split()}


_KEYWORDS = _table(  # to our keywords; the advice names the first that the function has
    {
        "dim dims": "axis axes",
        "keepdim": "keepdims",
        "start_dim": "start_axis",
        "end_dim": "end_axis",
        "lr": "learning_rate",
        "in_features": "input_dims",
        "out_features": "output_dims",
        "embedding_dim embed_dim d_model normalized_shape num_channels num_features": "dims",
        "nhead": "num_heads",
        "dim_feedforward": "mlp_dims",
        "elementwise_affine": "affine",
        "weight": "class_weights weights",
        "attn_mask src_mask": "mask",
        "is_causal": "causal",
        "dropout_p": "dropout",
        "approximate": "approx",
        "unbiased": "ddof",
        "p": "ord",
    }
)
_NEEDLESS = {
    "inplace": "memory is reused without it",
    "batch_first": "the batch always comes first",
    "requires_grad": "nv.grad follows any float array, and nv.Param(x) is trained in a module",
}
_LOSS = "call nn.losses.{}, which is a function"

OF_ARRAYS = _table(
    {
        "unsqueeze": "use nv.expand_dims(x, axis) or x[:, None]",
        "dim": "use x.ndim",
        "numel": "use x.size",
        "permute": "use x.transpose(*axes)",
        "t": "use x.T",
        "view_as reshape_as": "use x.reshape(other.shape)",
        "expand expand_as": "use nv.broadcast_to(x, shape)",
        "contiguous": "drop it, since nuvec chooses layouts itself",
        "clone": "use x.copy()",
        "detach": "use nv.stop_gradient(x)",
        "numpy": "use np.asarray(x)",
        "to type_as float double half long int": "use x.astype(dtype), or x.to_device(device)",
        "cpu cuda": "use x.to_device(nv.cpu()) or x.to_device(nv.gpu(0))",
        "clamp": "use x.clip(low, high)",
        "masked_fill masked_fill_": "use nv.where(mask, value, x)",
        "chunk": "use nv.array_split(x, parts, axis)",
        "unbind": "use nv.unstack(x, axis=axis)",
        "gather": "use nv.take_along_axis(x, indices, axis)",
        "repeat_interleave": "use x.repeat(count, axis)",
        "copy_ zero_ fill_": "use x.assign(values)",
        "requires_grad requires_grad_": "use nv.grad, and freeze() on a module or `frozen` on a Param",
    }
)
OF_MODULES = _table(
    {
        "forward": "call the module itself, and define __call__",
        "state_dict": "use dict(nv.tree.flatten(model)) or save_weights(file)",
        "load_state_dict": 'use load_weights(weights), with layout="torch" for PyTorch\'s own',
        "named_parameters": "use parameters().items()",
        "named_children": "use children().items()",
        "register_buffer": "declare a field, `name: nv.Array`, and assign it",
        "requires_grad_": "use freeze() or unfreeze()",
        "to cuda cpu half float": "use set_dtype(dtype), or nv.tree.to_device(model, device)",
    }
)
OF_OPTIMIZERS = _table(
    {
        "zero_grad": "nv.grad needs none; after backward(), use model.zero_grad()",
        "param_groups": "assign opt.learning_rate, or use optim.MultiOptimizer",
        "state_dict load_state_dict": "use nv.save(file, opt) and nv.load(file, like=opt)",
    }
)
_OF_PACKAGES = {
    "nuvec": _table(
        {
            "tensor as_tensor from_numpy Tensor": "use nv.array",
            "cat": "use nv.concat",
            "randn rand randint randperm": "use nv.random.normal, uniform, randint or permutation",
            "manual_seed": "use nv.random.seed",
            "no_grad": "drop it, since no graph is kept outside nv.grad and nuvec.autograd",
            "bmm mm": "use a @ b",
        }
    )
    | {name: OF_ARRAYS[name] for name in ("unsqueeze", "permute", "clamp", "chunk", "unbind", "gather")},
    "nuvec.nn": _table(
        {
            "Parameter": "use nv.Param",
            "ModuleList ModuleDict ParameterList": "use a plain list or dict in a field",
            "functional": "its functions are in nn and nn.losses",
            "BatchNorm1d BatchNorm2d BatchNorm3d": "use nn.BatchNorm",
            "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "use nn.InstanceNorm",
            "MultiheadAttention": "use nn.MultiHeadAttention",
            "CrossEntropyLoss": _LOSS.format("cross_entropy"),
            "BCELoss BCEWithLogitsLoss": _LOSS.format("binary_cross_entropy"),
            "MSELoss": _LOSS.format("mse_loss"),
            "L1Loss": _LOSS.format("l1_loss"),
            "NLLLoss": _LOSS.format("nll_loss"),
            "CTCLoss": _LOSS.format("ctc_loss"),
        }
    ),
}


def missing_name(package: str, name: str) -> AttributeError:
    if advice := _OF_PACKAGES.get(package, {}).get(name):
        return InvalidAttributeError(name, f"module {package!r} has no attribute {name!r}; {advice}")
    return AttributeError(f"module {package!r} has no attribute {name!r}")


class Absent:
    """An attribute that only raises. Unlike `__getattr__`, it does not slow down the reading of the others."""

    def __init__(self, cls: type, name: str, advice: str) -> None:
        self._cls, self._name, self.__doc__ = cls, name, f"has no attribute {name!r}; {advice}"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """A later base class of the user's may have the name."""
        later = super(self._cls, owner if instance is None else instance)
        if (found := getattr(later, self._name, self)) is not self:
            return found
        raise InvalidAttributeError(self._name, f"{(owner or type(instance)).__name__} {self.__doc__}")


class _Unassignable(Absent):
    def __set__(self, instance: Any, value: Any) -> None:
        raise InvalidAttributeError(self._name, f"{type(instance).__name__} {self.__doc__}")


def advise(cls: type, table: Mapping[str, str]) -> None:
    """Gives the class an `Absent` for each name, which `dir` of an instance leaves out."""

    def __dir__(self: Any) -> list[str]:
        names = object.__dir__(self)
        return [x for x in names if x not in table or not isinstance(inspect.getattr_static(self, x), Absent)]

    for name, advice in table.items():
        setattr(cls, name, (_Unassignable if name == "requires_grad" else Absent)(cls, name, advice))
    cls.__dir__ = __dir__  # type: ignore[method-assign, assignment]


def refuse_call(name: str, advice: str) -> None:
    """For the getter of a property that is a method in PyTorch. Python would only say "not callable"."""
    if is_looking_up_method(sys._getframe(1).f_back, name):
        raise InvalidTypeError(name, advice)


class UncalledSlot(property):
    """A slot with `refuse_call`. Generated code reads the slot itself, by the name `alias`."""

    alias: str

    @classmethod
    def replace(cls, owner: type, name: str, advice: str) -> None:
        slot = vars(owner)[name]

        def read(instance: Any) -> Any:
            refuse_call(name, advice)
            return slot.__get__(instance)

        setattr(owner, name, field := cls(read, slot.__set__, slot.__delete__, advice))
        field.alias = f"_{name}_slot"
        setattr(owner, field.alias, slot)


def refuse_keyword(name: str, function: Callable[..., Any], options: Mapping[str, Any], error: TypeError) -> None:
    """Raises in place of `error`, if that is about a keyword of PyTorch's that the function lacks."""
    for keyword in options.keys() & {*_KEYWORDS, *_NEEDLESS}:
        own = inspect.signature(function).parameters
        if keyword in own or f"unexpected keyword argument {keyword!r}" not in str(error):
            continue
        ours = next((each for each in _KEYWORDS.get(keyword, "").split() if each in own), None)
        if ours or keyword in _NEEDLESS:
            advice = f"use {ours}=" if ours else f"drop it, since {_NEEDLESS[keyword]}"
            raise InvalidTypeError(name, f"got an unexpected keyword argument {keyword!r}; {advice}") from None


def advising(init: Callable[..., None]) -> Callable[..., None]:
    """A constructor with `refuse_keyword`."""

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **options: Any) -> None:
        try:
            init(self, *args, **options)
        except TypeError as error:
            refuse_keyword(type(self).__name__, init, options, error)
            raise

    return __init__


def refuse_unused_forward(cls: type) -> None:
    """Makes calling the module an error if it has a `forward` but no `__call__` of the user's, which could run it."""
    callers = [base for base in cls.__mro__ if "__call__" in vars(base)]
    caller = next((base for base in callers if vars(base)["__call__"] is not _call_without_forward), None)
    if caller is None or caller.__module__.startswith("nuvec."):
        if callable(vars(cls).get("forward")):
            cls.__call__ = _call_without_forward  # type: ignore[method-assign]
    elif caller is not callers[0]:  # an earlier base's refusal would hide the user's own
        cls.__call__ = vars(caller)["__call__"]  # type: ignore[method-assign]


def _call_without_forward(module: Any, /, *args: Any, **options: Any) -> NoReturn:
    raise InvalidTypeError(type(module).__name__, "calling a module does not run `forward`; name that method __call__")
