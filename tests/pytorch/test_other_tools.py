"""What worked on a stock model works on the converted one, and `report` says whose kernel ran."""

import copy
import inspect
import pkgutil
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ckbuilder.torch as ck
from ckbuilder import ArgumentError
from ckbuilder.backends import torch_private

from .nets import Block, assert_close, assert_same_function, conv_arguments, image, layout_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def twins(model, fuse=False):
    return ck.convert(copy.deepcopy(model), fuse=fuse), model


def rows(model):
    return [(each.status, each.detail) for each in ck.report(model)]


def layer():
    return nn.Conv2d(4, 4, 3, padding=1)


class Causal(nn.Conv2d):
    def forward(self, x, past=None):
        return super().forward(x if past is None else torch.cat([past, x], 2))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), bias=self.bias, padding=self.padding)


class Negates(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, -weight, bias)


@pytest.mark.parametrize("kind", [Causal, Standardised, Negates])
def test_a_subclass_runs_on_our_kernels(kind, launches):
    model = nn.Sequential(kind(4, 4, 3, padding=1), nn.Tanh()).eval()
    exact, x = copy.deepcopy(model).double(), image()
    assert_same_function(ck.convert(model, fuse=True), exact, x)
    assert (len(launches), rows(model)) == (3, [("converted", "")])
    with torch.no_grad():
        assert_close(model(x), exact(x.double()))
    assert (launches[-1].epilogue, rows(model)) == ("tanh(acc + bias)", [("fused", "tanh")])


def test_a_layer_that_is_never_called_is_not_reported_as_converted(launches):
    class Borrows(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = layer()

        def forward(self, x):
            return F.conv2d(x, self.conv.weight).relu()

    for fuse in (False, True):
        model = ck.convert(Borrows().eval(), fuse=fuse)
        with torch.no_grad():
            model(image())
        assert rows(model) == [("left", "the model has run without calling it")]
        assert not (launches or model._forward_pre_hooks)


def test_revert_gives_the_stock_model_back(launches):
    model = nn.Sequential(Block(), parametrizations.weight_norm(layer()), nn.Unfold(2)).eval()
    before = [(type(each).__mro__[1:], set(vars(each)), dict(each._forward_pre_hooks)) for each in model.modules()]
    x = image()
    expected = model(x)
    assert ck.revert(ck.convert(model, fuse=True)) is model
    assert [(type(each).__mro__[1:], set(vars(each)), each._forward_pre_hooks) for each in model.modules()] == before
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    assert not launches
    assert set(rows(model)) == {("left", "convert has not been called on it")}


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            return (
                function(*arguments, **keywords or {}) * 2
                if function is F.conv2d
                else function(*arguments, **keywords or {})
            )


@pytest.mark.parametrize("fuse", [False, True])
@torch.no_grad()
def test_a_weights_subclass_has_its_say(fuse):
    nets, x = twins(nn.Sequential(layer(), nn.Tanh()).eval(), fuse), image()
    plain = nets[0](x)
    for net in nets:
        net[0].weight = Doubling(net[0].weight.data)
    assert_close(nets[0](x), nets[1](x))
    assert not torch.allclose(nets[0](x), plain)
    assert rows(nets[0])[-1][0] == "left"


@pytest.mark.parametrize("fuse", [False, True])
def test_flops_are_counted(fuse):
    counts = []
    for net in twins(nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.ReLU()).eval(), fuse):
        with FlopCounterMode(display=False) as mode:
            net(image()).sum().backward()
            with torch.no_grad():
                net(image())
        counts.append(mode.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_another_tools_mode_sees_pytorchs_function_and_enable_still_serves_it(launches):
    class Notes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    seen, model, x = [], ck.convert(layer()), image()
    with Notes(), ck.enable(wait=True, cpu=True):
        model(x)
    assert (seen[0], len(launches), rows(model)) == (F.conv2d, 1, [("left", "it ran under Notes")])


@torch.no_grad()
def test_a_default_device_changes_nothing(launches):
    (model, stock), x = twins(Block().eval(), fuse=True), image()
    with torch.device("cpu"):
        assert_close(model(x), stock(x))
    assert [bool(each.epilogue) for each in launches] == [True, True]


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (layer, lambda net: net.double()(image().double())),
        (layer, lambda net: net.to(torch.complex64)(image().to(torch.complex64))),
        (lambda: nn.Unfold(2), lambda net: net(image() > 0)),
        (lambda: nn.Fold(torch.tensor([7, 5]), 2), lambda net: net(torch.randn(2, 16, 24))),
        (lambda: nn.ConvTranspose2d(4, 4, 3, 2), lambda net: net(image(), output_size=torch.tensor([16, 12]))),
        (layer, torch.autocast("cpu", torch.bfloat16)(lambda net: net.to(torch.float8_e4m3fn)(image()))),
    ],
    ids=["float64", "complex", "bool", "fold's size", "output_size", "fp8"],
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_what_our_functions_refuse_runs_on_pytorchs_kernel(make, call, launches):
    model, stock = twins(make())
    results = []
    for net in (model, stock):
        torch.manual_seed(1)
        results.append(call(net))
    assert torch.equal(*results)
    assert (launches, rows(model)[0][0]) == ([], "left")


def test_a_mistake_raises_both_libraries_kind_of_error():
    with pytest.raises(RuntimeError, match="input: expected 4 channels") as caught:
        ck.convert(layer())(torch.ones(2, 3, 7, 5))
    assert isinstance(caught.value, ArgumentError)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(7, 5, 4).permute(2, 0, 1).unsqueeze(0),
        lambda: torch.randn(1, 7, 5, 4).permute(0, 3, 1, 2),
        lambda: torch.randn(2, 5, 7, 4).permute(0, 3, 2, 1),
        lambda: torch.randn(7, 2, 5, 4).permute(1, 3, 0, 2),
        lambda: torch.randn(2, 7, 9, 4).permute(0, 3, 1, 2)[..., :5],
        lambda: torch.randn(1, 7, 5, 4).permute(0, 3, 1, 2).expand(2, -1, -1, -1),
    ],
)
def test_the_result_has_stocks_strides(make, launches):
    (model, stock), x = twins(layer()), make()
    assert layout_of(model(x)) == layout_of(stock(x))
    assert len(launches) == 1


def tangent(net, x):
    return torch.func.jvp(net, (x,), (x.cos(),))[1]


def gradient(net, x):
    return torch.func.grad(lambda x: net(x).square().sum())(x)


def dual(net, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(net(torch.autograd.forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize("transform", [tangent, gradient, pytest.param(dual, marks=pytest.mark.full)])
def test_a_compiled_transform(transform):
    (model, stock), x, (_, weight, bias) = twins(layer()), image(), conv_arguments()
    assert_close(torch.compile(transform, backend="aot_eager", fullgraph=True)(model, x), transform(stock, x))
    ours, theirs = (lambda x, conv=conv: conv(x, weight, bias, padding=1) for conv in (ck.conv2d, F.conv2d))
    assert_close(torch.compile(transform, backend="aot_eager")(ours, x), transform(theirs, x))


def test_a_function_compiled_by_itself_with_dynamic_shapes(launches):
    tensors = conv_arguments()
    compiled = torch.compile(ck.conv2d, dynamic=True, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tensors, padding=1), F.conv2d(*tensors, padding=1))
    assert len(launches) == 1


@pytest.mark.full
def test_compiled_layers_inside_and_outside_a_checkpoint(launches):
    model = nn.Sequential(Standardised(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 3, padding=1))
    exact = copy.deepcopy(model).double()
    ck.convert(model)
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    assert_same_function(compiled, exact, image())
    assert not launches
    assert_same_function(torch.compile(model, backend="aot_eager", fullgraph=True), exact, image())
    assert len(launches) == 6


def test_a_fused_forward_keeps_its_signature_and_exports_by_name():
    (model, stock), x = twins(Block().eval(), fuse=True), image(3)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert inspect.signature(model.conv1.forward) == inspect.signature(stock.conv1.forward)
    with torch.no_grad():
        exported = torch.export.export(model, (image(),), dynamic_shapes={"x": {0: torch.export.Dim("batch", min=2)}})
        assert_close(exported.module()(x), stock(x))
        assert_close(torch.fx.symbolic_trace(model)(x), stock(x))


@pytest.mark.parametrize("fuse", [False, True])
@torch.no_grad()
def test_torchscript_traces_pytorchs_operator(fuse):
    (model, stock), x = twins(Block().eval(), fuse), image(3, (4, 9))
    assert_close(torch.jit.trace(model, image(), check_trace=False)(x), stock(x))


def test_torchscript_cannot_trace_our_functions():
    with pytest.raises(ArgumentError, match=r"torch\.jit\.trace"):
        torch.jit.trace(ck.conv2d, conv_arguments())


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_quantisation_finds_the_layers(fuse):
    results = []
    for net in twins(nn.Sequential(layer(), nn.BatchNorm2d(4), nn.ReLU(), layer(), nn.ConvTranspose2d(4, 4, 1)), fuse):
        net = quantization.fuse_modules_qat(net, ["0", "1", "2"])
        net.qconfig = quantization.default_qat_qconfig
        results.append([type(each) for each in quantization.prepare_qat(net).modules()])
    assert results[0] == results[1]


@pytest.mark.full
def test_distributed_tensors(tmp_path):
    from torch.distributed import destroy_process_group, init_process_group
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (model, stock), x, mesh = twins(nn.Conv2d(4, 4, 1)), image(), init_device_mesh("cpu", (1,))
        model.weight, model.bias = [nn.Parameter(DTensor.from_local(each.data, mesh)) for each in model.parameters()]
        assert_close(model(DTensor.from_local(x, mesh)).to_local(), stock(x))
    finally:
        destroy_process_group()
    assert set(rows(model)) == {("left", "it was given a DTensor")}


def test_this_release_has_every_private_name(monkeypatch):
    """Otherwise a stand-in would cost speed unnoticed."""
    missing, resolve = set(), pkgutil.resolve_name

    def noting(name):
        missing.add(name)
        found = resolve(name)
        missing.remove(name)
        return found

    monkeypatch.setattr(pkgutil, "resolve_name", noting)
    private = runpy.run_path(torch_private.__file__)
    assert private["dynamo"]() and private["quantization_fusers"]()
    assert private["CAN_REHEARSE"] and not private["may_have_global_hooks"]()
    assert missing == (set() if torch.version.cuda or torch.version.hip else {"torch:_C._cuda_getCurrentRawStream"})


@torch.no_grad()
def test_a_wrapper_keeps_its_class_and_its_model_is_fused():
    model = ck.convert(nn.DataParallel(Block().eval()), fuse=True)
    assert type(model) is nn.DataParallel
    assert {status for status, _ in rows(model)} == {"fused"}


WITHOUT_PRIVATE_NAMES = """
import pkgutil, sys, torch
from functools import partial
resolve = pkgutil.resolve_name

def without(name):
    if name.startswith("torch") and sys.argv[1] in name:
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = without
import ckbuilder.torch as ck
from tests.pytorch.nets import Block, assert_close, assert_same_function, conv_arguments, image, in_float64

assert_same_function(partial(ck.conv2d, padding=1), partial(torch.conv2d, padding=1), *conv_arguments())
model, x = Block().eval(), image()
expected = in_float64(model)(x.double())
with torch.no_grad():
    with ck.enable(wait=True, cpu=True):
        assert_close(model(x), expected)
    ck.precompile(ck.convert(model, fuse=True), x)
    assert_close(model(x), expected)
"""


@pytest.mark.parametrize("part", ["torch", "TensorGuards", "_dynamo:", "_inductor", "mode"])
@pytest.mark.full
def test_a_release_that_lacks_private_names_gives_the_same_results(part, pytestconfig):
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES, part], cwd=pytestconfig.rootpath, check=True)
