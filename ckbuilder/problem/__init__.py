"""Problems: the models, their expressions, and the files that hold them."""

from ckbuilder.problem.causal import CausalConvDescriptor
from ckbuilder.problem.entries import Entry
from ckbuilder.problem.enums import DataType, Direction, Gemm, Layout
from ckbuilder.problem.expert_steps import ExpertStepDescriptor
from ckbuilder.problem.files import SkippedLineWarning, load_problems
from ckbuilder.problem.models import (
    ColumnToImageDescriptor,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    Implementation,
    NormalizationDescriptor,
    Problem,
    ProblemDescriptor,
    parse_problem,
)

__all__ = [
    "CausalConvDescriptor",
    "ColumnToImageDescriptor",
    "DataType",
    "Direction",
    "Entry",
    "ExpertStepDescriptor",
    "Gemm",
    "GroupedGemmDescriptor",
    "ImageToColumnDescriptor",
    "Implementation",
    "Layout",
    "NormalizationDescriptor",
    "Problem",
    "ProblemDescriptor",
    "SkippedLineWarning",
    "load_problems",
    "parse_problem",
]
