"""An adaptive solver for ordinary differential equations, whose derivatives have step control of their own.

`solve` scans over the output times, with one op of `interval` from each to the next. That op's forward derivative is
the same op on the sensitivity equations of `system`, and its reverse derivative integrates the adjoint. All of them
take their steps with `stepper`. Where the function jumps, `jumps` finds the place and moves the derivatives.
"""

from nuvec._frontend.ode.solve import odeint

__all__ = ["odeint"]
