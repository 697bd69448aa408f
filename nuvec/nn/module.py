"""The base class of layers and models."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from nuvec import ops, tree
from nuvec.arrays.array import Array, ArrayLike, Param
from nuvec.base.checks import as_list, require_function
from nuvec.base.dtypes import DType, is_float
from nuvec.base.errors import TreeError
from nuvec.nn.declared import keeping_params, make_params, store_field, warn_of_shared_params
from nuvec.nn.members import members, replaced
from nuvec.nn.summary import summary
from nuvec.nn.survey import survey_of
from nuvec.structure.changes import write_all
from nuvec.structure.fields import define, field
from nuvec.structure.kinds import ModuleBase, kind_of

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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # attrs replaces one that is only inherited
        if "__attrs_attrs__" not in vars(cls):  # attrs makes each class a second time, with slots
            warn_of_shared_params(cls)
        elif vars(cls).get("__attrs_own_setattr__"):  # for validators and converters; it bypasses the inherited one
            cls.__setattr__ = keeping_params(cls.__setattr__)  # type: ignore[method-assign]

    if not TYPE_CHECKING:  # which would then allow any attribute
        __setattr__ = store_field

    def __attrs_post_init__(self) -> None:
        make_params(self)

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
        require_function(apply_fn, "apply_fn", "Module.apply_to_modules")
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
        by_identity = {id(own[path]): item for path, item in new.items() if path in own}  # a shared one stays shared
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

    def freeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = False) -> Self:
        """Keep the `Param`s inside from being trained: all, or those with one of `keys` ("bias") in their path.

        Without `recurse`, only this module's own fields count. With `strict`, a key that matches nothing raises.

        >>> list(nn.Linear(2, 3).freeze(keys="bias").trainable_parameters())
        ['weight']
        """
        for param in _selected(self, "Module.freeze", recurse, keys, strict):
            param.frozen = True
        return self

    def unfreeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = False) -> Self:
        """Let the `Param`s inside be trained. The arguments are those of `freeze`.

        >>> list(nn.Linear(2, 3).freeze().unfreeze(keys="bias").trainable_parameters())
        ['bias']
        """
        for param in _selected(self, "Module.unfreeze", recurse, keys, strict):
            param.frozen = False
        return self

    def zero_grad(self) -> Self:
        """Set the gradients that `backward()` left in the parameters to zeros."""
        for store in survey_of(self, "Module.zero_grad", self).stores:
            store._zero_grad()
        return self

    def apply(
        self, map_fn: Callable[[Array], ArrayLike], filter_fn: Callable[[Module, str, Array], bool] | None = None
    ) -> Self:
        """Give each `Param` and buffer for which `filter_fn(module, name, array)` holds the value `map_fn(array)`.

        >>> nn.Linear(2, 1).apply(nv.zeros_like).weight
        Param([[0., 0.]], dtype=float32)
        """
        require_function(map_fn, "map_fn", "Module.apply")
        if filter_fn is not None:
            require_function(filter_fn, "filter_fn", "Module.apply")
        chosen = {
            id(leaf): leaf
            for _, module in self.named_modules()
            for name, leaf in members(module, deep=False)
            if isinstance(leaf, Array) and (filter_fn is None or filter_fn(module, name, leaf))
        }
        write_all(list(chosen.values()), [ops.asarray(map_fn(leaf))._read() for leaf in chosen.values()])
        return self

    def set_dtype(self, dtype: Any, predicate: Callable[[DType], bool] | None = is_float) -> Self:
        """Convert, in place, the arrays whose dtype meets `predicate`: by default the floats.

        >>> nn.Linear(2, 1).set_dtype(nv.float16).weight.dtype
        dtype('float16')
        """
        if predicate is not None:
            require_function(predicate, "predicate", "Module.set_dtype")
        return Module.apply(self, lambda x: x.astype(dtype), lambda _, __, x: predicate is None or predicate(x.dtype))

    def update(self, parameters: Any, strict: bool = True) -> Self:
        """Assign some of the arrays, from a dict by path or a tree of the same paths. Shapes and dtypes stay.

        `strict` refuses paths that the model lacks. If a value does not fit, nothing changes.

        >>> nn.Linear(2, 1).update({"bias": nv.ones(1)}).bias
        Param([1.], dtype=float32)
        """
        _require_container(parameters, "Module.update")
        own = {path: leaf for path, leaf in members(self) if isinstance(leaf, Array)}
        given = dict(tree.flatten(parameters) if isinstance(parameters, Module) else members(parameters))
        if strict and (unknown := [path for path in given if path not in own]):
            raise TreeError("Module.update", f"the model has no arrays at {unknown}; pass strict=False to skip them")
        paths = [path for path in given if path in own]
        tree.assign({path: own[path] for path in paths}, {path: given[path] for path in paths})
        return self

    def load_weights(
        self,
        file_or_weights: str | os.PathLike[str] | Mapping[str, ArrayLike] | Iterable[tuple[str, ArrayLike]],
        strict: bool = True,
    ) -> Self:
        """Assign the arrays from a file, a dict by path or such pairs. With `strict`, none may be missing or extra.

        >>> nn.Linear(2, 1).update({"bias": nv.ones(1)}).save_weights("linear.safetensors")
        >>> nn.Linear(2, 1).load_weights("linear.safetensors").bias
        Param([1.], dtype=float32)
        """
        from nuvec import files  # which imports the optimizers, and they this package

        if isinstance(file_or_weights, str | os.PathLike):
            return tree.assign(self, files.load(file_or_weights, like=self, strict=strict))
        try:
            weights = dict(file_or_weights)
        except (TypeError, ValueError):
            found = type(file_or_weights).__name__
            raise TreeError("Module.load_weights", f"needs a file, a dict by path or pairs, not a {found}") from None
        given = {id(leaf) for path, leaf in members(self) if path in weights}
        if strict and (missing := [path for path, leaf in tree.flatten(self) if id(leaf) not in given]):
            raise TreeError("Module.load_weights", f"the weights lack {missing}; pass strict=False to load a part")
        return Module.update(self, weights, strict)

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """`nv.save(file, self)`."""
        from nuvec import files

        files.save(file, self)


def _require_container(given: Any, op_name: str) -> None:
    """Anything else has no members, so nothing would change and nothing be said."""
    if kind_of(type(given)) is None:
        raise TreeError(op_name, f"needs a dict by path or a tree, not a {type(given).__name__}")


def _selected(module: Module, op_name: str, recurse: bool, keys: Keys, strict: bool) -> list[Param]:
    tree.leaves(module)  # raises for arrays outside the fields, which would be missed
    found = members(module, deep=recurse or keys is not None)
    params = [(f".{path}.", item) for path, item in found if isinstance(item, Param)]
    if keys is None:
        return [param for _, param in params]
    chosen = []
    for key in [keys] if isinstance(keys, str) else as_list(keys, "keys", op_name):
        matches = [param for path, param in params if (f".{key}." in path if recurse else path.startswith(f".{key}."))]
        if strict and not matches:
            raise TreeError(op_name, f"no parameter has {key!r} in its path; see parameters()")
        chosen += matches
    return chosen
