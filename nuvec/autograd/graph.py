"""`Graph`: a computation with its weights, apart from the code that built it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Self

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device, checked_device
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.tape import trace
from nuvec._core.graph.variables import Draws, adopted, use
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.trainable import plain, store_of
from nuvec._frontend.files.disk import as_path, errors_about
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.compiling.calls import FlatCall, direct_names, parameter_names
from nuvec._frontend.transforms.compiling.exploring import checked_axes
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.commits import snapshot
from nuvec._frontend.trees.fields import define, field
from nuvec._frontend.trees.flat import build, handles
from nuvec._frontend.trees.kinds import ModuleBase
from nuvec._frontend.trees.statics import FixedCallable
from nuvec.autograd import drawing
from nuvec.autograd.blueprint import Blueprint, Port
from nuvec.autograd.guards import Guards
from nuvec.autograd.history import History, is_trainable, move_statistics
from nuvec.autograd.leaves import Leaf
from nuvec.autograd.variable import Variable, fitted, refuse_transforms


class _Variables(FixedCallable):
    """A graph's leaves and roots. A copy of the graph, as a transform makes one, shares them."""

    def __init__(self, inputs: Sequence[Any], weights: Sequence[Any], outputs: Sequence[Any] | None) -> None:
        self.inputs, self.weights, self.outputs = inputs, weights, outputs


@define(repr=False)
class Graph(ModuleBase):
    """The function from some variables to others. The leaves that are not among `inputs` are its `weights`.

    `inputs` and `outputs` are each a variable, or a list or tuple of them. The graph shares its weights with the
    variables, and is a tree, so optimizers and transforms take it.

    >>> x, w = nv.autograd.tracked([1.0, 2.0]), nv.autograd.trained([3.0, 4.0])
    >>> nv.autograd.Graph(x, x * w).save("scale.nvgraph")
    >>> nv.autograd.Graph.load("scale.nvgraph")(nv.array([2.0, 2.0])).tolist()
    [6.0, 8.0]
    """

    weights: list[Array] = field(repr=False)
    _blueprint: Blueprint = field(skip=True, repr=False)
    _variables: _Variables = field(skip=True, repr=False)

    @context.holding("no_grad", False)
    def __init__(self, inputs: Variable | Sequence[Variable], outputs: Variable | Sequence[Variable]) -> None:
        refuse_transforms("Graph")
        sources, results = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        if not results or len(set(sources)) < len(sources):
            raise InvalidValueError("Graph", "needs at least one output, and no input may be given twice")
        cuts = {x._read(): x for x in sources if not isinstance(x, Leaf)}
        roots = [adopted(x._read()) for x in results]
        history, norms = _history(roots, sources, list(cuts))
        pairs = list(zip(history.leaves, history.values, strict=False))
        owners = [cuts[x] if x in cuts else Param(wrap(x), True) if leaf is None else leaf for leaf, x in pairs]
        known = {*sources, *(leaves := history.handles())}
        others = dict.fromkeys(x for x in owners if isinstance(x, Array) and x not in known)
        draws = dict.fromkeys(x for x in owners if isinstance(x, Draws))
        weights = [*(x for x in leaves if x not in set(sources)), *others]
        places = {owner: place for place, owner in enumerate([*sources, *weights, *draws])}
        types = {x: x._type for x in sources} | dict(zip(owners, history.tape.input_types, strict=True))
        array_types = [types[owner] for owner in places]
        tape = trace("Graph", array_types, lambda nodes: history.tape.replay([nodes[places[x]] for x in owners])).tape
        ports = [[Port(getattr(x, "name", None), array_types[places[x]]) for x in part] for part in (sources, weights)]
        form = None if isinstance(outputs, Array) else list if isinstance(outputs, list) else tuple
        layers = [(tuple(places[x] - len(sources) for x in running), momentum) for running, momentum, _ in norms]
        blueprint = Blueprint(tape, ports[0], ports[1], list(map(copy, draws)), [], form, layers)
        self._hold(blueprint, sources, weights, results)

    def _hold(self, blueprint: Blueprint, inputs: Sequence[Any], weights: Sequence[Any], outputs: Any) -> None:
        self.weights = [x if (store := store_of(x)) is None else store for x in weights]
        self._blueprint, self._variables = blueprint, _Variables(inputs, weights, outputs)

    @classmethod
    @context.holding("no_grad", False)
    def trace(cls, f: Callable[..., Any], *inputs: ArrayLike, dynamic_axes: Mapping[int, Any] | None = None) -> Self:
        """The graph of a function or a model, for inputs like these. The `Param`s that it reads are trainable.

        As under `nv.compile`, `f` cannot read values. It returns an array, or a list or tuple of them. `dynamic_axes`
        maps an input's position to the axes whose sizes may change, as in `{0: [0, 1]}`. They may be any from 1 up. `f`
        is traced up to 32 times, for sizes that need other ops, and a call with sizes that no trace covers raises.

        >>> graph = nv.autograd.Graph.trace(nn.Linear(2, 3), nv.ones(2))
        >>> sorted(weight.shape for weight in graph.parameters())
        [(3,), (3, 2)]
        >>> graph = nv.autograd.Graph.trace(nn.Linear(2, 3), nv.ones((4, 2)), dynamic_axes={0: [0]})
        >>> graph(nv.ones((7, 2))).shape
        (7, 3)
        """
        require_callable(f, "Graph.trace")
        refuse_transforms("Graph.trace")
        sources = [Leaf(x, False, getattr(x, "name", None) if isinstance(x, Leaf) else None) for x in inputs]
        call = FlatCall("Graph.trace", direct_names(f), parameter_names(f), sources, {})

        def traced_for(*given: Any) -> Trace:
            traced = traced_once("Graph.trace", f, [], lambda: Trace(f, call, *given))
            if traced.tape.has_effects:
                raise InvalidValueError("Graph.trace", "a graph cannot hold the function's callback or collective")
            return traced

        if dynamic_axes is not None and (axes := checked_axes("Graph.trace", dynamic_axes, [x.ndim for x in sources])):
            free_axes = imported("nuvec.autograd.free_axes")
            blueprint, weights = free_axes.traced_with_free_axes(traced_for, call, sources, axes)
            (graph := object.__new__(cls))._hold(blueprint, sources, weights, None)
            return graph
        nodes = (traced := traced_for()).input_nodes(call)
        if traced.draws:
            place = len(nodes) - len(traced.constants) - 1
            nodes[place] = use(Draws(traced.distance), nodes[place])
        result = build(traced.result, handles(traced.tape.replay(nodes)))
        return cls(sources, result)

    @property
    def inputs(self) -> list[Variable]:
        """The input variables, which can be fed. Those of a loaded graph start as zeros."""
        return list(self._variables.inputs)

    @property
    @context.holding("no_grad", False)
    def outputs(self) -> list[Variable]:
        """The output variables, for `forward()` and `backward()`."""
        if self._variables.outputs is None:
            self._variables.outputs = self._run(self.inputs, moves_statistics=False)
        return list(self._variables.outputs)

    def _leaves(self) -> list[Any]:
        """The weights, as the variables that they belong to."""
        pairs = zip(self._variables.weights, self.weights, strict=True)
        return [leaf if store_of(leaf) is weight else weight for leaf, weight in pairs]

    def parameters(self) -> list[Any]:
        """The trainable weights."""
        return [leaf for leaf in self._leaves() if is_trainable(leaf)]

    def zero_grad(self) -> Self:
        """Set the gradients that `backward()` left in the weights to zeros."""
        for leaf in self.parameters():
            store_of(leaf)._zero_grad()
        return self

    def train(self, mode: bool = True) -> Self:
        """Put dropout and batch normalization in training mode, or out of it, for later calls and `save`."""
        self._blueprint = self._blueprint.in_mode(bool(mode))
        return self

    def eval_mode(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def __call__(self, *inputs: ArrayLike) -> Any:
        """The outputs for new inputs, as variables. Under `no_grad()` they are plain arrays.

        In training mode it moves the running statistics of its `BatchNorm`s.
        """
        blueprint, ports = self._blueprint, self._blueprint.inputs
        if len(inputs) == 1 and _is_packed(inputs[0], ports):
            inputs = tuple(inputs[0])
        if len(inputs) != len(ports):
            raise InvalidTypeError("Graph", f"the graph takes {len(ports)} inputs, not {len(inputs)}")
        results = self._run(inputs, moves_statistics=True)
        return results[0] if blueprint.form is None else blueprint.form(results)

    def _run(self, inputs: Sequence[ArrayLike], *, moves_statistics: bool) -> list[Any]:
        blueprint, leaves = self._blueprint.for_inputs(inputs), self._leaves()
        nodes = [fitted("Graph", f"input {i}", x, blueprint.inputs[i].type) for i, x in enumerate(inputs)]
        weights = [fitted("Graph", f"weight {i}", x, blueprint.weights[i].type) for i, x in enumerate(leaves)]
        if keeps_graph := not (context.no_grad or context.scopes):
            nodes = [_tracked(adopted(x)) for x in nodes]
            weights = list(map(adopted, weights))
            for place in (place for layer in blueprint.statistics for place in layer.weights):
                if VARIABLES not in weights[place].scopes:  # so that `forward()` reads it anew
                    weights[place] = use(leaves[place], weights[place])
        values = blueprint([*nodes, *weights])
        for layer in blueprint.statistics:
            running = tuple(leaves[place] for place in layer.weights)
            if keeps_graph:
                values[layer.result].own_meta().on_forward = running, layer.momentum, [values[v] for v in layer.seen]
            if moves_statistics and blueprint.modes[layer.result]:
                move_statistics(running, layer.momentum, [values[v] for v in layer.seen])
        return [wrap(values[variable]) for variable in blueprint.tape.outputs]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and the present values of its weights. The file is replaced only once it is whole."""
        pairs = zip(snapshot(list(self.weights), "Graph.save"), self._blueprint.weights, strict=True)
        weights = [plain(fitted("Graph.save", "a weight", x, port.type)) for x, port in pairs]
        with errors_about(path := as_path(path, "Graph.save"), "Graph.save"):
            trainable = list(map(is_trainable, self.weights))
            imported("nuvec.autograd.saved.container").write(path, self._blueprint, weights, trainable)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device | None = None) -> Self:
        """The graph in a file, on `device` or the default one. Only users' `Op`s need their code."""
        refuse_transforms("Graph.load")
        device = context.settings.device if device is None else checked_device(device, "Graph.load")
        with errors_about(path := as_path(path, "Graph.load"), "Graph.load"):
            blueprint, nodes, trainable = imported("nuvec.autograd.saved.container").read(path, device)
        inputs = [Leaf(ops.zeros(*array_type[:2], device=device), False, name) for name, array_type in blueprint.inputs]
        stored = zip(nodes, trainable, blueprint.weights, strict=True)
        graph = object.__new__(cls)
        graph._hold(blueprint, inputs, [Leaf(wrap(x), flag, port.name) for x, flag, port in stored], None)
        return graph

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return drawing.as_dot(drawing.boxes(self._blueprint, list(map(is_trainable, self.weights))))

    def _repr_svg_(self) -> str:
        return drawing.as_svg(drawing.boxes(self._blueprint, list(map(is_trainable, self.weights))))

    def __repr__(self) -> str:
        tape, values = self._blueprint.tape, sum(leaf.size for leaf in self.parameters())
        inputs, outputs = ([*map(str, x)] for x in (tape.input_types[: len(self.inputs)], tape.output_types))
        return f"Graph(({', '.join(inputs)}) -> ({', '.join(outputs)}), {values} trainable values)"


def _history(roots: Nodes, inputs: Sequence[Any], cuts: Nodes) -> tuple[History, list[Any]]:
    """Of the roots with their guards, and of each `BatchNorm`'s result and statistics. With their `on_forward`s."""
    history = History("Graph", roots, cuts, changes=True)
    history.refuse_to_replay("Graph")
    if (guards := Guards.of(history, cuts)) is not None:
        roots = guards.checked_outputs(roots, inputs, history)
    if not (guards or history.stateful):
        return history, []
    statistics = (x for node in history.stateful for x in (node, *node.meta.on_forward[2]))
    return History("Graph", [*roots, *statistics], cuts), [node.meta.on_forward for node in history.stateful]


def _listed(given: Any, what: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, Variable if what == "inputs" else Array):
            fix = "make them with tracked(x), or use Graph.trace(f, *inputs) for a function"
            raise InvalidTypeError("Graph", f"the {what} must be variables, not a {type(item).__name__}; {fix}")
    return items


def _tracked(node: Node) -> Node:
    return node if VARIABLES in node.scopes else Leaf(wrap(node), False)._read()


def _is_packed(given: Any, ports: Sequence[Port]) -> bool:
    """Whether a list holds the inputs, rather than the rows of one."""
    if not isinstance(given, list | tuple) or len(given) != len(ports):
        return False
    return len(ports) != 1 or getattr(given[0], "ndim", None) == len(ports[0].type.shape)
