"""An adaptive solver for ordinary differential equations, whose derivatives have step control of their own.

`solve` checks the arguments, and `path` goes through the times with one op of `interval` from each to the next or to
one of the `events`. That op's forward derivative is the same op on the sensitivity equations of `system`, and its
reverse derivative is `adjoint`. All of them take their steps with `stepper`, which chooses between `dormand_prince`
and `rosenbrock`. Where the function jumps, `jumps` finds the place and moves the derivatives.
"""

from nuvec._frontend.ode.records import OdeEvent, OdeSolution
from nuvec._frontend.ode.solve import odeint

__all__ = ["OdeEvent", "OdeSolution", "odeint"]
