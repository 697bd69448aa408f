from functools import partial

import numpy as np

from bench import cases, programs
from bench.peers import namespace

convert = np.array


def _segment_sum(values, ids, count):
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, ids, values)
    return sums


def _trainer(weights):
    """Backpropagation by hand, in place where NumPy allows."""
    velocities = [np.zeros_like(weight) for weight in weights]

    def step(x, labels):
        activations, rows = [x], np.arange(len(x))
        for layer in range(0, len(weights), 2):
            scores = activations[-1] @ weights[layer].T
            scores += weights[layer + 1]
            activations.append(np.tanh(scores, out=scores) if layer + 2 < len(weights) else scores)
        error = programs.softmax(np, activations.pop())
        loss = -np.log(error[rows, labels]).mean()
        error[rows, labels] -= 1
        error /= len(x)
        for layer in range(len(weights) - 2, -1, -2):
            below = activations.pop()
            grads = error.T @ below, error.sum(0)
            if layer:
                error = (error @ weights[layer]) * (1 - below * below)
            for weight, velocity, grad in zip(weights[layer:], velocities[layer:], grads, strict=False):
                velocity *= cases.MOMENTUM
                velocity += grad
                weight -= np.multiply(velocity, cases.RATE, out=grad)
        return loss

    return step


def build(name, weights):
    case = cases.CASES[name]
    if case.kind == "formula":
        return partial(case.program, namespace(np, segment_sum=_segment_sum))
    return _trainer(weights) if (case.kind, case.program) == ("step", programs.mlp_loss) else None
