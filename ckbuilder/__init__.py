"""Convolutions, grouped GEMMs and col2im, compiled on the spot for AMD GPUs, NVIDIA GPUs or the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.errors import (
    ArgumentError,
    CkBuilderError,
    CompilerError,
    DeviceError,
    ProblemFileError,
    UnsupportedProblem,
)
from ckbuilder.families.base import Candidate
from ckbuilder.instance import Instance
from ckbuilder.problem import (
    CausalConvDescriptor,
    ColumnToImageDescriptor,
    DataType,
    Direction,
    ExpertStepDescriptor,
    Gemm,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    Implementation,
    Layout,
    NormalizationDescriptor,
    ProblemDescriptor,
    load_problems,
    parse_problem,
)
from ckbuilder.tuning.batches import compile, tune

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Candidate",
    "CausalConvDescriptor",
    "CkBuilderError",
    "ColumnToImageDescriptor",
    "CompilerError",
    "ConvolutionBuilder",
    "DataType",
    "DeviceError",
    "Direction",
    "ExpertStepDescriptor",
    "Gemm",
    "GroupedGemmDescriptor",
    "ImageToColumnDescriptor",
    "Implementation",
    "Instance",
    "Layout",
    "NormalizationDescriptor",
    "ProblemDescriptor",
    "ProblemFileError",
    "UnsupportedProblem",
    "compile",
    "load_problems",
    "parse_problem",
    "tune",
]

if not TYPE_CHECKING:  # A checker would take any misspelt name for this function's business.

    def __getattr__(name: str) -> object:
        """`ckbuilder.torch` imports PyTorch, so it waits for its first use."""
        if name != "torch":
            raise AttributeError(f"module 'ckbuilder' has no attribute {name!r}")
        return import_module("ckbuilder.torch")
