"""Folders with several checkpoints, and saves beside other saves, loads and training steps."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest
import safetensors.numpy
from helpers import posix_only

import nuvec as nv
from nuvec import optim
from nuvec._frontend.files import staging

INDEX = "model.safetensors.index.json"


def save_shards(path, number):
    nv.save(path, [np.full(2, number), np.full(2, number)], max_shard_size=1)


def number_in(path):
    (number,) = {value for x in nv.load(path).values() for value in x.tolist()}
    return number


@pytest.mark.parametrize(("older", "newer"), list(permutations([INDEX, "model.safetensors"])))
def test_a_folder_gives_its_newest_checkpoint_even_after_a_copy(tmp_path, older, newer):
    for number, name in enumerate((older, newer)):
        nv.save(tmp_path / name, [np.full(1, number)])
    assert number_in(tmp_path) == 1
    os.utime(tmp_path / newer, (0, 0))
    assert number_in(tmp_path) == 1


def test_another_tools_checkpoint_goes_by_its_time_on_the_disk(tmp_path):
    save_shards(tmp_path / INDEX, 0)
    os.utime(tmp_path / INDEX, (20, 20))
    safetensors.numpy.save_file({"0": np.ones(1)}, theirs := tmp_path / "model.safetensors")
    assert number_in(tmp_path) == 1
    os.utime(theirs, (10, 10))
    assert number_in(tmp_path) == 0
    os.utime(theirs, (20, 20))
    with pytest.raises(ValueError, match="equally new; name the one"):
        nv.load(tmp_path)


def test_shard_names_are_never_reused(tmp_path):
    names = []
    for number in range(4):
        save_shards(tmp_path / INDEX, number)
        names += tmp_path.glob("*.safetensors")
    assert len(set(names)) == len(names) == 8


@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_a_copy_of_an_index_keeps_its_shards_until_it_is_replaced(tmp_path, copy):
    last, best = tmp_path / INDEX, tmp_path / f"best-{INDEX}"
    save_shards(last, 0)
    copy(last, best)
    for number in (1, 2):
        save_shards(last, number)
    assert (number_in(best), number_in(last)) == (0, 2)
    save_shards(best, 3)
    assert len(os.listdir(tmp_path)) == 6


@posix_only
def test_saving_through_a_link_keeps_the_shards_with_their_index(tmp_path):
    link, index = tmp_path / f"latest-{INDEX}", tmp_path / "run" / INDEX
    index.parent.mkdir()
    save_shards(index, 0)
    link.symlink_to(index)
    save_shards(link, 1)
    assert number_in(link) == number_in(index) == 1 and len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_a_save_that_another_overtakes_removes_that_ones_shards(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        save_shards(tmp_path / INDEX, 1)
        staging._seal(*arguments)

    save_shards(tmp_path / INDEX, 0)
    monkeypatch.setattr(staging, "_seal", overtaken)
    save_shards(tmp_path / INDEX, 2)
    assert number_in(tmp_path) == 2 and len(os.listdir(tmp_path)) == 3


@posix_only
@pytest.mark.parametrize(("name", "count"), [(INDEX, 3), ("model.safetensors", 1)])
def test_savers_that_race_leave_no_litter_and_each_load_gets_one_save(tmp_path, name, count, quick_switches):
    def work(number):
        for _ in range(10):
            nv.save(tmp_path / name, [np.full(number, number)] * 2, max_shard_size=1 if name == INDEX else None)
            assert number_in(tmp_path / name) in range(1, 5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert len(os.listdir(tmp_path)) == count


@pytest.mark.parametrize("way", [nv.compile_mut, lambda f: f], ids=["compiled", "uncompiled"])
def test_a_save_beside_a_running_step_holds_one_step(tmp_path, way, quick_switches):
    weights, stop = {name: nv.zeros(20000) for name in "abc"}, threading.Event()
    state, grads = (weights, optim.SGD(1.0)), nv.tree.map(lambda x: x - 1, weights)
    step = way(lambda state, grads: state[1].update(state[0], grads))

    def train():
        while not stop.is_set():
            step(state, grads)
            nv.eval(state)

    step(state, grads)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(15):
                nv.save(tmp_path / "run.safetensors", state)
                saved = safetensors.numpy.load_file(tmp_path / "run.safetensors")
                assert all((saved[f"0.{name}"] == saved["1.step"]).all() for name in "abc")
                nv.savez(tmp_path / "weights.npz", **weights)
                with np.load(tmp_path / "weights.npz") as saved:
                    assert len(np.unique([saved[name] for name in "abc"])) == 1
        finally:
            stop.set()
        training.result()
