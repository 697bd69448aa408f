"""What is fixed in one use of a solver: its method, its options, and what its failures say."""

from __future__ import annotations

from typing import NamedTuple

from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._core.primitives.elementwise import check
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.optimize.iteration import FLAT, NOT_FINITE, OUT_OF_STEPS, STALLED, UNBOUNDED, Function, Options, Outcome
from nuvec.optimize.lbfgs import lbfgs
from nuvec.optimize.levenberg_marquardt import levenberg_marquardt
from nuvec.optimize.linear import CYCLES, Operator, krylov, krylov_or_lu
from nuvec.optimize.newton import iterate_then_newton, newton

_NONLINEAR = {
    "root": newton,
    "fixed_point": iterate_then_newton,
    "minimize": lbfgs,
    "least_squares": levenberg_marquardt,
}
METHODS = (*_NONLINEAR, *CYCLES)
_WHY_STALLED = {
    "root": "there may be no root near x0, or the Jacobian may be singular; try another x0, or least_squares",
    "fixed_point": "there may be no fixed point near x0",
    "minimize": "the gradient is not zero there, so the function may have no minimum, or a NaN or a kink (smooth it)",
    "least_squares": "the gradient is not zero there, so the best fit may lie at infinity, a kink or a NaN",
    "cg": "the matrix and M must be Hermitian and positive definite, and not too ill-conditioned for the dtype",
    "gmres": "the matrix may be singular, or need a larger restart or a preconditioner M",
}


class Problem(NamedTuple):
    name: str  # the public function
    method: str  # the same, but "cg" or "gmres" for a derivative's system
    options: Options
    throw: bool
    is_derivative: bool
    where: str  # the user's line

    def run(self, f: Function, precondition: Function, x0: Array, b: Array) -> Outcome:
        if self.method in _NONLINEAR:
            return _NONLINEAR[self.method](f, x0, self.options)
        if self.name in CYCLES:
            return krylov(self.method, Operator(f, precondition), b, x0, self.options)
        return krylov_or_lu(self.method, Operator(f), b, self.options)

    def failures(self) -> dict[int, str]:
        if self.is_derivative:
            problem = "the derivative's linear system has no solution to be found; it is singular or ill-conditioned"
            return dict.fromkeys((STALLED, OUT_OF_STEPS), problem)
        why, start = _WHY_STALLED[self.method], "in b or the matrix" if self.method in CYCLES else "at x0"
        return {
            STALLED: f"made no more progress after {{}} steps; {why}",
            OUT_OF_STEPS: f"has not converged after max_steps={self.options.max_steps} steps; allow more, "
            f"or loosen rtol. Otherwise {why.removeprefix('the gradient is not zero there, so ')}",
            NOT_FINITE: f"there is a NaN or an infinity {start}, in a value or a slope",
            FLAT: "the function is flat where the search ended, so x is not determined; try another x0",
            UNBOUNDED: "x has run away towards infinity, and is not determined; try another x0 or model",
        }

    def checked(self, steps: Array, status: Array) -> Array:
        """The status, which with `throw` can only be read if it is no failure."""
        verdict = status._read()
        for code, problem in self.failures().items() if self.throw else ():
            failure = Failure(InvalidValueError, self.name, problem, self.where)
            verdict = check(verdict, (status != code)._read(), steps._read(), failure)
        return wrap(verdict)
