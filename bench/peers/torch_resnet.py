"""ResNet-18 from PyTorch's own layers, named as in timm's checkpoints."""

from collections import OrderedDict

from safetensors.torch import load_file
from torch import nn


class _Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)] if before != after else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


def load(path):
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
    for number, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(_Residual(before, after), _Residual(after, after))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(path))
    return model.eval()
