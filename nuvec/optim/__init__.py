"""Optimizers, learning-rate schedules and gradient clipping."""

from nuvec.optim.adafactor import Adafactor
from nuvec.optim.adam import Adam, Adamax, AdamW, Lion
from nuvec.optim.adaptive import AdaDelta, Adadelta, Adagrad, RMSprop
from nuvec.optim.averaging import EMA
from nuvec.optim.clipping import clip_grad_norm, clip_grad_value
from nuvec.optim.groups import MultiOptimizer
from nuvec.optim.muon import Muon
from nuvec.optim.optimizer import Optimizer
from nuvec.optim.schedules import cosine_decay, exponential_decay, join_schedules, linear_schedule, step_decay
from nuvec.optim.sgd import SGD
from nuvec.optim.updater import PURE_CLASSES as _PURE_CLASSES
from nuvec.optim.updater import Updater
from nuvec.optim.wrappers import GradientAccumulation, MasterWeights

_PURE_CLASSES.update((SGD, Adadelta, Adafactor, Adagrad, Adam, Adamax, AdamW, Lion, Muon, RMSprop))
_PURE_CLASSES.update((GradientAccumulation, MasterWeights, MultiOptimizer))

__all__ = [
    "EMA", "SGD", "AdaDelta", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "GradientAccumulation",
    "Lion", "MasterWeights", "MultiOptimizer", "Muon", "Optimizer", "RMSprop", "Updater", "clip_grad_norm",
    "clip_grad_value", "cosine_decay", "exponential_decay", "join_schedules", "linear_schedule", "step_decay",
]  # fmt: skip
__dir__ = __all__.copy
