"""Convolutions, grouped GEMMs and col2im, compiled on the spot for AMD GPUs, NVIDIA GPUs or the CPU."""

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
    ColumnToImageDescriptor,
    DataType,
    Direction,
    Gemm,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    Implementation,
    Layout,
    ProblemDescriptor,
    load_problems,
    parse_problem,
)
from ckbuilder.tuning.batches import compile, tune

__all__ = [
    "ArgumentError",
    "Candidate",
    "CkBuilderError",
    "ColumnToImageDescriptor",
    "CompilerError",
    "ConvolutionBuilder",
    "DataType",
    "DeviceError",
    "Direction",
    "Gemm",
    "GroupedGemmDescriptor",
    "ImageToColumnDescriptor",
    "Implementation",
    "Instance",
    "Layout",
    "ProblemDescriptor",
    "ProblemFileError",
    "UnsupportedProblem",
    "compile",
    "load_problems",
    "parse_problem",
    "tune",
]
