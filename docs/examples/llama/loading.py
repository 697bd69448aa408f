"""Loads a model from a folder of Hugging Face's or MLX's, or from a GGUF file."""

import json
import re
from functools import cache
from pathlib import Path

import nuvec as nv
from llama import configs
from llama.model import Block, Llama
from nuvec import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("float32", "bfloat16", "float16", "8bit", "4bit")
ROPE_FACTORS = "rope_freqs.weight"  # in a GGUF file
GGUF_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def find(model=MODEL):
    """The folder or file of that name, or else the hub's folder, which is downloaded once."""
    if (path := Path(model).expanduser()).exists() or path.suffix.lower() == ".gguf":
        return path
    if path.is_absolute() or model.startswith("."):
        raise FileNotFoundError(f"there is no folder or file {model}")
    from huggingface_hub import snapshot_download

    needed = ["*config.json", "tokenizer.json", "*.jinja", "model*.safetensors*"]
    return Path(snapshot_download(model, allow_patterns=needed))


def read_json(file):
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None


def our_path(name):
    if name.endswith("rotary_emb.inv_freq"):  # older files hold what the config says
        return None
    return ".".join(GGUF_NAMES.get(part, part) for part in name.removeprefix("model.").split("."))


@cache
def skeleton(kind, arguments, shapes):
    """A module without values. It is quantised where there are scales, whose shapes tell the bits and the groups."""
    shapes = dict(shapes)

    def layout(path, layer):
        if not {f"{path}.weight", f"{path}.scales"} <= shapes.keys():
            return False
        inputs, words, groups = layer.weight.shape[1], shapes[f"{path}.weight"][-1], shapes[f"{path}.scales"][-1]
        return {"group_size": inputs // groups, "bits": 32 * words // inputs}

    nn.quantize(module := nv.eval_shape(lambda: kind(*arguments)), class_predicate=layout)
    return module


def filled(kind, arguments, arrays, prefix):
    """`kind(*arguments)`, with these arrays as they are."""
    found = {path: x.shape for path, x in arrays.items()}
    module = skeleton(kind, arguments, tuple(sorted(found.items())))
    wanted = {path: x.shape for path, x in nv.tree.flatten(module)}
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            has, needs = (shapes.get(path, "nothing") for shapes in (found, wanted))
            raise ValueError(f"at {prefix}{path} the weights have {has}, but the config asks for {needs}")
    return nv.tree.map_with_path(lambda path, _: arrays[path], module)


def convert(module, weight_format, group_size):
    if weight_format in ("8bit", "4bit"):
        nn.quantize(module, group_size, int(weight_format[0]))
    elif weight_format:
        nv.eval(module.set_dtype(weight_format))
    return module


def part_of(path):
    """The prefix of the block that holds a path, or "" for the rest of the model."""
    return block[0] if (block := re.match(r"layers\.\d+\.", path)) else ""


def load_model(path, weight_format=None, group_size=32):
    """`weight_format` is one of FORMATS, or None for the file's own."""
    paths = set()

    def load(is_wanted):
        def rename(name):
            if ours := our_path(name):
                paths.add(ours)
                return ours if ours == ROPE_FACTORS or is_wanted(ours) else None

        return nv.load(path, rename=rename, return_metadata=True)

    arrays, metadata = load(lambda _: not weight_format)
    try:
        if path.is_dir():
            config = configs.from_json(read_json(path / "config.json"), paths)
        else:
            config = configs.from_gguf(metadata, paths, arrays.get(ROPE_FACTORS, 1))
    except KeyError as error:
        raise ValueError(f"the config of {path} lacks {error}") from None
    del metadata  # with its vocabulary
    if weight_format and any(name.endswith(".scales") for name in paths):
        raise ValueError(f"{path} is quantised already, so it cannot be converted to {weight_format}")
    prefixes = [f"layers.{number}." for number in range(len(config.windows))]
    if extra := set(map(part_of, paths)) - {"", *prefixes}:
        raise ValueError(f"the weights have {min(extra)[:-1]}, but the config asks for {len(prefixes)} layers")

    def part(prefix, kind, *arguments):
        """One part at a time is loaded and converted, so that the file's form is never whole in memory."""
        own = load(lambda name: part_of(name) == prefix)[0] if weight_format else arrays
        own = {name.removeprefix(prefix): x for name, x in own.items() if part_of(name) == prefix}
        own.pop(ROPE_FACTORS, None)
        return convert(filled(kind, arguments, own, prefix), weight_format, group_size)

    model = part("", Llama, config, ())
    model.layers = [part(prefix, Block, config, config.windows[number]) for number, prefix in enumerate(prefixes)]
    return model.eval()
