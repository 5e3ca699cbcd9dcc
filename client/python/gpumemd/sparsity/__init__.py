"""2:4 sparsity, from a trained model to faster inference."""

from gpumemd.sparsity import _guards
from gpumemd.sparsity._asp import ASP
from gpumemd.sparsity._compressed import Compressed, compress
from gpumemd.sparsity._export import load_compressed, save_compressed
from gpumemd.sparsity._linear import SparseLinear, accelerate
from gpumemd.sparsity._masks import create_mask, packed_mask
from gpumemd.sparsity._report import Report
from gpumemd.sparsity._search import ChannelOrder, search_channel_order

__all__ = [
    "ASP",
    "ChannelOrder",
    "Compressed",
    "Report",
    "SparseLinear",
    "accelerate",
    "compress",
    "create_mask",
    "load_compressed",
    "packed_mask",
    "save_compressed",
    "search_channel_order",
]

_guards.guard_all_modules()
