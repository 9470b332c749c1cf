"""The operators in plain PyTorch: their definition, the CPU path and the tests' yardstick.

Each function takes the `dtype` to compute in. float64 gives the truth. A 16-bit type gives what
eager PyTorch does at that precision: 16-bit matmuls and rotations around float32 reductions.
fp8 inputs are widened to `dtype` first. Nothing is modified, and only the values of a batch's
metadata are validated.
"""

from ._activation import activation_and_mul
from ._attention import alibi_slopes, attention, batch_attention, mla_attention
from ._common import Scale
from ._linear import linear
from ._merge import merge_states
from ._norm import norm, saturate
from ._packbits import packbits
from ._page import batch_indices_positions, page_table_slots
from ._rope import cos_sin_table, rope
from ._sampling import filtered_probs

__all__ = [
    "Scale",
    "activation_and_mul",
    "alibi_slopes",
    "attention",
    "batch_attention",
    "batch_indices_positions",
    "cos_sin_table",
    "filtered_probs",
    "linear",
    "merge_states",
    "mla_attention",
    "norm",
    "packbits",
    "page_table_slots",
    "rope",
    "saturate",
]
