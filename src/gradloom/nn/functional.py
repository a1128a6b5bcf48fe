"""The functions of `gradloom.nn`, under the name that PyTorch has for them."""

# fmt: off
# isort: skip_file
from gradloom.core.namespaces import showing
from gradloom.nn.activations import (
    elu, gelu, glu, hardsigmoid, hardswish, hardtanh, leaky_relu, log_softmax, logsigmoid, mish, prelu, relu,
    relu6, selu, silu, softmax, softplus,
)
from gradloom.nn.attention import scaled_dot_product_attention
from gradloom.nn.convolution import (
    conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
)
from gradloom.nn.ctc import ctc_loss
from gradloom.nn.dense import linear
from gradloom.nn.dropouts import dropout, dropout2d
from gradloom.nn.embeddings import embedding, embedding_bag
from gradloom.nn.features import cosine_similarity, normalize, one_hot, pad
from gradloom.nn.interpolation import affine_grid, grid_sample, interpolate
from gradloom.nn.losses import (
    binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, gaussian_nll_loss, huber_loss,
    kl_div, l1_loss, mse_loss, nll_loss, poisson_nll_loss, rmse_loss, smooth_l1_loss,
)
from gradloom.nn.margins import (
    cosine_embedding_loss, hinge_embedding_loss, margin_ranking_loss, multi_margin_loss,
    multilabel_margin_loss, multilabel_soft_margin_loss, pairwise_distance, soft_margin_loss,
    triplet_margin_loss, triplet_margin_with_distance_loss,
)
from gradloom.nn.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from gradloom.nn.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from gradloom.nn.pooling import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d, max_unpool1d,
    max_unpool2d, max_unpool3d,
)
from gradloom.ops.elementary import sigmoid, tanh

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "affine_grid", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "ctc_loss", "dropout", "dropout2d", "elu", "embedding", "embedding_bag", "fold",
    "gaussian_nll_loss", "gelu", "glu", "grid_sample", "group_norm", "hardsigmoid", "hardswish", "hardtanh",
    "hinge_embedding_loss", "huber_loss", "instance_norm", "interpolate", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "logsigmoid", "margin_ranking_loss", "max_pool1d", "max_pool2d",
    "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d", "mish", "mse_loss", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss", "normalize", "one_hot", "pad",
    "pairwise_distance", "pixel_shuffle", "pixel_unshuffle", "poisson_nll_loss", "prelu", "relu", "relu6",
    "rms_norm", "rmse_loss", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "smooth_l1_loss",
    "soft_margin_loss", "softmax", "softplus", "tanh", "triplet_margin_loss",
    "triplet_margin_with_distance_loss", "unfold",
]
__dir__ = showing(__all__)
