"""Open binary files stand in for paths."""

import gzip
import io
import os

import numpy as np
import pytest
from helpers import assert_same
from safetensors.numpy import load

import nuvec as nv
from nuvec import nn

TREE = {"w": nv.array([[1.0, 2.0]]), "epoch": 3}


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "x"])
def test_a_file_gets_the_format_of_its_name(tmp_path, name):
    with (path := tmp_path / name).open("wb") as file:
        nv.save(file, TREE)
    assert (np.load(path) if name == "x.npz" else load(path.read_bytes()))["w"].tolist() == [[1, 2]]
    with path.open("rb") as file:
        assert_same(nv.load(file), TREE)
        assert not file.closed


def test_buffers_pipes_and_compressed_files(tmp_path):
    nv.save(buffer := io.BytesIO(), TREE["w"])
    assert (
        np.load(io.BytesIO(buffer.getvalue())).tolist() == nv.load(io.BytesIO(buffer.getvalue())).tolist() == [[1, 2]]
    )
    ends, layer = os.pipe(), nn.Linear(2, 1)
    with open(ends[1], "wb") as pipe:
        layer.save_weights(pipe)
    with open(ends[0], "rb") as pipe:
        assert_same(nn.Linear(2, 1).load_weights(pipe), layer)
    with gzip.open(tmp_path / "x.gz", "wb") as file:
        nv.savez(file, w=TREE["w"])
    with gzip.open(tmp_path / "x.gz") as file:
        assert nv.load(file)["w"].tolist() == [[1, 2]]


def test_a_file_that_cannot_serve_is_named(tmp_path):
    nv.save(path := tmp_path / "x.npz", TREE)
    for mode in ("r", "ab"):
        with path.open(mode) as file, pytest.raises(nv.Error, match=r"x\.npz: it must be open in mode 'rb'"):
            nv.load(file)
    for mode in ("a", "rb"):
        with path.open(mode) as file, pytest.raises(nv.Error, match=r"x\.npz: it must be open in mode 'wb'"):
            nv.save(file, TREE)
    with pytest.raises(nv.Error, match="must be open"):
        nv.load(file)
    for name, message in (("x.pt", "must end in"), ("x.safetensors.index.json", "several files")):
        with (tmp_path / name).open("wb") as file, pytest.raises(nv.Error, match=message):
            nv.save(file, TREE)
    nv.save(buffer := io.BytesIO(), TREE)
    with pytest.raises(nv.Error, match=r"seek\(0\)"):
        nv.load(buffer)
    for whole in (buffer.getvalue(), path.read_bytes()):
        with pytest.raises(nv.Error, match=r"the open file: .*(cut short|cannot be read)"):
            nv.load(io.BytesIO(whole[:-30]))


def test_a_save_is_whole_when_it_returns(tmp_path):
    class ShortWrites(io.FileIO):
        def write(self, data):
            return super().write(data[:50])

    for opened in (ShortWrites, open):
        with opened(path := tmp_path / "x.safetensors", "wb") as file:
            nv.save(file, {"x": nv.arange(100)})
            assert nv.load(path)["x"].tolist() == list(range(100)) and not file.closed
