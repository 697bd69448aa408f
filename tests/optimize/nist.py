"""NIST's nonlinear regression problems, with two starts and certified results each."""

import json
from math import pi
from pathlib import Path

import numpy as np

DATA = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def rational(b, x, xp):
    top = len(b) // 2 + 1
    return sum(b[k] * x**k for k in range(top)) / (1 + sum(b[top - 1 + k] * x**k for k in range(1, top)))


def gauss(b, x, xp):
    return b[0] * xp.exp(-b[1] * x) + sum(b[k] * xp.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))


def enso(b, x, xp):
    cycles = (12, 1), (b[3], 4), (b[6], 7)
    return b[0] + sum(b[k] * xp.cos(2 * pi * x / t) + b[k + 1] * xp.sin(2 * pi * x / t) for t, k in cycles)


_MODELS = {
    "Bennett5": lambda b, x, xp: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x, xp: b[0] * (1 - xp.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x, xp: xp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x, xp: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x, xp: b[0] / b[1] * xp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1 Gauss2 Gauss3": gauss,
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x, xp: sum(b[k] * xp.exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH09": lambda b, x, xp: b[0] * (x * x + x * b[1]) / (x * x + x * b[2] + b[3]),
    "MGH10": lambda b, x, xp: b[0] * xp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x, xp: b[0] + b[1] * xp.exp(-x * b[3]) + b[2] * xp.exp(-x * b[4]),
    "Misra1b": lambda b, x, xp: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x, xp: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x, xp: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, xp: b[0] - b[1] * x[0] * xp.exp(-b[2] * x[1]),
    "Rat42": lambda b, x, xp: b[0] / (1 + xp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x, xp: b[0] / (1 + xp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x, xp: b[0] - b[1] * x - xp.arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: model for names, model in _MODELS.items() for name in names.split()}


def problem(name, xp, dtype=np.float64):
    """The residuals, the starts, and the certified parameters and standard deviations."""
    entry = {key: np.array(value, dtype) for key, value in DATA[name].items()}
    x, y = entry["x"], np.log(entry["y"]) if name == "Nelson" else entry["y"]
    return lambda b: MODELS[name](b, x, xp) - y, entry["starts"], entry["certified"], entry["deviations"]
