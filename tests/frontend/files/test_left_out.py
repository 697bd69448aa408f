"""8-bit floats, and entries that cannot be read but are not wanted."""

import json
import zipfile

import numpy as np
import pytest

import nuvec as nv


def write_raw(path, **tensors):
    header, data = {}, b""
    for name, (code, shape, raw) in tensors.items():
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def float8_values(fraction_bits, bias):
    byte = np.arange(256)
    exponent, fraction = (byte & 127) >> fraction_bits, byte % 2**fraction_bits / 2**fraction_bits
    return np.where(byte < 128, 1, -1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


@pytest.mark.parametrize(
    ("code", "values", "nans", "infinities"),
    [
        ("F8_E4M3", float8_values(3, 7), [127, 255], []),
        ("F8_E5M2", float8_values(2, 15), [125, 126, 127, 253, 254, 255], [124, 252]),
        ("F8_E4M3FNUZ", float8_values(3, 8), [128], []),
        ("F8_E5M2FNUZ", float8_values(2, 16), [128], []),
        ("F8_E8M0", 2.0 ** (np.arange(256) - 127), [255], []),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_8_bit_float_is_widened_exactly(tmp_path, code, values, nans, infinities):
    want = values.copy()
    want[nans] = np.nan
    want[infinities] *= np.inf
    write_raw(path := tmp_path / "q.safetensors", q=(code, [16, 16], bytes(range(256))))
    np.testing.assert_array_equal(np.asarray(nv.load(path)["q"]), want.astype(np.float32).reshape(16, 16), strict=True)
    for dtype in ("bfloat16", "float16"):
        like = {"q": nv.zeros((16, 16), dtype)}
        if (code, dtype) == ("F8_E8M0", "float16"):
            with pytest.raises(ValueError, match="does not fit the float16"):
                nv.load(path, like=like)
        else:
            np.testing.assert_array_equal(np.asarray(nv.load(path, like=like)["q"]).astype(float).ravel(), want)


def packed_floats(folder):
    write_raw(folder / "x.safetensors", odd=("F6_E2M3", [4], bytes(3)), w=("F32", [2], np.ones(2, "<f4").tobytes()))
    return folder / "x.safetensors"


def objects(folder):
    np.savez(folder / "x.npz", odd=np.array([{}], object), w=np.ones(2, np.float32))
    return folder / "x.npz"


def text_member(folder):
    np.savez_compressed(folder / "x.npz", w=np.ones(2, np.float32))
    with zipfile.ZipFile(folder / "x.npz", "a") as archive:
        archive.writestr("odd", "no array")
    return folder / "x.npz"


def damaged(folder):
    nv.save(path := folder / "x.safetensors", {"odd": np.frombuffer(b"marker", np.uint8), "w": nv.ones(2)})
    path.write_bytes(path.read_bytes().replace(b"marker", b"darker"))
    return path


def missing_shard(folder):
    nv.save(path := folder / "x.safetensors.index.json", {"odd": nv.ones(2), "w": nv.ones(2)}, max_shard_size=1)
    min(folder.glob("*.safetensors")).unlink()
    return path


@pytest.mark.parametrize("make", [packed_floats, objects, text_member, damaged, missing_shard])
def test_an_entry_that_is_left_out_blocks_nothing(tmp_path, make):
    path, like = make(tmp_path), {"w": nv.zeros(2)}
    assert nv.load(path, rename={"odd": None})["w"].tolist() == [1, 1]
    assert nv.load(path, like=like["w"], prefix="w").tolist() == [1, 1]
    with pytest.warns(nv.PartialLoadWarning, match="'odd'"):
        assert nv.load(path, like=like, strict=False)["w"].tolist() == [1, 1]
    for wanted in (None, like | {"odd": nv.zeros(6)}):
        with pytest.raises(nv.Error, match=r"tensor 'odd'|No such file"):
            nv.load(path, like=wanted, strict=False)
