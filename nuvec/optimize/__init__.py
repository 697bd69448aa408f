"""Roots, fixed points, minima and least-squares fits, with implicit derivatives."""

from nuvec.optimize.solvers import OptimizeResult, fixed_point, least_squares, minimize, root

__all__ = ["OptimizeResult", "fixed_point", "least_squares", "minimize", "root"]
__dir__ = __all__.copy
