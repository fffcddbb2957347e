import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from ckbuilder.elements import Element
from ckbuilder.limits import MAX_GROUPS
from ckbuilder.problem import DataType, Direction, GroupedGemmDescriptor, Layout, ProblemDescriptor, parse_problem
from ckbuilder.problem.models import MODELS


def conv(**fields):
    return ProblemDescriptor(**{"layout": "NHWC", "dtype": "fp16", **fields})


@pytest.mark.parametrize(
    ("field", "written", "meant"),
    [
        ("dtype", "BF16", DataType.BF16),
        ("dtype", "i8", DataType.INT8),
        ("dtype", np.float32, DataType.FP32),
        ("dtype", np.dtype(ml_dtypes.float8_e4m3fnuz), DataType.FP8),
        ("dtype", torch.bfloat16, DataType.BF16),
        ("direction", "BwdWeight", Direction.BACKWARD_WEIGHT),
        ("layout", "nhwgc_gkyxc_nhwgk", Layout.NHWGC),
        ("layout", "NCL", Layout.NCW),
        ("weight_layout", "kyxgc", "KYXGC"),
        ("stride", np.int64(2), (2, 2)),
        ("input_size", torch.Size([4, 5]), (4, 5)),
        ("dilation", np.array([1, 2]), (1, 2)),
        ("padding", [1, 2], ((1, 1), (2, 2))),
        ("padding", [[0, 1], 2], ((0, 1), (2, 2))),
        ("padding", "Valid", ((0, 0), (0, 0))),
        ("padding", "SAME", "same"),
    ],
)
def test_spellings(field, written, meant):
    value = getattr(conv(**{field: written}), field)
    assert value == meant and type(value) is type(meant)


def test_a_pair_pads_the_two_ends_of_one_axis():
    assert conv(layout="NWC", padding=[3, 0]).padding == ((3, 0),)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strde": 2}, "did you mean 'stride'"),
        ({"stride": True}, "whole number"),
        ({"stride": 1.5}, "fractional"),
        ({"stride": 0}, "greater than or equal to 1"),
        ({"stride": 2**63 - 1}, "less than or equal"),
        ({"stride": [1, 1, 1]}, "2 of them"),
        ({"stride": {1, 2}}, "has an order"),
        ({"padding": -1}, "from 0"),
        ({"padding": [[1, 2, 3], 1]}, "before, after"),
        ({"dtype": "int32"}, "only be an out_dtype"),
        ({"dtype": np.complex64}, "complex64"),
        ({"weight_layout": "KXC"}, "KYXC"),
        ({"groups": 3, "out_channels": 8}, "out_channels counts all groups"),
        ({"input_size": 4, "filter_size": 3, "dilation": 2}, "spans 5 pixels along H"),
        ({"input_size": 2**25}, "the input would hold"),
        ({"input_size": 1, "filter_size": 1, "padding": 2**30}, "the output would hold"),
        ({"a_op": "acc"}, "reserved"),
        ({"implementation": {"splitk": 2}}, "did you mean 'split_k'"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(ValidationError, match=message):
        conv(**fields)


@pytest.mark.parametrize("sizes", [[], [(1, 1, 1)] * (MAX_GROUPS + 1), [(1, -1, 1)], [(1, 1)], [(2**30, 2**30, 1)]])
def test_refused_gemm_sizes(sizes):
    with pytest.raises(ValidationError):
        GroupedGemmDescriptor(layout="RCR", dtype="bf16", sizes=sizes)


@pytest.mark.parametrize(
    "fields",
    [
        {"layout": "NDHWGC", "padding": "same", "epilogue": "bias", "implementation": {"tile": [64, 64, 32]}},
        {"op": "grouped_gemm", "layout": "rcr", "sizes": [[0, 3, 4]]},
        {"op": "Col2Im", "layout": "NCW", "batch": 0},
        {"op": "image_to_column", "layout": "GNHWC", "channels": 4, "groups": 2},
    ],
)
def test_models_are_values(fields):
    problem = parse_problem({"dtype": "fp8", **fields})
    assert len({problem, parse_problem(problem.model_dump(mode="json")), pickle.loads(pickle.dumps(problem))}) == 1
    assert eval(repr(problem), {"Implementation": dict, type(problem).__name__: type(problem)}) == problem
    with pytest.raises(ValidationError, match="frozen"):
        problem.dtype = DataType.FP32


def test_copies_are_validated():
    assert conv().model_copy(update={"stride": 2}).stride == (2, 2)
    with pytest.raises(ValidationError):
        conv(groups=2).model_copy(update={"in_channels": 3})


def test_result_types_and_layout_letters():
    assert [conv(dtype=each).result_dtype for each in ("fp16", "int8", "fp8")] == ["fp16", "int32", "bf16"]
    assert DataType.FP8.element(Element.FP8_FNUZ) is Element.FP8_FNUZ
    assert (Layout.NGCDHW.weight, Layout.NGCDHW.output, Layout.NWC.weight) == ("GKCZYX", "NGKDHW", "KXC")


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.text("NDHWGCR", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=6,
)
FIELDS = sorted({field for model in MODELS.values() for field in model.model_fields})


@given(st.sampled_from(list(MODELS)), st.dictionaries(st.sampled_from(FIELDS), ANYTHING, max_size=2))
def test_any_value_gives_a_problem_or_a_validation_error(op, fields):
    try:
        problem = parse_problem({"op": op, "layout": "RRR" if "gemm" in op else "NHWC", "dtype": "fp32", **fields})
    except ValidationError:
        return
    assert parse_problem(problem.model_dump(mode="json")) == problem
