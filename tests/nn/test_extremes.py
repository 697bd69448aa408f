"""Every activation and loss, with its slopes, from tiny to infinite inputs. mpmath evaluates the textbook formula."""

import math
from functools import cache, partial

import mpmath as mp
import numpy as np
import pytest

import nuvec as nv
from nuvec import nn
from nuvec.nn import losses

SIZES = [1e-30, 1e-9, 1e-3, 0.3, 2, 5.5, 9, 13, 21, 37, 80, 700, 6e4, 1e19, 3e38, 1e300, math.inf]
POINTS = [sign * size for size in SIZES for sign in (1, -1)]
DTYPES = ["float32", "float64", "float16", "bfloat16"]
FAR = mp.mpf(10) ** 400  # stands for infinity


def exp(x):
    return mp.exp(max(x, -10000))


def sigmoid(x):
    return 1 / (1 + exp(-x)) if x > 0 else exp(x) / (1 + exp(x))


def softplus(x):
    return max(x, 0) + mp.log1p(exp(-abs(x)))


def elu(x, alpha=1, width=1):
    return x if x > 0 else alpha * (exp(x / width) - 1)


def gated(gate):
    return lambda x: max(x, 0) if abs(x) > 5000 else x * gate(x)


def of_error(loss, **options):
    return lambda x: loss(x, nv.zeros_like(x), reduction="none", **options)


def against(target, loss, **options):
    return lambda x: loss(x, nv.full_like(x, target), reduction="none", **options)


def beside_zero(x):
    return nv.stack([x, nv.zeros_like(x)], -1)


def of_label(label, **options):
    return lambda x: losses.cross_entropy(beside_zero(x), nv.full(x.shape, label), reduction="none", **options)


ACTIVATIONS = {
    "relu": lambda x: max(x, 0),
    "relu2": lambda x: max(x, 0) ** 2,
    "relu6": lambda x: min(max(x, 0), 6),
    "hard_tanh": lambda x: min(max(x, -1), 1),
    "leaky_relu": lambda x: x if x > 0 else x / 100,
    "elu": elu,
    "celu": elu,
    "selu": lambda x: mp.mpf("1.0507009873554804934") * elu(x, mp.mpf("1.6732632423543772848")),
    "gelu": gated(mp.ncdf),
    "gelu_approx": gated(lambda x: (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2),
    "gelu_fast_approx": gated(lambda x: sigmoid(mp.mpf("1.702") * x)),
    "silu": gated(sigmoid),
    "hardswish": gated(lambda x: min(max(x + 3, 0), 6) / mp.mpf(6)),
    "mish": gated(lambda x: mp.tanh(softplus(x))),
    "softplus": softplus,
    "log_sigmoid": lambda x: -softplus(-x),
    "softsign": lambda x: x / (1 + abs(x)),
    "softshrink": lambda x: mp.sign(x) * max(abs(x) - 0.5, 0),
    "hard_shrink": lambda x: x if abs(x) > 0.5 else 0,
    "step": lambda x: int(x >= 0),
}
CASES = {name: (getattr(nn, name), formula) for name, formula in ACTIVATIONS.items()} | {
    "prelu": (lambda x: nn.prelu(x, 0.25), lambda x: x if x > 0 else x / 4),
    "glu": (lambda x: nn.glu(nv.stack([nv.ones_like(x), x], -1))[:, 0], sigmoid),
    "tanh": (nv.tanh, lambda x: 2 * sigmoid(2 * x) - 1),
    "mse": (of_error(losses.mse_loss), lambda x: x * x),
    "l1": (of_error(losses.l1_loss), abs),
    "huber": (of_error(losses.huber_loss), lambda x: x * x / 2 if abs(x) < 1 else abs(x) - 0.5),
    "smooth_l1": (
        of_error(losses.smooth_l1_loss, beta=2.0**-80),
        lambda x: x * x * 2**79 if abs(x) < 2.0**-80 else abs(x) - 2.0**-81,
    ),
    "log_cosh": (of_error(losses.log_cosh_loss), lambda x: softplus(2 * x) - x - mp.log(2)),
    "gaussian_nll": (of_error(losses.gaussian_nll_loss, vars=2.0**126), lambda x: 63 * mp.log(2) + x * x / 2**127),
    "hinge": (against(1, losses.hinge_loss), lambda x: max(1 - x, 0)),
    "margin_ranking": (
        lambda x: losses.margin_ranking_loss(x, nv.zeros_like(x), nv.ones_like(x), reduction="none"),
        lambda x: max(-x, 0),
    ),
    "binary yes": (against(1, losses.binary_cross_entropy), lambda x: softplus(-x)),
    "binary no": (against(0, losses.binary_cross_entropy), softplus),
    "binary soft": (against(0.25, losses.binary_cross_entropy), lambda x: softplus(x) - x / 4),
    "label": (of_label(0), lambda x: softplus(-x)),
    "other label": (of_label(1), softplus),
}
# An infinite logit gives these NaN, as it does in SciPy.
FINITE_CASES = {
    "softmax": (lambda x: nv.softmax(beside_zero(x))[:, 0], sigmoid),
    "softmin": (lambda x: nn.softmin(beside_zero(x))[:, 1], sigmoid),
    "log_softmax": (lambda x: nv.log_softmax(beside_zero(x))[:, 0], lambda x: -softplus(-x)),
    "logsumexp": (lambda x: nv.logsumexp(beside_zero(x), -1), softplus),
    "smoothed": (of_label(0, label_smoothing=0.5), lambda x: softplus(-x) + x / 4),
    "chances": (
        lambda x: losses.cross_entropy(beside_zero(x), beside_zero(nv.ones_like(x)), reduction="none"),
        lambda x: softplus(-x),
    ),
}
# These slopes come from 1 less a rounded result, so their error is relative to that 1.
ABSOLUTE_SLOPES = {"glu", "tanh", "softmax", "softmin", "log_softmax", "chances"}
SIGMOID_GATES = {"gelu_approx", "gelu_fast_approx", "silu", "mish"}


@cache
def exactly(name, x):
    """The value, the slope, and the slope's own slope."""
    formula = (CASES | FINITE_CASES)[name][1]
    with mp.workdps(1000 if abs(x) > 20 else 200):
        at = mp.sign(x) * FAR if math.isinf(x) else mp.mpf(x)
        step = abs(at) * mp.mpf(10) ** -25
        low, middle, high = (mp.mpf(formula(at + k * step)) for k in (-1, 0, 1))
        return float(middle), float((high - low) / (2 * step)), float((high - 2 * middle + low) / step**2)


def assert_near(got, want, error, points):
    """`error` is what the rounding of the input alone could cause. A factor may underflow before the result does."""
    info = nv.finfo(got.dtype)
    floor = float(info.smallest_subnormal) if got.dtype == nv.float16 else 1000 * float(info.tiny)
    got, want = np.asarray(got).astype(np.float64), np.where(abs(want) > float(info.max), want * math.inf, want)
    allowed = 4 * float(info.eps) * abs(want) + np.nan_to_num(error, posinf=0) + floor
    is_near = (got == want) | (np.isfinite(want) & (abs(got - want) <= allowed))
    assert is_near.all(), (points[~is_near], got[~is_near], want[~is_near])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES | FINITE_CASES)
def test_values_and_slopes(name, dtype):
    f, given = (CASES | FINITE_CASES)[name][0], nv.array(POINTS, nv.float64).astype(dtype)
    points = np.asarray(given).astype(np.float64)
    kept = (points != 0) & (np.isfinite(points) | (name in CASES))
    x, value, slope = points[kept], np.asarray(f(given))[kept], np.asarray(nv.grad(lambda x: f(x).sum())(given))[kept]
    forward = np.asarray(nv.jvp(f, (given,), (nv.ones_like(given),))[1])[kept]
    values, slopes, curves = np.array([exactly(name, point) for point in x]).T
    eps = 4 * float(nv.finfo("float64" if dtype == "float64" else "float32").eps)
    with np.errstate(over="ignore", invalid="ignore"):
        assert_near(value, values, eps * abs(x * slopes), x)
        if name == "tanh":  # which rounds to a half float before its slope is taken
            eps = float(nv.finfo(dtype).eps)
        error = abs(x * curves) + (name in ABSOLUTE_SLOPES) + (name in SIGMOID_GATES) * np.clip(x, 0, 40)
        assert_near(slope, slopes, eps * error, x)
        assert_near(forward, slopes, eps * error, x)


def test_the_sweep_has_every_activation():
    names = {name for name in nn.__all__ if hasattr(nn.activations, name)}
    assert len(names) > 20 and names <= {*CASES, *FINITE_CASES}


def test_binary_cross_entropy_is_smooth_at_zero():
    slope = nv.grad(lambda x: losses.binary_cross_entropy(x, 0.25))
    assert (slope(nv.array(0.0)).item(), nv.grad(slope)(nv.array(0.0)).item()) == (0.25, 0.25)


def test_binary_cross_entropy_of_tiny_probabilities():
    loss = partial(losses.binary_cross_entropy, targets=[1.0, 0.0, 0.0, 1.0], with_logits=False, reduction="sum")
    value, slopes = nv.value_and_grad(loss)(nv.array([1e-200, 1e-320, 0, 1], nv.float64))
    assert value.item() == pytest.approx(200 * math.log(10))
    np.testing.assert_allclose(slopes, [-1e200, 1, 1, -1])


def test_divergence_at_impossible_classes():
    logs = [[0.0, -math.inf], [0.0, -math.inf], [0.0, -1.0]], [[0.0, -math.inf], [0.0, -200.0], [0.0, -math.inf]]
    assert losses.kl_div_loss(*logs, reduction="none").tolist() == [0, math.inf, 0]


def test_rows_that_say_nothing_about_their_label():
    logits = nv.array([[math.inf, math.inf], [-math.inf, -math.inf], [math.nan, 0], [0, 0]])
    assert nv.isnan(losses.cross_entropy(logits, [0] * 4, reduction="none")).tolist() == [True, True, True, False]
    for share in (0, 0.5):
        loss = partial(losses.cross_entropy, targets=[9, 9, 9, 0], label_smoothing=share, ignore_index=9)
        value, slopes = nv.value_and_grad(loss)(logits)
        assert value.item() == pytest.approx(math.log(2))
        assert slopes.tolist() == [[0, 0]] * 3 + [[(share - 1) / 2, (1 - share) / 2]]


def test_derivatives_of_cross_entropy_in_every_mode():
    logits, labels = nv.array([[0.5, -1.0, 2.0], [3.0, 0.0, 0.0]], nv.float64), nv.array([1, 0])
    nv.testing.check_gradients(lambda x: nv.vmap(losses.cross_entropy)(x, labels), logits, order=2)


def test_sinusoids_at_a_late_position():
    got = nn.SinusoidalPositionalEncoding(4, min_freq=0.3, scale=1.0)(nv.array(20_000_001))
    angles = 20_000_001 * np.array([1, 0.3])
    np.testing.assert_allclose(got, [*np.sin(angles), *np.cos(angles)], atol=1e-6)


def test_triplets_far_apart_and_together():
    anchors = nv.array([[3e30, 4e30], [0.0, 0.0]])
    loss = partial(losses.triplet_loss, positives=nv.zeros((2, 2)), negatives=anchors, eps=0.0, reduction="sum")
    value, slopes = nv.value_and_grad(loss)(anchors)
    np.testing.assert_allclose(value, 5e30, rtol=1e-6)
    np.testing.assert_allclose(slopes, [[0.6, 0.8], [0, 0]], rtol=1e-6)
