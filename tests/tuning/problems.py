from ckbuilder import parse_problem

OPEN = parse_problem({"layout": "NHWC", "dtype": "fp16", "padding": 1, "epilogue": "relu(acc * scale + bias)"})
CONV = OPEN.model_copy(update={"batch": 2, "in_channels": 16, "out_channels": 32, "input_size": 6, "filter_size": 3})
EXPERTS = parse_problem(
    {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[9, 32, 16], [0, 32, 16], [21, 32, 16]]}
)
UNFOLD = parse_problem(
    {"op": "im2col", "layout": "NHWC", "dtype": "fp32", "batch": 1, "channels": 4, "input_size": 5, "filter_size": 2}
)
