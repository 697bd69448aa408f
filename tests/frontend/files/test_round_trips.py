"""Whatever can be saved can be loaded: random trees with odd names, keys, dtypes, numbers and shapes."""

import os
import random

import numpy as np
import pytest
from helpers import posix_only, run_python

import nuvec as nv
from nuvec import nn, optim
from nuvec._core.base import dtypes

TEXTS = ["a", "b", "a.b", "a.weight", "m", "step", "0", ".", "..", " a ", "é", "e\u0301", "a\u00a0b", "\u3000", "😀"]
TEXTS += ["a:b", "a\\b", "~a", "*[a]", '"', "a\nb", "\udc80", "x.npy", "__nuvec__.json", "__metadata__", "n" * 230]
KEYS = [*TEXTS[:7] * 6, *TEXTS, "", "", "", "a/", "/a", "../a", "a\0b", "k" * 70_000, 0, -1, 1.5, True, None, (1, "a")]
VALUES = [0, -(2**63), 10**400, 10**5000, -0.0, 5e-324, 1e308, 0.1, np.inf, np.nan, True, None, "", "NaN", "\udc80\0"]
SHAPES = [(), (0,), (1,), (3,), (2, 0, 3), (2, 3), (0, 2**40), (1,) * 64]


def random_array(rng):
    dtype, shape = rng.choice(dtypes.ALL), rng.choice(SHAPES)
    raw = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), np.uint8)
    array = (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(shape)
    return rng.choice([np.asarray, np.transpose, nv.array, lambda x: nv.array(x).T])(array)


def random_tree(rng, shared, depth):
    if depth and rng.random() < 0.3 * depth:
        children = [random_tree(rng, shared, depth - 1) for _ in range(rng.randrange(5))]
        return rng.choice([list, tuple, *[lambda items: {rng.choice(KEYS): item for item in items}] * 4])(children)
    return rng.choice([random_array(rng), random_array(rng), rng.choice(VALUES), rng.choice(shared)])


def blank(tree):
    """The same structure, with other values."""
    if type(tree) in (list, tuple):
        return type(tree)(map(blank, tree))
    if type(tree) is dict:
        return {key: blank(child) for key, child in tree.items()}
    if isinstance(tree, optim.Adam):
        return optim.Adam(0.5)
    if isinstance(tree, nn.Linear | nv.Param):
        return tree
    return nv.array(np.zeros(tree.shape, tree.dtype)) if hasattr(tree, "shape") else 7


def described(tree):
    if type(tree) in (list, tuple, dict):
        items = tree.items() if type(tree) is dict else enumerate(tree)
        return type(tree), [(key, described(child)) for key, child in items]
    if isinstance(tree, nn.Linear | optim.Adam):
        return described(dict(nv.tree.flatten(tree)))
    return (tree.dtype, tree.shape, np.asarray(tree).tobytes()) if hasattr(tree, "shape") else repr(tree)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".safetensors.index.json", ".npy"])
def test_a_tree_comes_back_or_is_refused_when_it_is_saved(tmp_path, suffix):
    shared, saved, count = [nv.Param([1.0]), nn.Linear(1, 1), optim.Adam(0.1)], 0, 200
    shared[2].init(shared[1])
    for seed in range(count):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        tree = random_array(rng) if suffix == ".npy" else random_tree(rng, shared, 3)
        folder.mkdir()
        path = folder / (rng.choice(TEXTS) + suffix)
        try:
            nv.save(path, tree, max_shard_size=rng.choice([1, 50, 1000]) if suffix.endswith("json") else None)
        except nv.Error:
            assert not os.listdir(folder), seed
            continue
        saved += 1
        assert described(nv.load(path, like=blank(tree))) == described(tree), seed
        entries = {"": nv.load(path)} if suffix == ".npy" else nv.load(path)
        assert all(described(entries[name]) == described(x) for name, x in nv.tree.flatten(tree)), seed
    assert saved > count // 2


@posix_only
def test_more_shards_than_a_process_may_keep_open(tmp_path):
    source = f"""
        import resource, numpy as np, nuvec as nv
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        nv.save(path := {str(tmp_path / "x.safetensors.index.json")!r}, list(np.arange(150)), max_shard_size=1)
        assert [x.item() for x in nv.load(path).values()] == list(range(150))
    """
    run_python(source)
