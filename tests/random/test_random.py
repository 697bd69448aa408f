"""Random bits against published vectors, distributions against SciPy, and the handling of keys."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, bits
from op_table.draws import threefry as numpy_threefry
from scipy import special, stats
from ways import both_ways, compiled, uncompiled

import nuvec as nv
from nuvec import random
from nuvec._core.primitives.elementwise import threefry

COUNT = 40_000
SIGNIFICANCE = 1e-4


@pytest.mark.parametrize(
    ("key", "counter", "want"),
    [  # Random123's known answers for Threefry-2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_known_answers(key, counter, want):
    word = threefry(*(nv.array(x, nv.uint32)._read() for x in key + counter), nv.uint64)
    assert divmod(nv.Array._of(word).item(), 2**32) == want
    assert numpy_threefry(np.uint32(key), *counter) == want


CONTINUOUS = {
    "uniform": (lambda: random.uniform(-2, 3, COUNT), stats.uniform(-2, 5)),
    "normal": (lambda: random.normal(COUNT, loc=1, scale=3), stats.norm(1, 3)),
    "normal float64": (lambda: random.normal(COUNT, nv.float64), stats.norm()),
    "gumbel": (lambda: random.gumbel(COUNT), stats.gumbel_r()),
    "laplace": (lambda: random.laplace(COUNT, loc=1, scale=2), stats.laplace(1, 2)),
    "logistic": (lambda: random.logistic(COUNT, loc=1, scale=2), stats.logistic(1, 2)),
    "cauchy": (lambda: random.cauchy(COUNT, loc=1, scale=2), stats.cauchy(1, 2)),
    "exponential": (lambda: random.exponential(COUNT, scale=2), stats.expon(0, 2)),
    "lognormal": (lambda: random.lognormal(COUNT, sigma=0.5), stats.lognorm(0.5)),
    "normal float16": (lambda: random.normal(COUNT, nv.float16), stats.norm()),
    "uniform bfloat16": (lambda: random.uniform(0, 1, COUNT, nv.bfloat16), stats.uniform()),
    "normal complex": (lambda: nv.abs(random.normal(COUNT, nv.complex64)) ** 2, stats.expon()),
    "chisquare": (lambda: random.chisquare(3, COUNT), stats.chi2(3)),
    "t": (lambda: random.t(3, COUNT), stats.t(3)),
    "dirichlet": (lambda: random.dirichlet([0.5, 2, 3], COUNT // 4)[:, 1], stats.beta(2, 3.5)),
    "truncated_normal": (lambda: random.truncated_normal(-1, 2, COUNT), stats.truncnorm(-1, 2)),
    "truncated_normal in a tail": (lambda: random.truncated_normal(5, np.inf, COUNT), stats.truncnorm(5, np.inf)),
    **{f"gamma {a}": (lambda a=a: random.gamma(a, COUNT), stats.gamma(a)) for a in (0.2, 1, 2.5, 1e4)},
    **{
        f"beta {a} {b}": (lambda a=a, b=b: random.beta(a, b, COUNT), stats.beta(a, b)) for a, b in [(0.3, 0.9), (2, 50)]
    },
}
LOGITS = [0.0, -np.inf, 2.0, 1.0]
DISCRETE = {
    "bernoulli": (lambda: random.bernoulli(0.3, COUNT), stats.bernoulli(0.3)),
    "randint": (lambda: random.randint(-3, 8, COUNT), stats.randint(-3, 8)),
    "bits": (lambda: random.bits(COUNT, nv.uint8), stats.randint(0, 256)),
    "rademacher": (lambda: (random.rademacher(COUNT) + 1) / 2, stats.bernoulli(0.5)),
    "geometric": (lambda: random.geometric(0.2, COUNT), stats.geom(0.2)),
    "choice": (lambda: random.choice(np.arange(3, 9), size=COUNT), stats.randint(3, 9)),
    "choice by weight": (
        lambda: random.choice(4, COUNT, p=np.exp(LOGITS)),
        stats.rv_discrete(values=(range(4), special.softmax(LOGITS))),
    ),
    **{
        f"binomial {n} {p}": (lambda n=n, p=p: random.binomial(n, p, COUNT), stats.binom(n, p))
        for n, p in [(1, 0.5), (30, 0.7), (20, 0.5), (1000, 0.9), (10**9, 1e-3)]
    },
    "categorical": (
        lambda: random.categorical(LOGITS, num_samples=COUNT),
        stats.rv_discrete(values=(range(4), special.softmax(LOGITS))),
    ),
    **{
        f"poisson {lam}": (lambda lam=lam: random.poisson(lam, COUNT), stats.poisson(lam))
        for lam in (0.3, 9.9, 10, 75, 1e9)
    },
}


@pytest.mark.parametrize(("draw", "law"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_continuous_distributions(draw, law):
    assert stats.kstest(np.array(draw(), np.float64), law.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("draw", "law"), DISCRETE.values(), ids=DISCRETE)
def test_discrete_distributions(draw, law):
    """Spreading each value evenly over its step of the distribution function must give uniform numbers."""
    values = np.array(draw(), np.int64)
    below, through = law.cdf(values - 1), law.cdf(values)
    assert (through > below).all()
    assert stats.kstest(np.random.default_rng(0).uniform(below, through), "uniform").pvalue > SIGNIFICANCE


def test_every_permutation_is_as_likely():
    orders = nv.vmap(lambda key: random.permutation(4, key=key))(random.split(random.key(0), 12_000))
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(distinct) == np.arange(4)).all()
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


def test_permuting_an_array():
    x, key = np.arange(12).reshape(2, 6), random.key(1)
    assert random.permutation(x, axis=1, key=key).tolist() == x[:, random.permutation(6, key=key).tolist()].tolist()
    assert [random.permutation(n).tolist() for n in (0, 1)] == [[], [0]]


def test_choice_without_replacement():
    p, keys = np.array([0.5, 0, 0.3, 0.2]), random.split(random.key(0), 6000)
    pairs, counts = np.unique(
        nv.vmap(lambda key: random.choice(4, 2, False, p, key=key))(keys), return_counts=True, axis=0
    )
    chances = p[pairs[:, 0]] * p[pairs[:, 1]] / (1 - p[pairs[:, 0]])
    assert stats.chisquare(counts, chances * len(keys)).pvalue > SIGNIFICANCE
    assert_same(random.choice(500, 3, False, key=keys[0]), random.permutation(500, key=keys[0])[:3])
    assert random.choice(nv.ones((2, 5)), (3, 1), axis=1).shape == (2, 3, 1)


@pytest.mark.parametrize(("method", "corner"), [("svd", 1), ("cholesky", 3)])
def test_multivariate_normal(method, corner):
    mean, cov = np.array([1.0, -2]), np.array([[4.0, -2], [-2, corner]])
    drawn = np.asarray(random.multivariate_normal(mean, cov, (COUNT,), method=method))
    np.testing.assert_allclose([drawn.mean(0), *np.cov(drawn.T)], [mean, *cov], atol=0.12)
    assert random.multivariate_normal(mean, np.stack([cov] * 3), (5, 1), method=method).shape == (5, 3, 2)


def test_a_gamma_draw_moves_with_its_quantile():
    a, key = np.tile([0.05, 0.7, 3, 80, 9e3, 2e4], 10), random.key(4)
    drawn, tangent = nv.jvp(lambda a: random.gamma(a, key=key), [a], [np.ones_like(a)])
    quantile, step = special.gammainc(a, np.asarray(drawn)), 1e-6 * a
    want = (special.gammaincinv(a + step, quantile) - special.gammaincinv(a - step, quantile)) / (2 * step)
    np.testing.assert_allclose(tangent, want, rtol=1e-5)
    np.testing.assert_allclose(nv.compile(nv.grad(lambda a: random.gamma(a, key=key).sum()))(a), want, rtol=1e-5)


def test_the_second_derivative_of_a_gamma_draw():
    def draw(a):
        return random.gamma(a, key=random.key(0))

    a = np.float64(2)
    along = special.gammaincinv(a + np.array([-1e-3, 0, 1e-3]), special.gammainc(a, draw(a).item()))
    assert nv.hessian(draw)(a).item() == pytest.approx(np.diff(along, 2)[0] / 1e-6, rel=1e-4)


def test_the_gradient_of_a_beta_draw_has_the_right_mean():
    gradients = nv.grad(lambda ab: random.beta(ab[0], ab[1], COUNT).mean())(np.array([2.0, 3.0]))
    np.testing.assert_allclose(gradients, [3 / 25, -2 / 25], rtol=0.02)


def test_the_ends_of_ranges():
    assert random.uniform(0, 1, 5000, nv.bfloat16).max().item() < 1
    assert random.binomial([7, 7, 0], [0, 1, 0.5]).tolist() == [0, 7, 0]
    assert random.geometric(1, 3).tolist() == [1, 1, 1]
    assert set(random.uniform(1, 1 + 2**-22, 200).tolist()) == {1, 1 + 2**-23}
    assert random.bernoulli(nv.array([0.0, 1.0]), (500, 2)).sum(0).tolist() == [0, 500]
    assert random.poisson(0, 200).max().item() == 0
    assert not nv.isnan(random.beta(1e-5, 1e-5, 200)).any()
    for low, high, dtype in [(0, 2**64, nv.uint64), (-(2**63), 2**63, nv.int64), (0, 256, nv.uint8)]:
        drawn = random.randint(low, high, 200, dtype).tolist()
        assert low <= min(drawn) < low + (high - low) // 8
        assert high - (high - low) // 8 < max(drawn) < high


def test_shapes_and_dtypes_follow_the_parameters():
    wide, logits = np.ones((2, 1)), nv.zeros((2, 5, 3))
    for x in (random.uniform(wide, nv.ones(3) * 2), random.normal((2, 3), scale=wide), random.beta(wide, nv.ones(3))):
        assert (x.shape, x.dtype) == ((2, 3), nv.float64)
    assert (random.gamma(2).shape, random.gamma(2).dtype, random.gamma(2, 0).shape) == ((), nv.float32, (0,))
    assert (random.poisson([1, 20]).dtype, random.poisson([1, 20], dtype=nv.int16).dtype) == (nv.int64, nv.int16)
    assert random.categorical(logits, axis=1).shape == (2, 3)
    assert random.categorical(logits, num_samples=7).shape == (2, 5, 7)
    assert random.categorical(logits, shape=(4, 2, 5)).shape == (4, 2, 5)


@pytest.mark.parametrize(
    ("name", "args", "options", "builtin"),
    [
        ("uniform", (nv.zeros(3), 1, (2,)), {}, ValueError),
        ("uniform", (), {"dtype": nv.int32}, TypeError),
        ("normal", (-1,), {}, ValueError),
        ("normal", (), {"key": 3}, TypeError),
        ("normal", (), {"key": nv.zeros((2, 2), nv.uint32)}, TypeError),
        ("truncated_normal", (2, 1), {}, ValueError),
        ("bernoulli", (1.5,), {}, ValueError),
        ("randint", (3, 3), {}, ValueError),
        ("randint", (nv.array([0, 4]), 3), {}, ValueError),
        ("randint", (0, 2.5), {}, TypeError),
        ("randint", (0, 300), {"dtype": nv.uint8}, OverflowError),
        ("categorical", ([0.0],), {"shape": (), "num_samples": 2}, ValueError),
        ("gamma", (0,), {}, ValueError),
        ("gamma", (nv.array([1, np.nan]),), {}, ValueError),
        ("beta", (1, np.inf), {}, ValueError),
        ("poisson", (nv.array([1, -1]),), {}, ValueError),
        ("poisson", (1,), {"dtype": nv.float32}, TypeError),
        ("multinomial", (2, [0.7, 0.7, 0]), {}, ValueError),
        ("multinomial", (2, [-0.1, 1]), {}, ValueError),
        ("multinomial", (-1, [1]), {}, ValueError),
        ("multinomial", (2, []), {}, ValueError),
        ("binomial", (2.5, 0.5), {}, ValueError),
        ("binomial", (2, nv.array(1.5)), {}, ValueError),
        ("geometric", (0,), {}, ValueError),
        ("bits", ((), nv.int32), {}, TypeError),
        ("rademacher", ((), nv.uint8), {}, TypeError),
        ("dirichlet", (1.0,), {}, ValueError),
        ("choice", (0,), {}, ValueError),
        ("choice", (3, 4, False), {}, ValueError),
        ("choice", (3, 2, False, [1, 0, 0]), {}, ValueError),
        ("choice", (2,), {"p": [2, -1]}, ValueError),
        ("choice", (2,), {"p": [1]}, ValueError),
        ("multivariate_normal", (np.ones(2), np.eye(3)), {}, ValueError),
        ("key", (0.5,), {}, TypeError),
        ("seed", ("0",), {}, TypeError),
        ("set_state", (None,), {}, TypeError),
    ],
)
def test_invalid_arguments(name, args, options, builtin):
    with pytest.raises(builtin) as raised:
        nv.eval(getattr(random, name)(*args, **options))
    assert raised.value.op_name == name


def test_derived_keys_are_all_different():
    key = random.key(2**32 + 5)
    assert (key.dtype, key.tolist()) == (nv.uint32, [1, 5])
    keys = [key, *random.split(key, 50), *(random.fold_in(key, n) for n in (*range(50), -1, 2**32))]
    assert len(set(map(bits, keys))) == len(keys)
    assert_same(random.fold_in(key, nv.array(-1, nv.int8)), random.fold_in(key, -1))


def test_neighbouring_keys_give_unrelated_draws():
    draws = [random.normal(COUNT, key=key) for key in (random.key(0), random.key(1), *random.split(random.key(0)))]
    correlations = np.corrcoef([*draws, random.normal(COUNT), random.normal(COUNT)]) - np.eye(6)
    assert np.abs(correlations).max() < 5 / np.sqrt(COUNT)


def several(key=None):
    return random.normal(5, key=key), random.randint(0, 99, 5, key=key), random.categorical(LOGITS, key=key)


def looping(key=None):
    return random.gamma([0.5, 3], key=key), random.poisson([2, 50], key=key), random.permutation(5, key=key)


@both_ways
@pytest.mark.parametrize("draw", [several, looping])
def test_the_global_key_gives_the_same_fresh_draws(way, draw):
    random.seed(3)
    want, after = [draw(), draw()], random.get_state()
    random.seed(3)
    f = way(draw)
    assert_same([f(), f()], want)
    assert_same(random.get_state(), after)
    assert bits(want[0][0]) != bits(want[1][0])


@pytest.mark.parametrize(("way", "draw"), [(uncompiled, several), (compiled, several), (uncompiled, looping)])
def test_vmap_over_keys_gives_each_key_its_own_draw(way, draw):
    keys = random.split(random.key(0), 3)
    assert_same(way(nv.vmap(draw))(keys), nv.tree.stack([draw(key) for key in keys]))


def test_saving_and_restoring_the_global_key():
    state = random.get_state()
    several(random.key(1))
    assert_same(random.get_state(), state)
    want = several(), random.next_key()
    random.set_state(np.asarray(state))
    assert_same((several(), random.next_key()), want)


def test_each_thread_has_its_own_global_key():
    def seeded():
        random.seed(9)
        return several()

    state = random.get_state()
    with ThreadPoolExecutor(1) as pool:
        assert bits(pool.submit(random.next_key).result()) != bits(random.next_key())
        random.set_state(state)
        on_worker = pool.submit(seeded).result()
    assert_same(random.get_state(), state)
    assert_same(on_worker, seeded())


@both_ways
def test_using_a_key(way):
    def two(key):
        with random.using(key):
            return nv.stack([random.normal(5), random.normal(5)])

    state, keys = random.get_state(), random.split(random.key(0), 3)
    mapped = way(nv.vmap(two))(keys)
    assert_same(mapped, nv.stack([two(key) for key in keys]))
    assert len(np.unique(mapped)) == mapped.size
    assert_same(random.get_state(), state)


@both_ways
def test_vmap_refuses_an_unmapped_global_key(way):
    state = random.get_state()
    with pytest.raises(nv.Error, match=r"nv\.random\.split"):
        way(nv.vmap(lambda x: x + random.normal()))(nv.zeros(3))
    assert_same(random.get_state(), state)


def test_multivariate_normal_has_derivatives_where_eigenvalues_repeat():
    def draws(cov):
        return nv.random.multivariate_normal(np.zeros(3), cov, (2,), key=nv.random.key(0))

    nv.testing.check_gradients(draws, nv.array(np.diag([2.0, 2, 5])))


def test_multinomial_counts_have_the_exact_joint_law():
    chances = [0.2, 0.0, 0.5, 0.3, 0.0]
    counts = np.asarray(random.multinomial(4, nv.array(chances), 20_000, key=random.key(0)))
    outcomes, seen = np.unique(counts, axis=0, return_counts=True)
    assert len(outcomes) == 15 and counts.dtype == np.int64
    assert stats.chisquare(seen, 20_000 * stats.multinomial.pmf(outcomes, 4, chances)).pvalue > 1e-3


def test_multinomial_broadcasts_maps_and_leaves_the_rest_to_the_last():
    trials, chances, keys = np.array([[10**9], [0]] * 5), np.array([[0.25, 0], [1, 0]]), random.split(random.key(1))
    counts = nv.compile(nv.vmap(lambda key: random.multinomial(trials, chances, key=key)))(keys)
    assert_same(counts[1], random.multinomial(trials, chances, key=keys[1]))
    np.testing.assert_allclose(counts[0], trials[..., None] * [[0.25, 0.75], [1, 0]], rtol=1e-3)
    assert (counts.sum(-1) == trials).all()
