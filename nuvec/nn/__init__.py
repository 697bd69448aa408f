"""Modules, layers, activations, losses and initialisers."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from nuvec._frontend.ops import log_softmax, sigmoid, softmax, tanh
from nuvec.nn import init, losses
from nuvec.nn.activation_layers import *
from nuvec.nn.activations import *
from nuvec.nn.adaptive_pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
)
from nuvec.nn.attention import MultiHeadAttention, scaled_dot_product_attention
from nuvec.nn.cells import GRUCell, LSTMCell, RNNCell
from nuvec.nn.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from nuvec.nn.dropout import Dropout, Dropout2d, Dropout3d, dropout
from nuvec.nn.gradients import value_and_grad
from nuvec.nn.kv_cache import KVCache
from nuvec.nn.linear import Bilinear, Embedding, Identity, Linear
from nuvec.nn.lora import LoRA
from nuvec.nn.module import Module
from nuvec.nn.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm, normalize
from nuvec.nn.pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from nuvec.nn.positions import ALiBi, SinusoidalPositionalEncoding
from nuvec.nn.quantized import QuantizedEmbedding, QuantizedLinear, quantize
from nuvec.nn.recurrent import GRU, LSTM, RNN
from nuvec.nn.reshaping import Flatten, PixelShuffle, PixelUnshuffle
from nuvec.nn.rope import RoPE
from nuvec.nn.sampling import grid_sample
from nuvec.nn.sequential import Sequential
from nuvec.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from nuvec.nn.upsample import Upsample, interpolate

if _TYPE_CHECKING:
    from nuvec.distributed import average_gradients
else:

    def __getattr__(name: str) -> object:
        from nuvec._core.base.habits import missing_name
        from nuvec._core.base.lazy import imported

        if name != "average_gradients":
            raise missing_name(__name__, name)
        return imported("nuvec.distributed").average_gradients  # a process that imports this takes part in the job


__all__ = [
    "CELU", "ELU", "GELU", "GLU", "GRU", "LSTM", "RNN", "SELU", "ALiBi", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d",
    "AvgPool3d", "BatchNorm", "Bilinear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d",
    "ConvTranspose3d", "Dropout", "Dropout2d", "Dropout3d", "Embedding", "Flatten", "GRUCell", "GroupNorm",
    "HardShrink", "HardTanh", "Hardswish", "Identity", "InstanceNorm", "KVCache", "LSTMCell", "LayerNorm", "LeakyReLU",
    "Linear", "LoRA", "LogSigmoid", "LogSoftmax", "MaxPool1d", "MaxPool2d", "MaxPool3d", "Mish", "Module",
    "MultiHeadAttention", "PReLU", "PixelShuffle", "PixelUnshuffle", "QuantizedEmbedding", "QuantizedLinear", "RMSNorm",
    "RNNCell", "ReLU", "ReLU2", "ReLU6", "RoPE", "Sequential", "SiLU", "Sigmoid", "SinusoidalPositionalEncoding",
    "Softmax", "Softmin", "Softplus", "Softshrink", "Softsign", "Step", "Tanh", "Transformer", "TransformerDecoder",
    "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer", "Upsample", "average_gradients", "celu",
    "dropout", "elu", "gelu", "gelu_approx", "gelu_fast_approx", "glu", "grid_sample", "hard_shrink", "hard_tanh",
    "hardswish", "init", "interpolate", "leaky_relu", "log_sigmoid", "log_softmax", "losses", "mish", "normalize",
    "prelu", "quantize", "relu", "relu2", "relu6", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "softmax",
    "softmin", "softplus", "softshrink", "softsign", "step", "tanh", "value_and_grad",
]  # fmt: skip
__dir__ = __all__.copy
