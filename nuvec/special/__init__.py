"""SciPy's special functions, for real numbers. Each is fused, batched and differentiated like any element-wise op."""

from nuvec._frontend.ops.transcendental import digamma, erf, erfc, erfinv
from nuvec._frontend.ops.transcendental import lgamma as gammaln
from nuvec.special.functions import *

__all__ = [
    "beta", "betainc", "betaln", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "expit", "gamma", "gammainc",
    "gammaincc", "gammaln", "i0", "i0e", "i1", "i1e", "j0", "j1", "log_ndtr", "logit", "logsumexp", "multigammaln",
    "ndtr", "ndtri", "polygamma", "rel_entr", "xlog1py", "xlogy", "zeta",
]  # fmt: skip
__dir__ = __all__.copy
