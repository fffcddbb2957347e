"""Problems: the models, their expressions, and the files that hold them."""

from ckbuilder.problem.enums import DataType, Direction, Gemm, Layout
from ckbuilder.problem.models import (
    ColumnToImageDescriptor,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    Implementation,
    Problem,
    ProblemDescriptor,
    parse_problem,
)

__all__ = [
    "ColumnToImageDescriptor",
    "DataType",
    "Direction",
    "Gemm",
    "GroupedGemmDescriptor",
    "ImageToColumnDescriptor",
    "Implementation",
    "Layout",
    "Problem",
    "ProblemDescriptor",
    "parse_problem",
]
