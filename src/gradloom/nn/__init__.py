"""Layers, activations and losses, with PyTorch's names and arguments."""

# fmt: off
# isort: skip_file
from typing import TYPE_CHECKING

from gradloom.core.namespaces import showing
from gradloom.core.errors import missing_in as _missing_in
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.nn import init
from gradloom.nn.activations import (
    ELU, GELU, GLU, Hardsigmoid, Hardswish, Hardtanh, LeakyReLU, LogSoftmax, Mish, PReLU, ReLU, ReLU6, SELU,
    SiLU, Sigmoid, Softmax, Softplus, Tanh, elu, gelu, glu, hardsigmoid, hardswish, hardtanh, leaky_relu,
    log_softmax, logsigmoid, mish, prelu, relu, relu6, selu, silu, softmax, softplus,
)
from gradloom.nn.attention import MultiheadAttention, TransformerEncoderLayer, scaled_dot_product_attention
from gradloom.nn.containers import ModuleDict, ModuleList, Sequential, stack_modules
from gradloom.nn.convolution import (
    Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, conv1d, conv2d, conv3d,
    conv_transpose1d, conv_transpose2d, conv_transpose3d,
)
from gradloom.nn.dense import Embedding, Flatten, Identity, Linear, embedding, linear
from gradloom.nn.dropouts import Dropout, Dropout2d, dropout, dropout2d
from gradloom.nn.features import cosine_similarity, normalize, one_hot, pad
from gradloom.nn.interpolation import Upsample, interpolate
from gradloom.nn.losses import (
    binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, l1_loss,
    mse_loss, nll_loss, rmse_loss, smooth_l1_loss,
)
from gradloom.nn.normalization import (
    BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm, batch_norm, group_norm, layer_norm, rms_norm,
)
from gradloom.nn.pooling import (
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d,
    AdaptiveMaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d, adaptive_avg_pool1d,
    adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d,
    avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d,
)
from gradloom.nn.recurrent import GRU, GRUCell, LSTM, LSTMCell, RNN, RNNCell
from gradloom.nn.sparse import SparseLinear, SparseStateSpace, UniversalActivation
from gradloom.ops.elementary import sigmoid, tanh

if not TYPE_CHECKING:  # type checkers should still catch a wrong name
    __getattr__ = _missing_in(__name__)

__all__ = [
    "ELU", "GELU", "GLU", "GRU", "LSTM", "RNN", "SELU", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d",
    "AvgPool2d", "AvgPool3d", "BatchNorm1d", "BatchNorm2d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d",
    "ConvTranspose2d", "ConvTranspose3d", "Dropout", "Dropout2d", "Embedding", "Flatten", "GRUCell",
    "GroupNorm", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity", "LSTMCell", "LayerNorm", "LeakyReLU",
    "Linear", "LogSoftmax", "MaxPool1d", "MaxPool2d", "MaxPool3d", "Mish", "Module", "ModuleDict",
    "ModuleList", "MultiheadAttention", "PReLU", "Parameter", "RMSNorm", "RNNCell", "ReLU", "ReLU6",
    "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "SparseLinear", "SparseStateSpace", "Tanh",
    "TransformerEncoderLayer", "UniversalActivation", "Upsample", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "cosine_similarity", "cross_entropy", "dropout", "dropout2d", "elu", "embedding",
    "gelu", "glu", "group_norm", "hardsigmoid", "hardswish", "hardtanh", "huber_loss", "init", "interpolate",
    "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "max_pool1d",
    "max_pool2d", "max_pool3d", "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "prelu",
    "relu", "relu6", "rms_norm", "rmse_loss", "scaled_dot_product_attention", "selu", "sigmoid", "silu",
    "smooth_l1_loss", "softmax", "softplus", "stack_modules", "tanh",
]
__dir__ = showing(__all__)
