"""A language model beside llama.cpp: decoding, a prompt of 256 tokens, and peak memory, in each format.

    python -m bench.llama [--model FOLDER] [--formats 8bit 4bit] [--only speed|memory|perplexity] [--profile]

Both read one GGUF file, take turns on the same tokens, and must give the same logits but for llama.cpp's rounding of
its activations. llama.cpp runs with and without flash attention, and its better time counts. It must be built for
this CPU, as `pip install llama-cpp-python` does. Each time is the least of the rounds.

The limit of decoding is the time to read the weights once, and that of a prompt the time of its float32 products.
Memory is the peak of a process that loads the model, reads a short prompt and decodes, less that of one that has only
imported the code and run one small compiled function. "Converted" loads the folder instead, and converts it.
"""

import argparse
import ctypes
import hashlib
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "docs" / "examples"))

from llama import loading
from llama.generation import Generator
from llama.text import load_text

FORMATS = ("float32", "bfloat16", "8bit", "4bit")
FILES = Path.home() / ".cache" / "nuvec-bench"
TEXT = Path(__file__).parents[1] / "docs" / "examples" / "lighthouse.txt"
SHORT_PROMPT, LONG_PROMPT, CONTEXT = 16, 256, 1024
SETTLE_SECONDS = 0.03  # until the last contender's threads have stopped spinning
# A child's peak memory starts at its parent's.
THROUGH_A_SMALL_PROCESS = sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
TOLERANCE = 0.1  # of the spread of the logits


class Nuvec:
    def __init__(self, path, weight_format=None):
        self.generator = Generator(loading.load_model(path, weight_format), CONTEXT)

    def read(self, tokens):
        self.generator.tokens.clear()
        return self._chosen(self.generator.read(tokens))

    def step(self, token):
        return self._chosen(self.generator.step(token))

    def _chosen(self, logits):
        return self.generator.choose(logits).item(), logits


class LlamaCpp:
    """Through its C functions, which skip the work of its Python class."""

    def __init__(self, file, flash_attn=True):
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), nv.get_num_threads())
        self.api = llama_cpp
        self.model = llama_cpp.Llama(str(file), n_ctx=CONTEXT, flash_attn=flash_attn, verbose=False, **threads)
        self.vocabulary = self.model.n_vocab()

    def read(self, tokens):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.model.ctx), False)
        return self.step(*tokens)

    def step(self, *tokens):
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if self.api.llama_decode(self.model.ctx, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.model.ctx, -1), (self.vocabulary,))
        return logits.argmax(), logits


def gguf_file(folder, weight_format):
    """Written once."""
    weights = [(str(file.resolve()), file.stat().st_mtime_ns) for file in sorted(folder.glob("*.safetensors"))]
    file = FILES / f"{hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}-{weight_format}.gguf"
    if not file.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "bench.llama_files", folder, file, weight_format], check=True)
    return file


def prompt_seconds(contender, tokens, count):
    start = time.perf_counter()
    _, logits = contender.read(tokens[:LONG_PROMPT])
    return time.perf_counter() - start, logits


def token_seconds(contender, tokens, count):
    contender.read(tokens[:SHORT_PROMPT])
    start = time.perf_counter()
    for token in tokens[SHORT_PROMPT : SHORT_PROMPT + count]:
        _, logits = contender.step(token)
    return (time.perf_counter() - start) / count, logits


def least_seconds(case, contenders, tokens, options):
    """nuvec's, and the better of the others'."""
    times = [[] for _ in contenders]
    for _ in range(options.rounds + 1):  # the first one warms up
        results = []
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            seconds, logits = case(contender, tokens, options.tokens)
            own.append(seconds)
            results.append(np.array(logits))
        if not all(np.std(other - results[0]) < TOLERANCE * np.std(results[0]) for other in results[1:]):
            sys.exit(f"the logits differ in {case.__name__}")
    ours, *others = (min(own[1:]) for own in times)
    return ours, min(others, default=np.nan)


def weight_bytes(model):
    return sum(x.nbytes for x in nv.tree.leaves(model))


def prompt_flops(model):
    config = model.config
    per_layer = config.dims * (2 * (config.heads + config.kv_heads) * config.head_dims + 3 * config.mlp_dims)
    attention = config.heads * config.head_dims * LONG_PROMPT  # two products, over half of the keys
    return 2 * (LONG_PROMPT * len(model.layers) * (per_layer + attention) + config.dims * config.vocabulary)


def print_speed(folder, options):
    from bench import limits

    tokens = load_text(folder).tokenizer.encode(TEXT.read_text("utf-8")).ids
    flops, bandwidth = limits.flops_per_second(), limits.bytes_per_second(1 << 26)
    print(f"limits: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s; threads: {nv.get_num_threads()}")
    print(f"{'tokens a second':<20}{'nuvec':>9}{'llama.cpp':>11}{'ratio':>8}{'of limit':>10}")
    for name in options.formats:
        file = gguf_file(folder, name)
        ours = Nuvec(file)
        contenders = [ours, *(LlamaCpp(file, flash) for flash in (True, False) if not options.alone)]
        cases = {
            "decoding": (token_seconds, 1, weight_bytes(ours.generator.model) / bandwidth),
            "prompt": (prompt_seconds, LONG_PROMPT, prompt_flops(ours.generator.model) / flops),
        }
        for label in options.cases:
            case, count, limit = cases[label]
            own, other = least_seconds(case, contenders, tokens, options)
            rates = f"{count / own:>9.1f}{count / other:>11.1f}"
            print(f"{f'{label}, {name}':<20}{rates}{other / own:>8.2f}{limit / own:>10.0%}", flush=True)
            if options.profile:
                ours.read(tokens[:SHORT_PROMPT])
                with nv.profile() as profile:
                    if label == "prompt":
                        ours.read(tokens[:LONG_PROMPT])
                    else:
                        for token in tokens[SHORT_PROMPT : SHORT_PROMPT + options.tokens]:
                            ours.step(token)
                print(profile)


def perplexity(model, tokens):
    logits = model(tokens[None, :-1])[0]
    return nv.exp(nn.losses.cross_entropy(logits, tokens[1:])).item()


def print_perplexity(folder, options):
    tokens = np.array(load_text(folder).tokenizer.encode(TEXT.read_text("utf-8")).ids)
    print(f"{f'perplexity on {len(tokens)} tokens':<26}{'converted':>10}{'GGUF':>10}")
    for name in options.formats:
        sources = (folder, name), (gguf_file(folder, name),)
        found = (perplexity(loading.load_model(*source), tokens) for source in sources)
        print(f"{name:<26}{''.join(f'{value:>10.3f}' for value in found)}", flush=True)


def print_peak(who, path, weight_format):
    """Runs in a process of its own."""

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    if who == "llama.cpp":
        import llama_cpp  # noqa: F401
    else:
        nv.compile(nv.tanh)(nv.ones(2))
    interpreter, start = peak(), time.perf_counter()
    contender = LlamaCpp(path) if who == "llama.cpp" else Nuvec(path, weight_format if who == "converted" else None)
    token, _ = contender.read(list(range(100, 100 + SHORT_PROMPT)))
    first = time.perf_counter() - start
    token, _ = contender.step(token)
    second = time.perf_counter() - start
    for _ in range(30):
        token, _ = contender.step(token)
    weights = path.stat().st_size if who == "llama.cpp" else weight_bytes(contender.generator.model)
    sizes = "".join(f"{size / 1e6:>12.0f}" for size in (weights, interpreter, peak()))
    print(f"{f'{who}, {weight_format}':<22}{sizes}{(peak() - interpreter) / weights:>8.2f}{first:>9.2f}{second:>9.2f}")


def print_memory(folder, options):
    heads = "".join(f"{head:>12}" for head in ("weights", "interpreter", "peak"))
    print(f"{'MB; seconds to a token':<22}{heads}{'ratio':>8}{'first':>9}{'second':>9}", flush=True)
    for name in options.formats:
        file = gguf_file(folder, name)
        for who, path in [("nuvec", file), ("converted", folder), ("llama.cpp", file)][: 2 if options.alone else 3]:
            command = [*THROUGH_A_SMALL_PROCESS, sys.executable, "-m", "bench.llama", "--peak-of", who, path, name]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)  # fills the kernel cache and the disk's
            subprocess.run(command, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=loading.MODEL)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--cases", nargs="+", choices=["decoding", "prompt"], default=["decoding", "prompt"])
    parser.add_argument("--tokens", type=int, default=32, help="to decode in a turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory", "perplexity"], help="perplexity runs only if named")
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--profile", action="store_true", help="also print nuvec's time by kernel")
    parser.add_argument("--peak-of", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_of:
        who, path, weight_format = options.peak_of
        print_peak(who, Path(path), weight_format)
        return
    folder = loading.find(options.model)
    if options.only == "perplexity":
        print_perplexity(folder, options)
    if options.only in (None, "memory"):
        print_memory(folder, options)
    if options.only in (None, "speed"):
        print_speed(folder, options)


if __name__ == "__main__":
    main()
