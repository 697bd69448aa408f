from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import autograd
from nuvec._backends.cpu.backend import CpuBackend
from nuvec._compiler.language import CustomCall
from nuvec._compiler.planner import make_plan
from nuvec._core.graph.tape import trace
from nuvec.nn import fused_attention
from nuvec.nn.attention import MultiHeadAttention
from nuvec.nn.attention import scaled_dot_product_attention as attention
from nuvec.nn.blockwise import Visible, running_sums
from nuvec.nn.fused_attention import fused_sums
from nuvec.nn.kv_cache import KVCache
from nuvec.nn.rope import RoPE


def dense_attention(q, k, v, mask=None, causal=False, window=None):
    """The definition, in float64."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], k.shape[-2] - q.shape[-2], bool), scores, -np.inf)
    if window:
        apart = np.arange(k.shape[-2]) - np.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None]
        scores = np.where(abs(apart) < window, scores, -np.inf)
    weights = np.exp(scores)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def inputs(queries, keys, kv_heads=2):
    return noise(2, 4, queries, 8), noise(2, kv_heads, keys, 8, seed=1), noise(2, kv_heads, keys, 6, seed=2)


@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "mask_shape", "causal"),
    [
        (5, 7, 4, None, False),
        (7, 5, 1, (7, 5), True),
        (140, 140, 2, (2, 1, 1, 140), False),
        (300, 300, 2, (4, 300, 300), True),
        (400, 260, 2, (400, 1), True),
        (3, 300, 2, None, False),
    ],
)
def test_attention_follows_its_definition(queries, keys, kv_heads, mask_shape, causal):
    q, k, v = inputs(queries, keys, kv_heads)
    additive = None if mask_shape is None else np.asarray(noise(*mask_shape))
    for mask in [None] if additive is None else [additive, additive > -0.5]:
        got = attention(q, k, v, mask=mask, causal=causal)
        np.testing.assert_allclose(got, dense_attention(q, k, v, mask, causal), atol=3e-6)


@pytest.mark.parametrize("tokens", [6, 270])
def test_derivatives_match_finite_differences(tokens):
    q, k, v, bias = (noise(*shape, dtype=np.float64, seed=i) for i, shape in enumerate([(tokens, 3)] * 3 + [(tokens,)]))
    nv.testing.check_gradients(lambda q, k, v, bias: attention(q, k, v, mask=bias, causal=True), q, k, v, bias, order=1)


def test_the_gradient_can_be_differentiated_and_mapped():
    q, k, v = (noise(heads, 6, 3, dtype=np.float64, seed=i) for i, heads in enumerate((2, 1, 1)))
    nv.testing.check_gradients(partial(attention, causal=True), q, k, v, order=2)
    gradient = nv.grad(lambda k, q: attention(q, k, v[0], causal=True).square().sum())
    assert_same(nv.vmap(gradient, (None, 0))(k[0], q), nv.stack([gradient(k[0], row) for row in q]))


def test_a_row_has_the_same_bits_alone_mapped_and_compiled():
    def causal(q, k, v):
        return attention(q, k, v, mask="causal")

    q, k, v = inputs(300, 300)
    whole = causal(q, k, v)
    assert_same(causal(q[1:], k[1:], v[1:]), whole[1:])
    assert_same(causal(q[:, :, :9], k[:, :, :9], v[:, :, :9]), whole[:, :, :9])
    assert_same(nv.vmap(causal)(q, k, v), whole)
    assert_same(nv.compile(causal)(q, k, v), whole)


def test_memory_is_linear_in_the_length_forward_and_backward():
    def bytes_needed(tokens):
        gradient = nv.grad(lambda x: attention(x, x, x, mask="causal").sum())
        tape = trace("test", [nv.zeros((tokens, 16))._type], lambda xs: [gradient(nv.Array._of(xs[0]))._read()]).tape
        return make_plan(tape).arena_bytes

    assert bytes_needed(16384) < min(4.2 * bytes_needed(4096), 16384**2 * 4 / 20)


@pytest.mark.parametrize("capacity", [12, 300])
def test_decoding_with_a_cache_has_the_bits_of_the_whole_sequence_and_one_trace_for_each_shape(capacity):
    layer, x = MultiHeadAttention(16, 4, num_kv_heads=2, rope=RoPE(4)), noise(2, capacity, 16)
    step, cache = nv.compile_mut(lambda cache, x: layer(x, mask="causal", cache=cache)), layer.make_cache(2, capacity)
    parts = [step(cache, x[:, :5]), *(step(cache, x[:, i : i + 1]) for i in range(5, capacity))]
    assert_same(nv.concatenate(parts, 1), layer(x, mask="causal"))
    assert step.cache_info().misses == 2
    before = nv.tree.map(np.array, cache)
    for full in (step, step.__wrapped__):
        with pytest.raises(IndexError, match=f"cache is full: it holds {capacity} of {capacity} tokens"):
            full(cache, x[:, :1])
        assert_same(cache, before)
    cache.reset()
    assert_same(step(cache, x[:, :5]), parts[0])


@pytest.mark.parametrize("way", [nv.compile_mut, lambda f: f])
def test_a_write_does_not_copy_the_cache(way):
    step, cache = way(lambda cache, x: attention(x, x, x, cache=cache)), KVCache(1, 2, 1000, 8)
    places = set()
    for seed in range(4):
        step(cache, noise(1, 2, 1, 8, seed=seed)).eval()
        places.add((np.asarray(cache.keys).ctypes.data, np.asarray(cache.values).ctypes.data))
    assert len(places) == 1 and cache.offset == 4


def test_halves_are_computed_in_float32():
    q, k, v = (x.astype(nv.bfloat16) for x in inputs(5, 7))
    assert_same(attention(q, k, v), attention(*(x.astype(nv.float32) for x in (q, k, v))).astype(nv.bfloat16))


def test_a_mask_hides_padding_in_a_cache():
    q, k, v = inputs(1, 7)
    cache, mask = KVCache(2, 2, 200, 8, 6), np.arange(7) > 1
    cache.append(k[:, :, :6], v[:, :, :6])
    with pytest.raises(ValueError, match="covers 6 keys, but the cache has 7"):
        attention(q, k[:, :, 6:], v[:, :, 6:], mask=mask[:6], cache=cache)
    got = attention(q, k[:, :, 6:], v[:, :, 6:], mask=mask, cache=cache)
    np.testing.assert_allclose(got, dense_attention(q, k[:, :, 2:], v[:, :, 2:]), atol=1e-6)


def test_no_keys_or_no_visible_key_give_zeros_and_no_gradient():
    q, k, v = inputs(5, 7)
    assert_same(attention(q, k[:, :, :0], v[:, :, :0]), nv.zeros((2, 4, 5, 6)))
    assert_same(attention(q, k, v, mask=False), nv.zeros((2, 4, 5, 6)))
    assert not nv.grad(lambda q: attention(q, k, v, mask=-np.inf).sum())(q).any()


@pytest.mark.parametrize("traditional", [False, True])
def test_rope_multiplies_pairs_by_complex_phases(traditional):
    x, offsets = noise(2, 3, 5, 7), np.array([3, 100_000])
    first, second = ([0, 2], [1, 3]) if traditional else ([0, 1], [2, 3])
    want = np.array(x, np.float64)
    angles = (offsets[:, None, None, None] + np.arange(5)[:, None]) * 0.5 * 100.0 ** -np.array([0, 0.5])
    turned = (want[..., first] + 1j * want[..., second]) * np.exp(1j * angles)
    want[..., first], want[..., second] = turned.real, turned.imag
    rope = RoPE(4, traditional, base=100, scale=0.5)
    np.testing.assert_allclose(nv.compile(rope)(x, offsets), want, atol=1e-6)
    np.testing.assert_allclose(rope(x[0, 0], 3), want[0, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(*inputs(2, 2, kv_heads=3)), "kv_heads divides heads"),
        (lambda: attention(*inputs(2, 3), mask=np.ones((3, 2), bool)), r"mask of shape \(3, 2\)"),
        (lambda: attention(*inputs(2, 3), mask=np.ones((2, 3), int)), "must be bool"),
        (lambda: attention(*inputs(2, 3), mask="casual"), "array or 'causal'"),
        (lambda: attention(*inputs(2, 3), cache=KVCache(1, 2, 9, 8)), r"keys of shape \(1, 2, 3, 8\)"),
        (lambda: attention(*inputs(2, 3), window=0), "window"),
        (lambda: attention(*inputs(2, 3), dropout=1.5), "dropout"),
        (lambda: MultiHeadAttention(10, 4), "4 heads must divide dims 10"),
        (lambda: RoPE(3), "must be even"),
        (lambda: RoPE(4)(nv.ones((2, 3, 4)), nv.arange(3)), "offset of shape"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


@pytest.mark.parametrize(("capacity", "kept"), [(8, 2), (300, 127), (300, 130)])
def test_dropped_tokens_leave_nothing_behind(capacity, kept):
    q, k, v = (noise(1, 2, kept + 1, 4, seed=seed) for seed in range(3))
    cache = KVCache(1, 2, capacity, 4)
    cache.append(k[:, :, :kept], v[:, :, :kept])
    cache.append(nv.full((1, 2, 5, 4), np.nan), nv.full((1, 2, 5, 4), np.inf))
    cache.offset -= 5

    def last_token(cache, q):
        return attention(q, k[:, :, kept:], v[:, :, kept:], mask="causal", cache=cache)

    def with_slope(cache, q):
        return nv.value_and_grad(lambda pair: last_token(*pair).sum())((cache, q))

    total, (_, slope) = nv.compile_mut(with_slope)(cache, q[:, :, kept:])
    np.testing.assert_allclose(total, dense_attention(q[:, :, kept:], k, v).sum(), atol=1e-5)
    np.testing.assert_allclose(slope, nv.grad(lambda q: attention(q, k, v).sum())(q[:, :, kept:]), atol=1e-5)


@pytest.mark.parametrize("is_additive", [False, True])
def test_masked_padding_may_hold_nan(is_additive):
    q, k, v = noise(2, 4, 3, 4), noise(2, 2, 5, 4, seed=1), noise(2, 2, 5, 4, seed=2)
    shown = (np.arange(5) < np.array([[3], [4]]))[:, None, None]
    mask = np.where(shown, 0, -np.inf).astype(np.float32) if is_additive else shown
    padded = [nv.where(shown.mT, x, np.nan) for x in (k, v)]
    got = nv.compile(lambda *given: attention(*given, mask=mask))(q, *padded)
    np.testing.assert_allclose(got, dense_attention(q, k, v, mask), atol=1e-5)


def results_of_kernels_and_definition(monkeypatch, q, k, v, **options):
    """In both passes. Without kernels, attention runs block by block, as it does on a GPU."""

    def both(nodes):
        result, pull_back = nv.vjp(partial(attention, **options), *map(nv.Array._of, nodes))
        return [x._read() for x in (result, *pull_back(result))]

    (tape, captured, _), results = trace("test", [x._type for x in (q, k, v)], both), []
    arrays = [np.asarray(x) for x in (q, k, v, *map(nv.Array._of, captured))]
    for has_kernels in (True, False):
        monkeypatch.setattr(
            fused_attention, "preferences", lambda _, has=has_kernels: SimpleNamespace(tiles_chains=has)
        )
        program = CpuBackend().compile(tape, [x.strides for x in arrays])
        assert any(isinstance(step, CustomCall) for step in program.plan.steps) == has_kernels
        results.append(list(map(nv.array, program.run(arrays))))
    assert_same(*results)
    return results[0]


def assert_kernels_follow_the_definition(*arguments, **options):
    assert all(nv.isfinite(x).all() for x in results_of_kernels_and_definition(*arguments, **options))


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_query_that_sees_nothing_may_hold_nan(dropout):
    """With dropout, or a gradient for the mask, the derivative is not the kernel's."""

    def loss(q, k, v, mask):
        nv.random.seed(0)
        return attention(q, k, v, mask=mask, dropout=dropout).sum()

    q, k, v = inputs(5, 5)
    mask = np.where(np.arange(5)[:, None] == 3, -np.inf, np.zeros((5, 5))).astype(np.float32)
    clean = nv.grad(loss, (0, 1, 2, 3))(q, k, v, mask)
    q[..., 3, 0] = np.nan
    for got, want in zip(nv.grad(loss, (0, 1, 2, 3))(q, k, v, mask), clean, strict=True):
        np.testing.assert_array_equal(got, want)


def test_with_dropout_a_spoiled_row_spares_the_keys_that_it_does_not_see():
    @nv.compile
    def both(q, k, v):
        with nv.random.using(nv.random.key(0)):
            result, pull_back = nv.vjp(partial(attention, causal=True, window=9, dropout=0.1), q, k, v)
        return result, *pull_back(result)

    shown, (q, k, v) = np.tri(140, dtype=bool) & ~np.tri(140, k=-9, dtype=bool), inputs(140, 140)
    clean = both(q, k, v)
    q[..., 10, 0], k[..., 130, 7] = np.nan, np.inf  # the rows that see that key start in an earlier block
    rows = shown[:, 130] | (np.arange(140) == 10)
    keys, found = shown[rows].any(0), both(q, k, v)
    for got, want, is_spoiled in zip(found, clean, (rows, rows, keys, keys), strict=True):
        np.testing.assert_array_equal(np.array(got)[..., ~is_spoiled, :], np.array(want)[..., ~is_spoiled, :])
    assert np.isnan(np.array(found[0])[..., rows, :]).all() and np.isnan(np.array(found[3])[..., 2:11, :]).mean() > 0.9


@pytest.mark.parametrize("is_additive", [False, True])
def test_what_is_not_finite_reaches_only_the_rows_that_see_it(is_additive, monkeypatch):
    shown = np.tri(140, dtype=bool) & ~np.tri(140, k=-9, dtype=bool)
    options = {"mask": np.where(shown, 0, -np.inf)} if is_additive else {"causal": True, "window": 9}
    q, k, v = inputs(140, 140)
    clean = results_of_kernels_and_definition(monkeypatch, q, k, v, **options)
    q[..., 10, 0], k[..., 50, 7], v[..., 90, 5], v[..., 125, 0] = np.nan, -np.inf, np.inf, np.nan
    rows = shown[:, [50, 90, 125]].any(1) | (np.arange(140) == 10)
    keys = shown[rows].any(0)
    found = results_of_kernels_and_definition(monkeypatch, q, k, v, **options)
    for got, want, is_spoiled in zip(found, clean, (rows, rows, keys, keys), strict=True):
        assert_same(got, nv.where(is_spoiled[:, None], np.nan, want))


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "window"),
    [(700, 700, True, 130), (9, 3, False, 2)],
)
def test_a_sliding_window_hides_distant_keys(queries, keys, causal, window, monkeypatch):
    q, k, v = inputs(queries, keys)
    got = attention(q, k, v, causal=causal, window=window)
    np.testing.assert_allclose(got, dense_attention(q, k, v, None, causal, window), atol=3e-6)
    assert_kernels_follow_the_definition(monkeypatch, q, k, v, causal=causal, window=window)


def test_a_sink_is_a_key_whose_value_is_zero():
    def with_sinks(q, k, v, sinks):
        return nv.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask="causal", sinks=sinks)

    def dense(q, k, v, sinks):
        scores = nv.where(np.tri(7, 5, -2, bool), q @ k.repeat(2, 1).mT, -np.inf)
        scores = nv.concatenate([scores, nv.broadcast_to(sinks[:, None, None], (2, 4, 7, 1))], -1)
        return nv.softmax(scores)[..., :5] @ v.repeat(2, 1)

    arrays = (*inputs(7, 5), nv.array([0.5, -1.0, 200.0, -200.0]))
    (got, pull_back), (want, wanted_pull_back) = (nv.vjp(f, *arrays) for f in (with_sinks, dense))
    for x, y in zip((got, *pull_back(want)), (want, *wanted_pull_back(want)), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5)


def test_a_bad_scale_or_sink_leaves_the_cache_as_it_was():
    cache = KVCache(2, 2, 9, 8, 6)
    for options in ({"scale": np.ones(5)}, {"sinks": np.ones(2)}):
        with pytest.raises(ValueError, match="shape"):
            attention(*inputs(2, 3), cache=cache, **options)
    assert cache.offset == 0


def test_a_window_has_the_gradient_of_its_mask():
    q, k, v = (noise(1, 600, 4, seed=seed) for seed in range(3))
    mask = np.tri(600, dtype=bool) & ~np.tri(600, k=-50, dtype=bool)
    got = nv.grad(lambda x: attention(*x, causal=True, window=50).square().sum())((q, k, v))
    want = nv.grad(lambda x: (nv.softmax(nv.where(mask, x[0] @ x[1].mT / 2, -np.inf)) @ x[2]).square().sum())((q, k, v))
    np.testing.assert_allclose(got, want, atol=3e-5)


@pytest.mark.parametrize(("dtype", "dims"), [(nv.float16, 21), (nv.float64, 1)])
def test_the_kernel_has_the_bits_of_the_definition_in_any_layout(dtype, dims, monkeypatch):
    q, k, v = (noise(2, dims, tokens, seed=tokens).astype(dtype).mT for tokens in (131, 201, 201))
    mask = noise(201, 131).T > -1 if dims > 1 else noise(201) * 1000
    assert_kernels_follow_the_definition(monkeypatch, q, k, v, mask=mask, causal=True)


@pytest.mark.parametrize("window", [None, 20])
def test_each_row_of_a_cache_may_have_its_own_length(window):
    (q, k, v), lengths = inputs(1, 290), [290, 131]
    k, v = (x.astype(nv.bfloat16).astype(nv.float32) for x in (k, v))
    cache = KVCache(2, 2, 300, 8, 6, dtype=nv.bfloat16)
    cache.append(k, v)
    cache.values[1, :, 131:] = np.nan
    visible = Visible(nv.array(lengths).reshape(2, 1, 1, 1, 1), True, window, None)
    arrays = q.reshape(2, 2, 2, 1, 8) * 8**-0.5, cache.keys[:, :, None], cache.values[:, :, None]
    _, total, sums = fused_sums(*arrays, visible)
    assert_same([total, sums], running_sums(*arrays, visible)[1:])
    got = sums / total
    for row, n in enumerate(lengths):
        assert_same(got[row].reshape(4, 1, 6), attention(q[row], k[row, :, :n], v[row, :, :n], window=window))


def test_dropout_zeroes_single_weights_and_scales_the_rest_in_both_passes():
    tokens = 300
    q, k, identity = (
        noise(2, tokens, 4),
        noise(2, tokens, 4, seed=1),
        nv.broadcast_to(nv.eye(tokens), (2, tokens, tokens)),
    )
    weights, pullback = nv.vjp(lambda v: attention(q, k, v, dropout=0.25), identity)
    is_kept = np.asarray(weights != 0)
    assert abs(is_kept.mean() - 0.75) < 0.02 and abs((is_kept[0] == is_kept[1]).mean() - 0.625) < 0.03
    np.testing.assert_allclose(weights, is_kept * dense_attention(q, k, identity) / 0.75, atol=1e-6)
    np.testing.assert_allclose(pullback(identity)[0], weights.mT, atol=1e-6)


def test_a_layer_drops_weights_in_training_only():
    layer, x = MultiHeadAttention(8, 2, dropout=0.5, window=3), noise(5, 8)
    assert not nv.array_equal(layer(x), layer(x))
    got = layer.eval()(x)
    layer.dropout = layer.window = None
    assert_same(got, layer(x, mask=abs(np.arange(5) - np.arange(5)[:, None]) < 3))


def test_a_graph_of_attention_switches_its_dropout_and_is_saved(tmp_path):
    layer, x = MultiHeadAttention(8, 2, dropout=0.5), autograd.tracked(noise(5, 8))
    graph = autograd.Graph([x], layer(x, mask="causal"))
    graph.save(tmp_path / "attention.nvgraph")
    loaded, want = autograd.Graph.load(tmp_path / "attention.nvgraph"), layer.eval()(noise(5, 8), mask="causal")
    assert not np.array_equal(loaded(noise(5, 8)).tolist(), want)
    loaded.eval_mode()
    with autograd.no_grad():
        assert_same(loaded(noise(5, 8)), want)
