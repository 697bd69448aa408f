"""Weights of classes, and CTC, against PyTorch in float64."""

from functools import partial

import numpy as np
import pytest

import nuvec as nv

torch = pytest.importorskip("torch")


def agree_with_torch(own, peer, x):
    given = torch.tensor(x, requires_grad=True)
    want = peer(given)
    want.sum().backward()
    (_, got), slope = nv.compile(nv.value_and_grad(lambda x: (own(x).sum(), own(x)), has_aux=True))(x)
    np.testing.assert_allclose(got, want.detach(), 1e-10, strict=True)
    np.testing.assert_allclose(slope, given.grad, 1e-9, 1e-13, strict=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_weights_of_classes(reduction):
    rng, functional, losses = np.random.default_rng(0), torch.nn.functional, nv.nn.losses
    x, labels, by_class = rng.normal(size=(5, 3)), np.array([2, 0, -100, 1, 2]), np.array([0.5, 0, 3])
    chances, options = rng.dirichlet([1] * 3, 5), {"reduction": reduction}
    for name, targets, more in [
        ("cross_entropy", labels % 3, {}),
        ("cross_entropy", labels, {"ignore_index": -100, "label_smoothing": 0.2}),
        ("cross_entropy", chances, {"label_smoothing": 0.2}),
        ("nll_loss", labels, {"ignore_index": -100}),
    ]:
        own = partial(getattr(losses, name), targets=targets, class_weights=by_class, **options, **more)
        peer = partial(getattr(functional, name), target=torch.tensor(targets), weight=torch.tensor(by_class))
        agree_with_torch(own, partial(peer, **options, **more), x)
    peer = partial(functional.binary_cross_entropy_with_logits, target=torch.tensor(chances), **options)
    own = partial(losses.binary_cross_entropy, targets=chances, pos_weight=by_class, **options)
    agree_with_torch(own, partial(peer, pos_weight=torch.tensor(by_class)), x * [1, 0, 50])


@pytest.mark.parametrize(("reduction", "blank"), [("mean", 0), ("sum", 4), ("none", 0)])
def test_ctc_loss(reduction, blank):
    """With repeats, an empty target, one that just fits and one that does not."""
    labels = np.array([[1, 1, 2, 3], [2, 3, 2, 1], [1, 2, 3, 3], [3, 3, 3, 1], [2, 2, 2, 2]])
    steps, counts = np.array([9, 6, 4, 5, 6]), np.array([4, 2, 0, 3, 4])
    options = {"blank": blank, "reduction": reduction, "zero_infinity": True}

    def peer(x):
        given = map(torch.tensor, (labels, steps, counts))
        return torch.nn.functional.ctc_loss(x.log_softmax(-1).transpose(0, 1), *given, **options)

    def own(x):
        return nv.nn.losses.ctc_loss(nv.log_softmax(x), labels, steps, counts, **options)

    agree_with_torch(own, peer, 3 * np.random.default_rng(0).normal(size=(5, 9, 5)))
