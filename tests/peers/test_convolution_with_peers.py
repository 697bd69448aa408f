"""The convolution, pooling and resizing layers beside PyTorch, and the functions beside MLX."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn, optim

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
WINDOW = {"stride": 2, "padding": 1}
FILTERS = [
    *((f"Conv{rank}d", rank, WINDOW | {"dilation": 2, "groups": 2}) for rank in (1, 2, 3)),
    *(("Conv2d", 2, {"padding": (2, 1), "padding_mode": mode}) for mode in ("reflect", "replicate", "circular")),
    ("Conv2d", 2, {"padding": "same", "dilation": (1, 2)}),
    *((f"ConvTranspose{rank}d", rank, WINDOW | {"output_padding": 1}) for rank in (1, 2, 3)),
    ("ConvTranspose2d", 2, {"stride": (3, 2), "dilation": 2, "groups": 2}),
]


def images(rank):
    x = np.random.default_rng(0).standard_normal((2, *(7, 6, 5)[:rank], 4))
    return nv.array(x), torch.tensor(x).movedim(-1, 1).requires_grad_()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, (theirs.movedim(1, -1) if theirs.ndim > 1 else theirs).detach(), atol=1e-10)


def assert_agree(ours, theirs, rank):
    x, their_x = images(rank)
    assert_close(ours(x), theirs(their_x))
    assert_close(
        nv.grad(lambda x: nv.sin(ours(x)).sum())(x), *torch.autograd.grad(theirs(their_x).sin().sum(), their_x)
    )


@pytest.mark.parametrize(("name", "rank", "options"), FILTERS)
def test_filters_agree_over_ten_updates(name, rank, options):
    ours = getattr(nn, name)(4, 6, 3, **options, dtype=nv.float64)
    theirs = getattr(torch.nn, name)(4, 6, 3, **options, dtype=torch.float64)

    def their_weight():
        if "Transpose" not in name:
            return theirs.weight
        return theirs.weight.unflatten(0, (theirs.groups, -1)).transpose(1, 2).flatten(0, 1)

    ours.weight.assign(their_weight().movedim(1, -1).detach().numpy())
    ours.bias.assign(theirs.bias.detach().numpy())
    assert_agree(ours, theirs, rank)
    (x, their_x), optimizer = images(rank), optim.SGD(0.125, momentum=0.5)
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.125, 0.5)
    for _ in range(10):
        optimizer.update(ours, nv.grad(lambda layer: nv.sin(layer(x)).mean())(ours))
        their_optimizer.zero_grad()
        theirs(their_x).sin().mean().backward()
        their_optimizer.step()
    assert_close(ours.weight, their_weight())
    assert_close(ours.bias, theirs.bias)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pools_agree(kind, rank):
    for window in ((2,), (3, 2, 1)):
        assert_agree(*(getattr(module, f"{kind}Pool{rank}d")(*window) for module in (nn, torch.nn)), rank)


@pytest.mark.parametrize("scale", [2, 3, (1.5, 0.625)])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("nearest", {})]
    + [
        (mode, options)
        for mode in ("linear", "cubic")
        for options in ({}, {"align_corners": True}, {"antialias": True})
    ],
)
def test_upsample_agrees(scale, mode, options):
    def theirs(x):
        return torch.nn.functional.interpolate(x, None, scale, mode if mode == "nearest" else f"bi{mode}", **options)

    assert_agree(nn.Upsample(scale, mode, **options), theirs, 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv2d", ((2, 1), (1, 2), 2)),
        ("conv_transpose2d", (2, 1, (1, 2), (1, 0))),
        ("conv_general", (2, ([1, 0], [2, 3]), (1, 2), (2, 1))),
        ("conv_general", (1, (1, 2), 1, 1, 1, True)),
    ],
)
def test_functions_take_the_arguments_of_mlx(name, options):
    mx = pytest.importorskip("mlx.core")
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 7, 6, 4), (5, 3, 2, 4)))
    want = np.array(getattr(mx, name)(mx.array(x), mx.array(w), *options))
    np.testing.assert_allclose(getattr(nv, name)(x, w, *options), want, atol=1e-4)


def test_resnet18_has_the_logits_of_pytorch(tmp_path, capsys):
    pytest.importorskip("huggingface_hub")
    picture = pytest.importorskip("PIL.Image")
    example = runpy.run_path(str(ROOT / "docs/examples/resnet.py"))
    try:
        weights = example["fetch"](example["MODEL"], "model.safetensors")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    path = str(tmp_path / "blobs.png")
    picture.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize((400, 300)).save(path)
    model, config = example["load"]()
    x = example["prepare"](path, config["pretrained_cfg"])
    theirs = runpy.run_path(str(ROOT / "bench/peers/torch_resnet.py"))["load"](weights)
    want = theirs(torch.tensor(x).movedim(-1, 1)).detach().numpy()
    np.testing.assert_allclose(nv.compile(model)(x), want, rtol=0, atol=1e-3)
    example["main"]([path, "--model", str(weights.parent)])
    best = int(want.argmax())
    assert capsys.readouterr().out.splitlines()[0].endswith(example["class_names"](config).get(best, f"class {best}"))
