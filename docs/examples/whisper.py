"""Transcribes a WAV file with Whisper, 30 seconds at a time.

    python docs/examples/whisper.py speech.wav [--language en]

It needs nuvec's `models` extra. `--model` names a Whisper on the Hugging Face hub, or a folder with its files.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

import nuvec as nv
from nuvec import nn

MODEL = "openai/whisper-tiny"
RATE, WINDOW, HOP = 16_000, 400, 160  # in samples
NAMES = {  # patterns in the checkpoint's names, and ours
    r"^model\.": "",
    r"^\w+\.(conv\d|embed_tokens)": r"\1",
    r"\.embed_positions.weight": "_positions",
    r"\.layer_norm": ".ln",
    "self_attn_layer_norm": "ln1",
    "encoder_attn_layer_norm": "ln2",
    r"^(encoder.*)final_layer_norm": r"\1ln2",
    "final_layer_norm": "ln3",
    "encoder_attn": "cross_attention",
    "q_proj": "query_proj",
    "k_proj": "key_proj",
    "v_proj": "value_proj",
    r"\.fc": ".linear",
}


@nv.define
class Whisper(nn.Module):
    conv1: nn.Conv1d
    conv2: nn.Conv1d
    encoder_positions: nv.Array
    encoder: nn.TransformerEncoder
    embed_tokens: nn.Embedding
    decoder_positions: nv.Param
    decoder: nn.TransformerDecoder

    def __init__(self, config):
        def stack(kind, part):
            layers, heads, hidden = (config[f"{part}_{size}"] for size in ("layers", "attention_heads", "ffn_dim"))
            return kind(layers, dims, heads, hidden, activation=nn.gelu, bias=True)

        dims = config["d_model"]
        self.conv1 = nn.Conv1d(config["num_mel_bins"], dims, 3, padding=1)
        self.conv2 = nn.Conv1d(dims, dims, 3, stride=2, padding=1)
        self.encoder_positions = nv.zeros((config["max_source_positions"], dims))
        self.encoder = stack(nn.TransformerEncoder, "encoder")
        self.embed_tokens = nn.Embedding(config["vocab_size"], dims)
        self.decoder_positions = nv.Param(nv.zeros((config["max_target_positions"], dims)))
        self.decoder = stack(nn.TransformerDecoder, "decoder")
        for layer in self.modules():
            if isinstance(layer, nn.MultiHeadAttention):
                layer.key_proj.bias = None

    @property
    def samples(self):
        """How many it hears at once."""
        return 2 * HOP * len(self.encoder_positions)

    def encode(self, spectrogram):
        return self.encoder(nn.gelu(self.conv2(nn.gelu(self.conv1(spectrogram)))) + self.encoder_positions)

    def decode(self, tokens, memory, caches=None):
        """The logits of the next token at each place of (batch, length) tokens."""
        places = nv.arange(tokens.shape[1]) + (caches[0].offset if caches else 0)
        x = self.decoder(self.embed_tokens(tokens) + self.decoder_positions[places], memory, "causal", cache=caches)
        return self.embed_tokens.as_linear(x)

    def __call__(self, spectrogram, tokens):
        return self.decode(tokens, self.encode(spectrogram))


def mel_filters(count):
    """Triangles of equal area, on Slaney's scale: linear up to 1 kHz, which is 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, count + 2)
    edges, hertz = (
        np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15))),
        np.fft.rfftfreq(WINDOW) * RATE,
    )
    triangles = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(count)]
    return np.stack(triangles, 1).astype(np.float32)


def log_mel(sound, bins):
    """The (frames, bins) spectrogram that the model was trained on."""
    places = nv.arange(0, len(sound), HOP)[:, None] + nv.arange(WINDOW)
    frames = nv.pad(sound, WINDOW // 2, mode="reflect")[places] * np.hanning(WINDOW + 1)[:-1].astype(np.float32)
    spectrum = nv.fft.rfft(frames)
    levels = nv.log10(nv.maximum((spectrum.real**2 + spectrum.imag**2) @ mel_filters(bins), 1e-10))
    return nv.maximum(levels, levels.max() - 8) / 4 + 1


@nv.compile
def greedy(model, sound, allowed, start, end):
    """The likeliest tokens, padded with `end`. The compiler moves the memory's projections out of the loop."""
    memory = model.encode(log_mel(sound, model.conv1.weight.shape[-1])[None])
    limit = len(model.decoder_positions)

    def goes_on(state):
        tokens, place, _ = state
        return (tokens[place] != end) & (place < limit - 1)

    def step(state):
        tokens, place, caches = state
        logits = model.decode(tokens[place].reshape(1, 1), memory, caches)[0, 0]
        token = nv.where(allowed[nv.minimum(place, len(allowed) - 1)], logits, -np.inf).argmax()
        return tokens.at[place + 1].set(token), place + 1, caches

    first = nv.full(limit, end).at[0].set(start), nv.array(0), model.decoder.make_cache(1, limit)
    return nv.while_loop(goes_on, step, first)[0]


def allowed_tokens(settings, count, language=None):
    """Which tokens may come at each place: a language, the task, no timestamps, the first word, and all later ones."""
    tokens, prompt = np.arange(count), [settings["no_timestamps_token_id"]]
    languages = {name.strip("<|>"): token for name, token in settings.get("lang_to_id", {}).items()}
    if language not in (None, *(languages or ["en"])):
        raise ValueError(f"the language must be one of {', '.join(languages or ['en'])}, not {language}")
    if languages:
        prompt = [languages.get(language, list(languages.values())), settings["task_to_id"]["transcribe"], *prompt]
    words = ~np.isin(tokens, settings["suppress_tokens"]) & (tokens <= settings["eos_token_id"])
    first = words & ~np.isin(tokens, settings["begin_suppress_tokens"])
    return np.stack([*(np.isin(tokens, choices) for choices in prompt), first, words])


def transcribe(model, settings, sound, language=None):
    """The tokens of the words in each 30 seconds."""
    allowed = allowed_tokens(settings, len(model.embed_tokens.weight), language)
    start, end = settings["decoder_start_token_id"], settings["eos_token_id"]
    for part in np.pad(sound, (0, -len(sound) % model.samples)).reshape(-1, model.samples):
        yield [token for token in greedy(model, part, allowed, start, end).tolist() if token < end]


def read_sound(path):
    """One channel at the model's rate, between -1 and 1."""
    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        samples = samples / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return resample_poly(samples.mean(1) if samples.ndim > 1 else samples, RATE, rate).astype(np.float32)


def find_folder(model=MODEL):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))


def our_name(name):
    for pattern, new in NAMES.items():
        name = re.sub(pattern, new, name)
    return name


def load(folder):
    """The model, and its settings for generation."""
    config = json.loads((folder / "config.json").read_bytes())
    if (kind := (config.get("model_type"), config.get("activation_function"))) != ("whisper", "gelu"):
        raise ValueError(f"{folder} holds no Whisper with GELU, but {kind}")
    model = nv.load(folder, like=nv.eval_shape(lambda: Whisper(config)), rename=our_name, layout="torch")
    return model.eval(), json.loads((folder / "generation_config.json").read_bytes())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sound")
    parser.add_argument("--language", help="a code such as en or fr; by default the model tells it")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args(arguments)
    try:
        from tokenizers import Tokenizer

        sound, folder = read_sound(options.sound), find_folder(options.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        model, settings = load(folder)
        for tokens in transcribe(model, settings, sound, options.language):
            print(tokenizer.decode(tokens).strip(), flush=True)
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
