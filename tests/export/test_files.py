"""Names, large models, and what is refused."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from helpers import run_python

import nuvec as nv
from nuvec import nn
from nuvec._onnx import writing

X = np.ones((2, 3), np.float32)


def names(ports):
    return [port.name for port in ports if not port.name.startswith("/")]


def test_weights_are_named_by_their_paths_and_a_tie_is_stored_once(export):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    graph = export(net, X).model.graph
    assert (names(graph.input), names(graph.output)) == (["x"], ["output"])
    assert sorted(names(graph.initializer)) == ["layers.0.bias", "layers.0.weight", "layers.1.bias"]
    stored = next(x for x in graph.initializer if x.name == "layers.0.weight")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), net[0].weight)


def test_trees_name_the_inputs_and_the_outputs(export):
    class Result(NamedTuple):
        logits: nv.Array
        states: list

    def f(batch, scale, unused):
        return Result(batch["ids"] * scale, [batch["mask"], batch["mask"]])

    model = export(f, {"ids": X, "mask": X > 0}, 2.0, X, dynamic_axes={0: [0]})
    assert names(model.model.graph.input) == ["batch.ids", "batch.mask", "unused"]
    assert names(model.model.graph.output) == ["logits", "states.0", "states.1"]
    assert model({"ids": X[:1], "mask": X[:1] > 0}, X)[0].tolist() == [[2, 2, 2]]


def test_any_name_stays_text_and_distinct(export):
    keys = ["x", "", "/Add", 'a"b\n{}', "é", "\udc80", 1, "1"]
    model = export(lambda x: {key: x + number for number, key in enumerate(keys)}, X)
    assert len({port.name for port in model.model.graph.output} | {"x"}) == len(keys) + 1
    assert [y[0, 0] for y in model(X)] == list(range(1, len(keys) + 1))


def test_a_complex_array_has_an_axis_for_its_parts(export):
    z, weight = np.array([1 + 2j, 3j]), nv.array(np.array([1j, 2]))
    assert export(lambda z: z * weight, z)(z)[0].tolist() == [[-2, 1], [0, 6]]


def test_large_weights_go_to_a_file_that_is_replaced_with_the_model(export, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 10_000)
    x = np.ones((1, 64), np.float32)
    for _ in range(2):
        net = nn.Sequential(nn.Linear(64, 33, bias=False), nn.Linear(33, 64, bias=False))
        want = x @ np.asarray(net[0].weight).T @ np.asarray(net[1].weight).T
        np.testing.assert_allclose(export(net, x)(x)[0], want, atol=1e-5)
        assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
        assert (tmp_path / "model.onnx").stat().st_size < 2000
    (tmp_path / "model.onnx").rename(tmp_path / "kept.onnx")
    export(net, x)
    export(nv.abs, x)
    assert len(list(tmp_path.glob("*.data"))) == 1
    onnx.checker.check_model(tmp_path / "kept.onnx")


@pytest.mark.long
def test_a_model_of_over_2_gb(tmp_path):
    import onnxruntime

    table = nv.array(np.arange(1 << 19, dtype=np.float32)[:, None] + np.zeros(1100, np.float32))
    nv.export_onnx(tmp_path / "large.onnx", lambda ids: table[ids], np.array([0]))
    onnx.checker.check_model(tmp_path / "large.onnx", full_check=True)
    (row,) = onnxruntime.InferenceSession(tmp_path / "large.onnx").run(None, {"ids": np.array([-1])})
    assert (row == (1 << 19) - 1).all()


def test_a_write_that_fails_leaves_the_old_model(tmp_path, monkeypatch):
    nv.export_onnx(path := tmp_path / "model.onnx", nv.abs, X)
    before = path.read_bytes()

    def fill_the_disk(file, *rest):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(writing, "_append", fill_the_disk)
    with pytest.raises(nv.Error, match=r"export_onnx: .*model.onnx: No space left"):
        nv.export_onnx(path, nn.Linear(3, 1000), X)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def printing(x):
    zeros, is_low = nv.zeros_like(x), x <= 0
    nv.debug.print("{}", x)
    return nv.where(is_low, zeros, x)


REFUSED = {
    "draws from the global random key": lambda path: nv.export_onnx(path, nn.Dropout(0.5), X),
    r"changes .*running_mean.* eval\(\)": lambda path: nv.export_onnx(path, nn.BatchNorm(3), X),
    "no op for a callback; .*test_files.py": lambda path: nv.export_onnx(path, printing, X),
    "no op for a callback": lambda path: nv.export_onnx(path, lambda x: nv.pure_callback(np.sin, x, x), X),
    "must return an array": lambda path: nv.export_onnx(path, lambda x: 1.0, X),
    "names axis 2 of input 0": lambda path: nv.export_onnx(path, nv.abs, X, dynamic_axes={0: [2]}),
    "names input 1": lambda path: nv.export_onnx(path, nv.abs, X, dynamic_axes={1: [0]}),
    "must be the file's path": lambda path: nv.export_onnx(nv.abs, X),
    "No such file": lambda path: nv.export_onnx(path / "absent" / "model.onnx", nv.abs, X),
    "inside grad": lambda path: nv.grad(lambda x: nv.export_onnx(path, nv.abs, x))(1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause_and_writes_nothing(message, tmp_path):
    with pytest.raises(nv.Error, match=f"export_onnx: .*{message}"):
        REFUSED[message](tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_without_onnx_the_error_says_what_to_install(tmp_path):
    script = f"""
import sys
sys.modules["onnx"] = None
import nuvec as nv
try:
    nv.export_onnx({str(tmp_path / "model.onnx")!r}, nv.abs, nv.ones(2))
except ImportError as error:
    print(error)
"""
    assert "pip install 'nuvec[onnx]'" in run_python(script)
