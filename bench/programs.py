"""The programs, each written once for all peers. `xp` is the peer's library, under NumPy's names."""

from functools import wraps

ODE_STEPS, ODE_STEP_SIZE = 1000, 0.01
HEADS = 4
BINS = 1000
STENCIL_STEPS = 100


def _unless_fused(formula):
    """A peer that has a fused op of this name runs that."""

    @wraps(formula)
    def program(xp, *inputs):
        return getattr(xp, formula.__name__)(*inputs) if hasattr(xp, formula.__name__) else formula(xp, *inputs)

    return program


def tiny(xp, x, y):
    return x * y + 1


@_unless_fused
def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


@_unless_fused
def softmax(xp, x):
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


@_unless_fused
def layer_norm(xp, x, gain, bias):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred * (1 / xp.sqrt(variance + 1e-5)) * gain + bias


def matmul(xp, a, b):
    return a @ b


def n_body(xp, positions, masses):
    apart = positions[None, :, :] - positions[:, None, :]
    squared = xp.sum(apart * apart, axis=-1) + 0.01
    return xp.sum(apart * (masses / (squared * xp.sqrt(squared)))[:, :, None], axis=1)


def nearest(xp, points, centres):
    return xp.min(xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1), axis=1)


def normalize(xp, vectors):
    return vectors / xp.sqrt(xp.sum(vectors * vectors, axis=-1, keepdims=True))


def standardize(xp, table):
    centred = table - xp.mean(table, axis=0)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=0) + 1e-5)


def column_statistics(xp, table):
    mean = xp.mean(table, axis=0)
    return xp.stack([mean, xp.mean((table - mean) ** 2, axis=0), xp.min(table, axis=0), xp.max(table, axis=0)])


def mixture_loss(xp, weights, points, counts):
    """A Gaussian mixture with diagonal covariances."""
    means, log_scales, logits = weights
    scaled = (points[:, None, :] - means) * xp.exp(-log_scales)
    scores = logits - log_sum_exp(xp, logits[None]) - xp.sum(0.5 * scaled * scaled + log_scales, axis=-1)
    return -xp.mean(counts * log_sum_exp(xp, scores))


def log_sum_exp(xp, x):
    largest = xp.max(x, axis=1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - largest), axis=1)) + largest[:, 0]


def heat(xp, u):
    middle = u[1:-1, 1:-1]
    return middle + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * middle)


def allen_cahn(xp, u):
    around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
    return u + 0.1 * (around - 4 * u + u - u * u * u)


def allen_cahn_steps(xp, u):
    return xp.scan(lambda u, _: (allen_cahn(xp, u), None), xp.tanh(u), None, length=STENCIL_STEPS)[0]


def symmetrize(xp, a):
    return (a + a.T) / 2


def embedding_bag(xp, table, words):
    return xp.mean(table[words], axis=1)


def messages(xp, features, senders, receivers, weights):
    return xp.segment_sum(features[senders] * weights[:, None], receivers, len(features))


def histogram(xp, bins, weights):
    return xp.segment_sum(weights, bins, BINS)


def lookup(xp, table, places):
    return 2 * table[places]


def gram(xp, x):
    return x.T @ x


@_unless_fused
def attention(xp, queries, keys, values, causal=False):
    scores = queries @ xp.swapaxes(keys, -1, -2) * queries.shape[-1] ** -0.5
    if causal:
        order = xp.arange(scores.shape[-1])
        scores = xp.where(order[:, None] >= order[None, :], scores, -1e9)
    return softmax(xp, scores) @ values


def logistic_gradient(xp, x, weights, targets):
    return (1 / (1 + xp.exp(-(x @ weights))) - targets) @ x / len(x)


def mlp_loss(xp, weights, x, labels):
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = xp.tanh(xp.linear(x, weight, bias))
    return xp.cross_entropy(xp.linear(x, *weights[-2:]), labels)


def cnn_loss(xp, weights, x, labels):
    for weight, bias in (weights[:2], weights[2:4]):
        x = xp.relu(xp.halving_conv(x, weight, bias))
    return xp.cross_entropy(xp.linear(x.reshape(len(x), -1), *weights[4:]), labels)


def _transformer_layer(xp, x, weights):
    gain_1, bias_1, to_heads, from_heads, gain_2, bias_2, up, up_bias, down, down_bias = weights
    batch, length, width = x.shape
    parts = (layer_norm(xp, x, gain_1, bias_1) @ to_heads).reshape(batch, length, 3, HEADS, -1)
    mixed = attention(xp, *(xp.swapaxes(parts[:, :, part], 1, 2) for part in range(3)), True)
    x = x + xp.swapaxes(mixed, 1, 2).reshape(batch, length, width) @ from_heads
    return x + gelu(xp, layer_norm(xp, x, gain_2, bias_2) @ up + up_bias) @ down + down_bias


def transformer_loss(xp, weights, tokens, following):
    words, places, *layers, gain, bias, head = weights
    x = words[tokens] + places
    for start in range(0, len(layers), 10):
        x = _transformer_layer(xp, x, layers[start : start + 10])
    logits = layer_norm(xp, x, gain, bias) @ head
    return xp.cross_entropy(logits.reshape(-1, logits.shape[-1]), following.reshape(-1))


def rnn_loss(xp, weights, xs, target):
    from_input, from_hidden, bias = weights

    def step(hidden, x):
        return xp.tanh(x @ from_input + hidden @ from_hidden + bias), None

    return xp.mean((xp.scan(step, xp.zeros_like(target), xs)[0] - target) ** 2)


def ode_loss(xp, weights, start, observed, unpack=lambda y: y):
    rates, h = weights[0], ODE_STEP_SIZE

    def slope(y):
        y = unpack(y)
        return xp.stack([rates[0] * y[0] - rates[1] * y[0] * y[1], rates[2] * y[0] * y[1] - rates[3] * y[1]])

    def step(y, _):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        k4 = slope(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return xp.mean((xp.scan(step, start, None, length=ODE_STEPS)[1] - observed) ** 2)


def ode_loss_indexed_once(xp, weights, start, observed):
    """The same maths in a loop body small enough for XLA to compile into one kernel, which makes JAX far faster."""
    return ode_loss(xp, weights, start, observed, lambda y: (y[0], y[1]))
