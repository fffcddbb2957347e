"""`convert(model, fuse=True)` with norms, padding and upsampling, in inference and in training."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ckbuilder.torch as ck

from .nets import DEVICES, Block, assert_close, image, in_float64, layout_of, with_statistics


def twins(model, device="cpu"):
    with torch.no_grad():
        for name, parameter in with_statistics(model).named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
    exact = in_float64(model)
    return ck.convert(model.to(device), fuse=True), exact


def details(model):
    return {each.name: each.detail for each in ck.report(model)}


def norms_in(launches):
    return [f"{each.kind} {each.direction}" for each in launches if each.op == "normalization"]


def assert_same_step(model, exact, x, dtype=None, run=lambda net, x: net(x)):
    """Compares the result and its strides, all gradients, and the buffers. Returns our result."""
    results = []
    for net, input in ((model, x.clone()), (exact, x.cpu().double())):
        net.zero_grad()
        y = run(net, input.requires_grad_())
        (y * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).cos()).sum().backward()
        # A bias before a norm has a gradient of zero, so the gradients are judged by the largest of them.
        gradients = torch.cat([each.grad.flatten() for each in net.parameters() if each.requires_grad])
        results.append([y, input.grad, gradients, *(each for each in net.buffers() if each.is_floating_point())])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, dtype)
    assert layout_of(results[0][0])[1:] == layout_of(results[1][0])[1:]
    return results[0][0]


def nodes_of(result):
    found, pending = [], [result.grad_fn]
    for node in pending:
        found.append(type(node).__name__)
        pending += {each for each, _ in node.next_functions if each is not None and each not in pending}
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_a_residual_block_trains_as_two_nodes(device, launches):
    model, exact = twins(Block(), device)
    for _ in range(2):
        y = assert_same_step(model, exact, image(device=device))
    assert nodes_of(y).count("CkBlockBackward") == 2
    assert not [name for name in nodes_of(y) if "Norm" in name or "Relu" in name or "Add" in name]
    assert details(model) == {"conv1": "batch norm, relu", "conv2": "batch norm, residual, relu"}
    assert norms_in(launches) == (["batch forward"] * 2 + ["batch backward"] * 2) * 2
    assert [each.statistics for each in launches[:4]] == ["channel", "given"] * 2
    assert int(model.bn1.num_batches_tracked) == 2


def stage():
    return nn.Sequential(Block(), Block(), Block(4, 8, 2))


@pytest.mark.parametrize("device", DEVICES)
def test_backward_data_adds_the_residuals_gradient_and_takes_the_relus_mask(device, launches):
    model, exact = twins(nn.Sequential(Block(), Block()), device)
    assert_same_step(model, exact, image(device=device))
    epilogues = [each.epilogue for each in launches if each.op == "conv" and each.direction == "backward_data"]
    assert epilogues == [None, "(acc + residual) * step(y)", None, "acc + residual"]
    norms = [each for each in launches if each.op == "normalization" and each.direction == "backward"]
    assert ["step" in each.epilogue for each in norms] == [True, False, False, False]


class ShowsItsMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        middle = self.first(x)
        return self.second(middle) + middle.cos()


class SharesANorm(Block):
    def forward(self, x):
        y = self.bn1(self.conv2(self.bn1(self.conv1(x))))
        return self.bn2(y) + self.bn2.running_mean[:, None, None] * self.bn1.num_batches_tracked


@pytest.mark.full
@pytest.mark.parametrize("momentum", [0.3, None])
def test_buffers_that_are_used_again_are_updated_in_order(momentum):
    stock = SharesANorm()
    stock.bn1.momentum = momentum
    model, exact = twins(stock)
    for _ in range(2):
        assert_same_step(model, exact, image())
    assert [int(each.num_batches_tracked) for each in (model.bn1, model.bn2)] == [4, 2]


@pytest.mark.full
def test_all_running_statistics_move_in_three_operators():
    (model, _), x = twins(Block(4, 8, 2)), image()
    model(x)
    with torch.profiler.profile() as profile:
        model(x)
    outermost = [event.name for event in profile.events() if "aten::" not in getattr(event.cpu_parent, "name", "")]
    arithmetic = [name for name in outermost if any(part in name for part in ("add", "mul", "lerp"))]
    assert arithmetic == ["aten::_foreach_mul", "aten::_foreach_lerp_", "aten::_foreach_add_"]


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.BatchNorm2d(4), nn.ReLU6(inplace=True))
        self.body += nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        return x + self.body(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(ins, stride=1):
            return nn.Sequential(
                nn.Conv3d(ins, 4, 3, stride, 1), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(inplace=True)
            )

        self.first, self.down, self.mix = stage(1), stage(4, 2), stage(8)
        self.up, self.head = nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(4, 3, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.head(self.mix(torch.cat([self.up(self.down(skip)), skip], 1)))


class Decoder(nn.Module):
    """A VAE's block and its upsampling."""

    def __init__(self, mode="constant"):
        super().__init__()
        self.mode, self.norm1, self.norm2 = mode, nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)
        self.conv1, self.conv2, self.up = (
            nn.Conv2d(4, 4, 3),
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Conv2d(4, 4, 3, padding=1),
        )

    def forward(self, x):
        y = self.conv1(F.pad(F.silu(self.norm1(x.contiguous())), (2, 0, 1, 1), self.mode))
        y = (x + self.conv2(F.dropout(F.silu(self.norm2(y)), 0.0, self.training))) / 1.0
        return self.up(F.interpolate(y.contiguous(), scale_factor=2.0))


class Next(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(4, 4, 3, padding=1), norm, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.last(F.gelu(self.norm(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2))


def frozen():
    block = Block().eval()
    block.bn1.requires_grad_(False)
    return block


def signal():
    return nn.Sequential(nn.Conv1d(4, 4, 3), nn.GroupNorm(1, 4, affine=False), nn.Hardswish(), nn.Conv1d(4, 4, 1))


MODELS = {
    "downsampling": (lambda: Block(4, 8, 2), image, ["batch"] * 3),
    "stage": (stage, image, ["batch"] * 7),
    "a further user": (ShowsItsMiddle, image, ["batch"] * 4),
    "inverted": (Inverted, image, ["batch"] * 2),
    "u-net": (UNet, lambda: torch.randn(2, 1, 4, 4, 6), ["instance"] * 3),
    "decoder": (Decoder, image, ["group"] * 2),
    "reflecting": (lambda: Decoder("reflect"), image, ["group"] * 2),
    "layer norm": (lambda: Next(nn.LayerNorm(4)), image, ["layer"]),
    "rms norm": (lambda: Next(nn.RMSNorm(4, eps=1e-3)), image, ["rms"]),
    "frozen": (frozen, image, ["batch"] * 2),
    "signal": (signal, lambda: torch.randn(2, 4, 11), ["group"]),
    "channels last": (Block, lambda: image().to(memory_format=torch.channels_last), ["batch"] * 2),
}


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_match_float64(name, device, launches):
    make, example, kinds = MODELS[name]
    (model, exact), x = twins(make(), device), example().to(device)
    assert_same_step(model, exact, x)
    assert norms_in(launches) == [f"{kind} {way}" for way in ("forward", "backward") for kind in kinds]
    with torch.no_grad():
        got, expected = model.eval()(x), exact.eval()(x.cpu().double())
    assert_close(got, expected)
    assert layout_of(got)[1:] == layout_of(expected)[1:]


@pytest.mark.parametrize("mode", ["replicate", pytest.param("constant", marks=pytest.mark.full)])
@torch.no_grad()
def test_a_decoder_is_one_launch_for_each_norm_and_convolution(mode, launches):
    (model, exact), x = twins(Decoder(mode).eval()), image()
    assert_close(model(x), exact(x.double()))
    assert details(model) == {
        **dict.fromkeys(("norm1", "norm2"), "group norm, silu"),
        **{"conv1": "padding", "conv2": "residual", "up": "upsampling"},
    }
    assert [each.op for each in launches] == ["normalization", "conv"] * 2 + ["conv"]
    assert [each.statistics for each in launches] == ["computed", 2, "given", None, None]
    assert launches[1].padding == ((1, 1), (2, 0)) and launches[-1].implementation.fold_upsample


class AddsAnotherFormat(Decoder):
    def forward(self, x):
        return (x.permute(0, 2, 3, 1) * 2).contiguous().permute(0, 3, 1, 2) + self.conv2(x)


@pytest.mark.full
@torch.no_grad()
def test_a_residual_in_another_format_is_fused_and_decides_the_strides():
    (model, exact), x = twins(AddsAnotherFormat().eval()), image()
    got, expected = model(x), exact(x.double())
    assert_close(got, expected)
    assert got.stride() == expected.stride() != x.stride()
    assert details(model)["conv2"] == "residual"


class UpsamplesCausally(nn.Module):
    def __init__(self, factors, padding, mode):
        super().__init__()
        self.factors, self.padding, self.mode, self.conv = factors, padding, mode, nn.Conv3d(4, 4, 3)

    def forward(self, x):
        first, others = x.split((1, x.size(2) - 1), dim=2)
        first = F.interpolate(first.squeeze(2), scale_factor=self.factors[1:]).unsqueeze(2)
        x = torch.cat((first, F.interpolate(others.contiguous(), scale_factor=self.factors)), dim=2)
        return self.conv(F.pad(x, (1, 1, 1, 1, self.padding, 0), self.mode))


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("factors", "padding", "mode", "fused"),
    [
        ((2, 2, 2), 2, "replicate", "upsampling, padding"),
        ((3, 1, 2), 2, "replicate", "upsampling, padding"),
        ((1, 2, 2), 2, "constant", "upsampling, padding"),
        ((2, 2, 2), 2, "constant", "padding"),
        ((4, 2, 2), 2, "replicate", "padding"),
    ],
)
@torch.no_grad()
def test_a_first_frame_that_stays_single_counts_as_replicated_padding(factors, padding, mode, fused, device):
    (model, exact), x = twins(UpsamplesCausally(factors, padding, mode).eval(), device), torch.randn(2, 4, 3, 3, 5)
    assert_close(model(x.to(device)), exact(x.double()))
    assert details(model) == {"conv": fused}


class ChangesTheResult(Decoder):
    def forward(self, x):
        y = self.conv2(x)
        y[:, 0] += 5
        return self.norm1(y)


class NormalizesTwice(Decoder):
    def forward(self, x):
        y = self.conv2(x)
        return self.norm1(y.contiguous()) * F.instance_norm(y) + self.up(y)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "expected"), [(ChangesTheResult, ["computed"]), (NormalizesTwice, ["given", "computed"])]
)
@torch.no_grad()
def test_statistics_are_passed_on_only_where_they_hold(kind, expected, launches):
    (model, exact), x = twins(kind().eval()), image()
    assert_close(model(x), exact(x.double()))
    assert [each.statistics for each in launches if each.op == "normalization"] == expected


class Causal(nn.Module):
    """A video decoder that keeps each layer's last frames in a list, and writes its RMS norm by hand."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(4, 4, 1), nn.Conv3d(4, 4, 3)
        self.norm_weight = nn.Parameter(torch.ones(4, 1, 1, 1))

    def forward(self, x, cache):
        x = self.first(x)
        x = F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * 2.0 * self.norm_weight + 0.0)
        frames, padding = x[:, :, -2:].clone(), [1, 1, 1, 1, 2, 0]
        if cache[0] != "empty":
            x = torch.cat([cache[0].to(x.device), x], dim=2)
            padding[4] -= cache[0].shape[2]
        cache[0] = frames
        return self.second(F.pad(x, padding))


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_norm_writes_straight_into_the_frames_that_follow_a_cache(device, watch):
    (model, exact), ours, theirs = twins(Causal().eval(), device), ["empty"], ["empty"]
    calls = watch(lambda call: call.choice.bound.work)
    for frames in (1, 3, 3, 3):
        x = torch.randn(2, 4, frames, 3, 5)
        pairs = (model(x.to(device), ours), exact(x.double(), theirs)), (ours[0], theirs[0])
        for got, expected in pairs:
            assert_close(got, expected)
            assert layout_of(got)[1:] == layout_of(expected)[1:]
    assert [work.problem.op for work in calls] == ["conv", "normalization", "conv"] * 4
    assert calls[4].y.tensor.strides["n"] == calls[5].image.tensor.strides["n"] == 4 * (1 + 3) * 3 * 5


class CountsItsCaches(Causal):
    def forward(self, x, caches, position):
        position[0] += 1
        return super().forward(x, caches[position[0] - 1])


@pytest.mark.full
@pytest.mark.parametrize(("context", "benchmark"), [(torch.no_grad, False), (torch.inference_mode, True)])
def test_a_replaced_cache_is_freed_before_the_graph_ends(context, benchmark, watch):
    (model, _), caches, x = twins(CountsItsCaches().eval()), [None, ["empty"]], torch.randn(2, 4, 3, 3, 5)
    with context(), torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        for _ in range(3):
            model(x, caches, [1])
        old = weakref.ref(caches[1][0])
        is_alive = watch(lambda _: old() is not None)
        model(x, caches, position := [1])
    assert is_alive == [True, True, False] and position == [2]


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["downsampling", "stage", "inverted", "u-net", "decoder", "layer norm", "rms norm", "frozen"]
)
def test_a_gradient_penalty(name):
    def penalty(net, x):
        (gradient,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        return gradient.contiguous() + 0 * sum(each.sum() for each in net.parameters())

    make, example, _ = MODELS[name]
    assert_same_step(*twins(make()), example(), run=penalty)


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant, self.block = is_reentrant, Block()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_checkpointing(is_reentrant, launches):
    model, exact = twins(Checkpointed(is_reentrant))
    for _ in range(2):
        assert_same_step(model, exact, image())
    assert norms_in(launches) == (["batch forward"] * 4 + ["batch backward"] * 2) * 2
    assert {each.name: each.status for each in ck.report(model)}[""] == "not fused"


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["downsampling", "u-net", "decoder"])
def test_under_autocast_the_error_is_no_larger_than_stocks(name, device):
    make, example, _ = MODELS[name]
    stock = make().to(device)
    model, exact = ck.convert(copy.deepcopy(stock), fuse=True), in_float64(stock)
    errors, dtypes = torch.zeros(2, 2), []
    for _ in range(12):  # One activation that lands on the other side of a kink would decide a single trial.
        found, x = [], example()
        for net, input in ((exact, x.double()), (model, x.to(device)), (stock, x.to(device))):
            with torch.autocast(device, torch.bfloat16, enabled=net is not exact):
                y = net(input)
            gradients = torch.autograd.grad(y.double().square().mean(), [*net.parameters()])
            found.append([y.detach().cpu().double(), torch.cat([each.flatten() for each in gradients]).cpu().double()])
            dtypes.append(y.dtype)
        errors += torch.tensor([[(a - b).norm() for a, b in zip(each, found[0], strict=True)] for each in found[1:]])
    assert dtypes[1] is dtypes[2]
    assert (errors[0] <= 1.2 * errors[1]).all(), errors


@pytest.mark.full
def test_a_short_training_run_follows_stocks_loss():
    model, exact = twins(nn.Sequential(Block(), Block(4, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)))
    x, labels, curves = image(8), torch.arange(8) % 3, []
    for net, input in ((model, x), (exact, x.double())):
        optimizer, losses = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9), []
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(net(input), labels))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach().double())
    assert curves[1][-1] < curves[1][0] / 2
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["downsampling", "inverted", "u-net", "decoder"])
def test_no_more_is_kept_for_the_backward_pass_than_stock_keeps(name):
    def kept_bytes(net):
        kept, own = {}, {each.data_ptr() for each in (*net.parameters(), *net.buffers())}

        def pack(tensor):
            if tensor.data_ptr() not in own and tensor.dim() > 3 and tensor.shape[0] <= len(x):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            net(x)
        return sum(each.nbytes() for each in kept.values())

    make, example, _ = MODELS[name]
    x = example().contiguous(memory_format=torch.channels_last_3d if name == "u-net" else torch.channels_last)
    assert 0 < kept_bytes(ck.convert(make(), fuse=True)) <= kept_bytes(make())


def test_benchmark_compiles_the_sizes_in(launches):
    model, exact = twins(Block())
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for size in (6, 5), (4, 7), (5, 3):
            launches.clear()
            assert_same_step(model, exact, image(size=size))
            assert {each.input_size for each in launches} == {size}


@pytest.mark.full
def test_a_sync_batch_norm_runs_as_before_and_the_report_says_why(launches):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.SyncBatchNorm(4), Block())
    model, exact = twins(model)
    assert_same_step(model, exact, image())
    assert details(model)[""] == "1 is a SyncBatchNorm, whose statistics span processes"
    assert norms_in(launches) == ["batch forward"] * 2 + ["batch backward"] * 2


@pytest.mark.full
def test_backward_hooks_run():
    (model, exact), seen = twins(Block()), []
    assert_same_step(model, exact, image())
    model.conv2.register_full_backward_hook(lambda *_: seen.append(1))
    assert_same_step(model, exact, image())
    assert seen == [1]


@pytest.mark.full
def test_precompiling_covers_the_backward_pass_and_leaves_the_statistics(monkeypatch, empty_cache):
    from ckbuilder.torch import calls

    calls.build.cache_clear()
    (model, exact), x = twins(Block(4, 6, 2)), image().requires_grad_()
    ck.precompile(model, x)
    compiled = set(empty_cache.rglob("*"))
    assert_same_step(model, exact, x.detach())
    assert compiled and set(empty_cache.rglob("*")) == compiled
    assert {each.op for each in ck.problems(model, x)} == {"conv"}
