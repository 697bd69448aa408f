"""Define-by-run: variables with `backward()`, on the same graph and the same derivative rules as `nv.grad`."""

from nuvec.autograd.graph import Graph
from nuvec.autograd.leaves import tracked, trained
from nuvec.autograd.user_ops import Op
from nuvec.autograd.variable import Variable, no_grad

__all__ = ["Graph", "Op", "Variable", "no_grad", "tracked", "trained"]
__dir__ = __all__.copy
