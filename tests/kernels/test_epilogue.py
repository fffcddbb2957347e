"""Every kernel follows `kernel_src/common/epilogue.hpp`: a visitor can store a second output and reduce over a tile."""

from dataclasses import replace

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.backends import CPU
from ckbuilder.reference import make_case

CONV = {"layout": "NHWC", "dtype": "fp16", "batch": 2, "in_channels": 24, "out_channels": 40, "input_size": [11, 9]}
CONV |= {"filter_size": 3, "padding": 1}
GROUPS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[3, 48, 32], [70, 48, 32]]}
DEPTHWISE = CONV | {"groups": 12, "in_channels": 12, "out_channels": 12, "filter_size": 5, "padding": 2}
SMALL_PLANES = DEPTHWISE | {"layout": "NCHW", "groups": 96, "in_channels": 96, "out_channels": 96, "input_size": 7}

# Each kernel, with a target, a problem and the `implementation` that reach it.
KERNELS = {
    "tiled": ("host:gfx942", CONV, {"family": "GroupedConvFwdMultipleABD_Xdl_CShuffle", "split_k": 1}),
    "split-K reduction": ("host", CONV, {"family": "GroupedConvFwdMultipleABD_Xdl_CShuffle", "split_k": 3}),
    "tiled, grouped": ("host", GROUPS, {"family": "DeviceGroupedGemm_Dl"}),
    "Hopper": ("host:sm_90", CONV, {"family": "GroupedConvFwd_Wgmma", "split_k": 1}),
    "Hopper, grouped": ("host:sm_90", GROUPS, {"family": "DeviceGroupedGemm_Wgmma"}),
    "sliding window": ("host", DEPTHWISE, {"family": "DeviceDepthwiseConv_Direct"}),
    "sliding window, staged": ("host", SMALL_PLANES, {"family": "DeviceDepthwiseConv_Direct"}),
    "banded": ("host", DEPTHWISE | {"input_size": [35, 9]}, {"family": "DeviceDepthwiseConv_Banded"}),
    "banded strips": ("host", DEPTHWISE, {"family": "DeviceDepthwiseConv_BandedStrips"}),
    "direct, small groups": ("host", CONV | {"groups": 2}, {"family": "GroupedConvDirect_SmallGroups"}),
    "direct, few channels": ("host:gfx942", CONV | {"in_channels": 3}, {"family": "ConvDirect_FewChannels"}),
}

# The epilogue's `zero` is the first element of a larger buffer, in which the visitor keeps its outputs.
SECOND_OUTPUT, TILE_SUMS, END = 16, 1 << 16, 1 << 19
VISITOR = f"""
struct Visitor {{
  float tile_sum = 0;
  bool is_in_tile = false;
  static float* buffer(const Parameters& p) {{ return reinterpret_cast<float*>(p.address[2]); }}

  void begin_tile(const Parameters&, const Tile&) {{
    require(!is_in_tile, "a tile begins twice");
    wave_barrier();  // This deadlocks unless the whole wave is here.
    is_in_tile = true;
    tile_sum = 0;
  }}
  template <class View> void visit(const Parameters& p, const Tile&, const typename View::Coord& coord, int e,
                                   float accumulator, float value) {{
    require(is_in_tile, "an element is visited outside a tile");
    buffer(p)[{SECOND_OUTPUT} + coord.offset[0] + e] += accumulator;
    tile_sum += value;
  }}
  void end_tile(const Parameters& p, const Tile&) {{
    require(is_in_tile, "a tile ends twice");
    wave_barrier();
    is_in_tile = false;
    const u64 slot = {TILE_SUMS} + u64(block_index()) * CK_THREADS + thread_index();
    require(slot < {END}, "the test's buffer is too small");
    buffer(p)[slot] += tile_sum;
  }}
}};
"""


@pytest.fixture
def visited_kernels(monkeypatch):
    """Gives the visitor to the kernel that applies the epilogue, and lists the kernels that got it."""
    load_all, visited = CPU.load_all, []

    def load_with_visitor(kernel, target):
        if "fn::relu" in kernel.source and "using Visitor = NoVisitor;" in kernel.source:
            kernel = replace(kernel, source=kernel.source.replace("using Visitor = NoVisitor;", VISITOR))
            visited.append(kernel.entry)
        return load_all([kernel], target)[kernel]

    monkeypatch.setattr(CPU, "load_all", lambda kernels, target: {k: load_with_visitor(k, target) for k in kernels})
    return visited


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sample(every=2)
def test_a_visitor_sees_each_element_once(name, visited_kernels):
    target, fields, how = KERNELS[name]
    case = make_case(parse_problem(fields | {"out_dtype": "fp32"}), target, form="packed")
    problem = fields | {"epilogue": "relu(acc) + zero", "implementation": how}
    buffer = np.zeros(END, np.float32)

    result = ConvolutionBuilder(problem, target).build().run(*case.operands, zero=buffer[:1], **case.arguments)

    assert len(visited_kernels) == 1
    second_output = buffer[SECOND_OUTPUT : SECOND_OUTPUT + result.size].reshape(result.shape)
    assert not case.compare(second_output).complaint
    assert not buffer[SECOND_OUTPUT + result.size : TILE_SUMS].any()
    activated = np.maximum(second_output, 0)
    np.testing.assert_array_equal(result, activated.astype(result.dtype))
    assert buffer[TILE_SUMS:].sum(dtype=np.float64) == pytest.approx(activated.sum(dtype=np.float64), rel=1e-5)
