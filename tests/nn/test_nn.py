import copy

import numpy as np
import pytest
import scipy.special
from helpers import assert_same, close, noise

import nuvec as nv
from nuvec import nn, optim
from nuvec.nn.losses import binary_cross_entropy, cross_entropy, l1_loss, mse_loss

LOGITS = np.random.default_rng(1).standard_normal((6, 5)) * 3
LABELS = np.array([0, 4, 2, 2, 1, 3])
ONE_HOT = np.eye(5)[LABELS]
LOG_CHANCES = scipy.special.log_softmax(LOGITS, axis=-1)


def wide(x):
    return np.asarray(x, np.float64)


@nv.define
class Mlp(nn.Module):
    hidden: nn.Linear
    out: nn.Linear
    scale: float = nv.field(skip=True, default=1.0)

    def __call__(self, x):
        return self.out(nv.tanh(self.hidden(x))) * self.scale


def train_step(state, x, y):
    model, opt = state
    loss, grads = nv.value_and_grad(lambda m: cross_entropy(m(x), y))(model)
    opt.update(model, grads)
    return loss


def test_a_model_trains_with_the_same_bits_compiled_or_not_and_resumes_from_a_file(tmp_path):
    def new_state():
        return Mlp(nn.Linear(64, 128), nn.Linear(128, 10)), optim.Adam(1e-3)

    state, step = new_state(), nv.compile_mut(train_step)
    state[1].init(state[0])
    twin, x, y = copy.deepcopy(state), np.asarray(noise(32, 64)), np.arange(32) % 10
    losses = [step(state, x, y) for _ in range(5)]
    assert_same(losses, [train_step(twin, x, y) for _ in range(5)])
    assert_same(state, twin)
    assert float(losses[-1]) < float(losses[0])

    nv.save(tmp_path / "run.safetensors", state)
    resumed = nv.load(tmp_path / "run.safetensors", like=new_state())
    assert_same(step(resumed, x, y), step(state, x, y))
    assert_same(resumed, state)
    assert step.cache_info().misses == 1

    with pytest.raises(IndexError, match="label 10 is outside"):
        step(state, x, y + 1)
    assert_same(resumed, state)


def test_parameters_modes_and_freezing():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.relu, nn.BatchNorm(3), nn.Dropout())
    assert list(model.parameters()) == ["layers.0.weight", "layers.2.weight", "layers.2.bias"]
    assert model.parameters()["layers.0.weight"] is model.layers[0].weight
    assert model.layers[2].freeze() is model.layers[2]
    assert list(model.trainable_parameters()) == ["layers.0.weight"]
    assert model.unfreeze().trainable_parameters().keys() == model.parameters().keys()
    assert model.training and not model.eval().layers[3].training
    assert model.train().layers[3].training
    assert not Mlp(nn.Linear(1, 1), nn.Linear(1, 1), training=False).training


def test_arrays_outside_a_modules_fields_are_refused():
    layer = nn.Linear(2, 2)
    layer.gain = nv.Param(nv.ones(2))
    with pytest.raises(nv.Error, match="'gain' holds arrays outside the fields"):
        layer.parameters()


def test_linear_and_its_gradient():
    layer, x = nn.Linear(5, 3, dtype=nv.float64), LOGITS.reshape(2, 3, 5)
    close(layer(x), x @ wide(layer.weight).T + wide(layer.bias))
    grads = nv.grad(lambda m: m(x).sum())(layer)
    close(grads.weight, np.tile(LOGITS.sum(0), (3, 1)))
    close(grads.bias, np.full(3, 6.0))


def test_layers_start_from_the_usual_distributions():
    weight, table = wide(nn.Linear(64, 128).weight), wide(nn.Embedding(128, 64).weight)
    assert weight.shape == (128, 64) and 0.124 < np.abs(weight).max() <= 0.125
    assert abs(table.mean()) < 0.05 and abs(table.std() - 1) < 0.05


def test_layers_follow_the_default_dtype():
    with nv.default_dtype(nv.float64):
        layers = [nn.Linear(2, 2), nn.Embedding(2, 2), nn.LayerNorm(2), nn.BatchNorm(2)]
    assert {leaf.dtype for leaf in nv.tree.leaves(layers)} == {nv.float64}


def test_embedding_adds_the_gradients_of_repeated_rows():
    layer, tokens = nn.Embedding(4, 5, dtype=nv.float64), np.array([[1, 1], [3, 0]])
    close(layer(tokens), wide(layer.weight)[tokens])
    close(layer.as_linear(LOGITS), LOGITS @ wide(layer.weight).T)
    close(nv.grad(lambda m: m(nv.array(tokens)).sum())(layer).weight, np.outer([1, 2, 0, 1], np.ones(5)))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (nn.ReLU(), lambda x: np.maximum(x, 0)),
        (nn.Tanh(), np.tanh),
        (nn.GELU(), lambda x: x * scipy.special.ndtr(x)),
        (nn.GELU("tanh"), lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        (nn.silu, lambda x: x * scipy.special.expit(x)),
        (nn.softplus, lambda x: np.logaddexp(x, 0)),
    ],
    ids=["relu", "tanh", "gelu", "gelu_approx", "silu", "softplus"],
)
def test_activations_and_their_slopes(function, reference):
    x = np.array([-800, -3, -0.5, 1e-3, 2, 800])
    close(function(x), reference(x))
    close(nv.grad(lambda x: function(x).sum())(x), (reference(x + 1e-5) - reference(x - 1e-5)) / 2e-5, 1e-7)


def test_relu_keeps_nan_and_is_flat_at_zero():
    assert np.isnan(float(nn.relu(np.nan)))
    assert float(nv.grad(nn.relu)(0.0)) == 0


def test_dropout_scales_what_it_keeps_and_rests_in_evaluation():
    layer, x = nn.Dropout(0.75), nv.ones(4000)
    first, second = np.asarray(layer(x)), np.asarray(layer(x))
    assert set(first) == {0, 4} and abs(first.mean() - 1) < 0.1 and (first != second).any()
    nv.random.seed(0)
    assert_same(nv.compile(layer)(x), nv.array(first))
    assert_same(layer.eval()(x), x)
    assert_same(nn.Dropout(1)(x), nv.zeros(4000))


def test_layer_norm():
    layer = nn.LayerNorm(5, dtype=nv.float64)
    layer.weight.assign(LOGITS[0])
    layer.bias.assign(LOGITS[1])
    normal = (LOGITS - LOGITS.mean(1, keepdims=True)) / np.sqrt(LOGITS.var(1, keepdims=True) + 1e-5)
    close(layer(LOGITS), normal * LOGITS[0] + LOGITS[1])
    close(nn.LayerNorm(5, affine=False)(LOGITS), normal)


def test_batch_norm_moves_its_statistics_once_per_training_step():
    layer, x = nn.BatchNorm(5, dtype=nv.float64), LOGITS.reshape(2, 3, 5)
    close(copy.deepcopy(layer)(x), (x - LOGITS.mean(0)) / np.sqrt(LOGITS.var(0) + 1e-5))
    nv.compile_mut(lambda layer, x: nv.grad(lambda m: m(x).sum())(layer))(layer, x)
    mean, variance = 0.1 * LOGITS.mean(0), 0.9 + 0.1 * LOGITS.var(0, ddof=1)
    close(layer.eval()(x), (x - mean) / np.sqrt(variance + 1e-5))
    close(layer.running_mean, mean)
    close(layer.running_var, variance)


def test_cross_entropy_reductions_weights_and_axis():
    each = -(ONE_HOT * LOG_CHANCES).sum(1)
    close(cross_entropy(LOGITS, LABELS), each.mean())
    close(cross_entropy(LOGITS, LABELS.astype(np.uint8), reduction="sum"), each.sum())
    close(cross_entropy(LOGITS.T, LABELS.tolist(), axis=0, reduction="none"), each)
    close(cross_entropy(LOGITS, LABELS, weights=np.arange(6.0)), (each * np.arange(6)).mean())
    close(cross_entropy(LOGITS[1], 4), each[1])


def test_cross_entropy_with_smoothing_and_ignored_labels():
    labels, kept = np.where(LABELS == 2, -100, LABELS), LABELS != 2
    smooth = 0.8 * ONE_HOT + 0.2 / 5
    loss, grad = nv.value_and_grad(cross_entropy)(LOGITS, labels, label_smoothing=0.2, ignore_index=-100)
    close(loss, -(smooth * LOG_CHANCES).sum(1)[kept].mean())
    close(grad, (np.exp(LOG_CHANCES) - smooth) * kept[:, None] / 4)
    close(cross_entropy(LOGITS, np.full(6, 3), ignore_index=3), 0.0)


def test_cross_entropy_with_probabilities():
    chances = scipy.special.softmax(LOGITS[::-1], axis=-1)
    loss, (for_logits, for_targets) = nv.value_and_grad(cross_entropy, (0, 1))(LOGITS, chances)
    close(loss, -(chances * LOG_CHANCES).sum(1).mean())
    close(for_logits, (np.exp(LOG_CHANCES) - chances) / 6)
    close(for_targets, -LOG_CHANCES / 6)


@pytest.mark.parametrize("targets", [np.array([0]), np.array([[1, 0, 0]], np.float32)])
def test_cross_entropy_with_huge_and_masked_logits(targets):
    loss, grad = nv.value_and_grad(cross_entropy)(nv.array([[1e30, 1e30, -np.inf]]), targets)
    close(loss, np.log(2), 1e-6)
    close(grad, [[-0.5, 0.5, 0]], 1e-6)


@pytest.mark.parametrize("label", [-1, -100, 5])
@pytest.mark.parametrize(
    "f",
    [cross_entropy, nv.grad(cross_entropy), nv.vmap(cross_entropy), lambda x, y: cross_entropy(x, y, ignore_index=-7)],
    ids=["loss", "grad", "vmap", "ignoring"],
)
def test_a_label_outside_the_classes_raises(f, label):
    labels = np.array([0, 1, 2, label, 3, 4])
    for call, given in ((f, labels), (f, nv.array(labels)), (nv.compile(f), labels)):
        with pytest.raises(IndexError, match=f"cross_entropy: label {label} is outside the classes 0 to 4"):
            call(LOGITS, given).eval()


def test_cross_entropy_and_its_gradient_pass_over_the_logits_at_most_twice():
    text = nv.compile(nv.value_and_grad(cross_entropy)).explain(noise(64, 100), np.arange(64))
    assert 1 <= text.count("over (64, 100)") <= 2
    assert "scatter" not in text and "gather" not in text


def test_regression_losses():
    close(mse_loss(LOGITS, ONE_HOT), ((LOGITS - ONE_HOT) ** 2).mean())
    close(l1_loss(LOGITS, ONE_HOT, reduction="none"), np.abs(LOGITS - ONE_HOT))


def test_binary_cross_entropy():
    chances = scipy.special.expit(LOGITS)
    each = -np.where(ONE_HOT, np.log(chances), np.log1p(-chances))
    close(binary_cross_entropy(LOGITS, ONE_HOT.astype(bool)), each.mean())
    close(binary_cross_entropy(chances, ONE_HOT, with_logits=False, reduction="none"), each)
    close(nv.grad(binary_cross_entropy)(np.array([0.0, 900.0]), np.array([1.0, 0.0])), [-0.25, 0.5])
    loss, grad = nv.value_and_grad(binary_cross_entropy)(np.array([0.0, 1, 0, 1]), [0, 1, 1, 0], with_logits=False)
    close(loss, 50.0)
    assert np.isfinite(np.asarray(grad)).all()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Linear(0, 3), ValueError, "Linear: input_dims must be at least 1"),
        (lambda: nn.Linear(2, 3, dtype=nv.int32), TypeError, "Linear: parameters need a float dtype"),
        (lambda: nn.Linear(2, 3)(LOGITS), ValueError, r"Linear: .* size 2, but its shape is \(6, 5\)"),
        (lambda: nv.tree.stack([nn.Linear(5, 5)] * 5)(LOGITS), ValueError, "under nv.vmap"),
        (lambda: nn.Embedding(3, 2)(np.array([3])), IndexError, "Embedding: index 3"),
        (lambda: nn.Embedding(3, 2)(np.ones(3, bool)), TypeError, "Embedding: needs integer indices"),
        (lambda: nn.LayerNorm(4)(LOGITS), ValueError, "LayerNorm: the input's last axis"),
        (lambda: nn.BatchNorm(5)(LOGITS[:1]), ValueError, "BatchNorm: batch statistics need at least two"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: p must be"),
        (lambda: nn.GELU("quick"), ValueError, "GELU: approx must be"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "Sequential: argument 0 is a list"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "the class ReLU"),
        (lambda: cross_entropy(LOGITS, LABELS[:, None]), ValueError, r"cross_entropy: .* labels of shape \(6,\)"),
        (lambda: cross_entropy(LOGITS, LABELS * 1.0), TypeError, "need integer labels"),
        (lambda: cross_entropy(LOGITS, ONE_HOT, ignore_index=0), ValueError, "ignore_index needs integer labels"),
        (lambda: cross_entropy(LOGITS, LABELS, reduction="avg"), ValueError, "reduction must be"),
        (lambda: cross_entropy(LOGITS, LABELS, label_smoothing=2), ValueError, "label_smoothing must be"),
        (lambda: mse_loss(LOGITS[:, :1], LOGITS[:, 0]), ValueError, r"mse_loss: .*\(6, 1\).*\(6,\)"),
    ],
)
def test_bad_input_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, nv.Error)


def test_complex_inputs_give_a_real_squared_error_and_are_not_normalized():
    z = nv.array([3 + 4j, 1j])
    assert nn.losses.mse_loss(z, nv.zeros(2), reduction="none").tolist() == [25, 1]
    for layer in (nn.LayerNorm(2), nn.RMSNorm(2), nn.GroupNorm(1, 2), nn.InstanceNorm(2), nn.BatchNorm(2)):
        with pytest.raises(TypeError, match="complex"):
            layer(nv.broadcast_to(z, (3, 4, 2)))
