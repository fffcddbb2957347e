"""`experts` against a float64 loop over the experts, through PyTorch's own autograd."""

import json
import sys
from functools import partial

import pytest
import torch
from torch.nn import functional

import ckbuilder.torch as ck
from ckbuilder import ArgumentError
from ckbuilder.bench.experts import expert_layers
from ckbuilder.cli import app
from ckbuilder.selection.keys import key_of
from ckbuilder.targets import HOST, parse_target
from ckbuilder.torch import calls, expert_passes
from ckbuilder.tuning.declared import bind_usual

GATES = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu": lambda gate, up: gate.relu() * up,
    "clamped_swiglu": lambda g, up: (up.clamp(-7, 7) + 1) * g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid(),
}
# Of the norm: a few roundings of each type.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
BF16_AND_FP8 = 2.5e-2  # bf16's rounding moves values past fp8's ties.


def layer(tokens=21, d=32, n=16, experts=5, top_k=3, dtype=torch.float32, bias=False, device="cpu"):
    """The last expert gets no token, and some slots name no expert."""
    draw = partial(torch.randn, device=device)
    index = torch.randint(experts - 1, (tokens, top_k), device=device)
    index.view(-1)[::7], index.view(-1)[3::11] = experts, 2**40
    tensors = {"x": 2 * draw(tokens, d), "top_k_weights": torch.rand(tokens, top_k, device=device)}
    tensors |= {"gate_up": 2 * draw(experts, 2 * n, d) / d**0.5, "down": draw(experts, d, n) / n**0.5}
    tensors |= {"gate_up_bias": draw(experts, 2 * n), "down_bias": draw(experts, d)} if bias else {}
    return {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()} | {"top_k_index": index}


def by_loop(
    x, gate_up, down, top_k_index, top_k_weights, activation="silu", gate_up_bias=None, down_bias=None, cast=None
):
    cast, total = cast or (lambda rows: rows), 0 * x.double()
    for expert in range(len(gate_up)):
        ungated = cast(x.double()) @ gate_up[expert].double().T + (0 if gate_up_bias is None else gate_up_bias[expert])
        y = cast(GATES[activation](*ungated.chunk(2, 1))) @ down[expert].double().T
        share = (top_k_weights.double() * (top_k_index == expert)).sum(1, keepdim=True)
        total = total + share * (y + (0 if down_bias is None else down_bias[expert]))
    return total


def with_gradients(function, tensors, **options):
    out, leaves = function(**tensors, **options), [each for each in tensors.values() if each.requires_grad]
    gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, gradient)]


def assert_close(got, expected, tolerance):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()


def check(tensors, function=ck.experts, **options):
    got = with_gradients(function, tensors, **options)
    assert_close(got, with_gradients(by_loop, tensors, **options), TOLERANCE[tensors["x"].dtype])
    return got


@pytest.fixture
def on_model(monkeypatch):
    """Has the CPU's tensors run on the model of a GPU."""

    def switch(name):
        calls.build.cache_clear()
        monkeypatch.setattr(calls, "HOST", parse_target(name))
        monkeypatch.setattr(expert_passes, "_without_fast_sums", set())

    yield switch
    calls.build.cache_clear()


def test_inference_is_four_calls(launches):
    tensors = layer(50, 64, 32, 8, 2, torch.float16)  # It is the example's layer, so the two share their kernels.
    tensors["top_k_index"] = tensors["top_k_index"].clamp(max=9).int()
    tensors["top_k_weights"] = tensors["top_k_weights"].float()
    with torch.no_grad():
        assert_close([ck.experts(**tensors)], [by_loop(**tensors)], TOLERANCE[torch.float16])
    assert [getattr(problem, "step", "product") for problem in launches] == ["sort", "product", "product", "sum"]


@pytest.mark.full
@pytest.mark.parametrize("activation", GATES)
def test_every_gradient(activation):
    check(layer(bias=True), activation=activation)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_repeat_exactly(dtype):
    tensors = layer(dtype=dtype, bias=True)
    assert all(map(torch.equal, check(tensors), check(tensors)))


@pytest.mark.full
def test_any_strides_and_a_weights_gradient_lies_as_it_does():
    tensors = layer(d=30, n=7)
    tensors |= {
        name: tensors[name].detach().mT.contiguous().mT.requires_grad_()
        for name in ("x", "gate_up", "down", "top_k_weights")
    }
    tensors["top_k_index"] = tensors["top_k_index"].clamp(max=9).int().repeat(1, 2)[:, 3:]
    *_, of_gate_up, of_down = check(tensors)
    assert (of_gate_up.stride(), of_down.stride()) == (tensors["gate_up"].stride(), tensors["down"].stride())


@pytest.mark.full
def test_no_tokens():
    out, *gradients = with_gradients(ck.experts, layer(tokens=0, bias=True))
    assert out.shape == (0, 32) and not any(each.any() for each in gradients)


@pytest.mark.full
def test_only_the_ungated_rows_are_kept():
    tensors, saved = layer(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ck.experts(**tensors)
    own = {each.data_ptr() for each in tensors.values()}
    assert [each.shape for each in saved if each.is_floating_point() and each.data_ptr() not in own] == [(63, 32)]


@pytest.mark.full
def test_hoppers_kernels_take_every_product(on_model, watch):
    on_model("host:sm_90")
    families = watch(lambda call: call.choice.candidate.family)
    check(layer(tokens=600, d=128, n=128, experts=3, top_k=2, dtype=torch.bfloat16))
    assert [each for each in families if each != "DeviceExpertStep"] == ["DeviceGroupedGemm_Wgmma"] * 6


@pytest.mark.full
def test_autocast():
    tensors = layer()
    with torch.autocast("cpu", torch.bfloat16):
        out = ck.experts(**tensors)
    (gradient,) = torch.autograd.grad(out.sum(), tensors["down"])
    assert (out.dtype, gradient.dtype) == (torch.bfloat16, torch.float32)
    expected = by_loop(**tensors)
    assert_close([out, gradient], [expected, *torch.autograd.grad(expected.sum(), tensors["down"])], 2e-2)


def in_blocks(weight):
    """A checkpoint's fp8 and scales, and the values that they stand for. Some are -0, and some above FNUZ's 240."""
    experts, rows, columns = weight.shape
    scale = 2 ** torch.randn(experts, -(-rows // 128), -(-columns // 128), device=weight.device) * 1e-3
    codes = (weight.detach().float() / weight.detach().std() * 100).clamp(-448, 448)
    codes[:, ::3, ::5] = -0.0
    codes = codes.to(torch.float8_e4m3fn)
    return codes, scale, codes.double() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :columns]


def as_fp8(rows, dtype):
    """Rounds rows as the layer does, and lets gradients through."""
    blocks = []
    for block in rows.detach().split(128, 1):
        scale = block.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        blocks.append((block / scale).to(dtype).double() * scale)
    return rows + (torch.cat(blocks, 1) - rows).detach()


def check_fp8(tensors, fp8, tolerance):
    (gate_up, gate_up_scale, plain_gate_up), (down, down_scale, plain_down) = map(
        in_blocks, (tensors["gate_up"], tensors["down"])
    )
    scaled = tensors | {"gate_up": gate_up, "down": down, "gate_up_scale": gate_up_scale, "down_scale": down_scale}
    got = with_gradients(ck.experts, scaled)
    plain = tensors | {"gate_up": plain_gate_up, "down": plain_down}
    expected = with_gradients(by_loop, plain, cast=partial(as_fp8, dtype=fp8))
    assert_close(got[:1], expected[:1], tolerance)
    assert_close(got[1:], expected[1:], 6e-2)  # The gradients are quantised too, which the loop leaves out.


@pytest.mark.full
@pytest.mark.parametrize(("target", "fp8"), [("host", torch.float8_e4m3fn), ("host:gfx942", torch.float8_e4m3fnuz)])
def test_a_block_scaled_checkpoint(on_model, target, fp8):
    on_model(target)
    check_fp8(layer(d=272, n=144, experts=3), fp8, 2e-3)  # A few values lie at a tie of fp8.


@pytest.mark.full
def test_hoppers_fp8_kernel_takes_a_checkpoints_forward_pass(on_model, watch):
    on_model("host:sm_90")
    families = watch(lambda call: call.choice.candidate.family)
    check_fp8(layer(d=256, n=128, experts=3, dtype=torch.bfloat16), torch.float8_e4m3fn, BF16_AND_FP8)
    products = [each.removeprefix("DeviceGroupedGemm_") for each in families if each != "DeviceExpertStep"]
    assert products == ["Wgmma", "Wgmma", "Xdl", "Xdl"]  # fp8's wgmma cannot read the weights transposed.


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole_with_any_number_of_tokens(backend):
    compiled = torch.compile(ck.experts, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (21, 40):
        check(layer(tokens, bias=True), compiled)


@pytest.mark.full
def test_pytorchs_checks_of_an_operator():
    tensors = layer(bias=True)
    tensors["down"] = tensors["down"].detach().mT.contiguous().mT.requires_grad_()
    arguments = [tensors[name] for name in ("x", "gate_up", "down", "top_k_weights", "gate_up_bias", "down_bias")]
    torch.library.opcheck(
        torch.ops.ckbuilder.experts, (*arguments, None, None, tensors["top_k_index"], "swiglu", "halves", True)
    )


@pytest.mark.full
def test_second_derivatives_are_refused():
    tensors = layer()
    (gradient,) = torch.autograd.grad(ck.experts(**tensors).sum(), tensors["x"], create_graph=True)
    with pytest.raises(ArgumentError, match="first derivatives only"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("x: expected a tensor of 2 axes", {"x": torch.zeros(1, 21, 32)}),
        (r"gate_up: expected shape \(E, 2n, d\)", {"gate_up": torch.zeros(5, 33, 32)}),
        (r"down: expected shape \(E, d, n\) = \(5, 32, 16\)", {"down": torch.zeros(5, 16, 32)}),
        ("down: expected torch.float32, as x is", {"down": torch.zeros(5, 32, 16).half()}),
        ("down: expected a tensor on cpu", {"down": torch.zeros(5, 32, 16, device="meta")}),
        ("top_k_index: expected int64 or int32", {"top_k_index": torch.zeros(21, 3)}),
        (r"top_k_weights: expected shape \(T, K\)", {"top_k_weights": torch.zeros(21, 2)}),
        ("down_bias: expected shape", {"down_bias": torch.zeros(5, 16)}),
        ("down_scale: expected it with fp8 weights", {"down": torch.zeros(5, 32, 16, dtype=torch.float8_e4m3fn)}),
        ("down_scale: expected it with fp8 weights", {"down_scale": torch.ones(5, 1, 1)}),
        ("activation: expected silu.*unknown gate 'mish'", {"activation": "mish"}),
    ],
)
def test_a_bad_argument_is_named(cause, changes):
    with pytest.raises(ArgumentError, match=cause):
        ck.experts(**layer() | changes)


@pytest.mark.full
def test_the_benchmark_tunes_the_very_products_that_the_layer_runs(watch):
    keys = watch(lambda call: key_of(call.choice.bound.work).call)
    with_gradients(ck.experts, layer(64, dtype=torch.bfloat16))
    _, training = expert_layers("experts+64x32x16x5x3")
    tuned = {key_of(bind_usual(problem, HOST).work).call for problem in training.products(HOST)}
    assert tuned == {key for key in keys if key.startswith("grouped_gemm")}


@pytest.mark.full
def test_the_benchmark_checks_and_times_a_layer(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take the tests' package for its own.
    shape = "64x128x128x4x2"
    app(["bench", f"experts+{shape}", f"experts+fp8+{shape}", "--target", "host", "--json"], standalone_mode=False)
    rows = json.loads(capsys.readouterr().out)["problems"]
    assert [(row["set"], row["job"], row["failure"]) for row in rows] == [
        ("experts", "forward", ""),
        ("experts", "training", ""),
        ("experts+fp8", "forward", ""),
    ]
    assert all(row["ours"] > 0 for row in rows)


SHAPES = [(4096, 2048, 768, 16, 8), (16, 2048, 768, 128, 8), (3000, 1536, 256, 32, 8), (333, 2880, 2880, 8, 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_real_sizes_on_the_gpu(shape):
    tensors = layer(*shape, dtype=torch.bfloat16, bias=shape[1] == 2880, device="cuda")
    assert all(map(torch.equal, check(tensors), check(tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_block_scaled_checkpoint_on_the_gpu(shape):
    is_gfx942 = "gfx942" in getattr(torch.cuda.get_device_properties(), "gcnArchName", "")
    fp8 = torch.float8_e4m3fnuz if is_gfx942 else torch.float8_e4m3fn
    check_fp8(layer(*shape, dtype=torch.bfloat16, device="cuda"), fp8, BF16_AND_FP8)


@pytest.mark.gpu
def test_a_graph_follows_new_routing():
    tensors = layer(256, 256, 128, 8, 2, torch.bfloat16, device="cuda")
    leaves = [each for each in tensors.values() if each.requires_grad]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        out = ck.experts(**tensors)
        return [out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out))]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    tensors["top_k_index"].random_(8)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("bias", [False, pytest.param(True, marks=pytest.mark.full)])
def test_precompile_covers_both_passes_and_runs_no_kernel(launches, empty_cache, bias):
    calls.build.cache_clear()
    tensors = layer(bias=bias)
    ck.precompile(ck.experts, **tensors)
    compiled = set(empty_cache.rglob("*"))
    assert compiled and not launches
    out = ck.experts(**tensors)
    out.backward(torch.ones_like(out))
    assert launches and set(empty_cache.rglob("*")) == compiled
    assert (out - by_loop(**tensors)).norm() < TOLERANCE[torch.float32] * out.norm()


def test_listing_problems_passes_through_the_layer_and_compiles_nothing(launches, empty_cache):
    class Model(torch.nn.Conv1d):
        def forward(self, x):
            return super().forward(ck.experts(**tensors | {"x": x}).T[None])

    calls.build.cache_clear()
    tensors = layer()
    assert [each.op for each in ck.problems(Model(32, 4, 3), tensors["x"])] == ["conv"]
    assert not launches and not list(empty_cache.rglob("*.ckb"))
