"""PyTorch's modules give their outputs here too, with their weights from a dict, a .pt file and safetensors."""

import io
import json

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec import nn

torch = pytest.importorskip("torch")
tn, save_file = torch.nn, pytest.importorskip("safetensors.torch").save_file
SOURCES = "dict", "pt", "safetensors"
AS_TORCH = {"norm_first": False, "bias": True}


def disturbed(module):
    """Biases and statistics start as zeros and ones, which would hide a mix-up."""
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("running_var") else tensor.normal_(0, 0.4)
    return module.eval().requires_grad_(False)


def stored(module, source, folder):
    file = folder / f"weights.{source}"
    if source == "dict":
        return module.state_dict()
    torch.save(module.state_dict(), file) if source == "pt" else save_file(module.state_dict(), file)
    return file


def first(result):
    return result[0] if isinstance(result, tuple) else result


def check(make, theirs, shapes, folder, channels_first=False):
    theirs, inputs = disturbed(theirs), [torch.randn(shape) for shape in shapes]
    models = [make().load_weights(stored(theirs, source, folder), layout="torch").eval() for source in SOURCES]
    models.append(nv.load(folder / "weights.pt", like=nv.eval_shape(make), layout="torch").eval())
    for model in models[1:]:
        assert_same(nv.tree.leaves(model), nv.tree.leaves(models[0]))
    want = first(theirs(*(x.movedim(-1, 1) if channels_first else x for x in inputs)))
    got = first(models[0](*(x.numpy() for x in inputs)))
    np.testing.assert_allclose(got, want.movedim(1, -1) if channels_first else want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 3, 1), (4, 6, 2), (9, 9, 3), (3, 6, 3)])
def test_convolutions(tmp_path, kind, rank, inputs, outputs, groups):
    def make(library=nn):
        window = 3 if inputs == outputs else (2, 3, 4)[:rank]
        return getattr(library, f"{kind}{rank}d")(inputs, outputs, window, 2, 1, groups=groups)

    check(make, make(tn), [(2, *[5] * rank, inputs)], tmp_path, channels_first=True)


def classifier(library, norm2d, norm1d):
    features = library.Sequential(library.Conv2d(3, 4, 3), norm2d(4), library.ReLU(), library.MaxPool2d(2))
    head = library.Sequential(
        library.Flatten(), norm1d(24), library.PReLU(24), library.Dropout(), library.Linear(24, 5)
    )
    return library.Sequential(features, head, library.PReLU(), library.Linear(5, 2))


def pooled(library):
    return library.Sequential(
        library.Conv2d(3, 4, 3), library.AdaptiveAvgPool2d(1), library.Flatten(), library.Linear(4, 2)
    )


IMAGE_LAYERS = {
    "batch norm": (lambda: nn.BatchNorm(3), tn.BatchNorm2d(3)),
    "plain batch norm": (lambda: nn.BatchNorm(3, affine=False), tn.BatchNorm2d(3, affine=False)),
    "group norm": (lambda: nn.GroupNorm(1, 3), tn.GroupNorm(1, 3)),
    "instance norm": (lambda: nn.InstanceNorm(3, affine=True), tn.InstanceNorm2d(3, affine=True)),
    "prelu": (lambda: nn.PReLU(3), tn.PReLU(3)),
    "flatten": (lambda: classifier(nn, nn.BatchNorm, nn.BatchNorm), classifier(tn, tn.BatchNorm2d, tn.BatchNorm1d)),
    "global pooling": (lambda: pooled(nn), pooled(tn)),
    "pixel shuffle": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.PixelShuffle(2)),
        tn.Sequential(tn.Conv2d(3, 8, 3), tn.PixelShuffle(2)),
    ),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_layers_on_images(tmp_path, name):
    check(*IMAGE_LAYERS[name], [(2, 6, 8, 3)], tmp_path, channels_first=True)


def encoder_layer(**options):
    return tn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options)


def without_last_norm():
    stack = nn.TransformerEncoder(2, 8, 2, 12, **AS_TORCH)
    stack.ln = nn.Identity()
    return stack


X, MEMORY = (2, 5, 8), (2, 7, 8)
TOKEN_LAYERS = {
    "linear": (lambda: nn.Linear(8, 8), tn.Linear(8, 8), [X]),
    "bilinear": (lambda: nn.Bilinear(8, 8, 3), tn.Bilinear(8, 8, 3), [X, X]),
    "oblong bilinear": (lambda: nn.Bilinear(8, 4, 3), tn.Bilinear(8, 4, 3), [X, (2, 5, 4)]),
    "layer norm": (lambda: nn.LayerNorm(8), tn.LayerNorm(8), [X]),
    "rms norm": (lambda: nn.RMSNorm(8), tn.RMSNorm(8), [X]),
    "attention": (
        lambda: nn.MultiHeadAttention(8, 2, bias=True),
        tn.MultiheadAttention(8, 2, batch_first=True),
        [X, MEMORY, MEMORY],
    ),
    "attention without bias": (
        lambda: nn.MultiHeadAttention(8, 2),
        tn.MultiheadAttention(8, 2, bias=False, batch_first=True),
        [X, MEMORY, MEMORY],
    ),
    "attention to other sizes": (
        lambda: nn.MultiHeadAttention(8, 2, key_input_dims=3, value_input_dims=4, bias=True),
        tn.MultiheadAttention(8, 2, kdim=3, vdim=4, batch_first=True),
        [X, (2, 7, 3), (2, 7, 4)],
    ),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(8, 2, 12, **AS_TORCH), encoder_layer(), [X]),
    "decoder layer": (
        lambda: nn.TransformerDecoderLayer(8, 2, 12, activation=nn.gelu, bias=True),
        tn.TransformerDecoderLayer(8, 2, 12, activation="gelu", norm_first=True, batch_first=True),
        [X, MEMORY],
    ),
    "encoder without a last norm": (without_last_norm, tn.TransformerEncoder(encoder_layer(), 2), [X]),
    "transformer": (
        lambda: nn.Transformer(8, 2, 2, 2, 12, **AS_TORCH),
        tn.Transformer(8, 2, 2, 2, 12, batch_first=True),
        [MEMORY, X],
    ),
    "transformer without bias": (
        lambda: nn.Transformer(8, 2, 2, 2, 12, norm_first=False),
        tn.Transformer(8, 2, 2, 2, 12, batch_first=True, bias=False),
        [MEMORY, X],
    ),
    "twelve in a row": (
        lambda: nn.Sequential(*(nn.Linear(8, 8) if n % 2 else nv.tanh for n in range(12))),
        tn.Sequential(*(tn.Linear(8, 8) if n % 2 else tn.Tanh() for n in range(12))),
        [X],
    ),
}


@pytest.mark.parametrize("name", TOKEN_LAYERS)
def test_layers_on_tokens(tmp_path, name):
    check(*TOKEN_LAYERS[name], tmp_path)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers_and_cells(tmp_path, kind, bias):
    for options in ({}, {"num_layers": 3, "bidirectional": True}):
        theirs = getattr(tn, kind)(8, 4, bias=bias, batch_first=True, **options)
        check(lambda options=options: getattr(nn, kind)(8, 4, bias, **options), theirs, [X], tmp_path)
    cell = f"{kind}Cell"
    check(lambda: getattr(nn, cell)(8, 4, bias), getattr(tn, cell)(8, 4, bias), [(2, 8)], tmp_path)


@nv.define
class Tied(nn.Module):
    table: nn.Embedding
    blocks: list
    head: nn.Linear

    def __init__(self):
        self.table, self.head = nn.Embedding(7, 3, padding_idx=0), nn.Linear(3, 7, bias=False)
        self.head.weight, self.blocks = self.table.weight, [nn.Conv1d(3, 3, 3, padding=1)] * 2

    def __call__(self, tokens):
        return self.head(self.blocks[1](self.blocks[0](self.table(tokens))))


def test_ties_inside_a_checkpoint_of_a_run(tmp_path):
    conv, tokens = tn.Conv1d(3, 3, 3, padding=1), torch.tensor([[1, 0, 6, 2]])
    theirs = tn.ModuleDict({"table": tn.Embedding(7, 3), "blocks": tn.ModuleList([conv] * 2), "head": tn.Linear(3, 7)})
    theirs.head.weight, theirs.head.bias = theirs.table.weight, None
    run = {
        "net": theirs.state_dict(keep_vars=True),
        "epoch": 4,
        "opt": torch.optim.Adam(conv.parameters()).state_dict(),
    }
    torch.save(run, tmp_path / "run.pth")
    want = theirs.head(conv(conv(theirs.table(tokens).mT)).mT).detach()
    loaded = nv.load(tmp_path / "run.pth", like={"net": Tied(), "epoch": 0}, rename={"opt": None}, layout="torch")
    assert loaded["epoch"] == 4 and nv.load(tmp_path / "run.pth")["opt.param_groups.0.betas.1"] == 0.999
    others = [Tied().load_weights(source, layout="torch", prefix="net") for source in (run, tmp_path / "run.pth")]
    theirs.table.weight.detach().zero_()  # ours are copies
    for model in (loaded["net"], *others):
        np.testing.assert_allclose(model(tokens.numpy()), want, atol=1e-5)
        assert model.head.weight is model.table.weight


def test_a_linear_layer_loads_under_its_adapter():
    theirs, x = disturbed(tn.Linear(3, 4)), torch.ones(3)
    with pytest.warns(nv.PartialLoadWarning, match="lora_a"):
        ours = nn.LoRA(nn.Linear(3, 4), rank=2).load_weights(theirs.state_dict(), strict=False, layout="torch")
    np.testing.assert_allclose(ours(x.numpy()), theirs(x), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_load_into_their_own_dtype_and_float32(tmp_path, dtype):
    theirs = tn.LSTM(3, 4).to(getattr(torch, dtype)).requires_grad_(False)
    for ours in (dtype, "float32"):
        lstm = nn.LSTM(3, 4, dtype=ours).load_weights(stored(theirs, "pt", tmp_path), layout="torch")
        want = theirs.bias_ih_l0.to(getattr(torch, ours)) + theirs.bias_hh_l0
        np.testing.assert_array_equal(lstm.bias.astype(nv.float32), want.float())


@pytest.mark.parametrize("source", SOURCES)
def test_the_layout_must_be_stated_where_it_matters(tmp_path, source):
    for ours, theirs in [
        (nn.Conv2d(3, 8, 3), tn.Conv2d(3, 8, 3)),
        (nn.Conv2d(3, 8, 5), tn.Conv2d(3, 8, 5)),
        (nn.Bilinear(2, 2, 3), tn.Bilinear(2, 2, 3)),
        (nn.GRU(2, 3), tn.GRU(2, 3)),
    ]:
        with pytest.raises(nv.Error, match="pass layout='torch'"):
            ours.load_weights(stored(theirs, source, tmp_path), strict=False)
    theirs = tn.Linear(3, 3)
    ours = nn.Linear(3, 3).load_weights(stored(theirs, source, tmp_path))
    np.testing.assert_array_equal(ours.weight, theirs.weight.detach())


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (nn.TransformerEncoder(2, 8, 2, 12, **AS_TORCH), tn.TransformerEncoder(encoder_layer(), 2), "nn.Identity"),
        (nn.TransformerEncoderLayer(8, 2, 12), encoder_layer(), r"attention\.query_proj\.bias"),
        (nn.MultiHeadAttention(8, 2, bias=True), tn.MultiheadAttention(8, 2, add_bias_kv=True), "bias_k"),
        (nn.LSTM(3, 4), tn.LSTM(3, 4, 2), "weight_ih_l1"),
        (nn.LSTM(3, 4), tn.LSTM(3, 4, bidirectional=True), "weight_ih_l0_reverse"),
        (nn.LSTM(3, 4), tn.LSTM(3, 4, proj_size=2), "weight_hr_l0"),
        (nn.InstanceNorm(3, affine=True), tn.InstanceNorm1d(3, affine=True, track_running_stats=True), "running_mean"),
        (nn.Conv2d(3, 4, 3), tn.Linear(3, 4), "shape"),
    ],
)
def test_what_our_layer_lacks_is_named(tmp_path, ours, theirs, message):
    for source in SOURCES:
        with pytest.raises(nv.Error, match=message):
            ours.load_weights(stored(theirs, source, tmp_path), layout="torch")


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_dtype_and_view_comes_from_a_path_a_folder_and_an_open_file(tmp_path, is_zip):
    grid = torch.tensor([[0, 1, 2], [3, 64, 5]])
    names = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
    saved = {name: grid.T.contiguous().to(getattr(torch, name)).T for name in names}
    want = {name: nv.array(grid.tolist()).astype(name) for name in names}
    saved |= {"sparse": grid.to_sparse(), "scalar": grid[1, 1], "conjugate": torch.tensor([1j]).conj(), "name": "x"}
    want |= {"sparse": want["int64"], "scalar": nv.array(64), "conjugate": nv.array([complex(0, -1)]), "name": "x"}
    if is_zip:
        saved["float8"], want["float8"] = grid.to(torch.float8_e4m3fn), want["float32"]
    torch.save(saved, file := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    for source in (file, tmp_path, io.BytesIO(file.read_bytes())):
        assert_same(dict(sorted(nv.load(source).items())), dict(sorted(want.items())))
    torch.save(grid, file)
    assert_same(nv.load(file), want["int64"])


def test_shards_of_pytorchs_format_load_by_their_index(tmp_path):
    weights = tn.Conv1d(2, 3, 2).state_dict()
    shards = {name: f"pytorch_model-0000{number}-of-00002.bin" for number, name in enumerate(weights, 1)}
    for name, shard in shards.items():
        torch.save({name: weights[name]}, tmp_path / shard)
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for source in (index, tmp_path):
        ours = nn.Conv1d(2, 3, 2).load_weights(source, layout="torch")
        np.testing.assert_array_equal(ours.weight, weights["weight"].movedim(1, -1))
        np.testing.assert_array_equal(ours.bias, weights["bias"])
    (tmp_path / shards["bias"]).unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        nv.load(tmp_path)


def test_a_lazily_negated_tensor_keeps_its_sign():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert nv.from_dlpack(negated).tolist() == nv.compile(lambda x: x)(negated).tolist() == [-2]


def test_a_whole_model_and_a_damaged_file_are_refused(tmp_path):
    torch.save(tn.Linear(2, 2), file := tmp_path / "model.pt")
    with pytest.raises(nv.Error, match=r"model\.pt.*state_dict\(\)"):
        nv.load(file)
    for damaged in (file.read_bytes()[:-40], b"", b"version https://git-lfs"):
        file.write_bytes(damaged)
        with pytest.raises(nv.Error, match=r"model\.pt.*damaged"):
            nv.load(file)
