"""Definitions of operations, in plain NumPy, with wide accumulation."""

from refcheck.references.attention import local_attention
from refcheck.references.beam_search import beam_init, beam_update, broadcast, top_k, update_logits
from refcheck.references.contraction import INT8X4, ContractionSpec, contraction
from refcheck.references.convolution import convolution
from refcheck.references.matrix_product import gemm
from refcheck.references.reduction import reduce

__all__ = [
    "INT8X4",
    "ContractionSpec",
    "beam_init",
    "beam_update",
    "broadcast",
    "contraction",
    "convolution",
    "gemm",
    "local_attention",
    "reduce",
    "top_k",
    "update_logits",
]
