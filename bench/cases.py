"""The benchmarks that are written once from basic ops, and all cases' data: float32 unless a title says otherwise."""

from inspect import signature
from itertools import pairwise
from math import prod

import numpy as np

from bench import programs
from bench.case import Case, Indices
from bench.models import MODELS
from bench.science import SCIENCE

RATE, MOMENTUM = 0.01, 0.9


def _uniform(rng, shape, fan_in):
    return rng.uniform(-1, 1, shape) / fan_in**0.5


def _layers(*shapes):
    """Weights as (out, ..., in), each followed by its bias."""
    return lambda rng: [_uniform(rng, size, prod(shape[1:])) for shape in shapes for size in (shape, shape[0])]


def _mlp(sizes, batch, target=None, kind="step"):
    title = f"{'MLP step' if kind == 'step' else 'per-example gradients'}, {'-'.join(map(str, sizes))}, batch {batch}"
    shapes = [(after, before) for before, after in pairwise(sizes)]
    flops = batch * (6 * sum(map(prod, shapes)) - 2 * prod(shapes[0]))
    inputs = [(batch, sizes[0]), Indices(sizes[-1], (batch,))]
    return Case(title, programs.mlp_loss, inputs, flops, target, _layers(*shapes), kind)


def _transformer_weights(rng, width=128, words=256):
    def matrix(rows, columns):
        return _uniform(rng, (rows, columns), rows)

    norm = [np.ones(width), np.zeros(width)]
    weights = [rng.standard_normal((words, width)), rng.standard_normal((64, width))]
    for _ in range(2):
        weights += [*norm, matrix(width, 3 * width), matrix(width, width), *norm]
        weights += [matrix(width, 4 * width), np.zeros(4 * width), matrix(4 * width, width), np.zeros(width)]
    return [*weights, *norm, matrix(width, words)]


def _ode(title, loss, peers):
    def populations(rng):
        return [rng.uniform(0.8, 1.2, 2), rng.uniform(0.5, 1.5, (programs.ODE_STEPS, 2))]

    return Case(title, loss, populations, 1.8e5, None, lambda _: [np.array([1.1, 0.9, 1, 1.2])], "step", peers=peers)


_ROWS, _EDGES = (4096, 1024), Indices(10_007, (200_003,))
_WITH_LOOPS = ("nuvec", "jax", "torch")  # torch.compile would unroll the loop
CASES = {
    "tiny": Case("x * y + 1, 8 elements", programs.tiny, [(8,), (8,)], 16, 3),
    "gelu": Case("tanh-GELU, 4M elements", programs.gelu, [(1 << 22,)], 9 << 22, 2),
    "softmax": Case("softmax, 4096 x 1024", programs.softmax, [_ROWS], 5 << 22, 1.7),
    "layer_norm": Case("layer norm, 4096 x 1024", programs.layer_norm, [_ROWS, (1024,), (1024,)], 7 << 22, 1.4),
    "matmul": Case("matmul, 1024 x 1024", programs.matmul, [(1024, 1024)] * 2, 2 << 30, 1),
    "small_mlp": _mlp((2, 32, 32, 2), 32, 4),
    "large_mlp": _mlp((784, 256, 10), 128, 2),
    "transformer": Case(
        "transformer step, 2 layers of 128, 16 x 64 tokens",
        programs.transformer_loss,
        [Indices(256, (16, 64))] * 2,
        6 * 1024 * 128 * (2 * (12 * 128 + 2 * 64) + 256),
        2,
        _transformer_weights,
        "step",
    ),
    "cnn": Case(
        "CNN step, 64 images of 32 x 32",
        programs.cnn_loss,
        [(64, 32, 32, 3), Indices(10, (64,))],
        64 * (4 * 256 * 27 * 32 + 6 * 64 * 288 * 64 + 6 * 4096 * 10),
        2,
        _layers((32, 3, 3, 3), (64, 3, 3, 32), (10, 8 * 8 * 64)),
        "step",
    ),
    "rnn": Case(
        "RNN step, 100 steps, batch 16, 64 hidden",
        programs.rnn_loss,
        [(100, 16, 16), (16, 64)],
        1600 * 64 * (4 * 16 + 6 * 64),
        3,
        lambda rng: [0.1 * rng.standard_normal(shape) for shape in ((16, 64), (64, 64), 64)],
        "step",
        peers=_WITH_LOOPS,
    ),
    "ode_indexed_once": _ode("ODE fit step, 1,000 RK4 steps", programs.ode_loss_indexed_once, ("nuvec", "jax")),
    # Its ratio tells more of a size limit in XLA than of nuvec.
    "ode": _ode("the same, indexed at each use (in no mean)", programs.ode_loss, _WITH_LOOPS)._replace(in_means=False),
    "per_example": _mlp((64, 128, 10), 128, kind="per_example"),
    "n_body": Case(
        "n-body forces, 1,001 bodies, float64", programs.n_body, [(1001, 3), (1001,)], 18e6, dtype=np.float64
    ),
    "nearest": Case("nearest of 100 centres, 5,003 points of 19", programs.nearest, [(5003, 19), (100, 19)], 28.5e6),
    "normalize": Case("unit vectors, 1,000,003 x 3", programs.normalize, [(1_000_003, 3)], 9e6),
    "standardize": Case("standardize columns, 50,001 x 77", programs.standardize, [(50_001, 77)], 19e6),
    "column_statistics": Case(
        "mean, variance, min and max of columns, 20,011 x 300", programs.column_statistics, [(20_011, 300)], 36e6
    ),
    "mixture": Case(
        "Gaussian mixture step, 50,000 points of 3, 10 components",
        programs.mixture_loss,
        lambda rng: [rng.standard_normal((50_000, 3)), rng.uniform(0.5, 1.5, 50_000)],
        19e6,
        weights=lambda rng: [rng.standard_normal((10, 3)), np.zeros((10, 3)), np.zeros(10)],
        kind="step",
    ),
    "log_sum_exp": Case("log-sum-exp over the middle of 63 x 301 x 130", programs.log_sum_exp, [(63, 301, 130)], 10e6),
    "heat": Case("heat stencil, 1001 x 1001, float64", programs.heat, [(1001, 1001)], 7e6, dtype=np.float64),
    "allen_cahn": Case("periodic stencil with roll, 1500 x 1500", programs.allen_cahn, [(1500, 1500)], 25e6),
    "small_heat": Case("heat stencil, 256 x 256", programs.heat, [(256, 256)], 0.45e6),
    "stepped_stencil": Case(
        "100 steps of a periodic stencil, 100 x 100", programs.allen_cahn_steps, [(100, 100)], 11e6, peers=_WITH_LOOPS
    ),
    "symmetrize": Case("(a + a.T) / 2, 1999 x 1999", programs.symmetrize, [(1999, 1999)], 8e6),
    "embedding_bag": Case(
        "mean of 30 embeddings of 96, 2,000 times",
        programs.embedding_bag,
        [(20_011, 96), Indices(20_011, (2000, 30))],
        5.8e6,
    ),
    "messages": Case(
        "gather and scatter, 200,003 edges of 48", programs.messages, [(10_007, 48), _EDGES, _EDGES, _EDGES.shape], 19e6
    ),
    "histogram": Case(
        "1M weights added into 1,000 bins", programs.histogram, [Indices(programs.BINS, (10**6,)), (10**6,)], 1e6
    ),
    "lookup": Case("2M lookups in a table of 100,000", programs.lookup, [(10**5,), Indices(10**5, (2 * 10**6,))], 2e6),
    "few_rows": Case("matmul, 8 x 2048 by 2048 x 4096", programs.matmul, [(8, 2048), (2048, 4096)], 2**27),
    "small_products": Case("10,000 matmuls of 8 x 8", programs.matmul, [(10_000, 8, 8)] * 2, 10.24e6),
    "gram": Case("x.T @ x, 200,000 x 12, float64", programs.gram, [(200_000, 12)], 57.6e6, dtype=np.float64),
    "attention": Case("attention, 96 heads of 100 x 40", programs.attention, [(8, 12, 100, 40)] * 3, 154e6),
    "logistic": Case(
        "logistic gradient, 100,003 x 30", programs.logistic_gradient, [(100_003, 30), (30,), (100_003,)], 12e6
    ),
}


def find(name):
    """The name of a model or of a case of science may go on with other sizes, as in "gpt:width=512,tokens=128"."""
    if name in CASES:
        return CASES[name]
    (model, _, given), sized = name.partition(":"), MODELS | SCIENCE
    if model not in sized:
        raise ValueError(f"no case is named {model!r}; there are {', '.join([*sized, *CASES])}")
    usual = {size: parameter.default for size, parameter in signature(sized[model]).parameters.items()}
    sizes = dict(usual)
    for size, _, value in (pair.partition("=") for pair in given.split(",") if pair):
        is_name = isinstance(usual.get(size), str)
        if size not in usual or not (is_name or (value.isdecimal() and int(value))):
            raise ValueError(f"{model} takes positive sizes such as {','.join(f'{k}={v}' for k, v in usual.items())}")
        sizes[size] = value if is_name else int(value)
    case = sized[model](**sizes)
    return case._replace(sizes=sizes, target=case.target if sizes == usual else None)


def make_data(name, batches=4):
    """The weights, and several calls' inputs."""
    rng, case = np.random.default_rng(0), find(name)

    def draw(spec):
        return rng.integers(0, *spec) if isinstance(spec, Indices) else rng.standard_normal(spec, case.dtype)

    def typed(arrays):
        return [array.astype(case.dtype) if array.dtype.kind == "f" else array for array in arrays]

    weights = typed(case.weights(rng)) if case.weights else []
    return weights, [
        typed(case.inputs(rng) if callable(case.inputs) else map(draw, case.inputs)) for _ in range(batches)
    ]
