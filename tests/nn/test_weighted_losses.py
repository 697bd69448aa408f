"""What weights or skips examples, and CTC, against NumPy. tests/peers has their gradients against PyTorch's."""

from itertools import groupby, product

import numpy as np
import pytest
from helpers import assert_same, close
from scipy.special import log_expit, log_softmax

import nuvec as nv
from nuvec import nn
from nuvec.nn import losses

X = np.random.default_rng(0).standard_normal((4, 3))
LOG_P, BY_CLASS, LABELS = log_softmax(X, -1), np.array([0.5, 2, 3]), np.array([2, 0, -100, 2])


def test_weights_of_classes():
    chances = np.exp(LOG_P[::-1])

    @nv.compile
    def results(x, labels):
        options = {"class_weights": BY_CLASS, "ignore_index": -100}
        return (
            losses.cross_entropy(x, labels, **options),
            losses.nll_loss(nv.log_softmax(x), labels, **options),
            losses.cross_entropy(x, labels, label_smoothing=1.0, **options),
            losses.cross_entropy(x, chances, class_weights=BY_CLASS),
            losses.binary_cross_entropy(x, chances, pos_weight=BY_CLASS),
            losses.binary_cross_entropy(nv.sigmoid(x), chances, with_logits=False, pos_weight=BY_CLASS),
        )

    by_label = -(3 * LOG_P[0, 2] + 0.5 * LOG_P[1, 0] + 3 * LOG_P[3, 2]) / 6.5
    smooth, soft = -(LOG_P[[0, 1, 3]] * BY_CLASS).sum() / 3 / 6.5, -(chances * BY_CLASS * LOG_P).sum() / 4
    binary = -(BY_CLASS * chances * log_expit(X) + (1 - chances) * log_expit(-X)).mean()
    close(np.array(results(X, LABELS)), [by_label, by_label, smooth, soft, binary, binary])
    assert results(X, np.full(4, -100))[0] == 0


def all_paths(log_p, target):
    """The loss and its gradient, from every path that spells the target."""
    total, visits = 0.0, np.zeros(X.shape)
    for path in product(range(3), repeat=len(log_p)):
        if [label for label, _ in groupby(path) if label] == target:
            chance = np.exp(log_p[range(len(path)), path].sum())
            total += chance
            visits[range(len(path)), path] += chance
    return (-np.log(total), -visits / total) if total else (np.inf, visits)


def test_ctc_loss_sums_over_all_paths():
    cases = [(4, [1, 1]), (3, [2, 1]), (4, []), (2, [1, 1]), (0, [])]
    log_p = np.array([np.where(np.arange(4)[:, None] < steps, LOG_P, np.nan) for steps, _ in cases])
    labels = np.array([[*target, -100, -100][:2] for _, target in cases])
    lengths = np.array([(steps, len(target)) for steps, target in cases]).T
    each = nv.compile(nv.vmap(nv.value_and_grad(lambda *args: losses.ctc_loss(*args, reduction="sum"))))
    for *got, (steps, target) in zip(*each(log_p, labels, *lengths), cases, strict=True):
        for mine, want in zip(got, all_paths(LOG_P[:steps], target), strict=True):
            close(mine, want)
    with pytest.raises(IndexError, match="ctc_loss: label 0 is the blank"):
        nv.eval(each(log_p, labels * 0, *lengths))


def test_the_padding_row_is_zero_and_gets_no_gradient():
    table = nn.Embedding(3, 2, padding_idx=-2)
    grads = nv.grad(lambda table: table(np.array([1, 0, -2, 0])).sum())(table)
    assert table.weight[1].tolist() == [0, 0] and grads.weight[:, 0].tolist() == [2, 0, 0]


def test_functional_dropout_is_the_layers():
    nv.random.seed(0)
    want = nn.Dropout(0.25)(X)
    nv.random.seed(0)
    assert_same(nn.dropout(X, 0.25), want)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.cross_entropy(X, LABELS % 3, class_weights=np.ones(4)), r"class_weights needs shape \(3,\)"),
        (lambda: losses.ctc_loss(np.zeros((4, 2, 3)), [[1], [2]]), "ctc_loss: .* batch first"),
        (lambda: losses.ctc_loss(X, [1], blank=3), "blank must be one of the 3"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "padding_idx 3 is outside"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
