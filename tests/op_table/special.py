"""`nv.special`, and the distributions that have primitives of their own. Edges and tails are in tests/special."""

from functools import reduce

import numpy as np
import scipy

import nuvec as nv
from op_table.row import FLOATS, Row, ones

SHAPE = (4, 5)  # too many elements to be unrolled


def row(name, count=1, domain=(0.2, 0.8), call=lambda f, *args: f(*args)):
    """One form, since these kernels are long, and other element-wise rows try the rest."""
    ours, theirs = (reduce(getattr, name.split("."), library) for library in (nv, scipy))
    return Row(
        name,
        lambda *args: call(ours, *args),
        lambda *args: call(theirs, *args),
        [[SHAPE] * count],
        dtypes=FLOATS,
        domain=domain,
        tolerance=32,
        cancels=True,
        invalid=[(lambda: call(ours, *[ones(2, dtype=nv.complex64)] * count), TypeError)] * name.startswith("special"),
    )


ROWS = [
    *(row(f"special.{name}", domain=(-3, 3)) for name in ("erfcx", "ndtr", "log_ndtr", "expit")),
    *(row(f"special.{name}", domain=(-12, 12)) for name in ("i0", "i0e", "i1", "i1e", "j0", "j1")),
    *(row(f"special.{name}") for name in ("ndtri", "logit", "gamma", "entr", "zeta")),
    *(row(f"special.{name}", 2) for name in ("beta", "betaln", "xlogy", "xlog1py", "rel_entr", "gammainc")),
    row("special.gammaincc", call=lambda f, x: f(2.5, x)),
    row("special.betainc", call=lambda f, x: f(2.5, 1.5, x)),
    row("special.polygamma", call=lambda f, x: f(np.arange(5, dtype=np.int8), x)),
    row("special.multigammaln", domain=(1.5, 3), call=lambda f, a: f(a, 3)),
    row("special.logsumexp", 2, call=lambda f, a, b: f(a, -1, b)),
    row("stats.t.logpdf", 2),
    row("stats.gamma.logsf", call=lambda f, x: f(x, 2.5)),
    row("stats.gamma.pdf", 2),
    row("stats.beta.logpdf", 2, call=lambda f, x, a: f(x, a, 1.5)),
    row("stats.t.logcdf", call=lambda f, x: f(x, 2.5)),
]
