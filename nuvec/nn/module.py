"""The base class of layers and models. What it declares as a parameter never silently goes untrained or shared."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import attrs
import numpy as np

from nuvec import tree
from nuvec._core.base.checks import as_list, require_callable
from nuvec._core.base.dtypes import DType, accumulator, is_float, is_inexact
from nuvec._core.base.errors import TreeError
from nuvec._core.base.habits import OF_MODULES, advise, refuse_unused_forward
from nuvec._core.base.lazy import imported
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.trainable import mark_as_parameters
from nuvec._frontend.trees.changes import write_all
from nuvec._frontend.trees.fields import FACTORY_FIX, define, field, own_copy, refuse_params, unshared_init
from nuvec._frontend.trees.flat import Flat, leaves_within, untrained_within
from nuvec._frontend.trees.kinds import ModuleBase, kind_of
from nuvec.nn.members import members, param_index, replaced, summary

if TYPE_CHECKING:
    from nuvec._frontend.files.checkpoints import File
    from nuvec._frontend.files.layouts import Layout, Tensors
    from nuvec._frontend.files.renaming import Rename

Setter: TypeAlias = Callable[[Any, str, Any], None]

_PARAM_TYPE = r"(typing\.)?(Optional\[)?(\w+\.)*Param( \| None|\])?"  # annotations may be strings


def _keeping_params(store: Setter) -> Setter:
    """A `__setattr__` that makes a `Param` of a plain array, for a field that holds one or is declared to."""

    def __setattr__(module: Any, name: str, value: Any) -> None:
        if isinstance(value, ModuleBase | Array) and value is getattr(_field(type(module), name), "default", None):
            value = own_copy(value)  # in a class of plain attrs or dataclasses
        if type(value) is Array or isinstance(value, np.ndarray):
            old = getattr(module, name, None)
            if isinstance(old, Param):
                value = Param(value, old.frozen)
            elif _is_declared_param(type(module), name):
                value = Param(value)
        if isinstance(value, Param):
            mark_as_parameters([value])
        store(module, name, value)

    return __setattr__


_store_field = _keeping_params(object.__setattr__)


def _make_params(module: Any) -> None:
    """For attrs' `__init__`, which bypasses `__setattr__` if the class is frozen or has validators or converters."""
    for attribute in attrs.fields(type(module)):
        if hasattr(module, attribute.name):
            _store_field(module, attribute.name, getattr(module, attribute.name))


def _field(cls: type, name: str) -> Any:
    return getattr(cls, "__dataclass_fields__", {}).get(name) or attrs.fields_dict(cls).get(name)


def _is_declared_param(cls: type, name: str) -> bool:
    declared = getattr(_field(cls, name), "type", None)
    return declared is Param or re.fullmatch(_PARAM_TYPE, str(declared)) is not None


def _refuse_shared_params(cls: Any) -> None:
    """For a class as it was written, whatever decorator it gets."""
    for name, value in vars(cls).items():
        refuse_params(value.default if isinstance(value, dataclasses.Field) else value, f"{cls.__name__}.{name}")
    if "__init__" in vars(cls):
        cls.__init__ = unshared_init(cls.__init__)


def _refuse_shared_layers(cls: type) -> None:
    """For a class that has its fields. A layer outside them is out of reach of `eval()`."""
    for name, value in vars(cls).items():
        if leaves_within(value, (ModuleBase,)):
            problem = f"{cls.__name__}.{name} is no field, so all instances would share that layer"
            raise TreeError("define", f"{problem}, and eval() would miss it; {FACTORY_FIX}")


Keys: TypeAlias = str | Iterable[str] | None


@define
class Module(ModuleBase):
    """A tree whose `Param`s are trained and whose plain arrays are buffers. Decorate subclasses with `@nv.define`.

    An array becomes a `Param` when it is given to a field that holds one, or is declared as one.

    >>> @nv.define
    ... class Mlp(nn.Module):
    ...     hidden: nn.Linear
    ...     out: nn.Linear
    ...
    ...     def __call__(self, x):
    ...         return self.out(nv.tanh(self.hidden(x)))
    >>> model = Mlp(nn.Linear(4, 8), nn.Linear(8, 2, bias=False))
    >>> list(model.parameters())
    ['hidden.weight', 'hidden.bias', 'out.weight']
    >>> model(nv.ones(4)).shape
    (2,)
    """

    training: bool = field(mode=True, default=True, kw_only=True, repr=False)
    _statistics: ClassVar[tuple[str, ...]] = ()  # running averages, whose small steps a half float would lose

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # attrs replaces one that is only inherited
        if "__attrs_attrs__" not in vars(cls):  # attrs makes each class a second time, with slots
            _refuse_shared_params(cls)
            refuse_unused_forward(cls)
            return
        _refuse_shared_layers(cls)
        if vars(cls).get("__attrs_own_setattr__"):  # for validators and converters; it bypasses the inherited one
            cls.__setattr__ = _keeping_params(cls.__setattr__)  # type: ignore[method-assign]

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **options: Any) -> Any: ...

    else:  # a type checker would take it to allow any attribute
        __setattr__ = _store_field

    def __attrs_post_init__(self) -> None:
        _make_params(self)

    def __repr__(self) -> str:
        return summary(self)

    def parameters(self) -> dict[str, Param]:
        """The module's own `Param` handles by path. A tied one is listed once."""
        return {path: leaf for path, leaf in tree.flatten(self) if isinstance(leaf, Param)}

    def trainable_parameters(self) -> dict[str, Param]:
        """As `parameters`, without the frozen ones."""
        return {path: param for path, param in self.parameters().items() if not param.frozen}

    def children(self) -> dict[str, Module]:
        """The modules directly inside, by path."""
        return {path: item for path, item in members(self, deep=False) if isinstance(item, Module)}

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, at the path "", and all inside it, parents first. A shared one is listed at its first path.

        >>> [path for path, _ in nn.Sequential(nn.Linear(2, 3), nn.ReLU()).named_modules()]
        ['', 'layers.0', 'layers.1']
        """
        found: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for path, item in members(self):
            if isinstance(item, Module):
                found.setdefault(id(item), (path, item))
        return list(found.values())

    def modules(self) -> list[Module]:
        """As `named_modules`, without the paths."""
        return [module for _, module in self.named_modules()]

    def leaf_modules(self) -> dict[str, Module]:
        """The modules inside that hold no others, by path."""
        return {path: module for path, module in self.named_modules()[1:] if not Module.children(module)}

    def apply_to_modules(self, apply_fn: Callable[[str, Module], Any]) -> Self:
        """Call `apply_fn(path, module)` for each of `named_modules`."""
        require_callable(apply_fn, "Module.apply_to_modules", what="apply_fn")
        for path, module in self.named_modules():
            apply_fn(path, module)
        return self

    def update_modules(self, modules: Any, strict: bool = True) -> Self:
        """Replace modules by those in a dict by path, or in nested dicts and lists. `strict` refuses other paths.

        >>> nn.Sequential(nn.ReLU()).update_modules({"layers.0": nn.Tanh()}).layers
        [Tanh()]
        """
        _require_container(modules, "Module.update_modules")
        new = dict(members(modules, deep=False))
        own = {path: item for path, item in members(self) if isinstance(item, Module)}
        if wrong := [path for path, item in new.items() if not isinstance(item, Module)]:
            raise TreeError("Module.update_modules", f"the values at {wrong} are no modules")
        if strict and (unknown := [path for path in new if path not in own]):
            raise TreeError("Module.update_modules", f"the model has no modules at {unknown}; see named_modules()")
        if not new.keys() & own.keys():
            raise TreeError("Module.update_modules", "nothing would be replaced; see named_modules() for the paths")
        by_identity = {id(own[path]): item for path, item in new.items() if path in own}  # a tied module stays tied
        replaced(self, {path: by_identity[id(item)] for path, item in own.items() if id(item) in by_identity})
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, or out of it.

        >>> nn.Dropout().train(False).training
        False
        """
        return tree.set_mode(self, mode)

    def eval(self) -> Self:
        """Put this module and all inside it in evaluation mode."""
        return self.train(False)

    def freeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = True) -> Self:
        """Keep the `Param`s inside from being trained: all, or those with one of `keys` ("bias") in their path.

        Without `recurse`, only this module's own fields count. A key that matches nothing raises, if `strict`.

        >>> list(nn.Linear(2, 3).freeze(keys="bias").trainable_parameters())
        ['weight']
        """
        for param in _selected(self, "Module.freeze", recurse, keys, strict):
            param.frozen = True
        return self

    def unfreeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = True) -> Self:
        """Let the `Param`s inside be trained, except integers such as quantised weights. The arguments are `freeze`'s.

        >>> list(nn.Linear(2, 3).freeze().unfreeze(keys="bias").trainable_parameters())
        ['bias']
        """
        for param in _selected(self, "Module.unfreeze", recurse, keys, strict):
            param.frozen = param.frozen and not is_inexact(param.dtype)
        return self

    def zero_grad(self) -> Self:
        """Set the gradients that `backward()` left in the parameters to zeros."""
        for store in param_index(self, "Module.zero_grad", self).stores:
            store._zero_grad()
        return self

    def apply(
        self, map_fn: Callable[[Array], ArrayLike], filter_fn: Callable[[Module, str, Array], bool] | None = None
    ) -> Self:
        """Give each `Param` and buffer for which `filter_fn(module, name, array)` holds the value `map_fn(array)`.

        >>> nn.Linear(2, 1).apply(nv.zeros_like).weight
        Param([[0., 0.]], dtype=float32)
        """
        require_callable(map_fn, "Module.apply", what="map_fn")
        if filter_fn is not None:
            require_callable(filter_fn, "Module.apply", what="filter_fn")
        chosen = {
            id(leaf): leaf for module, name, leaf in _arrays(self) if filter_fn is None or filter_fn(module, name, leaf)
        }
        if filter_fn is not None and not chosen:
            raise TreeError("Module.apply", "filter_fn takes no array; its `name` is the field's, such as 'weight'")
        write_all(list(chosen.values()), [ops.asarray(map_fn(leaf))._read() for leaf in chosen.values()])
        return self

    def set_dtype(self, dtype: Any, predicate: Callable[[DType], bool] | None = is_float) -> Self:
        """Convert, in place, the arrays whose dtype meets `predicate`: by default the floats.

        Running statistics stay at least float32.

        >>> nn.Linear(2, 1).set_dtype(nv.float16).weight.dtype
        dtype('float16')
        """
        if predicate is not None:
            require_callable(predicate, "Module.set_dtype", what="predicate")
        with errors_of("Module.set_dtype"):
            wanted = as_dtype(dtype)
        chosen = {
            id(leaf): (leaf, accumulator(wanted) if name in module._statistics else wanted)
            for module, name, leaf in _arrays(self)
            if predicate is None or predicate(leaf.dtype)
        }
        if not chosen and predicate not in (None, is_float):
            raise TreeError("Module.set_dtype", "the predicate takes no array; it is given each array's dtype")
        write_all([leaf for leaf, _ in chosen.values()], [leaf.astype(new)._read() for leaf, new in chosen.values()])
        return self

    def update(self, parameters: Any, strict: bool = True) -> Self:
        """Assign some of the arrays, from a dict by path or a tree of the same paths. Shapes and dtypes stay.

        `strict` refuses paths that the model lacks. If a value does not fit, nothing changes.

        >>> nn.Linear(2, 1).update({"bias": nv.ones(1)}).bias
        Param([1.], dtype=float32)
        """
        _require_container(parameters, "Module.update")
        own = {path: leaf for path, leaf in members(self) if isinstance(leaf, Array)}
        given = dict(tree.flatten(parameters) if isinstance(parameters, Module) else members(parameters))
        imported("nuvec._frontend.files.in_memory").require_our_layout(given, self, "Module.update")
        if strict and (unknown := [path for path in given if path not in own]):
            raise TreeError("Module.update", f"the model has no arrays at {unknown}; pass strict=False to skip them")
        paths = [path for path in given if path in own]
        if own and not paths:
            found = f"its paths begin {list(own)[:3]}, and those given {list(given)[:3]}"
            raise TreeError("Module.update", f"nothing matches the model; {found}")
        tree.assign({path: own[path] for path in paths}, {path: given[path] for path in paths})
        return self

    def load_weights(
        self,
        file_or_weights: File | Mapping[str, Any] | Iterable[tuple[str, Any]],
        strict: bool = True,
        *,
        layout: Layout = None,
        prefix: str = "",
        rename: Rename | None = None,
    ) -> Self:
        """Assign the arrays from a file, a dict by path or such pairs. With `strict`, none may be missing or extra.

        Without it, an `nv.PartialLoadWarning` lists those that are. If no path matches, it raises. `prefix` and
        `rename` are those of `nv.load`.

        `layout="torch"` takes a `state_dict()` of PyTorch's, or a file of one, and converts it for each layer inside:
        the axes of convolutions and `Bilinear`, the indices of `Sequential`, attention's packed projections, and the
        names and biases of transformer and recurrent layers. Your own fields need PyTorch's names, or `rename`.
        Weights hold no settings, so give the layers PyTorch's: its transformer layers have `bias=True` and
        `norm_first=False`. Channels are last here. A `Linear` after a convolution and `Flatten` in a `Sequential` is
        reordered for that; where your own code flattens an image, first move its channels to axis 1.

        Where another tool's file, the arrays that `nv.load` gave for it, or PyTorch's tensors could be read in two
        ways, the layout must be stated: "torch", or "nuvec", which is also MLX's.

        >>> nn.Linear(2, 1).update({"bias": nv.ones(1)}).save_weights("linear.safetensors")
        >>> nn.Linear(2, 1).load_weights("linear.safetensors").bias
        Param([1.], dtype=float32)
        >>> model = nn.Sequential(nn.Conv1d(2, 1, kernel_size=2, bias=False))
        >>> model.load_weights({"0.weight": nv.array([[[1, 2], [3, 4]]])}, layout="torch").layers[0].weight.ravel()
        array([1., 3., 2., 4.], dtype=float32)
        """
        files = imported("nuvec._frontend.files.checkpoints")
        files.require_layout(layout, "Module.load_weights")
        if files.is_file(file_or_weights):
            loaded, missing, unexpected = files.load_arrays(file_or_weights, self, strict, layout, prefix, rename)
            files.report_partial_load("Module.load_weights", missing, unexpected)
            return tree.assign(self, loaded)
        try:
            weights = dict(file_or_weights)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            found = type(file_or_weights).__name__
            raise TreeError("Module.load_weights", f"needs a file, a dict by path or pairs, not a {found}") from None
        weights = imported("nuvec._frontend.files.in_memory").converted(weights, self, layout, prefix, rename)
        own = {path: leaf for path, leaf in members(self) if isinstance(leaf, Array)}
        given = {id(leaf) for path, leaf in own.items() if path in weights}
        missing = [path for path, leaf in tree.flatten(self) if id(leaf) not in given]
        if strict and missing:
            raise TreeError("Module.load_weights", f"the weights lack {missing}; pass strict=False to load a part")
        Module.update(self, weights, strict)
        files.report_partial_load("Module.load_weights", missing, [path for path in weights if path not in own])
        return self

    def _from_torch(self, tensors: Tensors) -> Tensors:
        """What files need of a module: PyTorch's tensors under our paths, and in our layouts."""
        converted: Tensors = imported("nuvec.nn.torch_layout").from_torch(self, tensors)
        return converted

    def save_weights(self, file: File) -> None:
        """`nv.save(file, self)`."""
        imported("nuvec._frontend.files.checkpoints").save(file, self)


advise(Module, OF_MODULES)


def _arrays(model: Module) -> list[tuple[Module, str, Array]]:
    """Each `Param` and buffer, with the module that holds it and its name there."""
    found = ((module, *member) for module in Module.modules(model) for member in members(module, deep=False))
    return [(module, name, leaf) for module, name, leaf in found if isinstance(leaf, Array)]


def _require_container(given: Any, op_name: str) -> None:
    """Refuses what is no container, since it has no members and the call would silently do nothing."""
    if kind_of(type(given)) is None:
        raise TreeError(op_name, f"needs a dict by path or a tree, not a {type(given).__name__}")


def _selected(module: Module, op_name: str, recurse: bool, keys: Keys, strict: bool) -> list[Param]:
    passed_by = untrained_within(Flat(module, op_name))  # raises for arrays outside the fields, which would be missed
    found = members(module, deep=recurse or keys is not None)
    params = [(f".{path}.", item) for path, item in found if isinstance(item, Param) and id(item) not in passed_by]
    if keys is None:
        return [param for _, param in params]
    chosen, listed = [], [keys] if isinstance(keys, str) else as_list(keys, "keys", op_name)
    if strict and not listed:
        raise TreeError(op_name, "the list of keys is empty, so it matches nothing; leave it out to take all")
    for key in listed:
        matches = [param for path, param in params if (f".{key}." in path if recurse else path.startswith(f".{key}."))]
        if strict and not matches:
            raise TreeError(op_name, f"no parameter has {key!r} in its path; see parameters(), or pass strict=False")
        chosen += matches
    return chosen
