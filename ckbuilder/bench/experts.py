"""Whole expert layers, routing included, beside transformers' default: `ckbuilder bench experts`."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

from ckbuilder import tune
from ckbuilder.bench.floor import copy_rate, matmul_rate
from ckbuilder.bench.layer import peer_arrays
from ckbuilder.bench.rows import Row
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import DataType, GroupedGemmDescriptor
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.problem.spelling import quote
from ckbuilder.targets import Target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import even_shares

NAME = "experts"
_OPTIONS = ("fp8", "tuned")
_ROUNDS, _ROUND_SECONDS = 5, 0.04
_CHECKED_TOKENS = 32
# Of the result's norm. bf16 rounds three times on the way, and fp8 rounds both projections' inputs to 4 bits.
_TOLERANCE = {"bf16": 2.0**-6, "fp8": 2.0**-3}


class Shape(NamedTuple):
    tokens: int
    width: int
    expert_width: int
    experts: int
    top_k: int

    @property
    def name(self) -> str:
        return "x".join(map(str, self))


SHAPES = (
    Shape(32768, 2048, 768, 128, 8),
    Shape(4096, 2048, 768, 128, 8),
    Shape(24576, 1536, 256, 128, 8),
    Shape(4096, 4096, 14336, 8, 2),
    Shape(16, 2048, 768, 128, 8),
)
_FEWEST_TRAINING_TOKENS = 64


@dataclass(frozen=True)
class ExpertLayer:
    """One row of the benchmark."""

    shape: Shape
    is_training: bool
    dtype: str
    is_tuned: bool

    @property
    def name(self) -> str:
        return self.shape.name

    @property
    def row(self) -> Row:
        label = "+".join([NAME, *["fp8"] * (self.dtype == "fp8"), *["tuned"] * self.is_tuned])
        return Row(self.name, "training" if self.is_training else "forward", 1, label, self.dtype)

    def products(self, target: Target) -> list[GroupedGemmDescriptor]:
        """Its grouped GEMMs, with even groups."""
        (tokens, d, n, experts, top_k), fields = self.shape, dict[str, Any](dtype=self.dtype)
        shares = even_shares(tokens * top_k, experts)
        if self.dtype == "fp8":
            fields |= {"block_scales": True, "implementation": {"fast_sums": True} if target.has_fast_sums else None}

        def product(layout: str, first: int, second: int, **own: Any) -> GroupedGemmDescriptor:
            sizes = [(first, second, share) if layout == "CRR" else (share, first, second) for share in shares]
            return GroupedGemmDescriptor(layout=layout, sizes=sizes, **fields, **own)

        forward = [
            product("RCR", 2 * n, d, gather="a", gate="swiglu", keep_ungated=self.is_training),
            product("RCR", d, n),
        ]
        if not self.is_training:
            return forward
        for_rows = [product("RRR", n, d, gather="a"), product("RRR", d, 2 * n)]
        return [*forward, *for_rows, product("CRR", d, n, gather="a"), product("CRR", 2 * n, d, gather="b")]


def expert_layers(source: str) -> list[ExpertLayer] | None:
    """The rows of `experts`, or None for any other source. Each option follows a `+`: fp8, tuned, or a shape."""
    name, *options = source.split("+")
    if name != NAME or os.path.isfile(source):
        return None
    shapes = []
    for option in (each for each in options if each not in _OPTIONS):
        sizes = option.split("x")
        if len(sizes) != len(Shape._fields) or not all(size.isdecimal() and int(size) for size in sizes):
            raise ArgumentError(f"{NAME}: expected fp8, tuned or a shape such as {SHAPES[0].name}; got {quote(option)}")
        shapes.append(Shape(*map(int, sizes)))
    dtype = "fp8" if "fp8" in options else "bf16"
    return [
        ExpertLayer(shape, is_training, dtype, "tuned" in options)
        for is_training in (False, True)
        for shape in shapes or SHAPES
        if not is_training or (dtype == "bf16" and shape.tokens >= _FEWEST_TRAINING_TOKENS)
    ]


class _Measurement:
    def __init__(self, layer: ExpertLayer, target: Target) -> None:
        arrays = peer_arrays(target)
        self.layer, self.torch, self.device = layer, arrays.xp, arrays.device
        torch, (tokens, d, n, experts, top_k) = arrays.xp, layer.shape
        generator = torch.Generator(self.device).manual_seed(0)
        draw = partial(torch.randn, generator=generator, device=self.device, dtype=torch.bfloat16)
        scores, self.index = (draw(tokens, experts).float() + 0.3 * draw(experts)).topk(top_k)
        self.x, self.gradient, self.weights = draw(tokens, d), draw(tokens, d), scores.softmax(1).bfloat16()
        self.gate_up, self.down = draw(experts, 2 * n, d).mul_(d**-0.5), draw(experts, d, n).mul_(n**-0.5)
        self.leaves = [
            each.requires_grad_(layer.is_training) for each in (self.x, self.weights, self.gate_up, self.down)
        ]

    def _quantized(self, weight: Any) -> tuple[Any, Any]:
        """As a checkpoint has it. The weight itself is rounded to match, so that the peer computes the same."""
        torch, (experts, rows, columns) = self.torch, weight.shape
        blocks = (experts, -(-rows // SCALE_BLOCK), -(-columns // SCALE_BLOCK))
        scale = float(weight.abs().max()) / 448 * (1 + torch.rand(blocks, device=self.device))
        quantized = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        for expert in range(experts):
            each = scale[expert].repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)[:rows, :columns]
            quantized[expert] = weight[expert] / each
            weight[expert] = quantized[expert].float() * each
        return quantized, scale

    def ours(self) -> Callable[[], Any]:
        experts = import_module("ckbuilder.torch").experts
        if self.layer.dtype == "bf16":
            return partial(experts, self.x, self.gate_up, self.down, self.index, self.weights)
        (gate_up, gate_up_scale), (down, down_scale) = map(self._quantized, (self.gate_up, self.down))
        scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
        return partial(experts, self.x, gate_up, down, self.index, self.weights, **scales)

    def peer(self) -> Callable[[], Any]:
        """transformers' own module, on the very same tensors."""
        qwen, shape = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe"), self.layer.shape
        sizes = {"hidden_size": shape.width, "moe_intermediate_size": shape.expert_width, "num_experts": shape.experts}
        with self.torch.device("meta"):
            module = qwen.Qwen3MoeExperts(qwen.Qwen3MoeConfig(**sizes))
        del module.gate_up_proj, module.down_proj
        module.gate_up_proj, module.down_proj = self.gate_up, self.down
        forward = sys.modules["transformers.integrations.moe"].grouped_mm_experts_forward
        return partial(forward, module, self.x, self.index, self.weights)

    def step(self, forward: Callable[[], Any]) -> list[Any]:
        """The result, and in training the gradients."""
        out = forward()
        return [out, *self.torch.autograd.grad(out, self.leaves, self.gradient)] if self.layer.is_training else [out]

    def expected(self) -> Any:
        """The first tokens' results, in float64."""
        totals = self.torch.zeros_like(self.x[:_CHECKED_TOKENS], dtype=self.torch.float64)
        for token, experts in enumerate(self.index[:_CHECKED_TOKENS].tolist()):
            for weight, expert in zip(self.weights[token], experts, strict=True):
                gate, up = (self.gate_up[expert].double() @ self.x[token].double()).chunk(2)
                totals[token] += weight * (self.down[expert].double() @ (gate * gate.sigmoid() * up))
        return totals

    def complaint(self, got: list[Any], expected: list[Any], judge: str) -> str:
        for ours, theirs in zip(got, expected, strict=True):
            error = float((ours - theirs).detach().float().norm() / theirs.detach().float().norm())
            if not error <= _TOLERANCE[self.layer.dtype]:
                return f"it differs from {judge} by {error:.1e} of the norm"
        return ""

    def microseconds(self, forward: Callable[[], Any]) -> float:
        """By the wall clock."""
        synchronize = self.torch.get_device_module(self.device).synchronize

        def seconds(steps: int) -> float:
            synchronize()
            start = time.perf_counter()
            for _ in range(steps):
                self.step(forward)
            synchronize()
            return (time.perf_counter() - start) / steps

        steps = max(round(_ROUND_SECONDS / seconds(2)), 1)
        return 1e6 * median(seconds(steps) for _ in range(_ROUNDS))


def _measure(row: Row, layer: ExpertLayer, target: Target) -> None:
    tuned = tune(layer.products(target), target.name) if layer.is_tuned else []
    if failures := [each.failure for each in tuned if each.failure]:
        row.note = f"tuning failed: {failures[0]}"
    measurement, (tokens, d, n, _, top_k) = _Measurement(layer, target), layer.shape
    passes, weight_bytes = 3 if layer.is_training else 1, 1 if layer.dtype == "fp8" else 2
    row.flop = passes * 6 * tokens * top_k * d * n
    row.bytes = passes * (len(measurement.index.unique()) * 3 * d * n * weight_bytes + 4 * tokens * d)
    row.copy_rate = copy_rate(measurement.device)
    row.matmul_rate = matmul_rate(measurement.device, DataType(layer.dtype))
    row.floor = max(row.flop / row.matmul_rate, row.bytes / row.copy_rate)

    ours = measurement.ours()
    results = measurement.step(ours)
    with measurement.torch.no_grad():
        expected = [measurement.expected()]
    row.check, row.failure = "float64", measurement.complaint([results[0][:_CHECKED_TOKENS]], expected, "float64")
    if find_spec("transformers") is None:
        row.note = "the peer is transformers, which is not installed"
    elif not row.failure:
        peer = measurement.peer()
        row.check, row.failure = "peer", measurement.complaint(results, measurement.step(peer), "the peer")
        row.peer = measurement.microseconds(peer)
    del results
    row.ours = None if row.failure else measurement.microseconds(ours)


def benchmark_experts(layers: list[ExpertLayer], target: Target) -> Iterator[Row]:
    """A failure ends only its own row. The layer runs where PyTorch's tensors are, so a host's model is not used."""
    for layer in layers:
        row = layer.row
        try:
            _measure(row, layer, target)
        except Exception as error:
            row.failure = describe(error)
        yield row
