"""What decoders need: scaled and per-token RoPE, caches with an offset for each row, and `nv.fast`."""

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn

FREQS = [1.0, 7.5, 300.0]


@pytest.mark.parametrize("traditional", [False, True])
def test_rope_turns_each_token_by_its_position_over_freqs(traditional):
    x, positions = noise(2, 3, 4, 8), np.array([[0, 1, 0, 1], [5, 100_000, 2, 2]])
    first, second = ([0, 2, 4], [1, 3, 5]) if traditional else ([0, 1, 2], [3, 4, 5])
    expected = np.array(x, np.float64)
    angles = (positions[:, None, :, None] + 2) * 0.5 / np.array(FREQS)
    turned = (expected[..., first] + 1j * expected[..., second]) * np.exp(1j * angles)
    expected[..., first], expected[..., second] = turned.real, turned.imag
    found = nn.RoPE(6, traditional, scale=0.5, freqs=FREQS)(x, 2, positions=positions)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    settings = {"traditional": traditional, "base": None, "scale": 0.5, "offset": 2, "positions": positions}
    assert_same(nv.fast.rope(x, 6, freqs=nv.array(FREQS), **settings), found)


def test_the_fast_norms_are_the_layers():
    x, rms, norm = noise(3, 8), nn.RMSNorm(8, 1e-5), nn.LayerNorm(8)
    rms.weight, norm.weight, norm.bias = (noise(8, seed=seed) for seed in (1, 2, 3))
    assert_same(nv.fast.rms_norm(x, rms.weight, 1e-5), rms(x))
    assert_same(nv.fast.layer_norm(x, norm.weight, norm.bias, 1e-5), norm(x))
    assert_same(nv.fast.layer_norm(x, None, None, 1e-5), nn.LayerNorm(8, affine=False)(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.RoPE(8, freqs=FREQS), "each of 4 pairs"),
        (lambda x: nn.RoPE(2, freqs=[0.0]), "above 0"),
        (lambda x: nn.RoPE(8)(x, positions=[0, 1]), "positions of shape"),
        (lambda x: nn.RoPE(8)(x, nv.zeros((2, 4))), "pass positions="),
        (lambda x: nv.fast.rope(x, 6, traditional=False, base=1e4, scale=1, offset=0, freqs=FREQS), "exactly one"),
        (lambda x: nv.fast.rms_norm(x, nv.ones(1), 1e-5), r"weight needs shape \(8,\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(nv.Error, match=message):
        call(nv.ones((2, 4, 8)))


def test_rows_of_different_lengths_have_the_bits_that_they_have_alone():
    layer, x, lengths = nn.MultiHeadAttention(16, 4, num_kv_heads=2, rope=nn.RoPE(4)), noise(3, 140, 16), [130, 1, 127]
    cache = nn.KVCache(3, 2, 133, 4, offset_per_row=True)
    step = nv.compile_mut(lambda cache, x: layer(x, mask="causal", cache=cache))
    step(cache, nv.where(np.arange(130)[:, None] < np.array(lengths)[:, None, None], x[:, :130], np.nan))
    cache.offset -= 130 - nv.array(lengths)
    whole, rows = np.array(nv.compile(layer)(x, mask="causal")), np.arange(3)
    for places in np.arange(3)[:, None] + lengths:
        assert_same(step(cache, np.array(x)[rows, places, None]), whole[rows, places, None])
    with pytest.raises(IndexError, match="holds 133 of 133"):
        step(cache, x[:, :1])
    assert cache.offset.tolist() == [133, 4, 130]


def test_a_large_cache_is_written_in_place_unless_a_view_can_see_it():
    cache, token = nn.KVCache(1, 2, 4096, 16), nv.ones((1, 2, 1, 16))
    address = np.asarray(cache.keys).ctypes.data
    cache.append(token, token)
    view = np.asarray(cache.keys)[0, 0]
    cache.append(token, token)
    assert view.ctypes.data == address and view[:3, 0].tolist() == [1, 0, 0]
    assert cache.keys[0, 0, :3, 0].tolist() == [1, 1, 0]
