"""Classifies an image with a pretrained vision transformer.

    python docs/examples/vit.py photo.jpg

It needs nuvec's `models` extra. `--model` names a ViT on the Hugging Face hub, or a folder with its files.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn

MODEL = "google/vit-base-patch16-224"
NAMES = {  # patterns in the checkpoint's names, and ours
    r"^vit\.(embeddings\.)?": "",
    "patch_embeddings.projection": "patches",
    r"^layernorm\b": "encoder.ln",
    r"encoder.layer\b": "encoder.layers",
    r"attention\.(query|key|value)": r"\1_proj",
    "attention.output.dense": "attention.out_proj",
    "layernorm_before": "ln1",
    "layernorm_after": "ln2",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
}


@nv.define
class Vit(nn.Module):
    patches: nn.Conv2d
    cls_token: nv.Param
    position_embeddings: nv.Param
    encoder: nn.TransformerEncoder
    classifier: nn.Linear

    def __init__(self, config):
        dims, patch = config["hidden_size"], config["patch_size"]
        self.patches = nn.Conv2d(3, dims, patch, stride=patch)
        self.cls_token = nv.Param(nv.zeros((1, 1, dims)))
        self.position_embeddings = nv.Param(nv.zeros((1, 1 + (config["image_size"] // patch) ** 2, dims)))
        sizes = config["num_hidden_layers"], dims, config["num_attention_heads"], config["intermediate_size"]
        self.encoder = nn.TransformerEncoder(*sizes, activation=nn.gelu, bias=True)
        for layer in self.encoder.modules():
            if isinstance(layer, nn.LayerNorm):
                layer.eps = config["layer_norm_eps"]
        self.classifier = nn.Linear(dims, len(config["id2label"]))

    def __call__(self, images):
        """The logits of (batch, height, width, 3) images."""
        batch, rows, columns, dims = (x := self.patches(images)).shape
        first = nv.broadcast_to(self.cls_token, (batch, 1, dims))
        x = nv.concatenate([first, x.reshape(batch, rows * columns, dims)], 1) + self.position_embeddings
        return self.classifier(self.encoder(x)[:, 0])


def find_folder(model=MODEL):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*config.json", "model.safetensors"]))


def our_name(name):
    for pattern, new in NAMES.items():
        name = re.sub(pattern, new, name)
    return name


def load(folder):
    """The model, and its configuration."""
    config = json.loads((folder / "config.json").read_bytes())
    if (kind := (config.get("model_type"), config.get("hidden_act"))) != ("vit", "gelu") or "id2label" not in config:
        raise ValueError(f"{folder} holds no ViT with GELU and named classes, but {kind}")
    return nv.load(folder, like=nv.eval_shape(lambda: Vit(config)), rename=our_name, layout="torch").eval(), config


def prepare(path, folder, side):
    """The picture, scaled and normalised as in training, as (1, side, side, 3)."""
    from PIL import Image, ImageOps

    settings = json.loads((folder / "preprocessor_config.json").read_bytes())
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(picture.resize((side, side), settings.get("resample", Image.Resampling.BILINEAR)))
    return ((pixels[None] / 255 - settings["image_mean"]) / settings["image_std"]).astype(np.float32)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args(arguments)
    try:
        model, config = load(folder := find_folder(options.model))
        image = prepare(options.image, folder, config["image_size"])
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    chances = np.asarray(nv.softmax(nv.compile(model)(image)))[0]
    for number in np.argsort(-chances)[:5]:
        print(f"{chances[number]:6.1%}  {config['id2label'][str(number)]}")


if __name__ == "__main__":
    main()
