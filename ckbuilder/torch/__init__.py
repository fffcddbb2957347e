"""PyTorch's convolutions, fold, unfold and grouped matrix product on our kernels."""

from ckbuilder.torch.causal import causal_conv1d_fn, causal_conv1d_update
from ckbuilder.torch.conversion import convert, report, revert
from ckbuilder.torch.enabling import disable, enable
from ckbuilder.torch.expert_layer import experts
from ckbuilder.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    fold,
    grouped_mm,
    unfold,
)
from ckbuilder.torch.rehearsal import precompile, problems

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "experts",
    "fold",
    "grouped_mm",
    "precompile",
    "problems",
    "report",
    "revert",
    "unfold",
]
