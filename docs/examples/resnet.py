"""Classifies an image with a pretrained ResNet-18.

    pip install huggingface_hub pillow
    python docs/examples/resnet.py photo.jpg [--model FOLDER]

A folder holds `model.safetensors` and `config.json` in timm's format.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn

MODEL = "timm/resnet18.a1_in1k"
NAMES_FROM = "microsoft/resnet-50"  # its configuration lists ImageNet's classes, which timm's leaves out


@nv.define
class Block(nn.Module):
    conv1: nn.Conv2d
    bn1: nn.BatchNorm
    conv2: nn.Conv2d
    bn2: nn.BatchNorm
    downsample: list

    def __init__(self, inputs, outputs):
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm(outputs)
        self.downsample = (
            [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm(outputs)] if stride > 1 else []
        )

    def __call__(self, x):
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nn.relu(x + y)


@nv.define
class ResNet18(nn.Module):
    """The fields are named as in the checkpoint."""

    conv1: nn.Conv2d
    bn1: nn.BatchNorm
    layer1: list
    layer2: list
    layer3: list
    layer4: list
    fc: nn.Linear

    def __init__(self, classes):
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            [Block(max(width // 2, 64), width), Block(width, width)] for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, classes)

    def __call__(self, images):
        x = nv.max_pool(nn.relu(self.bn1(self.conv1(images))), 3, 2, 1)
        for block in self.layer1 + self.layer2 + self.layer3 + self.layer4:
            x = block(x)
        return self.fc(x.mean((1, 2)))


def fetch(source, name):
    """A file of a folder, or of a model on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source=MODEL):
    """The model in evaluation mode, and its configuration."""
    config = json.loads(fetch(source, "config.json").read_text())
    if config.get("architecture") != "resnet18":
        raise ValueError(f"{source} holds a {config.get('architecture')}, not a resnet18")
    like = nv.eval_shape(lambda: ResNet18(config["num_classes"]))
    return nv.load(fetch(source, "model.safetensors"), like=like, layout="torch").eval(), config


def prepare(path, settings):
    """The middle of the picture, scaled and normalised as in training, as (1, height, width, 3)."""
    from PIL import Image, ImageOps

    side = settings["input_size"][-1]
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    whole = int(side / settings["crop_pct"])
    margin = (whole - side) // 2
    pixels = np.asarray(ImageOps.fit(picture, (whole, whole), Image.Resampling.BICUBIC))
    middle = pixels[None, margin : margin + side, margin : margin + side]
    return ((middle / 255 - settings["mean"]) / settings["std"]).astype(np.float32)


def class_names(config):
    """Names by number, where they can be had."""
    if "label_names" in config or config["num_classes"] != 1000:
        return dict(enumerate(config.get("label_names", [])))
    try:
        return {
            int(n): name for n, name in json.loads(fetch(NAMES_FROM, "config.json").read_text())["id2label"].items()
        }
    except (ImportError, OSError):
        return {}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    options = parser.parse_args(arguments)
    try:
        model, config = load(options.model)
        image = prepare(options.image, config["pretrained_cfg"])
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    chances, names = np.asarray(nv.softmax(nv.compile(model)(image)))[0], class_names(config)
    for number in np.argsort(-chances)[:5]:
        print(f"{chances[number]:6.1%}  {names.get(number, f'class {number}')}")


if __name__ == "__main__":
    main()
