"""Each optimizer and schedule against PyTorch's or MLX's, after each of ten steps."""

import numpy as np
import pytest

import nuvec as nv
from nuvec import optim

torch = pytest.importorskip("torch")

SHAPES = {"wide": (3, 5), "tall": (6, 2), "bias": (4,), "kernel": (3, 2, 4, 2)}


def problem(shapes=SHAPES, dtype=np.float32, steps=10):
    """The parameters, and a gradient for each step."""
    rng = np.random.default_rng(0)

    def draw(shape):
        real, imaginary = rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    start, *grads = ({name: draw(shape) for name, shape in shapes.items()} for _ in range(steps + 1))
    return start, grads


def own_history(opt, start, grads):
    params, step = nv.tree.map(nv.array, start), nv.compile_mut(lambda state, grad: state[1].update(state[0], grad))
    opt.init(params)
    for grad in grads:
        step((params, opt), grad)
        yield params


def torch_history(make, start, grads, before_step=lambda params: True):
    params = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
    opt = make(list(params.values()))
    for grad in grads:
        for name, param in params.items():
            param.grad = torch.tensor(grad[name]) + (0 if param.grad is None else param.grad)
        if before_step(list(params.values())):
            opt.step()
            opt.zero_grad()
        yield {name: param.detach().numpy() for name, param in params.items()}


def mlx_history(opt, start, grads):
    mx = pytest.importorskip("mlx.core")
    params = {name: mx.array(x) for name, x in start.items()}
    for grad in grads:
        params = opt.apply_gradients({name: mx.array(x) for name, x in grad.items()}, params)
        yield {name: np.array(x) for name, x in params.items()}


def assert_agree(own, peer, tolerance):
    for step, (got, want) in enumerate(zip(own, peer, strict=True)):
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=0, atol=tolerance, err_msg=f"{name}, step {step}")


LIKE_TORCH = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    *((name, {}) for name in ("Adam", "AdamW", "Adamax", "RMSprop", "Adagrad", "Adadelta", "Adafactor")),
    *((name, {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}) for name in ("Adam", "AdamW", "Adamax")),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-2, "weight_decay": 0.1}),
    ("Adagrad", {"eps": 1e-2, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.7, "eps": 1e-2, "weight_decay": 0.1}),
    ("Adafactor", {"eps": (2.0, 1.1), "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), LIKE_TORCH, ids=[row[0] for row in LIKE_TORCH])
def test_an_optimizer_agrees_with_torch(name, options):
    data = problem(dtype=np.float64)
    peer = torch_history(lambda params: getattr(torch.optim, name)(params, 0.4, **options), *data)
    assert_agree(own_history(getattr(optim, name)(0.4, **options), *data), peer, 1e-12)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_complex_parameters_move_as_torchs_do(name):
    data = problem({"z": (3, 2)}, np.complex128)
    peer = torch_history(lambda params: getattr(torch.optim, name)(params, 0.1), *data)
    assert_agree(own_history(getattr(optim, name)(0.1), *data), peer, 1e-12)


def test_muon_agrees_with_torch_which_orthogonalizes_in_bfloat16():
    data = problem({"wide": (8, 24), "tall": (24, 8)})
    peer = torch_history(lambda params: torch.optim.Muon(params, 0.02), *data)
    assert_agree(own_history(optim.Muon(0.02), *data), peer, 3e-3)


def test_accumulation_and_clipping_agree_with_a_torch_loop():
    data, counts = problem(dtype=np.float64, steps=30), iter(range(1, 31))

    def every_third(params):
        if next(counts) % 3:
            return False
        for param in params:
            param.grad /= 3
        torch.nn.utils.clip_grad_norm_(params, 5.0)
        return True

    peer = torch_history(lambda params: torch.optim.AdamW(params, 0.1), *data, every_third)
    assert_agree(own_history(optim.GradientAccumulation(optim.AdamW(0.1), 3, max_norm=5.0), *data), peer, 1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_master_weights_follow_torch_in_float32(dtype):
    start, grads = nv.tree.astype(problem(), getattr(nv, dtype))
    wide = nv.tree.astype((start, grads), nv.float32)
    opt = optim.MasterWeights(optim.AdamW(1e-3))
    peer = torch_history(lambda params: torch.optim.AdamW(params, 1e-3), *nv.tree.map(np.array, wide))
    assert_agree((opt.master for _ in own_history(opt, start, grads)), peer, 3e-6)


LIKE_MLX = {
    "SGD": lambda o: o.SGD(0.1, 0.9, 0.1),
    "Adam": lambda o: o.Adam(0.1, bias_correction=False),
    "AdamW": lambda o: o.AdamW(0.1, bias_correction=False),
    "RMSprop": lambda o: o.RMSprop(0.01),
    "Adagrad": lambda o: o.Adagrad(0.1, 1e-8),
    "AdaDelta": lambda o: o.AdaDelta(1.0),
    "Lion": lambda o: o.Lion(0.1),
    "Lion, decay": lambda o: o.Lion(0.1, (0.5, 0.8), 0.2),
    "Adafactor": lambda o: o.Adafactor(),
    "Adafactor, warm-up": lambda o: o.Adafactor(warmup_init=True, scale_parameter=False),
    "Adafactor, fixed": lambda o: o.Adafactor(0.1, (1e-30, 1e-3), 0.7, -0.5, 0.9, 0.1, False, False),
    "Muon": lambda o: o.Muon(0.1, weight_decay=0.0),
    "Muon, plain": lambda o: o.Muon(0.1, 0.8, 0.0, False, 3),
    "MultiOptimizer": lambda o: o.MultiOptimizer(
        [o.Lion(0.1), o.SGD(0.2, 0.5), o.RMSprop(0.01)], [lambda path, _: path == "tall", lambda _, x: x.ndim == 2]
    ),
    "cosine_decay": lambda o: o.SGD(o.cosine_decay(0.3, 7, 0.1)),
    "linear_schedule": lambda o: o.SGD(o.linear_schedule(0.0, 0.3, 7)),
    "exponential_decay": lambda o: o.SGD(o.exponential_decay(0.3, 0.8)),
    "step_decay": lambda o: o.SGD(o.step_decay(0.3, 0.5, 3)),
    "join_schedules": lambda o: o.SGD(
        o.join_schedules([o.linear_schedule(0.0, 0.3, 3), o.cosine_decay(0.3, 5), o.step_decay(0.1, 0.5, 2)], [3, 7])
    ),
}


@pytest.mark.parametrize("name", LIKE_MLX)
def test_an_optimizer_agrees_with_mlx(name):
    mlx_optim = pytest.importorskip("mlx.optimizers")
    data, make = problem(), LIKE_MLX[name]
    assert_agree(own_history(make(optim), *data), mlx_history(make(mlx_optim), *data), 3e-6)
