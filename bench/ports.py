"""Times the MiniLM, ViT and Whisper examples beside `transformers`, on the published weights.

    python -m bench.ports [--sound speech.wav] [--seconds 8]

It needs the `peers` extra. Both run in float32 with their fused attention, and take turns; times are the best ones.
MiniLM embeds 16 texts of up to 32 tokens, ViT classifies one image, and Whisper transcribes the file's first 30
seconds, from the samples to the tokens. Without a file, Whisper is left out.
"""

import argparse
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers

import nuvec as nv
from bench.weights import best_times


def example(name):
    port = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / f"{name}.py")))
    return port, port.find_folder()


def minilm():
    (port, folder), rng = example("minilm"), np.random.default_rng(0)
    ours, theirs = nv.compile(port.load(folder).features), transformers.BertModel.from_pretrained(folder)
    tokens, mask = rng.integers(1000, 20_000, (16, 32)), np.arange(32) < np.arange(17, 33)[:, None]
    batch = torch.tensor(tokens), torch.tensor(mask)
    return lambda: np.asarray(ours(tokens, mask)), lambda: theirs(*batch).last_hidden_state.numpy()


def vit():
    port, folder = example("vit")
    ours, theirs = nv.compile(port.load(folder)[0]), transformers.ViTForImageClassification.from_pretrained(folder)
    image = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
    pixels = torch.tensor(image).movedim(-1, 1)
    return lambda: np.asarray(ours(image)), lambda: theirs(pixels).logits.numpy()


def whisper(file):
    port, folder = example("whisper")
    (ours, settings), theirs = port.load(folder), transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    sound, extract = port.read_sound(file)[: ours.samples], transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def generate():
        features = extract(sound, sampling_rate=port.RATE, return_tensors="pt").input_features
        return theirs.generate(features, language="en", task="transcribe")[0].tolist()

    return lambda: next(port.transcribe(ours, settings, sound, "en")), generate


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sound", help="a WAV file of English speech")
    parser.add_argument("--seconds", type=float, default=8, help="for each model")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    models = {"MiniLM": minilm, "ViT": vit} | ({"Whisper": lambda: whisper(options.sound)} if options.sound else {})
    print("| Model | nuvec, ms | transformers, ms | Ratio |\n|---|---|---|---|")
    for name, make in models.items():
        ours, theirs = make()
        np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-3)
        own, other = best_times({"nuvec": ours, "transformers": theirs}, options.seconds).values()
        print(f"| {name} | {own * 1e3:.0f} | {other * 1e3:.0f} | {other / own:.2f} |")


if __name__ == "__main__":
    main()
