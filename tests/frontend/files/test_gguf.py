"""GGUF files that the gguf library writes, against its own dequantisation."""

import numpy as np
import pytest

import nuvec as nv
from nuvec._frontend.files import gguf_format

gguf = pytest.importorskip("gguf")
TYPES = gguf.GGMLQuantizationType
WEIGHT = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
NOTES = {"words": ["a", "", "é▁b"], "numbers": [1, -2], "scores": [0.5], "flags": [True, False], "name": "tiny"}


def write(file, tensors, **options):
    writer = gguf.GGUFWriter(file, "llama", **options)
    for key, value in NOTES.items():
        (writer.add_array if isinstance(value, list) else writer.add_string)(key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1"])
def test_each_type_loads_exactly(name, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_format, "_BLOCKS_AT_ONCE", 5)
    stored = gguf.quantize(WEIGHT, TYPES[name])
    arrays, notes = nv.load(write(tmp_path / "m.gguf", {"x.weight": (stored, TYPES[name])}), return_metadata=True)
    if name.startswith("Q"):
        assert list(arrays) == ["x.weight", "x.scales", "x.biases"] and arrays["x.scales"].dtype == nv.float16
        found = nv.dequantize(*arrays.values(), 32, int(name[1]), dtype=nv.float32)
    else:
        (found,) = arrays.values()
        assert found.dtype == {"F32": nv.float32, "F16": nv.float16, "BF16": nv.bfloat16}[name]
    np.testing.assert_array_equal(np.array(found).astype(np.float32), gguf.dequantize(stored, TYPES[name]))
    assert notes == {"general.architecture": "llama", **NOTES}


def test_another_type_is_named_and_can_be_left_out(tmp_path):
    file = write(tmp_path / "m.gguf", {"a": (np.zeros((1, 144), np.uint8), TYPES.Q4_K), "b": (WEIGHT, None)})
    with pytest.raises(nv.Error, match=r"m\.gguf: tensor 'a' has type Q4_K"):
        nv.load(file)
    assert list(nv.load(file, rename={"a": None})) == ["b"]


def test_a_file_that_is_cut_anywhere_gives_an_error_with_its_name(tmp_path):
    data = write(tmp_path / "m.gguf", {"x": (gguf.quantize(WEIGHT[0, 0], TYPES.Q8_0), TYPES.Q8_0)}).read_bytes()
    for size in range(0, len(data) - 32, 3):  # up to the padding
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(nv.Error, match=r"cut\.gguf: it is cut short"):
            nv.load(tmp_path / "cut.gguf")


def test_what_cannot_be_read_exactly_is_refused(tmp_path):
    huge = gguf.quantize(WEIGHT * 1e5, TYPES.Q8_0)
    with pytest.raises(nv.Error, match="too large for float16"):
        nv.load(write(tmp_path / "huge.gguf", {"x": (huge, TYPES.Q8_0)}))
    with pytest.raises(nv.Error, match="big-endian"):
        nv.load(write(tmp_path / "big.gguf", {"x": (WEIGHT, None)}, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(nv.Error, match="must end in one of"):
        nv.save(tmp_path / "new.gguf", {"x": nv.ones(2)})
