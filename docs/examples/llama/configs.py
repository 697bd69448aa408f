"""A model's `Config`, from Hugging Face's config.json or from a GGUF file's metadata."""

import math

import numpy as np

from llama.model import Config

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def require(name, found, choices):
    if found not in choices:
        raise ValueError(f"the model's {name} is {found!r}, and this code knows only {', '.join(map(repr, choices))}")


def plain_freqs(base, dims):
    return base ** (np.arange(0, dims, 2) / dims)


def rope_freqs(settings, head_dims):
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    require("RoPE scaling", kind, ("default", "linear", "llama3"))
    require("partial_rotary_factor", (settings | rope).get("partial_rotary_factor") or 1, (1,))
    freqs = plain_freqs((settings | rope).get("rope_theta", 10000), head_dims)
    if kind != "llama3":
        return freqs * (rope["factor"] if kind == "linear" else 1)
    # Pairs that turn few times within the original context are slowed, those that turn often are not.
    turns = rope["original_max_position_embeddings"] / (math.tau * freqs)
    speed = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
    return freqs / speed


def windows(settings):
    layers, is_qwen = range(settings["num_hidden_layers"]), settings["model_type"].startswith("qwen")
    if is_qwen and settings.get("use_sliding_window"):
        slides = [number >= settings.get("max_window_layers", 28) for number in layers]
        slides = [kind == "sliding_attention" for kind in settings.get("layer_types") or ()] or slides
    else:
        slides = [settings["model_type"] == "mistral" for _ in layers]
    return tuple(settings.get("sliding_window", 4096) if does else None for does in slides)


def found_in(paths):
    """What the names of the tensors tell."""
    return {
        "has_qk_norm": "layers.0.self_attn.q_norm.weight" in paths,
        "biased": frozenset(path.split(".")[-2] for path in paths if path.endswith(".bias")),
    }


def from_json(settings, paths):
    require("model_type", settings.get("model_type"), FAMILIES)
    require("hidden_act", settings.get("hidden_act", "silu"), ("silu", "swish"))
    quantization = settings.get("quantization") or settings.get("quantization_config") or {}
    require("quantisation", quantization.get("quant_method", quantization.get("mode", "affine")), ("affine",))
    heads = settings["num_attention_heads"]
    head_dims = settings.get("head_dim") or settings["hidden_size"] // heads
    return Config(
        vocabulary=settings["vocab_size"],
        dims=settings["hidden_size"],
        mlp_dims=settings["intermediate_size"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dims=head_dims,
        windows=windows(settings),
        context=settings["max_position_embeddings"],
        eps=settings["rms_norm_eps"],
        rope_freqs=tuple(rope_freqs(settings, head_dims).tolist()),
        is_tied=settings.get("tie_word_embeddings", False) and "lm_head.weight" not in paths,
        **found_in(paths),
    )


def from_gguf(metadata, paths, rope_factors):
    family = metadata.get("general.architecture")
    require("architecture", family, FAMILIES)
    settings = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    heads, scaling = settings["attention.head_count"], settings.get("rope.scaling.type", "linear")
    head_dims = settings.get("attention.key_length", settings["embedding_length"] // heads)
    require("RoPE scaling", scaling, ("none", "linear"))
    stretch = (scaling == "linear" and settings.get("rope.scaling.factor", settings.get("rope.scale_linear"))) or 1
    freqs = plain_freqs(settings.get("rope.freq_base", 10000), settings.get("rope.dimension_count", head_dims))
    return Config(
        vocabulary=settings.get("vocab_size") or len(metadata["tokenizer.ggml.tokens"]),
        dims=settings["embedding_length"],
        mlp_dims=settings["feed_forward_length"],
        heads=heads,
        kv_heads=settings.get("attention.head_count_kv", heads),
        head_dims=head_dims,
        windows=(settings.get("attention.sliding_window") or None,) * settings["block_count"],
        context=settings["context_length"],
        eps=settings["attention.layer_norm_rms_epsilon"],
        rope_freqs=tuple((freqs * stretch * np.asarray(rope_factors)).tolist()),
        rope_traditional=family == "llama",  # llama.cpp permutes the rows of q and k, so that pairs are neighbours
        is_tied="lm_head.weight" not in paths,
        **found_in(paths),
    )
