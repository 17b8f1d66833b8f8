"""Layers: `torch.nn.Module`s that mean the same on every device."""

from refluent.layers.containers import Chain, Maxout, Parallel, SkipConnection, last_state, outputs
from refluent.layers.convolution import Conv, ConvTranspose, CrossCor
from refluent.layers.linear import Dense, Scale
from refluent.layers.normalization import BatchNorm
from refluent.layers.pooling import GlobalMaxPool, GlobalMeanPool, MaxPool, MeanPool
from refluent.layers.shapes import outputsize

__all__ = [
    "BatchNorm",
    "Chain",
    "Conv",
    "ConvTranspose",
    "CrossCor",
    "Dense",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "MaxPool",
    "Maxout",
    "MeanPool",
    "Parallel",
    "Scale",
    "SkipConnection",
    "last_state",
    "outputs",
    "outputsize",
]
