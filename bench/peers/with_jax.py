from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bench import cases
from bench.peers import namespace


def _cross_entropy(logits, labels):
    scores = jax.nn.log_softmax(logits)
    return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(labels, scores.shape[-1]), axis=-1))


def _halving_conv(x, weight, bias):
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, weight, (2, 2), [(1, 1)] * 2, dimension_numbers=layouts) + bias


_XP = namespace(
    jnp,
    scan=jax.lax.scan,
    relu=jax.nn.relu,
    cross_entropy=_cross_entropy,
    halving_conv=_halving_conv,
    segment_sum=jax.ops.segment_sum,
)


def convert(array):
    with jax.enable_x64(array.dtype in (np.float64, np.complex128)):
        return jnp.asarray(array)


def _trainer(loss_of, weights):
    weights = [jnp.moveaxis(weight, 0, -1) if weight.ndim == 4 else weight for weight in weights]  # XLA's own layout
    state = weights, [jnp.zeros_like(weight) for weight in weights]

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        weights, velocities = state
        loss, grads = jax.value_and_grad(loss_of)(weights, x, y)
        velocities = [cases.MOMENTUM * v + g for v, g in zip(velocities, grads, strict=True)]
        return ([w - cases.RATE * v for w, v in zip(weights, velocities, strict=True)], velocities), loss

    def run(x, y):
        nonlocal state
        state, loss = step(state, x, y)
        return loss.block_until_ready()  # one executable makes all results, so one wait covers them

    return run


def build_science(case, weights):
    jax.config.update("jax_enable_x64", case.dtype is np.float64)
    run = case.program["jax"](*weights)
    return lambda *inputs: jax.block_until_ready(run(*inputs))


def build(name, weights):
    case = cases.CASES[name]
    jax.config.update("jax_enable_x64", case.dtype is np.float64)
    program = partial(case.program, _XP)
    if case.kind == "step":
        return _trainer(program, weights)
    if case.kind == "per_example":
        gradients = jax.jit(jax.vmap(jax.grad(program), in_axes=(None, 0, 0)))
        return lambda x, y: jax.block_until_ready(gradients(weights, x, y))
    compiled = jax.jit(program)
    return lambda *inputs: compiled(*inputs).block_until_ready()
