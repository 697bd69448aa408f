"""A load gives the run that was saved, or says how `like` differs from it."""

import enum
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, run_python

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import Graph


@pytest.fixture(params=["run.safetensors", "run.npz", "run.safetensors.index.json"])
def path(request, tmp_path):
    return tmp_path / request.param


def prepared(opt):
    opt.init({"w": nv.ones(1)})
    return opt


def in_groups(opt):
    return optim.GradientAccumulation(optim.MultiOptimizer([optim.SGD(0.1), opt], [lambda *_: False]), steps=2)


@pytest.mark.parametrize("wrap", [lambda opt: opt, in_groups], ids=["alone", "wrapped"])
@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        (lambda: optim.RMSprop(0.1), lambda: optim.Adam(0.1), "is RMSprop, but `like` has Adam"),
        (lambda: optim.AdamW(0.1), lambda: optim.Adam(0.1), "is AdamW, but `like` has Adam"),
        (lambda: optim.SGD(optim.cosine_decay(0.1, 9)), lambda: optim.SGD(0.1), "saved with a schedule"),
        (lambda: optim.SGD(lambda step: 0.1), lambda: optim.SGD(0.1), "saved with a schedule"),
    ],
)
def test_another_optimizer_is_refused(path, wrap, saved, like, message):
    opt = wrap(saved())
    nv.save(path, {"run": {"opt": opt}})
    for tree, options in [
        ({"run": {"opt": wrap(like())}}, {}),
        ({"run": {"opt": wrap(like())}}, {"strict": False}),
        (wrap(like()), {"prefix": "run.opt"}),
        ({"adam": wrap(like())}, {"rename": {"run.opt": "adam"}}),
    ]:
        with pytest.raises(ValueError, match=message):
            nv.load(path, like=tree, **options)
    assert_same(nv.load(path, like=wrap(saved()), prefix="run.opt"), opt)


def test_a_file_without_classes_still_shows_another_optimizers_settings():
    file = Path(__file__).parents[2] / "fixtures" / "version2-rmsprop.npz"
    assert list(nv.load(file, like=optim.RMSprop(0.5)).v) == ["w"]
    with pytest.raises(ValueError, match="has the setting 'alpha', but `like` has Adam"):
        nv.load(file, like=optim.Adam(0.1))


def test_an_optimizers_arrays_alone_load_into_it(path):
    nv.save(path, (opt := prepared(optim.Adam(0.1))).state)
    assert_same(nv.load(path, like=optim.Adam(0.5)), opt)


@pytest.mark.parametrize("more", [0, 0.5, True, "", [1], {"patience": 3}])
def test_a_strict_load_refuses_a_missing_number(path, more):
    nv.save(path, {"w": nv.ones(1)})
    with pytest.raises(ValueError, match="it lacks 'more"):
        nv.load(path, like={"w": nv.zeros(1), "more": more})
    with pytest.warns(nv.PartialLoadWarning, match="'more"):
        assert nv.load(path, like={"w": nv.zeros(1), "more": more}, strict=False)["more"] == more


@nv.define
class Plain(nn.Module):
    layer: nn.Linear


@nv.define
class Scaled(Plain):
    scale: float = 0.5
    limit: float | None = nv.field(skip=True, default=2.0)


def test_a_module_needs_its_numbers_unless_only_weights_were_saved(path):
    nv.save(path, saved := Plain(nn.Linear(1, 1)))
    with pytest.raises(ValueError, match="it lacks 'scale', 'limit'"):
        nv.load(path, like=Scaled(nn.Linear(1, 1)))
    nv.save(path, saved.parameters())
    assert_same(nv.load(path, like=Scaled(nn.Linear(1, 1))), saved)


@pytest.mark.parametrize("limit", [None, np.float64(0.1), np.int32(3)])
def test_none_and_numpy_numbers_come_back_as_settings(path, limit):
    nv.save(path, Scaled(nn.Linear(1, 1), None, limit))
    loaded = nv.load(path, like=Scaled(nn.Linear(1, 1)))
    assert (loaded.scale, loaded.limit) == (None, limit)


def test_an_enum_comes_back_as_the_saved_member(path):
    phase, other = enum.Enum("Phase", "WARM_UP TUNE"), enum.Enum("Other", "ONLY")
    nv.save(path, {"phase": phase.TUNE})
    assert nv.load(path, like={"phase": phase.WARM_UP}) == {"phase": phase.TUNE}
    with pytest.raises(ValueError, match="saved as TUNE, which is no member of Other"):
        nv.load(path, like={"phase": other.ONLY})
    with pytest.raises(ValueError, match="no place for 'phase'"):
        nv.load(path, like={"phase": None})


def test_a_strict_load_does_not_round_integers(path):
    nv.save(path, {"small": np.array([2**53]), "large": np.array([2**53 + 1])})
    assert nv.load(path, like=nv.zeros(1, nv.float64), prefix="small").item() == 2**53
    with pytest.raises(ValueError, match="int64, which does not fit the float64"):
        nv.load(path, like=nv.zeros(1, nv.float64), prefix="large")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    layer = nn.Linear(1, 1)
    layer.save_weights(Path("~/model.safetensors.index.json"))
    assert_same(nn.Linear(1, 1).load_weights("~"), layer)
    for save in (nv.savez, nv.savez_compressed, nv.save_safetensors):
        save(f"~/{save.__name__}", nv.ones(1))
        assert list(tmp_path.glob(f"{save.__name__}.*"))
    Graph.trace(layer, nv.ones(1)).save("~/layer.nvgraph")
    assert len(Graph.load("~/layer.nvgraph").weights) == 2 and (tmp_path / "layer.nvgraph").exists()


def test_files_do_not_import_the_optimizers():
    run_python("import sys, nuvec._frontend.files.checkpoints; assert 'nuvec.optim' not in sys.modules")
