import errno
import json
import os
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, posix_only

import nuvec as nv
from nuvec import nn, optim

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["run.safetensors", "run.npz"])
def path(request, tmp_path):
    return tmp_path / request.param


def foreign_save(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)


def foreign_load(path):
    if path.suffix != ".npz":
        return safetensors.numpy.load_file(path)
    with np.load(path) as archive:
        return dict(archive)


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_equal(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(np.asarray(got[name]), np.asarray(want[name]), strict=True, err_msg=name)


def test_every_dtype_passes_to_and_from_other_tools(path):
    arrays = {name: GRID.astype(name)[0] for name in DTYPES} | {"empty": np.ones((0, 3)), "scalar": np.array(-0.0)}
    nv.save(path, {name: nv.array(x) for name, x in arrays.items()})
    assert_equal(foreign_load(path), arrays)
    assert list(nv.load(path)) == list(arrays)
    foreign_save(path, arrays)
    assert_equal(nv.load(path), arrays)


def test_npy_holds_one_array(tmp_path):
    file = tmp_path / "x.npy"
    nv.save(file, nv.array(GRID))
    np.testing.assert_array_equal(np.load(file), GRID, strict=True)
    np.save(file, np.asfortranarray(GRID).astype(">f4"))
    assert_same(nv.load(str(file)), nv.array(GRID))
    assert isinstance(nv.load(file, like=nv.Param(GRID)), nv.Param)
    with pytest.raises(ValueError, match="one array and no tree"):
        nv.save(file, {"x": GRID})


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "x.npy", "x.safetensors.index.json"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "complex128"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_halves_and_complex_numbers_keep_their_bits(tmp_path, name, dtype):
    values = np.array([[1.5, -0.0, np.inf], [3e-8, -2.25, np.nan]]) * (1 - 2j if "complex" in dtype else 1)
    for x in (nv.array(values.astype(dtype)).T, nv.ones((), dtype), nv.ones((0, 2), dtype)):
        nv.save(tmp_path / name, x)
        loaded = nv.load(tmp_path / name)
        assert_same(loaded if name == "x.npy" else loaded[""], x)


def test_bfloat16_from_another_tool_widens_into_float32(tmp_path):
    file, header = tmp_path / "half.safetensors", {"b": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}
    write_raw(file, header, np.float32(-2.5).tobytes()[2:])
    assert nv.load(file)["b"].dtype == nv.bfloat16
    assert_equal(nv.load(file, like={"b": nv.zeros(1)}), {"b": np.float32([-2.5])})


def test_plain_values_come_back_with_their_types(path):
    plain = {"epoch": 3, "best": float("inf"), "zero": -0.0, "done": True, "note": 'é "x"\n', "big": 10**30}
    nv.save(path, {"w": GRID, **plain})
    like = {"w": nv.zeros((2, 3)), "epoch": 0, "best": None, "zero": 1.0, "done": False, "note": "", "big": 0}
    for loaded in (nv.load(path), nv.load(path, like=like)):
        assert_same(loaded.pop("w"), nv.array(GRID))
        assert repr(loaded) == repr(plain)
    assert like["epoch"] == 0 and not like["w"].any()


def test_settings_come_from_the_file_and_code_modes_and_freezing_from_like(path):
    saved = nn.Sequential(nn.Linear(2, 2), nn.relu, nn.Dropout(0.25))
    nv.save(path, saved)
    assert list(nv.load(path)) == nv.tree.paths(saved)
    loaded = nv.load(path, like=nn.Sequential(nn.Linear(2, 2), nn.relu, nn.Dropout()).eval().freeze())
    assert_same(loaded, saved)
    assert loaded.layers[1] is nn.relu and loaded.layers[2].p == 0.25
    assert not loaded.training and not loaded.trainable_parameters()


@nv.define
class Language(nn.Module):
    embed: nn.Embedding
    out: nn.Linear

    @classmethod
    def new(cls, tied=True):
        model = cls(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
        model.out.weight = model.embed.weight if tied else model.out.weight
        return model


@pytest.mark.parametrize("tied", [True, False])
def test_ties_and_lazy_slots_survive_and_training_goes_on_as_before(path, tied):
    def step(model, opt):
        tokens = np.array([0, 2, 3])
        opt.update(model, nv.grad(lambda m: nn.losses.cross_entropy(m.out(m.embed(tokens)), tokens))(model))

    state, like = (Language.new(), optim.Adam(0.1)), (Language.new(tied), optim.Adam(0.5))
    step(*state)
    nv.save(path, state)
    loaded = nv.load(path, like=like)
    assert loaded[0].out.weight is loaded[0].embed.weight
    assert nv.tree.structure(loaded) == nv.tree.structure(state)
    step(*state)
    step(*loaded)
    assert_same(loaded, state)
    assert like[1].m == {}


def test_a_layer_that_is_used_twice_loads_into_both_places(path):
    layer = nn.Linear(2, 2)
    nv.save(path, [layer, layer])
    first, second = nv.load(path, like=[nn.Linear(2, 2), nn.Linear(2, 2)])
    assert first.weight is second.weight
    assert_same(first, layer)


def test_another_tools_file_fills_a_tie_from_either_name_unless_they_differ(path):
    table = np.ones((4, 3), np.float32)
    for arrays in ({"out.weight": table}, {"embed.weight": table, "out.weight": table}):
        foreign_save(path, arrays)
        assert_same(nv.load(path, like=Language.new()).embed.weight, nv.array(table))
    foreign_save(path, {"embed.weight": table, "out.weight": table * 2})
    with pytest.raises(ValueError, match="differ, but `like` ties them"):
        nv.load(path, like=Language.new())


def test_strict_loading_lists_what_does_not_match(path):
    nv.save(path, {"a": GRID.astype(np.float64), "extra": GRID})
    like = {"a": nv.zeros((2, 3)), "new": nv.ones(1)}
    with pytest.raises(ValueError, match="lacks 'new', and `like` has no place for 'extra'"):
        nv.load(path, like=like)
    with pytest.raises(ValueError, match="tensor 'a' is float64"):
        nv.load(path, like={"a": like["a"], "extra": like["a"]})
    with pytest.raises(ValueError, match=r"tensor 'a' has shape \(2, 3\), but `like` has \(3, 2\)"):
        nv.load(path, like={"a": nv.zeros((3, 2))}, strict=False)
    with pytest.warns(nv.PartialLoadWarning, match="'new'.*'extra'") as caught:
        assert_same(nv.load(path, like=like, strict=False), {"a": nv.array(GRID), "new": nv.ones(1)})
    assert (caught[0].message.missing, caught[0].message.unexpected) == (["new"], ["extra"])
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="nothing matches"):
        nv.load(path, like={"model": like}, strict=False)


def test_like_needs_no_values(path):
    layer = nn.Linear(2, 3)
    nv.save(path, layer)
    assert_same(nv.load(path, like=nv.eval_shape(lambda: nn.Linear(2, 3))), layer)


def test_a_file_cut_at_any_byte_is_refused_by_name(path):
    nv.save(path, {"w": GRID, "epoch": 1})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(nv.Error, match=path.name):
            nv.load(path)


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({}, 7, "cut short.*not fully covered"),
        ({}, 9, "damaged.*not fully covered"),
        ({"shape": [3]}, 8, "damaged.*invalid shape"),
        ({"shape": [-2]}, 8, "damaged.*-2"),
        ({"shape": [0, 10**30], "data_offsets": [0, 0]}, 0, "damaged.*expected usize"),
        ({"data_offsets": [4, 12]}, 12, "damaged.*offset for tensor `w`"),
        ({"dtype": "F4", "shape": [16]}, 8, "tensor 'w' has dtype F4"),
    ],
)
def test_a_damaged_header_is_refused_with_the_cause(tmp_path, changes, size, message):
    file = tmp_path / "bad.safetensors"
    write_raw(file, {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}, bytes(size))
    with pytest.raises(ValueError, match=rf"bad\.safetensors: .*{message}"):
        nv.load(file)


def test_a_newer_format_is_refused(path):
    nv.save(path, {"w": GRID})
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "a") as archive:
            assert archive.comment == b"nuvec.version=3"
            archive.comment = b"nuvec.version=4"
    else:
        path.write_bytes(path.read_bytes().replace(b'"nuvec.version":"3"', b'"nuvec.version":"4"'))
    with pytest.raises(ValueError, match=r"format version 4.*upgrade nuvec"):
        nv.load(path)


@pytest.mark.parametrize("array", [np.array([{}], object), np.array(["text"])])
def test_pickled_and_text_arrays_are_refused(tmp_path, array):
    np.savez(tmp_path / "odd.npz", w=array)
    with pytest.raises(ValueError, match=r"odd\.npz: tensor 'w'"):
        nv.load(tmp_path / "odd.npz")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    nv.save(path, {"w": GRID})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=f"{path.name}: No space left"):
        nv.save(path, {"w": GRID * 2})
    assert list(path.parent.iterdir()) == [path]
    assert_equal(nv.load(path), {"w": GRID})


@posix_only
def test_saving_again_keeps_the_files_mode_and_links_to_it(path):
    link = path.with_stem("latest")
    nv.save(path, {"w": GRID})
    path.chmod(0o600)
    link.symlink_to(path)
    nv.save(link, {"v": GRID})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and list(nv.load(path)) == ["v"]


def test_odd_keys_stay_text(path):
    arrays = {"../up": GRID, 'a "b"/c': GRID, "x.npy": GRID, "é": GRID}
    nv.save(path, arrays)
    assert_equal(nv.load(path), arrays)


@pytest.mark.parametrize(
    ("name", "tree", "kind", "message"),
    [
        ("x.npz", {"a.b": GRID, "a": {"b": GRID}}, ValueError, "two entries of the tree have the path 'a.b'"),
        ("x.npz", {1: GRID, "1": 2}, ValueError, "the path '1'"),
        ("x.npz", {"seen": {1, 2}}, TypeError, "'seen' is a set"),
        ("x.npz", {"a\0b": GRID}, ValueError, "cannot hold the name"),
        ("x.safetensors", {"__metadata__": GRID}, ValueError, "reserves the name"),
        ("x.npy", {"": GRID, "epoch": 1}, ValueError, "one array and no tree"),
        ("x\0.npz", GRID, ValueError, "is no path"),
        ("x.pkl", GRID, ValueError, "must end in"),
        ("absent/x.npz", GRID, FileNotFoundError, "x.npz"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, name, tree, kind, message):
    with pytest.raises(kind, match=message) as caught:
        nv.save(tmp_path / name, tree)
    assert isinstance(caught.value, nv.Error) and not list(tmp_path.iterdir())


def test_a_missing_file_and_swapped_arguments_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        nv.load(path)
    with pytest.raises(TypeError, match="first argument must be the file's path"):
        nv.save({"w": GRID}, path)


def test_numpy_and_mlx_ways_to_save(tmp_path):
    for save in (nv.savez, nv.savez_compressed):
        save(tmp_path / save.__name__, GRID, zeros=nv.zeros(1000), file=[1, 2])
        with np.load(tmp_path / f"{save.__name__}.npz") as found:
            assert found.files == ["arr_0", "zeros", "file"] and found["file"].tolist() == [1, 2]
    assert (tmp_path / "savez_compressed.npz").stat().st_size < 1000 < (tmp_path / "savez.npz").stat().st_size
    nv.save_safetensors(tmp_path / "weights", {"w": GRID}, {"licence": "MIT"})
    arrays, metadata = nv.load(tmp_path / "weights.safetensors", return_metadata=True)
    assert arrays["w"].tolist() == GRID.tolist() and metadata == {"format": "pt", "licence": "MIT"}
    with pytest.raises(ValueError, match="arr_0"):
        nv.savez(tmp_path / "twice", GRID, arr_0=GRID)
    with pytest.raises(ValueError, match="reserved"):
        nv.save_safetensors(tmp_path / "weights", {}, {"nuvec.ties": "{}"})
