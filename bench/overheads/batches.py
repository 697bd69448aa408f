"""The kernels that a training step needs at a new batch size, beyond those that its first batch size compiled."""

import numpy as np

from bench import cases
from bench.peers import with_nuvec
from nuvec._backends import cache
from nuvec._backends.cpu import loader

_FROM_128, _FROM_32 = (128, 127, 100, 96, 64, 37, 256, 1000), (32, 31, 20, 17)
SERIES = (
    ("large_mlp", _FROM_128),
    ("small_mlp", _FROM_32),
    ("cnn", _FROM_128),
    ("cnn", _FROM_32),
    ("transformer", _FROM_32),
)


def kernels(name, batch):
    """The source of each kernel of the step, with what it was generated from. Machine code is cached by that source."""
    weights, (inputs,) = cases.make_data(name, 1)
    step = with_nuvec.build(name, list(map(with_nuvec.convert, weights)))
    inputs = [with_nuvec.convert(np.resize(x, (batch, *x.shape[1:]))) for x in inputs]
    cache.entries.clear()
    step(*inputs)
    loaded = [key for key, entry in cache.entries.items() if isinstance(entry.value, loader.Routine)]
    return {str(generate(*spec)): (generate, spec) for generate, spec in loaded}


def table(series=SERIES):
    yield "| Step | First batch size | Its kernels | New kernels at other batch sizes |\n|---|---:|---:|---|"
    for name, (first, *others) in series:
        known = kernels(name, first).keys()
        counts = ", ".join(f"{batch}: {len(kernels(name, batch).keys() - known)}" for batch in others)
        yield f"| {cases.CASES[name].title.split(', batch')[0]} | {first} | {len(known)} | {counts} |"
