"""`Net`, its gradient step, and the nets that its methods build from others."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np

from nuvec import tree
from nuvec._backends.cache import entry_for
from nuvec._core.base.checks import as_iterable, as_list, require_callable
from nuvec._core.base.dtypes import is_half
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TraceError, TreeError
from nuvec._core.control.lists import pick
from nuvec._frontend import ops, settings
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.transforms.captures.checks import Before
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.compiling.compiled import TracedOnRequest, compile, without_retrace_warning
from nuvec._frontend.transforms.derivatives import value_and_grad
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec._frontend.trees.fields import define
from nuvec._frontend.trees.flat import Flat
from nuvec._frontend.trees.kinds import RecordKind, kind_of
from nuvec.nn.checks import widened
from nuvec.optim.leaves import is_trained
from nuvec.optim.precision import master_value


def _are_weights(flat: Flat) -> list[bool]:
    return list(map(is_trained, flat.leaves, flat.in_module))


def add_sample(net: Callable[[Any], Any], sample: Any, total: list[Array] | None) -> list[Array]:
    """The loss and the weights' gradients, added to those so far."""

    flat = Flat(net, "apply_gradient_step")

    def by_leaves(leaves: list[Any]) -> Any:  # Python floats in the net are settings, and get no gradient
        copy = flat.rebuilt([leaf._peek() for leaf in leaves])
        loss = copy(sample)
        if not isinstance(loss, Array) or loss.shape:
            raise InvalidValueError("apply_gradient_step", "the net must give a loss; see add_square_loss()")
        for leaf, after in zip(leaves, tree.leaves(copy), strict=True):
            if after._peek() is not leaf._peek():
                leaf._write(after._peek())
        return loss

    loss, grads = value_and_grad(by_leaves)(flat.leaves)
    terms = [loss, *map(ops.array, pick(grads, _are_weights(flat)))]
    return terms if total is None else [before + term for before, term in zip(total, terms, strict=True)]


def _moved(weights: list[Array], masters: list[Array | None], grads: list[Array], rate: Array) -> list[Array]:
    wide = [
        widened(w) if master is None else master_value(w, master) for w, master in zip(weights, masters, strict=True)
    ]
    return [w + ops.asarray(rate, w.dtype, device=w.device) * g for w, g in zip(wide, grads, strict=True)]


_compiled_step, _compiled_move = TracedOnRequest(add_sample), without_retrace_warning(compile(_moved))
_masters: dict[int, Array] = {}  # float32 copies of half-float weights, by their ids


def moved(weights: list[Array], grads: list[Array], rate: Array) -> list[Array]:
    """The weights after a step. Steps that are too small for a half float add up in its copy."""
    values: list[Array] = _compiled_move(weights, [_masters.get(id(weight)) for weight in weights], grads, rate)
    for weight, value in zip(weights, values, strict=True):
        if is_half(weight.dtype):
            if id(weight) not in _masters:
                weakref.finalize(weight, _masters.pop, id(weight), None)
            _masters[id(weight)] = value
    return values


def _sample_adder(net: Callable[[Any], Any]) -> Callable[[Any, list[Array] | None], list[Array]]:
    """`add_sample`. Once hot, each kind of call is traced after a plain run of it has changed no Python state."""
    heat, may_compile = entry_for(("net", hash(Flat(net, "apply_gradient_step").structure))), True

    def add(sample: Any, total: list[Array] | None) -> list[Array]:
        nonlocal may_compile
        if not (may_compile and heat.is_hot()):
            return add_sample(net, sample, total)
        with suppress(TraceError, TreeError):  # a true fault comes up again below
            if (result := _compiled_step(net, sample, total)) is not None:
                return result  # type: ignore[no-any-return]
        before = Before(found := Discovery().run([("net", net)]))
        result = add_sample(net, sample, total)
        may_compile = not (found.may_log or before.written()) and _compiled_step.try_tracing(net, sample, total)
        return result

    return add


class Net:
    """A tree that maps an input to an output. A subclass defines `__call__`, and its float arrays are its weights.

    As for the optimizers, frozen `Param`s and the buffers of `nn` modules inside are no weights.

    >>> @nv.define
    ... class Scale(nv.net.Net):
    ...     factor: nv.Array
    ...
    ...     def __call__(self, x):
    ...         return self.factor * x
    >>> Scale(nv.array(2.0)).evaluate([1.0, 3.0])
    array([2., 6.], dtype=float32)
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__attrs_attrs__" not in vars(cls):
            tree.register(cls, _attributes, RecordKind(cls).build)

    def __call__(self, x: Any) -> Any:
        raise InvalidTypeError(type(self).__name__, "a net must define __call__(self, x)")

    def using(self, other: Callable[[Any], Any]) -> Net:
        """A net that gives the pair of both nets' outputs for one input.

        >>> nv.net.Input(()).using(nv.net.Weight(2.0)).map(lambda x, w: x * w).evaluate(3.0)
        array(6., dtype=float32)
        """
        require_callable(other, "using")
        return _Using(self, other)

    def then(self, other: Callable[[Any], Any]) -> Net:
        """A net that passes this one's output to `other`: a net, a layer or a function.

        >>> nv.net.Input((2,)).then(nn.relu).evaluate([-1.0, 2.0])
        array([0., 2.], dtype=float32)
        """
        require_callable(other, "then")
        return _Then(self, other)

    def map(self, f: Callable[..., Any]) -> Net:
        """A net that gives `f` of this one's output. A pair is passed as two arguments."""
        require_callable(f, "map")
        return _Map(self, f)

    def add_square_loss(self) -> Net:
        """A net from a pair of input and target to the sum of the squared errors. It has the same weights.

        >>> nv.net.Input((2,)).add_square_loss().evaluate([1.0, 2.0], [0.0, 0.0])
        array(5., dtype=float32)
        """
        return _SquareLoss(self)

    def evaluate(self, x: Any = None, *rest: Any) -> Any:
        """The output. A net with a loss takes an input and a target, or the pair of them."""
        result = self(tuple(map(_arrays, (x, *rest))) if rest else _arrays(x))
        settings.eval(result)
        return result

    def check(self, x: Any = None, *rest: Any) -> Any:
        """The shape of the output, or the shapes, for an input or an input's shape. Nothing is computed.

        >>> nv.net.Input((8, 2)).then(nn.Linear(2, 3)).check((8, 2))
        (8, 3)
        """
        return _shapes(eval_shape(type(self).__call__, self, _arrays((x, *rest) if rest else x, takes_shapes=True)))

    def apply_gradient_step(self, rate: ArrayLike, samples: Iterable[Any]) -> float:
        """Add `rate` times the gradient, summed over the pairs of input and target, and give the summed loss.

        A negative rate descends. If a sample is invalid, no weight changes. The step is compiled from the tenth sample
        on, unless the net reads values, writes Python state or draws from NumPy.

        >>> model = nv.net.Input(()).using(nv.net.Weight(0.0)).map(lambda x, w: x * w).add_square_loss()
        >>> print(model.apply_gradient_step(-0.25, [(1.0, 2.0)]))
        4.0
        >>> model.get_weights()
        [array(1., dtype=float32)]
        """
        weights, total = self._weights(), None
        add_sample = _sample_adder(self)
        if not weights:
            raise InvalidValueError("apply_gradient_step", "the net has no weights; give it a Weight")
        for sample in as_iterable(samples, "samples", "apply_gradient_step"):
            if not isinstance(sample, tuple | list) or len(sample) != 2:
                found = type(sample).__name__
                raise InvalidTypeError("apply_gradient_step", f"a sample is a pair of input and target, not a {found}")
            total = add_sample(tuple(map(_arrays, sample)), total)
        if total is None:
            return 0.0
        loss = np.float64(total[0].item())
        self._assign(moved(weights, total[1:], ops.asarray(rate, np.float64)))
        return loss

    def get_weights(self) -> list[Array]:
        """The weights' present values, in the order of the tree."""
        return [ops.array(weight) for weight in self._weights()]

    def set_weights(self, weights: Any) -> Self:
        """Take the values from a list or tree of arrays, or from the dict that `nv.load` gives for a saved one.

        >>> nv.net.Weight([1.0]).set_weights([nv.array([5.0])]).evaluate()
        array([5.], dtype=float32)
        """
        return self._assign(self._matched("set_weights", weights))

    def update_weights(self, delta: Any) -> Self:
        """Add to the weights. `delta` is as for `set_weights`.

        >>> nv.net.Weight([1.0]).update_weights([nv.array([5.0])]).evaluate()
        array([6.], dtype=float32)
        """
        pairs = zip(self._weights(), self._matched("update_weights", delta), strict=True)
        return self._assign([weight + change for weight, change in pairs])

    def _weights(self) -> list[Array]:
        flat = Flat(self, type(self).__name__)
        if all(isinstance(leaf, Array) for leaf in flat.leaves):
            return pick(flat.leaves, _are_weights(flat))
        tree_kind = kind_of(type(self))  # NumPy data could not be updated in place
        assert tree_kind is not None
        converted = tree.unflatten(self, [x if isinstance(x, Array) else ops.array(x) for x in flat.leaves])
        tree_kind.refill(self, *tree_kind.split(converted))
        return self._weights()

    def _matched(self, op_name: str, given: Any) -> list[Array]:
        own = self._weights()
        if isinstance(given, Net):
            given = given.get_weights()
        elif isinstance(given, Mapping) and set(given) == set(map(str, range(len(given)))):
            given = [given[str(place)] for place in range(len(given))]
        with errors_of(op_name):
            values = [ops.array(x) for x in tree.leaves(given) or as_list(given, "the weights")]
        if len(values) != len(own):
            raise TreeError(op_name, f"the net has {len(own)} weights, but {len(values)} were given")
        for place, (weight, value) in enumerate(zip(own, values, strict=True)):
            if weight.shape != value.shape:
                raise TreeError(
                    op_name, f"weight {place} has shape {weight.shape}, but the given one has {value.shape}"
                )
        return [ops.array(value, weight.dtype, device=weight.device) for weight, value in zip(own, values, strict=True)]

    def _assign(self, values: list[Array]) -> Self:
        settings.eval(values)
        for weight, value in zip(self._weights(), values, strict=True):
            weight.assign(value)
        return self


def _attributes(net: Net) -> tuple[list[Any], tuple[str, ...]]:
    slots = (item.name for item in getattr(net, "__attrs_attrs__", ()) if hasattr(net, item.name))
    names = tuple(dict.fromkeys([*slots, *vars(net)]))
    return [getattr(net, name) for name in names], names


def _arrays(x: Any, *, takes_shapes: bool = False) -> Any:
    """Tuples and dicts hold several inputs. Anything else is one array."""
    if takes_shapes and type(x) is tuple and all(size.__class__ is int for size in x):
        return ops.zeros(x)
    if type(x) is tuple and not all(isinstance(item, int | float) for item in x):
        return tuple(_arrays(item, takes_shapes=takes_shapes) for item in x)
    if isinstance(x, dict):
        return {key: _arrays(item, takes_shapes=takes_shapes) for key, item in x.items()}
    return x if x is None or isinstance(x, Array) else ops.array(x)


def _shapes(output: Any) -> Any:
    if isinstance(output, dict):
        return {key: _shapes(item) for key, item in output.items()}
    return tuple(map(_shapes, output)) if isinstance(output, tuple | list) else np.shape(output)


@define
class _Using(Net):
    first: Net
    second: Callable[[Any], Any]

    def __call__(self, x: Any) -> tuple[Any, Any]:
        return self.first(x), self.second(x)


@define
class _Then(Net):
    first: Net
    second: Callable[[Any], Any]

    def __call__(self, x: Any) -> Any:
        return self.second(self.first(x))


@define
class _Map(Net):
    net: Net
    f: Callable[..., Any]

    def __call__(self, x: Any) -> Any:
        output = self.net(x)
        arguments = output if type(output) is tuple else (output,)
        while type(arguments[0]) is tuple and not _takes(self.f, len(arguments)):  # a.using(b).using(c)
            arguments = (*arguments[0], *arguments[1:])
        return self.f(*arguments)


def _takes(f: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(f).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


@define
class _SquareLoss(Net):
    net: Net

    def __call__(self, sample: Any) -> Any:
        """Without a target, it gives the inner net's output."""
        if type(sample) is not tuple or len(sample) != 2:
            return self.net(sample)
        output, target = self.net(sample[0]), ops.asarray(sample[1])
        if not isinstance(output, Array) or output.shape != target.shape:
            problem = f"the output has shape {_shapes(output)}, but the target has {target.shape}"
            raise InvalidValueError("add_square_loss", problem)
        return ops.sum(ops.square(ops.abs(output - target)))
