"""Offsets past 2**31 and 2**32 elements: real arrays on a GPU, and on the host small ones with vast strides."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.reference import make_case

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def spread(values, axis, span):
    """The same values, with `span` elements between the ends of one axis. The pages between are never touched."""
    dense = np.moveaxis(values, axis, 0).copy()
    step = -(-abs(span) // (len(dense) - 1) // 16) * 16 * values.itemsize
    memory = mmap.mmap(-1, step * len(dense), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    far = np.ndarray(dense.shape, dense.dtype, memory, strides=(step, *dense.strides[1:]))[:: np.sign(span)]
    far[...] = dense
    return np.moveaxis(far, 0, axis)


WINDOW = {"layout": "NHWC", "dtype": "fp16", "batch": 2, "input_size": 5, "filter_size": 3, "padding": 1, "stride": 2}
CONVOLUTION = WINDOW | {"in_channels": 16, "out_channels": 24}
GROUPS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[5, 24, 16], [9, 24, 16]]}
JOBS = {
    "forward": (CONVOLUTION, "list"),
    "backward_data": (CONVOLUTION | {"direction": "backward_data"}, "list"),
    "backward_weight": (CONVOLUTION | {"direction": "backward_weight", "implementation": {"split_k": 2}}, "list"),
    "column_to_image": (WINDOW | {"op": "column_to_image", "channels": 8}, "list"),
    "image_to_column": (WINDOW | {"op": "image_to_column", "channels": 8}, "list"),
    "list": (GROUPS, "list"),
    "packed": (GROUPS, "packed"),
    "ragged": (GROUPS | {"layout": "CRR", "sizes": [[16, 24, 5], [16, 24, 9]]}, "ragged"),
}
# Past 2**31 and 2**32 in bytes, and then in elements. A negative span runs backwards.
SPANS = {"host": (2**32 + 2**20, 2**31 + 2**20, -(2**33)), "host:gfx942": (2**31 + 2**20, 2**30 + 2**20, 2**33)}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("target", "span", "axis"),
    [
        pytest.param(target, span, axis, marks=[] if (span, axis) == (spans[0], turn) else [pytest.mark.full])
        for turn, (target, spans) in enumerate(SPANS.items())
        for span in spans
        for axis in (0, 1, -1)
    ],
)
@pytest.mark.sample(every=3)
def test_vast_strides(job, target, span, axis):
    fields, form = JOBS[job]
    case = make_case(parse_problem(fields), target, form=form)

    def far(value):
        return [far(each) for each in value] if isinstance(value, list) else spread(value, axis, span)

    out, told = far(case.blank()), {name: x for name, x in fields.items() if name not in ("batch", "sizes")}
    instance = ConvolutionBuilder(parse_problem(told), target).build()
    replace(case, operands=tuple(map(far, case.operands))).run(instance, out=out)
    verdict = case.compare(out)
    assert verdict, verdict.complaint


IMAGES = {"2**31": [8200, 4100], "2**32": [8200, 8200]}  # Of 64 channels.
SINGLE_IMAGES = {
    "forward": {"dtype": "fp16", "in_channels": 64, "out_channels": 64},
    "forward, channels first, dl": {
        "dtype": "int8",
        "layout": "NCHW",
        "in_channels": 64,
        "out_channels": 8,
        "gemm": "dl",
    },
    "depthwise": {"dtype": "bf16", "groups": 64, "in_channels": 64, "out_channels": 64},
    "backward_data": {
        "dtype": "bf16",
        "direction": "backward_data",
        "in_channels": 64,
        "out_channels": 64,
        "stride": 2,
    },
    # Integers, since no bound on fp32's rounding would say much about so long a sum.
    "backward_weight": {"dtype": "int8", "direction": "backward_weight", "in_channels": 64, "out_channels": 16},
    "column_to_image": {"dtype": "fp16", "op": "column_to_image", "channels": 64, "stride": 3},
    "image_to_column": {"dtype": "fp16", "op": "image_to_column", "channels": 64, "stride": 3},
}


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("job", SINGLE_IMAGES)
@pytest.mark.parametrize("past", IMAGES)
def test_a_single_image(gpu, job, past):
    fields = {"layout": "NHWC", "batch": 1, "input_size": IMAGES[past], "filter_size": 3, "padding": 1}
    problem = parse_problem(fields | SINGLE_IMAGES[job])
    verdict = make_case(problem, gpu).check(ConvolutionBuilder(problem).build())
    assert verdict, verdict.complaint


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("past", IMAGES)
def test_a_half_precision_weight_gradient_reads_the_far_end(gpu, past):
    """Only the first and last rows have a gradient, so that the sum is short and exact."""
    torch = pytest.importorskip("torch")
    x = torch.randint(-2, 3, (1, *IMAGES[past], 64), dtype=torch.float16, device="cuda")
    dy, rows = torch.zeros_like(x), [0, -1]
    dy[0, rows] = x[0, [1, 2]]
    fields = {"direction": "backward_weight", "layout": "NHWC", "dtype": "fp16", "out_dtype": "fp32", "filter_size": 1}
    gradient = ConvolutionBuilder(parse_problem(fields)).build().run(x, dy)
    assert torch.equal(
        gradient[:, 0, 0].double(), torch.einsum("hwk,hwc->kc", dy[0, rows].double(), x[0, rows].double())
    )
