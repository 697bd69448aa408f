"""Gradients, Jacobian products, Jacobians and Hessians."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

from nuvec._backends.cache import when_hot
from nuvec._core.base.checks import as_list, require_callable
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_complex, is_float, is_inexact
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec._core.control.lists import pick, spread
from nuvec._core.graph.node import Node, failed, first_failure, placeholder
from nuvec._core.graph.primitive import MarkedPartials, Nodes, Partials
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape, depends_on, made_in, record
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.sources import CONSTANT, constant, full, or_zeros
from nuvec._core.walks.batching import map_function
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import Linearized
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.trainable import mark_as_parameters
from nuvec._frontend.transforms.followed import Followed, refuse_bypassed_argument
from nuvec._frontend.transforms.njit_calls import as_differentiated
from nuvec._frontend.trees.flat import Flat, Leaf, build, describe, shown
from nuvec._frontend.trees.hidden import refuse_hidden_arrays
from nuvec._frontend.trees.matching import matching_nodes
from nuvec._runtime.cached_op import CachedOp
from nuvec._runtime.evaluate import emit_effect

P = ParamSpec("P")
R = TypeVar("R")
Function: TypeAlias = Callable[..., Any]
ArgNums: TypeAlias = int | Sequence[int]


def _positions(name: str, argnums: ArgNums, count: int) -> list[int]:
    chosen = [argnums] if isinstance(argnums, int) else as_list(argnums, "argnums", name)
    if any(not isinstance(number, int) or not -count <= number < count for number in chosen):
        raise InvalidValueError(name, f"argnums={argnums} does not fit a call with {count} positional arguments")
    chosen = [number % count for number in chosen]
    if len(set(chosen)) < len(chosen):
        raise InvalidValueError(name, f"argnums={argnums} names an argument twice")
    return chosen


def follow(
    name: str,
    f: Function,
    argnums: ArgNums,
    has_aux: bool,
    args: Sequence[Any],
    options: Any,
    numbers: tuple[type, ...] = (float, complex),
) -> Followed:
    """Python numbers in the argument are differentiated if their type is among `numbers`."""
    is_one, (f, args) = isinstance(argnums, int), as_differentiated(f, args, name)
    chosen = _positions(name, argnums, len(args))
    argument = Flat(args[chosen[0]] if is_one else tuple(args[number] for number in chosen), name, numbers=numbers)
    refuse_hidden_arrays(argument)
    if not any(map(_may_be_float, argument.leaves)):
        raise InvalidTypeError(name, "the argument holds no float array or Python float, so nothing is differentiable")

    def call(tree: Any) -> Any:
        replaced = dict(zip(chosen, [tree] if is_one else tree, strict=True))
        return f(*(replaced.get(number, arg) for number, arg in enumerate(args)), **options)

    followed = Followed(call, argument, has_aux=has_aux)
    refuse_hidden_arrays(followed.result)
    refuse_bypassed_argument(followed)
    return followed


def _may_be_float(leaf: Any) -> bool:
    return (
        leaf.__class__ in (float, complex) or (isinstance(leaf, Array) and leaf.is_failed()) or is_inexact(leaf.dtype)
    )


def _running_rules() -> Scope:
    """A callback in a custom rule runs even if the rule is in a loop or mapped."""
    return Scope("derivative", abstract=False, on_effect=emit_effect)


class _Reverse:
    def __init__(self, followed: Followed) -> None:
        self.followed, self._count = followed, sum(followed.is_followed)
        self._linear = Linearized(
            followed.tape, followed.values, [True] * self._count + [False] * len(followed.captured)
        )
        self.value, self.aux = followed.finish(self._linear.outputs)

    @context.restoring
    def pull(self, cotangents: MarkedPartials) -> list[Node]:
        followed = self.followed
        if error := first_failure([*followed.results, *followed.originals]):
            return [failed(error)] * len(followed.originals)
        with _running_rules():
            return _for_all_leaves(followed, self._linear.pull_back(followed.padded(cotangents))[: self._count])


def _for_all_leaves(followed: Followed, gradients: Partials) -> list[Node]:
    pairs = zip(spread(gradients, followed.is_followed), followed.originals, strict=True)
    return [or_zeros(node, x.type) for node, x in pairs]


@context.restoring
def _push(followed: Followed, tangents: MarkedPartials) -> list[Node]:
    if error := first_failure([*followed.results, *followed.originals]):
        return [failed(error)] * len(followed.results)
    given = [*pick(tangents, followed.is_followed), *(None for _ in followed.captured)]
    with _running_rules():
        pushed = push_forward(followed.tape, followed.values, given)
    return [or_zeros(node, result.type) for node, result in zip(pushed, followed.results, strict=False)]


def _like(f: Function, name: str) -> Callable[[Function], Function]:
    require_callable(f, name)
    return functools.wraps(f, updated=())


def value_aux_and_grad(followed: Followed) -> Any:
    name = followed.argument.op_name
    mark_as_parameters(followed.argument.leaves)
    if not isinstance(followed.result.structure, Leaf):
        shapes = [
            f"{shown(p)} of shape {x.shape}" for p, x in zip(followed.result.paths, followed.results, strict=True)
        ]
        found = describe(followed.result.structure) + (f" ({', '.join(shapes[:4])})" if shapes else "")
        raise TreeError(name, f"the function must return one float of shape (), not {found}; see has_aux=True")
    (loss,) = followed.results
    if loss.shape or not is_float(loss.dtype):
        cls = InvalidValueError if loss.shape else InvalidTypeError
        fix = "reduce it with sum or mean, or use nv.jacrev" if loss.shape else "use astype, nv.real or nv.abs"
        raise cls(name, f"the function must return a float of shape (), not {loss.type}; {fix}")
    if not first_failure([loss, *followed.originals]) and (known := _cached_gradients(followed)) is not None:
        return *followed.finish(), followed.argument.rebuilt(_for_all_leaves(followed, known))
    reverse = _Reverse(followed)
    return reverse.value, reverse.aux, followed.argument.rebuilt(reverse.pull([full(loss.type, 1)]))


def _by_arguments(
    name: str, f: Function, argnums: ArgNums | None, argnames: Any, has_aux: bool, args: Sequence[Any], options: Any
) -> Any:
    """`value_aux_and_grad`. The keyword arguments in `argnames` are followed as one more positional argument."""
    keys = [argnames] if isinstance(argnames, str) else as_list(argnames, "argnames", name)
    if not keys:
        return value_aux_and_grad(follow(name, f, 0 if argnums is None else argnums, has_aux, args, options))
    if absent := [key for key in keys if not isinstance(key, str) or key not in options]:
        raise InvalidValueError(name, f"argnames has {absent[0]!r}, but the call has no keyword argument of that name")

    def call(*given: Any) -> Any:
        return f(*given[:-1], **options | given[-1])

    chosen = [*_positions(name, () if argnums is None else argnums, len(args)), len(args)]
    followed = follow(name, call, chosen, has_aux, (*args, {key: options[key] for key in keys}), {})
    value, aux, (*by_position, by_name) = value_aux_and_grad(followed)
    return value, aux, (by_position[0] if isinstance(argnums, int) else tuple(by_position) or None, by_name)


def value_and_grad(
    f: Callable[P, R], argnums: ArgNums | None = None, has_aux: bool = False, *, argnames: str | Sequence[str] = ()
) -> Callable[P, tuple[R, Any]]:
    """A function that gives `f`'s scalar value and its gradient, which has the argument's structure.

    Frozen, integer and bool leaves get zeros. A complex leaf gets the direction of steepest ascent, as in PyTorch.
    With `has_aux`, `f` returns (value, aux) and this ((value, aux), grad).

    `argnums` defaults to the first argument. `argnames` chooses keyword arguments instead, or as well. As in MLX, the
    gradient is then a pair: that for `argnums`, or None, and a dict by name.

    >>> nv.value_and_grad(lambda x: nv.sum(x * x))(nv.array([1.0, 2.0]))
    (array(5., dtype=float32), array([2., 4.], dtype=float32))
    """

    @_like(f, "value_and_grad")
    def both(*args: Any, **options: Any) -> Any:
        value, aux, gradient = _by_arguments("value_and_grad", f, argnums, argnames, has_aux, args, options)
        return (value, aux) if has_aux else value, gradient

    return both


def grad(
    f: Callable[P, Any], argnums: ArgNums | None = None, has_aux: bool = False, *, argnames: str | Sequence[str] = ()
) -> Callable[P, Any]:
    """A function that gives the gradient of `f`, or (gradient, aux) with `has_aux`. See `value_and_grad`.

    >>> nv.grad(lambda x: x**3)(2.0)
    array(12., dtype=float32)
    >>> nv.grad(lambda x, rate: x * rate, argnames="rate")(2.0, rate=0.5)
    (None, {'rate': array(2., dtype=float32)})
    """

    @_like(f, "grad")
    def gradient(*args: Any, **options: Any) -> Any:
        _, aux, result = _by_arguments("grad", f, argnums, argnames, has_aux, args, options)
        return (result, aux) if has_aux else result

    return gradient


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`; then aux, with `has_aux`.

    >>> nv.jvp(lambda x: x * x, (3.0,), (1.0,))
    (array(9., dtype=float32), array(6., dtype=float32))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InvalidTypeError("jvp", "primals and tangents must be tuples or lists, with an entry for each argument")
    require_callable(f, "jvp")
    followed = follow("jvp", f, range(len(primals)), has_aux, primals, {})
    types = [node.type for node in followed.originals]
    if error := first_failure([*followed.originals, *Flat(tuple(tangents), "jvp").nodes()]):
        pushed = [failed(error)] * len(followed.results)
    else:
        pushed = _push(followed, matching_nodes(followed.argument.structure, types, tangents, "jvp", "the tangent"))
    value, aux = followed.finish()
    return (value, followed.result.rebuilt(pushed), aux)[: 2 + bool(has_aux)]


@context.restoring
def linearize(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and the linear function from the primals' tangents to its tangent; then aux, with `has_aux`.

    Unlike repeated calls of `jvp`, it runs `f` once, and computes the slopes once.

    >>> y, along = nv.linearize(lambda x: x * x, nv.array([1.0, 2.0]))
    >>> along(nv.array([1.0, 10.0]))
    array([ 2., 40.], dtype=float32)
    """
    require_callable(f, "linearize")
    followed = follow("linearize", f, range(len(primals)), has_aux, primals, {})
    types = [node.type for node in followed.originals]
    with Scope("linearize", abstract=True) as scope:
        inputs = [placeholder(scope, array_type) for array_type in types]
        tape, slopes, _ = record(inputs, _push(followed, inputs), depends_on(scope), scope.effects)
    value, aux = followed.finish()

    def along(*tangents: Any) -> Any:
        if error := first_failure([*slopes, *Flat(tangents, "linearize").nodes()]):
            return followed.result.rebuilt([failed(error)] * len(tape.outputs))
        nodes = matching_nodes(followed.argument.structure, types, tangents, "linearize", "the tangent")
        return followed.result.rebuilt(tape.replay([*map(or_zeros, nodes, types), *slopes], emit_effect))

    return (value, along, aux)[: 2 + bool(has_aux)]


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and a function from its cotangent to a tuple of the primals'; then aux, with `has_aux`.

    >>> y, pullback = nv.vjp(lambda x: x * x, nv.array([1.0, 2.0]))
    >>> pullback(nv.array([1.0, 10.0]))
    (array([ 2., 40.], dtype=float32),)
    """
    require_callable(f, "vjp")
    followed = follow("vjp", f, range(len(primals)), has_aux, primals, {})
    reverse, types = _Reverse(followed), [node.type for node in followed.results]

    def pullback(cotangent: Any) -> Any:
        nodes = matching_nodes(followed.result.structure, types, cotangent, "vjp", "the cotangent")
        return followed.argument.rebuilt(reverse.pull(nodes))

    return (reverse.value, pullback, reverse.aux)[: 2 + bool(has_aux)]


def _along_basis(
    linear: Callable[[MarkedPartials], Nodes], sources: Nodes, index: int, *, is_reverse: bool
) -> list[Node]:
    """A linear map of each unit vector of one source. The results have that source's axes first.

    A complex source has imaginary units too. They make both modes give the same Jacobian.
    """
    shape, dtype, device = sources[index].type
    size = sources[index].type.size
    units = ops.eye(size, dtype=dtype, device=device).reshape((size, *shape))

    def column(unit: list[Node]) -> Nodes:
        def along(direction: Node) -> Nodes:
            if not is_inexact(dtype):
                return linear([None] * len(sources))
            # Its zeros are structural, so an infinite slope spoils no other entry. Adding 0 takes their marks away.
            seed = ew.dropped(ew.equal(direction, 0), direction, need=size > 1)
            found = linear([seed if i == index else None for i in range(len(sources))])
            return [ew.add(x, 0) if size > 1 and is_inexact(x.dtype) else x for x in found]

        if not is_complex(dtype):
            return along(unit[0])
        pairs = zip(along(unit[0]), along(ew.multiply(unit[0], 1j)), strict=True)
        return [
            _from_real_parts(a, b) if is_float(a.dtype) or (is_reverse and is_complex(a.dtype)) else a for a, b in pairs
        ]

    return [views.reshape(x, shape + x.shape[1:]) for x in map_function(column, [units._read()], [True], size)]


def _from_real_parts(a: Node, b: Node) -> Node:
    return ew.make_complex(ew.widen(ew.real(a)), ew.widen(ew.real(b)))


def _jacobian(name: str, f: Function, argnums: ArgNums, has_aux: bool) -> Function:
    @_like(f, name)
    def jacobian(*args: Any, **options: Any) -> Any:
        followed = follow(name, f, argnums, has_aux, args, options)
        inputs, results = followed.originals, followed.results
        if error := first_failure([*results, *inputs]):
            rows, aux = [[failed(error)] * len(inputs)] * len(results), followed.finish()[1]
        elif name == "jacrev":
            reverse = _Reverse(followed)
            rows = [_along_basis(reverse.pull, results, i, is_reverse=True) for i in range(len(results))]
            aux = reverse.aux
        else:
            push = functools.partial(_push, followed)
            columns = [_along_basis(push, inputs, i, is_reverse=False) for i in range(len(inputs))]
            rows = [
                [_rotated(c[row], x.ndim) for c, x in zip(columns, inputs, strict=True)] for row in range(len(results))
            ]
            aux = followed.finish()[1]
        blocks = map(followed.argument.rebuilt, rows)
        tree = build(followed.result.structure, lambda role: next(blocks))
        return (tree, aux) if has_aux else tree

    return jacobian


def _rotated(x: Node, leading: int) -> Node:
    return views.transpose(x, [*range(leading, x.ndim), *range(leading)])


def jacfwd(f: Callable[P, Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The Jacobian by forward mode, for few inputs. Each block has the output's axes and then the input's.

    For a complex input `x + iy`, here and in `jacrev`, an entry is `df/dx + i df/dy` if `f` is real, and else `df/dx`.

    >>> nv.jacfwd(lambda x: x * x[0])(nv.array([1.0, 2.0]))
    array([[2., 0.],
           [2., 1.]], dtype=float32)
    """
    return _jacobian("jacfwd", f, argnums, has_aux)


def jacrev(f: Callable[P, Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The Jacobian by reverse mode, for few outputs. Each block has the output's axes and then the input's.

    >>> nv.jacrev(lambda x: x * x[0])(nv.array([1.0, 2.0]))
    array([[2., 0.],
           [2., 1.]], dtype=float32)
    """
    return _jacobian("jacrev", f, argnums, has_aux)


def hessian(f: Callable[P, Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The second derivatives, as `jacfwd(jacrev(f))`.

    >>> nv.hessian(lambda x: x[0] ** 2 * x[1])(nv.array([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]], dtype=float32)
    """
    require_callable(f, "hessian")
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)


def stop_gradient(x: ArrayLike) -> Any:
    """The same array or tree, through which no derivative flows.

    >>> nv.grad(lambda x: x * nv.stop_gradient(x))(3.0)
    array(3., dtype=float32)
    """
    flat = Flat(x, "stop_gradient")
    refuse_hidden_arrays(flat)
    nodes = [node if node.error else views.stop_gradient(node) for node in flat.nodes()]
    return flat.rebuilt(nodes)


def _cached_gradients(followed: Followed) -> list[Node] | None:
    """Uncompiled steps repeat their tape, so its backward pass is cached. None unless it is hot and plain."""
    tape, count = followed.tape, sum(followed.is_followed)
    if not count or context.notes_lines or not CachedOp.suits(tape):
        return None
    constants = tuple([node.params[0] if node.prim is CONSTANT else None for node in followed.captured])
    key = "pullback", tape, constants, context.settings
    if (cached := when_hot(key, 1, lambda: _traced(tape, count, constants), 2 + len(tape.equations) // 16)) is None:
        return None
    nodes = cached.replay([*followed.values])
    return [nodes[variable] for variable in cached.tape.outputs]


@context.restoring
def _traced(tape: Tape, count: int, constants: tuple[int | None, ...]) -> CachedOp | None:
    """From every variable of the tape to the gradients. Constants are given, so that views of them fold."""
    if any(equation.prim.linearize for equation in tape.equations):
        return None
    with Scope("derivative", abstract=True) as scope:
        pairs = zip(tape.input_types, (None,) * count + constants, strict=True)
        values = tape.run([placeholder(scope, t) if bits is None else constant(t, bits) for t, bits in pairs])
        seeds = [full(tape.output_types[0], 1), *(None for _ in tape.outputs[1:])]
        pulled = Linearized(tape, values, [True] * count + [False] * len(constants)).pull_back(seeds)
        backward, captured, _ = record(values, [*map(or_zeros, pulled[:count], tape.input_types)], made_in(scope))
    return CachedOp("derivative", backward) if not captured and CachedOp.suits(backward) else None
