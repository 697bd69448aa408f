"""Loss functions. `reduction` is "mean" (the default), "sum" or "none". Half floats give a float32 loss."""

from nuvec.nn.losses.alignment import ctc_loss
from nuvec.nn.losses.classes import binary_cross_entropy, cross_entropy, kl_div_loss, nll_loss
from nuvec.nn.losses.distances import *

__all__ = [
    "binary_cross_entropy", "cosine_similarity_loss", "cross_entropy", "ctc_loss", "gaussian_nll_loss", "hinge_loss",
    "huber_loss", "kl_div_loss", "l1_loss", "log_cosh_loss", "margin_ranking_loss", "mse_loss", "nll_loss",
    "smooth_l1_loss", "triplet_loss",
]  # fmt: skip
__dir__ = __all__.copy
