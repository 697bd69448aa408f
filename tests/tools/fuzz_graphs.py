"""Loads damaged graph files, and runs those that load. Anything but a nuvec error is a fault.

python tests/tools/fuzz_graphs.py SEED COUNT RUNS
"""

import copy
import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn
from nuvec._core.graph.schema import DTYPES, SCHEMAS
from nuvec.autograd import Graph, Op, no_grad
from nuvec.autograd.saved import bodies

ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 7, 1 << 31, 1 << 32, 1 << 70, 0.5, "", "sum", "\ud800", [], [0], [[1]], {}]


class Scaled(Op, name="test scaled"):
    def __init__(self, factors):
        self.factors = factors

    def run(self, x):
        return x * self.factors[0]

    def derive(self, x, grad):
        return grad * self.factors[1]


def sample_graph():
    """What tests/fixtures/version1.nvgraph holds."""
    weight, dropout = nv.Param(nv.arange(9.0).reshape(3, 3) / 9), nn.Dropout(0.5)

    def f(x):
        h = dropout(nv.tanh(x @ weight.T))
        total, rows = nv.scan(lambda total, row: (total + row, total * row), h[0], h)
        grown = nv.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, nv.exp(total), max_steps=8)
        picked = rows[nv.argsort(x[:, 0])].at[nv.argmax(x[0])].add(grown)
        image = nv.conv1d(picked[None], nv.stack([weight[:2], weight[1:]]), padding=1)
        return [
            nv.cond(total.sum() > 0, nv.checkpoint(nv.sin), Scaled((2, 0.5)), nv.cumsum(nv.sort(h), 0)),
            nn.MaxPool1d(2)(image).astype(nv.bfloat16).astype(nv.float32),
            nv.as_strided(x, (3, 2), (2, 1), 1),
            nv.abs(nv.fft.rfft(x)),
            nv.linalg.solve(weight + nv.eye(3), grown),
        ]

    return Graph.trace(f, nv.zeros((4, 3)))


def free_graph():
    def f(x, mask):
        mixed = nn.scaled_dot_product_attention(x, x, x, mask=mask, window=3)
        return [mixed[1:] / x.shape[0] ** 0.5, x[mask.argmax()] + nv.random.normal(x.shape)]

    return Graph.trace(f, nv.zeros((4, 3)), nv.ones(4) > 0, dynamic_axes={0: [0], 1: [0]})


def edited(contents, change):
    end = 16 + int.from_bytes(contents[8:16], "little")
    header = json.loads(contents[16:end])
    change(header)
    text = json.dumps(header).encode()
    return contents[:8] + len(text).to_bytes(8, "little") + text + contents[end:]


def _entries(item):
    return item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()


def _places(item):
    for key, value in _entries(item):
        yield item, key
        yield from _places(value)


def _mutate(rng, header):
    places = list(_places(header))
    holder, key = rng.choice(places)
    old, way = holder[key], rng.random()
    if way < 0.05:
        del holder[key]
    elif way < 0.25:
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif way < 0.6 and (key == "dtype" or type(old) is int):  # everywhere at once, which often still fits together
        new = rng.choice(sorted(DTYPES)) if key == "dtype" else rng.choice([0, 1, 2, 5, 17])
        extents = [(other[name], i) for other, name in places if name == "shape" for i, _ in _entries(other[name])]
        for other, name in places if key == "dtype" else extents:
            other[name] = new if other[name] == old else other[name]
    elif type(old) is int:
        holder[key] = old + rng.choice([-3, -2, -1, 1, 2, 3])
    elif key in ("op", "dtype"):
        holder[key] = rng.choice(sorted(SCHEMAS if key == "op" else DTYPES))
    elif type(old) is bool:
        holder[key] = not old
    else:
        holder[key] = copy.deepcopy(rng.choice([other[name] for other, name in places if name == key]))


def _damaged(rng, contents):
    if rng.random() < 0.9:
        return edited(contents, lambda header: [_mutate(rng, header) for _ in range(rng.choice([1, 1, 1, 2]))])
    place = rng.randrange(len(contents))
    return contents[:place] + rng.randbytes(rng.randrange(3)) + contents[place + rng.choice([1, 2, 1 << 20]) :]


def _run(graph):
    """Compiled and not, and backwards. A valid file may ask for much memory or an endless loop, so those are left."""
    header = json.dumps(bodies.described(graph._blueprint.tape))
    if any(kind.size > 1 << 16 for kind in graph._blueprint.tape.types) or '"length": null' in header:
        return
    inputs = [np.ones(x.shape, x.dtype) for x in graph.inputs]
    with suppress(nv.Error):
        results = nv.tree.leaves(graph(*inputs))
        assert [np.asarray(x.detach()).shape for x in results] == [x.shape for x in results]
        nv.eval(no_grad()(graph)(*inputs))
        nv.eval(nv.vjp(graph, *inputs)[1](graph._blueprint.form(results)))


def fuzz(folder, seed, count, runs, graphs=None):
    """How many files loaded, and how many were refused. The first `runs` that load are run."""
    rng, path, originals, loaded = random.Random(seed), Path(folder) / "fuzzed.nvgraph", [], 0
    for graph in graphs or [sample_graph(), free_graph()]:
        graph.save(path)
        originals.append(path.read_bytes())
    for _ in range(count):
        path.write_bytes(_damaged(rng, rng.choice(originals)))
        try:
            graph = Graph.load(path)
        except nv.Error:
            continue
        graph.to_dot()
        if (loaded := loaded + 1) <= runs:
            _run(graph)
    return loaded, count - loaded


def _table_graphs():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from op_table import ROWS

    for row in (row for row in ROWS if row.is_traceable):
        args = row.samples(nv.float32 if nv.float32 in row.dtypes else row.dtypes[0])[0]
        yield Graph.trace(lambda *args, row=row: nv.tree.leaves(row.function(*args)), *args)


if __name__ == "__main__":
    folder = tempfile.mkdtemp()
    print(f"after a fault, the file is in {folder}")
    print("{} loaded, {} refused".format(*fuzz(folder, *map(int, sys.argv[1:]), graphs=_table_graphs())))
