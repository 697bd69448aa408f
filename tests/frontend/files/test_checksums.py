"""Damage to our own files is noticed, and a file that another tool changed has a way in."""

import json
import zlib

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same

import nuvec as nv
from nuvec import nn

TREE = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "v": np.array([1, 2], np.int32), "epoch": 1}


def rewrite(path, change, **notes):
    """As a converter would: new tensors under the old metadata."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    safetensors.numpy.save_file(change(tensors), path, metadata | notes)


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run.safetensors.index.json"])
def test_any_damaged_byte_gives_an_error_or_what_was_saved(tmp_path, name):
    nv.save(path := tmp_path / name, TREE | {"dropout": nn.Dropout(0.25)})
    rng = np.random.default_rng(0)
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for position, bit in enumerate(rng.integers(8, size=len(whole))):
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << bit]) + whole[position + 1 :])
            try:
                entries = nv.load(path)
            except nv.Error as error:
                assert name in str(error)
            else:
                assert entries["epoch"] == 1
                assert_same({key: entries[key] for key in "wv"}, {key: TREE[key] for key in "wv"})
                assert nv.load(path, like=TREE | {"dropout": nn.Dropout()})["dropout"].p == 0.25
        file.write_bytes(whole)


def test_the_checksums_are_as_the_manual_describes_them(tmp_path):
    nv.save(path := tmp_path / "run.safetensors", TREE)
    with safetensors.safe_open(path, "numpy") as file:
        sums = json.loads(file.metadata()["nuvec.crc32"])
    assert sums["tensors"]["w"] == zlib.crc32(b"F32[2, 3]" + TREE["w"].tobytes())
    assert sums["metadata"]["nuvec.values"] == zlib.crc32(b'{"epoch": 1}')


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"w": t["w"] * 2},
        lambda t: t | {"w": t["w"].astype(np.float16)},
        lambda t: t | {"w": t["w"].view(np.int32)},
        lambda t: t | {"w": t["w"].reshape(3, 2)},
        lambda t: {"v": t["v"], "weight": t["w"]},
    ],
    ids=["values", "dtype", "same_bytes", "shape", "name"],
)
def test_a_tool_that_changes_tensors_and_keeps_the_metadata(tmp_path, change):
    nv.save(path := tmp_path / "run.safetensors", TREE)
    rewrite(path, change)
    with pytest.raises(ValueError, match=r"run\.safetensors: .*'w'.*another tool.*verify=False"):
        nv.load(path)
    loaded, want = nv.load(path, verify=False), safetensors.numpy.load_file(path)
    assert_same({name: loaded[name] for name in want}, want)


def test_a_tool_may_add_or_drop_tensors_and_add_notes(tmp_path):
    nv.save(path := tmp_path / "run.safetensors", TREE)
    rewrite(path, lambda t: t | {"more": t["v"]}, format="mlx", licence="MIT")
    assert nv.load(path).keys() == {"w", "v", "more", "epoch"}
    rewrite(path, lambda t: {"w": t["w"]})
    assert nv.load(path).keys() == {"w", "epoch"}


def test_changed_metadata_is_named(tmp_path):
    nv.save(path := tmp_path / "run.safetensors", TREE)
    rewrite(path, dict, **{"nuvec.values": '{"epoch": 2}'})
    with pytest.raises(ValueError, match=r"'nuvec\.values' does not match its checksum"):
        nv.load(path)
    assert nv.load(path, verify=False)["epoch"] == 2
