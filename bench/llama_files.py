"""Writes a Llama folder with a byte-level tokenizer as a GGUF file, with every matrix in one format."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

import nuvec as nv

TYPES = {"float32": "F32", "bfloat16": "BF16", "8bit": "Q8_0", "4bit": "Q4_0"}


def interleaved(weight, heads):
    """llama.cpp's RoPE pairs neighbours, and Hugging Face's pairs the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).transpose(0, 2, 1, 3).reshape(weight.shape)


def add_tokenizer(writer, folder, config):
    found = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["id"]: token["content"] for token in found["added_tokens"]}
    tokens = {number: token for token, number in found["model"]["vocab"].items()} | added
    numbers = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens.get(number, f"[PAD{number}]") for number in numbers])
    writer.add_token_types(
        [int(gguf.TokenType.CONTROL if number in added else gguf.TokenType.NORMAL) for number in numbers]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def write_gguf(folder, file, type_name):
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError(f"{folder} must hold a Llama without RoPE scaling")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(unfinished := file.with_suffix(".unfinished"), "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in nv.load(folder).items():
        weight = np.asarray(array).astype(np.float32)
        if (layer := name.split(".")[-2]) in heads:
            weight = interleaved(weight, heads[layer])
        kind = gguf.GGMLQuantizationType[type_name if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(file)


if __name__ == "__main__":
    write_gguf(Path(sys.argv[1]), Path(sys.argv[2]), TYPES[sys.argv[3]])
