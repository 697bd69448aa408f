"""GPT-2: continue a text, or fine-tune on a text file with LoRA.

    python docs/examples/gpt2.py generate "The lighthouse keeper" --tokens 100
    python docs/examples/gpt2.py finetune letters.txt --adapter letters.safetensors
    python docs/examples/gpt2.py generate "Dear" --adapter letters.safetensors

It needs huggingface_hub and tokenizers 0.x, which nuvec's `models` extra has. `--model` names a model on the hub, or a
folder with config.json, tokenizer.json and safetensors weights.
"""

import argparse
import json
import math
import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn, optim

MODEL = "openai-community/gpt2"
SUPPORTED = {  # what this code takes for granted of a config.json
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
PROMPT_CHUNK = 32  # a prompt goes in this many tokens at a time, so that its length needs no new trace


@nv.define
class Attention(nn.Module):
    c_attn: nn.Linear
    c_proj: nn.Linear
    heads: int = nv.field(skip=True)

    def __call__(self, x, cache):
        batch, tokens, dims = x.shape
        q, k, v = self.c_attn(x).reshape(batch, tokens, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        mixed = nn.scaled_dot_product_attention(q, k, v, mask="causal", cache=cache)
        return self.c_proj(mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, dims))


@nv.define
class Mlp(nn.Module):
    c_fc: nn.Linear
    c_proj: nn.Linear

    def __call__(self, x):
        return self.c_proj(nn.gelu_approx(self.c_fc(x)))


@nv.define
class Block(nn.Module):
    ln_1: nn.LayerNorm
    attn: Attention
    ln_2: nn.LayerNorm
    mlp: Mlp

    def __init__(self, config):
        dims, eps = config["n_embd"], config["layer_norm_epsilon"]
        hidden = config.get("n_inner") or 4 * dims
        self.ln_1, self.ln_2 = nn.LayerNorm(dims, eps), nn.LayerNorm(dims, eps)
        self.attn = Attention(nn.Linear(dims, 3 * dims), nn.Linear(dims, dims), config["n_head"])
        self.mlp = Mlp(nn.Linear(dims, hidden), nn.Linear(hidden, dims))

    def __call__(self, x, cache):
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


@nv.define
class Gpt2(nn.Module):
    """The fields have the names of the published tensors."""

    wte: nn.Embedding
    wpe: nn.Embedding
    h: list[Block]
    ln_f: nn.LayerNorm

    def __init__(self, config):
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.h = [Block(config) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    @property
    def context(self):
        return len(self.wpe.weight)

    def features(self, tokens, caches=None):
        x = self.wte(tokens) + self.wpe(nv.arange(tokens.shape[1]) + (caches[0].offset if caches else 0))
        for block, cache in zip(self.h, caches or [None] * len(self.h), strict=True):
            x = block(x, cache)
        return self.ln_f(x)

    def __call__(self, tokens, caches=None):
        """The logits of the next token at each place of a (batch, tokens) array."""
        return self.wte.as_linear(self.features(tokens, caches))

    def make_caches(self, batch_size=1):
        heads, dims = self.h[0].attn.heads, self.wte.weight.shape[1]
        return [nn.KVCache(batch_size, heads, self.context, dims // heads) for _ in self.h]


def user_path(text):
    return Path(os.path.expanduser(text))


def read_text(file):
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def find_folder(model=MODEL):
    if user_path(model).is_dir():
        return user_path(model)
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        file = hf_hub_download(model, name)
    return Path(file).parent


def our_path(name):
    """The files also hold causal masks, and may hold the embedding again as the output layer."""
    is_spare = name.endswith((".attn.bias", ".attn.masked_bias")) or name == "lm_head.weight"
    return None if is_spare else name.removeprefix("transformer.")


def transposed(path, weight):
    """The files have each linear layer's weight as (inputs, outputs)."""
    return weight.T if ".c_" in path and weight.ndim == 2 else weight


def read_config(folder):
    config = json.loads(read_text(folder / "config.json"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{folder} holds a model of type {config.get('model_type')}, not gpt2")
    for name, choices in SUPPORTED.items():
        if config.get(name, choices[0]) not in choices:
            raise ValueError(f"{folder} holds a model with {name}={config[name]}, and only {choices[0]} is supported")
    return config


def load_model(folder):
    as_stored = nv.eval_shape(lambda: nv.tree.map_with_path(transposed, Gpt2(read_config(folder))))
    return nv.tree.map_with_path(transposed, nv.load(folder, like=as_stored, rename=our_path)).eval()


class Writer:
    """Continues texts. `step` is traced twice, for a chunk of a prompt and for one token, however long they are."""

    def __init__(self, model, temperature=0.0, top_k=40):
        def step(caches, tokens, count):
            """Reads the first `count` of the tokens, and chooses the next."""
            logits = model.wte.as_linear(model.features(tokens, caches)[0, count - 1])
            for cache in caches:
                cache.offset -= tokens.shape[1] - count  # so the padding is overwritten before anything attends to it
            if temperature == 0:
                return logits.argmax()
            likeliest, choices = nv.top_k(logits, min(top_k, len(logits)))
            return choices[nv.random.categorical(likeliest / temperature)]

        self.step, self.caches, self.context = nv.compile_mut(step), model.make_caches(), model.context

    def _read(self, tokens, width):
        padded = np.zeros((1, width), np.int64)
        padded[0, : len(tokens)] = tokens
        return self.step(self.caches, padded, np.int64(len(tokens))).item()

    def stream(self, prompt):
        """Yields tokens without end. Whenever the context is full, it starts again from the later half."""
        window, chunk = list(prompt[-self.context :]), math.gcd(self.context, PROMPT_CHUNK)
        while True:
            for cache in self.caches:
                cache.offset.assign(0)
            for start in range(0, len(window), chunk):
                token = self._read(window[start : start + chunk], chunk)
            while True:
                yield token
                window.append(token)
                if len(window) > self.context:
                    break
                token = self._read([token], 1)
            window = window[-(self.context // 2) :]


def add_lora(model, rank):
    """Freezes the model, and gives its attention layers factors to train."""
    layers = {path: layer for path, layer in model.freeze().named_modules() if path.endswith("c_attn")}
    return model.update_modules({path: nn.LoRA(layer, rank, alpha=2 * rank) for path, layer in layers.items()})


def check_destination(file):
    """An adapter may replace another adapter, but never a model."""
    if file.suffix not in (".safetensors", ".npz") or not file.parent.is_dir():
        raise ValueError(f"{file} must be a .safetensors or .npz file in a folder that exists")
    if file.stem.lower() == "model" and file.with_name("config.json").exists():
        raise ValueError(f"{file} would take the place of the model in its folder; give the adapter another name")
    paths: list[str] = []
    if file.exists():
        nv.load(file, rename=paths.append)  # lists the entries, and reads none
    if not all(path.endswith(("lora_a", "lora_b")) for path in paths):
        raise ValueError(f"{file} exists and is no adapter, so it is not overwritten; give the adapter another name")


def save_adapter(model, file):
    check_destination(user_path(file))
    nv.save(file, model.trainable_parameters())


def load_adapter(model, file):
    """Merges the adapter into the weights, so that it costs nothing when generating."""
    ranks = [x.shape[1] for path, x in nv.load(file).items() if path.endswith("lora_a")]
    if not ranks:
        sys.exit(f"{file} holds no LoRA adapter")
    factors = add_lora(model, ranks[0]).trainable_parameters()
    nv.tree.assign(factors, nv.load(file, like=factors))
    return model.update_modules({p: layer.merge() for p, layer in model.named_modules() if isinstance(layer, nn.LoRA)})


@nv.compile_mut
def train_step(state, windows):
    model, opt = state
    loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(windows[:, :-1]), windows[:, 1:]))(model)
    opt.update(model, grads)
    return loss


def finetune(model, tokens, steps, batch_size, length, learning_rate):
    """Trains on windows from random places of the text, and yields each step's loss."""
    opt, text, length = optim.Adam(learning_rate), nv.array(tokens), min(length, model.context, len(tokens) - 1)
    opt.init(model)
    for _ in range(steps):
        starts = nv.random.randint(0, len(tokens) - length, (batch_size, 1))
        yield train_step((model, opt), text[starts + nv.arange(length + 1)]).item()


def run_generate(options, model, tokenizer):
    from tokenizers.decoders import DecodeStream

    if options.adapter:
        load_adapter(model, options.adapter)
    end, decoder = tokenizer.token_to_id("<|endoftext|>"), DecodeStream()  # a character may take several tokens
    prompt = tokenizer.encode(options.prompt).ids or [end]
    print(options.prompt, end="", flush=True)
    for token in islice(Writer(model, options.temperature, options.top_k).stream(prompt), options.tokens):
        print("\n\n" if token == end else decoder.step(tokenizer, token) or "", end="", flush=True)
    print()


def run_finetune(options, model, tokenizer):
    tokens = tokenizer.encode(read_text(options.text)).ids
    if len(tokens) < 2:
        sys.exit(f"{options.text} has too little text to learn from")
    check_destination(options.adapter)  # before the time is spent
    add_lora(model, options.rank)
    losses = finetune(model, tokens, options.steps, options.batch_size, options.length, options.learning_rate)
    for number, loss in enumerate(losses, 1):
        print(f"step {number}: loss {loss:.3f}", flush=True)
    save_adapter(model, options.adapter)
    print(f"saved {options.adapter}")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    generate = commands.add_parser("generate", help="continue a text")
    generate.add_argument("prompt")
    generate.add_argument("--tokens", type=positive, default=100)
    generate.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    generate.add_argument("--top-k", type=positive, default=40)
    generate.add_argument("--adapter", type=user_path, help="a file that finetune saved")
    train = commands.add_parser("finetune", help="train a LoRA adapter on a text file")
    train.add_argument("text", type=user_path)
    train.add_argument("--adapter", type=user_path, default="adapter.safetensors", help="where to save it")
    for name, default in (("--steps", 100), ("--batch-size", 2), ("--length", 128), ("--rank", 8)):
        train.add_argument(name, type=positive, default=default)
    train.add_argument("--learning-rate", type=float, default=1e-3)
    for command, run in ((generate, run_generate), (train, run_finetune)):
        command.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
        command.add_argument("--seed", type=int, default=0)
        command.set_defaults(run=run)
    options = parser.parse_args(arguments)

    from tokenizers import Tokenizer

    nv.random.seed(options.seed)
    try:
        folder = find_folder(options.model)
        tokenizer = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        options.run(options, load_model(folder), tokenizer)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
