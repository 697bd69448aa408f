"""Ranks texts by how close they are in meaning to the first one, with the MiniLM sentence encoder.

    python docs/examples/minilm.py "How do I bake bread?" "Knead the dough and let it rise." "The train is late."

It needs nuvec's `models` extra. `--model` names a BERT on the Hugging Face hub, or a folder with its files.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = {  # patterns in the checkpoint's names, and ours
    r"embeddings\.(\w+)_embeddings": r"\1s",
    "embeddings.LayerNorm": "norm",
    "encoder.layer": "layers",
    r"self\.(query|key|value)": r"\1_proj",
    "attention.output.dense": "attention.out_proj",
    "attention.output.LayerNorm": "ln1",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
    "output.LayerNorm": "ln2",
}


@nv.define
class Bert(nn.Module):
    words: nn.Embedding
    positions: nn.Embedding
    token_types: nn.Embedding
    norm: nn.LayerNorm
    layers: list[nn.TransformerEncoderLayer]

    def __init__(self, config):
        dims, eps = config["hidden_size"], config["layer_norm_eps"]
        self.words, self.positions, self.token_types = (
            nn.Embedding(config[size], dims) for size in ("vocab_size", "max_position_embeddings", "type_vocab_size")
        )
        self.norm, sizes = nn.LayerNorm(dims, eps), (dims, config["num_attention_heads"], config["intermediate_size"])
        self.layers = [
            nn.TransformerEncoderLayer(*sizes, activation=nn.gelu, norm_first=False, bias=True)
            for _ in range(config["num_hidden_layers"])
        ]
        for layer in self.layers:
            layer.ln1.eps = layer.ln2.eps = eps

    def features(self, tokens, mask):
        """A vector for each of (batch, length) tokens. `mask` is false at the padding."""
        x = self.norm(self.words(tokens) + self.positions.weight[: tokens.shape[1]] + self.token_types.weight[0])
        for layer in self.layers:
            x = layer(x, mask[:, None, None])
        return x

    def __call__(self, tokens, mask):
        """A vector for each text: the mean over its tokens."""
        return (self.features(tokens, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def find_folder(model=MODEL):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]))


def our_name(name):
    for pattern, new in NAMES.items():
        name = re.sub(pattern, new, name)
    return None if name.startswith("pooler.") or name.endswith("position_ids") else name


def load(folder):
    config = json.loads((folder / "config.json").read_bytes())
    kind = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")
    if kind != ("bert", "gelu", "absolute"):
        raise ValueError(f"{folder} holds no BERT with GELU and absolute positions, but {kind}")
    return nv.load(folder, like=nv.eval_shape(lambda: Bert(config)), rename=our_name, layout="torch").eval()


def tokenize(folder, texts, limit):
    """The tokens of each text, padded to the longest, and their mask."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.enable_padding()
    tokenizer.no_truncation()
    rows = tokenizer.encode_batch(texts)
    if len(rows[0]) > limit:
        raise ValueError(f"a text has {len(rows[0])} tokens, and the model takes {limit}; split it")
    return np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows], bool)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args(arguments)
    try:
        model = load(folder := find_folder(options.model))
        batch = tokenize(folder, [options.query, *options.texts], len(model.positions.weight))
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    vectors = np.array(nv.compile(model)(*batch))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for cosine, text in sorted(zip(vectors[1:] @ vectors[0], options.texts, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {text}")


if __name__ == "__main__":
    main()
