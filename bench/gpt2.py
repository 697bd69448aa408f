"""Greedy decoding with GPT-2 in float32, beside transformers on PyTorch: tokens a second, and peak memory.

    python -m bench.gpt2 [--model FOLDER] [--tokens 50] [--rounds 5] [--torch-compile]

The contenders take turns, and must give the same tokens. The time runs from the first new token to the last. Memory
is the peak resident size of a process of its own that loads the weights and decodes.
"""

import argparse
import resource
import runpy
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import nuvec as nv

gpt2 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "gpt2.py")))
PROMPT = [464, 46371, 28356, 19952, 262, 16046, 290]


def with_nuvec(folder):
    return gpt2.Writer(gpt2.load_model(folder)).stream


def with_torch(folder, *, linear=False, compiled=False):
    """A bare loop, which is faster than `generate`. With `linear`, the weights are laid out as in `nn.Linear`."""
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()
    for name, weight in model.named_parameters():
        weight.data = (
            weight.data.T.contiguous().T if linear and ".c_" in name and weight.ndim == 2 else weight.data.clone()
        )
    forward = torch.compile(model, dynamic=True) if compiled else model

    @torch.inference_mode()
    def stream(prompt):
        result = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        while True:
            token = result.logits[:, -1].argmax(-1, keepdim=True)
            yield token.item()
            result = forward(token, result.past_key_values, use_cache=True)

    return stream


CONTENDERS = {"nuvec": with_nuvec, "torch": with_torch, "torch, transposed": partial(with_torch, linear=True)}


def decode(stream, count):
    """The tokens, and how many came in a second."""
    tokens = stream(PROMPT)
    first, start = next(tokens), time.perf_counter()
    return [first, *islice(tokens, count)], count / (time.perf_counter() - start)


def print_memory(folder, count):
    """Before this process grows, since a child's peak starts at its parent's size."""
    weights = sum(x.nbytes for x in nv.tree.leaves(nv.eval_shape(lambda: gpt2.Gpt2(gpt2.read_config(folder)))))
    for name in ("nuvec", "torch"):
        command = [sys.executable, "-m", "bench.gpt2", f"--model={folder}", f"--tokens={count}", f"--peak-of={name}"]
        peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
        print(f"{name:<18} peak {peak / 1e6:.0f} MB, {peak / weights:.2f} times the weights' {weights / 1e6:.0f} MB")


def print_speed(streams, count, rounds):
    wanted, rates = decode(streams["nuvec"], count)[0], {name: [] for name in streams}
    for stream in streams.values():
        decode(stream, 4)
    for _ in range(rounds):
        for name, stream in streams.items():
            tokens, rate = decode(stream, count)
            if tokens != wanted:
                sys.exit(f"{name} gives other tokens")
            rates[name].append(rate)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name:<18} {medians[name]:.1f} tokens a second ({min(each):.1f} to {max(each):.1f})")
    print(f"nuvec is {medians.pop('nuvec') / max(medians.values()):.2f} times as fast as the best of PyTorch")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=gpt2.MODEL)
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--torch-compile", action="store_true", help="needs a C++ compiler, and takes minutes")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = gpt2.find_folder(options.model)
    if options.peak_of:
        decode(CONTENDERS[options.peak_of](folder), options.tokens)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        return
    if options.only != "speed":
        print_memory(folder, options.tokens)
    if options.only != "memory":
        extra = {"torch, compiled": partial(with_torch, linear=True, compiled=True)} if options.torch_compile else {}
        print_speed({name: make(folder) for name, make in (CONTENDERS | extra).items()}, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
