"""`MIOpenDriver`'s sub-commands and flags."""

DTYPES = {
    "conv": "fp32",
    "convfp32": "fp32",
    "convfp16": "fp16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
}
# short:long:default, for the flags that define the problem.
_DEFINING = """
    _:spatial_dim:2  n:batchsize:100  c:in_channels:3  k:out_channels:32  g:group_count:1
    !:in_d:32  H:in_h:32  W:in_w:32  @:fil_d:3  y:fil_h:3  x:fil_w:3
    #:conv_stride_d:1  u:conv_stride_h:1  v:conv_stride_w:1  ^:dilation_d:1  l:dilation_h:1  j:dilation_w:1
    $:pad_d:0  p:pad_h:0  q:pad_w:0  z:pad_mode:default  m:mode:conv  F:forw:0  b:bias:0
    %:trans_output_pad_d:0  Y:trans_output_pad_h:0  X:trans_output_pad_w:0  I:in_layout:  f:fil_layout:  O:out_layout:
    Z:tensor_vect:0  L:vector_length:1  U:in_cast_type:-1  R:wei_cast_type:-1  T:out_cast_type:-1
"""
# These steer the driver's own run. `math_type` can permit TF32, which true fp32 satisfies too.
_STEERING = """
    i:iter:  t:time:  w:wall:  V:verify:  C:verification_cache:  s:search:  S:solution:  P:printconv:  r:pad_val:
    o:dump_output:  d:in_data:  e:weights:  a:in_bias:  D:dout_data:  G:gpualloc:  ~:gpubuffer_check:
    N:init_output_nan:  &:tuning_policy:  J:use_hip_graph:  M:math_type:
"""
_FLAGS = [flag.split(":") for flag in (_DEFINING + _STEERING).split()]

LONG_NAMES = {spelling: long for short, long, _ in _FLAGS for spelling in (f"-{short}", f"--{long}")}
DEFAULTS = {long: default for _, long, default in _FLAGS}


def _long_names(letters: str) -> tuple[str, ...]:
    return tuple(LONG_NAMES[f"-{letter}"] for letter in letters)


SIZES = _long_names("ncHWkyx")
GEOMETRY = SIZES + _long_names("pquvljg")
"""The numbers that MIOpen logs for every problem."""
DEPTH_GEOMETRY = _long_names("!@$#^_")
"""Those that it adds in three dimensions."""
