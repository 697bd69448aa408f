"""Each peer has `convert(array)` and `build(name, weights)`, which gives a function of one call's inputs, or None.

The function finishes its work before it returns. A training step returns its loss and keeps its own state.
"""

from importlib import import_module
from types import SimpleNamespace

from bench.cases import find

PEERS = {
    "nuvec": ("with_nuvec", "build"),
    "jax": ("with_jax", "build"),
    "torch": ("with_torch", "build_eager"),
    "torch.compile": ("with_torch", "build_compiled"),
    "onnxruntime": ("with_onnxruntime", "build"),
    "numpy": ("with_numpy", "build"),
    "scipy": ("with_numpy", "build"),
}
_SHARED = ("arange", "exp", "log", "mean", "roll", "sqrt", "stack", "sum", "swapaxes", "tanh", "where", "zeros_like")


def load(peer):
    module = import_module(f"bench.peers.{PEERS[peer][0]}")

    def build(name, weights):
        if (case := find(name)).kind != "science":
            return getattr(module, PEERS[peer][1])(name, weights)
        if peer not in case.program:
            return None
        return module.build_science(case, weights) if peer == "jax" else case.program[peer](*weights)

    return module.convert, build


def namespace(library, **own):
    """The `xp` of the programs. `own` has what the library does best in its own way."""
    shared = {name: getattr(library, name) for name in (*_SHARED, "max", "min")}
    return SimpleNamespace(**shared | {"linear": lambda x, weight, bias: x @ weight.T + bias} | own)
