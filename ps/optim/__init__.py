"""Optimizers, schedules and averages: plain data and formulas."""

from ps.optim import schedules
from ps.optim.adagrad import Adagrad, DecayAdagrad
from ps.optim.adam import Adam, AdamW
from ps.optim.base import Optimizer
from ps.optim.ema import Ema
from ps.optim.ftrl import Ftrl
from ps.optim.lars import Lars
from ps.optim.sgd import Sgd
from ps.optim.storm import Storm

__all__ = [
    "Adagrad",
    "Adam",
    "AdamW",
    "DecayAdagrad",
    "Ema",
    "Ftrl",
    "Lars",
    "Optimizer",
    "Sgd",
    "Storm",
    "schedules",
]
