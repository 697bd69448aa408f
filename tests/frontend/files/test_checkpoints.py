"""Whole checkpoints: versions, resuming, parts, shards, and saves that go wrong."""

import json
import os
import re
from http import HTTPMethod
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, noise, posix_only, run_python

import nuvec as nv
from nuvec import nn, optim
from nuvec._frontend.files.contents import VERSION

FIXTURES = Path(__file__).parents[2] / "fixtures"
INDEX = "model.safetensors.index.json"


@pytest.fixture(params=["run.safetensors", "run.npz", INDEX])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("name", ["safetensors", "npz", "safetensors.index.json"])
def test_a_sample_of_each_version_loads(name):
    for version in range(2 if name.endswith("json") else 1, VERSION + 1):
        weight = nv.Param(np.arange(6, dtype=np.float32).reshape(2, 3))
        want = {"weight": weight, "tied": weight, "count": nv.array(7), "flags": nv.array([True, False])}
        if version >= 2:
            want |= {"half": nv.array([1.5, -2], nv.bfloat16), "wave": nv.array([1 + 2j], nv.complex128)}
        like = nv.tree.map(nv.zeros_like, want) | {"tied": nv.Param(weight * 0), "dropout": nn.Dropout()}
        if version >= 3:
            want["opt"], like["opt"] = optim.SGD(optim.linear_schedule(1, 0, 4)), optim.SGD(lambda step: 5.0)
            like |= {"best": 1.0, "method": HTTPMethod.GET}
        loaded = nv.load(FIXTURES / f"version{version}.{name}", like=like | {"epoch": 0, "note": ""})
        assert version < 3 or (loaded["best"], loaded["method"]) == (None, HTTPMethod.PUT)
        assert_same(loaded, want)
        assert (loaded["epoch"], loaded["note"], loaded["dropout"].p) == (3, "é", 0.25)


def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(path):
    def new_run():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout()), optim.AdamW(lambda step: 0.1 / (step + 1))

    @nv.compile_mut
    def step(run):
        model, opt = run
        opt.update(model, nv.grad(lambda m: (m(nv.random.normal((4, 4))) ** 2).sum())(model))

    run = new_run()
    for _ in range(3):
        step(run)
    nv.save(path, (run, nv.random.get_state()))
    for _ in range(3):
        step(run)
    resumed, key = nv.load(path, like=(new_run(), nv.random.get_state()))
    nv.random.set_state(key)
    for _ in range(3):
        step(resumed)
    assert_same(resumed, run)


def test_one_error_lists_every_path_that_does_not_fit(path):
    def named(start, size=1):
        return {f"{start}{number}": nv.zeros(size) for number in range(9)}

    nv.save(path, named("extra") | named("misshapen"))
    with pytest.raises(ValueError, match=path.name) as caught:
        nv.load(path, like=named("missing") | named("misshapen", 2))
    assert all(f"'{name}'" in str(caught.value) for name in named("extra") | named("missing") | named("misshapen"))


def test_a_part_loads_by_prefix_even_if_it_was_saved_as_a_tie(path):
    layer = nn.Linear(2, 3)
    nv.save(path, {"first": layer, "firstly": noise(1), "model": {"again": layer, "epoch": 4}})
    assert_same(nv.load(path, like=nn.Linear(2, 3), prefix="first"), layer)
    loaded = nv.load(path, like={"again": nn.Linear(2, 3), "epoch": 0}, prefix="model.")
    assert_same(loaded["again"], layer)
    assert loaded["epoch"] == 4
    with pytest.raises(ValueError, match="nothing under the prefix 'fir'"):
        nv.load(path, prefix="fir")


def test_a_key_with_a_dot_is_not_taken_for_part_of_a_tie(path):
    tied = nv.Param(noise(2))
    nv.save(path, {"run": (tree := {"a": tied, "b": tied, "a.x": noise(1), "b.x": noise(1, seed=1)})})
    assert_same(nv.load(path, like=nv.tree.map(nv.zeros_like, tree), prefix="run"), tree)


def test_paths_are_renamed_by_a_dict_or_a_function(path):
    tied = nv.Param(noise(2))
    nv.save(path, {"a": {"w": tied, "b": noise(3)}, "ab": noise(4), "head": tied})
    assert list(nv.load(path, rename={"a": "x.y", "a.b": None})) == ["x.y.w", "ab"]
    assert list(nv.load(path, rename={"": "under"})) == ["under.a.w", "under.a.b", "under.ab"]
    like = {"W": nv.Param(nv.zeros(2)), "H": nv.Param(nv.zeros(2))}
    loaded = nv.load(path, like=like, rename={"a.w": "W", "head": "H"}.get)
    assert loaded["W"] is loaded["H"]
    assert_same(loaded["W"], tied)
    with pytest.raises(ValueError, match=r"'a\.b' and 'ab' are both renamed to 'ab'"):
        nv.load(path, rename={"a.b": "ab"})
    with pytest.raises(TypeError, match="must give a string or None"):
        nv.load(path, rename=len)


def save_shards(folder, seed=0):
    tree = {name: noise(size, seed=seed) for name, size in zip("dcba", (4, 4, 20, 4), strict=True)}
    nv.save(folder / INDEX, tree, max_shard_size=32)
    return tree


def test_shards_keep_to_their_size_and_saving_again_leaves_only_the_new_ones(tmp_path):
    save_shards(tmp_path)
    index = json.loads((tmp_path / INDEX).read_text())
    for shard, number in zip(index["weight_map"].values(), (1, 1, 2, 3), strict=True):
        assert re.fullmatch(rf"model-\w+-0000{number}-of-00003\.safetensors", shard)
    assert index["metadata"]["total_size"] == 128
    for seed in (1, 2):
        tree = save_shards(tmp_path, seed)
        assert_same(nv.load(tmp_path), tree)
        assert len(list(tmp_path.iterdir())) == 4
    with pytest.raises(ValueError, match="needs a name ending in"):
        nv.save(tmp_path / "x.safetensors", tree, max_shard_size=32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": "../x.safetensors"}, "not in its folder"),
        ({"a": "/x.safetensors"}, "not in its folder"),
        ({"a": "C:x.safetensors"}, "not in its folder" if os.name == "nt" else "No such file"),
        ({"a": "absent.safetensors"}, r"its shard absent\.safetensors: No such file"),
        ({"a": INDEX}, "its shard .* no safetensors file"),
        ({"a": "d"}, "00003.safetensors lacks tensor 'a'"),
        ({"a": 1}, "damaged or no index"),
        ({"d": None}, r"holds \['d'\], which it does not list"),
    ],
)
def test_an_index_that_disagrees_with_its_shards_is_named(tmp_path, changes, message):
    save_shards(tmp_path)
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    weight_map |= {name: weight_map.get(shard, shard) for name, shard in changes.items()}  # or another tensor's shard
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {k: v for k, v in weight_map.items() if v}}))
    with pytest.raises(nv.Error, match=f"{INDEX}: .*{message}"):
        nv.load(tmp_path / INDEX)


def saving_source(path, size):
    options = ", max_shard_size=1" if path.name == INDEX else ""
    tree = f"[nv.full(10, number), nv.full({size}, number)]"
    return f"import nuvec as nv\ndef save(number): nv.save({str(path)!r}, {tree}{options})\n"


@posix_only
def test_a_disk_that_fills_up_halfway_leaves_the_old_checkpoint_and_nothing_else(path):
    nv.save(path, [nv.ones(3)])
    before = set(path.parent.iterdir())
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
    printed = run_python(f"{saving_source(path, 100_000)}{limit}try: save(2)\nexcept OSError as error: print(error)")
    assert f"{path.name}: File too large" in printed
    assert set(path.parent.iterdir()) == before
    assert_same(nv.load(path), {"0": nv.ones(3)})
