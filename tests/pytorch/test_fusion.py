"""`convert(model, fuse=True)`: what it fuses, and that it never changes what a model computes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckbuilder.torch as ck

from .nets import Block, ResNet18, assert_close, image, in_float64, with_statistics


def fused_and_exact(model):
    exact = in_float64(with_statistics(model).eval())
    return ck.convert(model, fuse=True), exact


def assert_same_inference(model, exact, x=None):
    x = image() if x is None else x
    with torch.no_grad():
        assert_close(model(x.clone()), exact(x.double()))


def details(model):
    return {each.name: each.detail for each in ck.report(model)}


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)


def test_a_block_is_two_launches(launches):
    model, exact = fused_and_exact(Block())
    assert_same_inference(model, exact)
    assert details(model) == {"conv1": "batch norm, relu", "conv2": "batch norm, residual, relu"}
    assert [each.epilogue.startswith("relu(") for each in launches] == [True, True]
    assert launches[1].epilogue.endswith("+ residual)")


def test_every_layer_of_a_resnet_is_fused():
    with torch.device("meta"):
        found = details(ck.convert(ResNet18(), fuse=True))
    assert len(found) == 20
    assert found["conv1"] == found["layer4.1.conv1"] == "batch norm, relu"
    assert found["layer2.0.conv2"] == "batch norm, residual, relu"
    assert found["layer2.0.downsample.0"] == "batch norm"


def test_training_and_new_weights_are_followed(launches):
    model, exact = fused_and_exact(Block())
    assert_same_inference(model, exact)
    assert_same_inference(model.train(), exact.train())  # This moves the running statistics.
    assert_same_inference(model.eval(), exact.eval())
    state = with_statistics(Block()).state_dict()
    exact.load_state_dict(state)
    model.load_state_dict(state, assign=True)
    assert_same_inference(model.double().float(), exact)
    for net in (model, exact):
        net.bn1.weight.data.mul_(2)
    assert_same_inference(model, exact)
    assert [each.epilogue is None for each in launches] == [False] * 2 + [True] * 2 + [False] * 6
    assert model(image()).requires_grad


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.bn2.train(),
        lambda net: setattr(net.bn1, "eps", 0.5),
        lambda net: setattr(net, "act", nn.Tanh()),
        lambda net: setattr(net, "downsample", nn.Sigmoid()),
        lambda net: net.conv1.register_forward_hook(lambda module, inputs, y: -y),
        lambda net: net.bn2.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    ],
)
def test_later_changes_are_followed(change):
    nets = fused_and_exact(Block())
    for net in nets:
        change(net)
    assert_same_inference(*nets)


def test_copies_are_fused_with_their_own_weights(launches):
    model, exact = fused_and_exact(nn.Sequential(Block(), Block()))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with_statistics(model)
    for twin in twins:
        assert_same_inference(twin, exact)
    assert [each.epilogue is not None for each in launches] == [True] * 8


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled(backend, launches):
    model, exact = fused_and_exact(nn.Sequential(Block()))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same_inference(compiled, exact)
    assert [each.epilogue is not None for each in launches] == [True] * 2
    assert_same_inference(compiled.train(), exact.train())


def test_chains_cross_containers_and_subclassed_norms():
    class NormAct(nn.BatchNorm2d):
        def forward(self, x):
            torch._assert(x.ndim == 4, f"expected images; got {x.ndim} axes")
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).relu()

    class Inverted(nn.Module):
        def __init__(self):
            super().__init__()
            inner = nn.Sequential(nn.Conv2d(4, 4, 1), NormAct(4))
            self.body = nn.Sequential(inner, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU6())

        def forward(self, x):
            return x + self.body(x)

    model, exact = fused_and_exact(Inverted())
    assert details(model) == {"body.0.0": "batch norm, relu", "body.1": "batch norm, hardtanh, residual"}
    assert_same_inference(model, exact)


@pytest.mark.full
@pytest.mark.parametrize(
    "activation",
    [
        *(nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.ELU(0.5), nn.LeakyReLU(0.2), nn.Hardtanh(-0.5, 0.25)),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()),
    ],
    ids=repr,
)
def test_activations(activation, launches):
    assert_same_inference(
        *fused_and_exact(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False), activation))
    )
    assert not launches[0].epilogue.startswith("(acc")


class Mixer(nn.Module):
    """ConvNeXt's block, whose scale comes before or after the channels go back. The width equals the channels."""

    def __init__(self, scale=(4, 1, 1)):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.LayerNorm(4)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
        self.shape, self.scale = scale, nn.Parameter(torch.randn(4))

    def branch(self, x):
        return self.mlp(self.norm(self.conv(x).permute(0, 2, 3, 1)))

    def forward(self, x):
        return x + torch.permute(self.branch(x), [0, 3, 1, 2]).mul(self.scale.view(self.shape))


class ScalesFirst(Mixer):
    def forward(self, x):
        return (self.scale.view(self.shape) * self.branch(x)).permute(0, 3, 1, 2) + x


GELU, WHOLE = "gelu(acc + bias)", "(acc + bias) * scale + residual"


@pytest.mark.parametrize(
    ("model", "last"),
    [
        (lambda: Mixer((4, 1, 1)), WHOLE),
        (lambda: Mixer((1, 4, 1, 1)), WHOLE),
        (lambda: ScalesFirst((4,)), WHOLE),
        (lambda: Mixer((4,)), "acc + bias"),  # These run along the width.
        (lambda: ScalesFirst((4, 1)), "acc + bias"),
        (lambda: ScalesFirst((1, 4, 1, 1)), "acc + bias"),  # And this along the height.
    ],
)
def test_linear_layers_on_pixels_are_pointwise_convolutions(model, last, launches):
    model, exact = fused_and_exact(model().half())
    assert details(model) == {"conv": "", "mlp.0": "gelu", "mlp.2": "scale, residual"}
    assert_same_inference(model, exact, image(size=(4, 4)).half())
    assert [each.epilogue for each in launches] == ["acc + bias", GELU, last]


def test_linear_layers_in_fp32_stay_pytorchs(launches):
    model, exact = fused_and_exact(Mixer())
    assert_same_inference(model, exact)
    assert len(launches) == 1


def test_a_scale_that_promotes_stays_pytorchs(launches):
    model, exact = fused_and_exact(Mixer())
    x = image()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        y = model(x)
    assert y.dtype == torch.float32
    assert_close(y, exact(x.double()), torch.float16)
    assert [each.epilogue for each in launches[1:]] == [GELU, "acc + bias"]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_linear_layers(backend, launches):
    model, exact = fused_and_exact(Mixer().half())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same_inference(compiled, exact, image().half())
    assert [each.epilogue for each in launches[1:]] == [GELU, WHOLE]


def test_other_linear_layers_are_not_taken():
    head = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(140, 4), nn.ReLU())
    assert details(ck.convert(head, fuse=True)) == {"0": ""}
    without_conv = Mixer()
    without_conv.conv = nn.Identity()
    assert details(ck.convert(without_conv, fuse=True)) == {}


class InAnotherOrder(Custom):
    def forward(self, x):
        return self.bn(x + self.conv(x).relu()).tanh() + x


class Broadcasts(Custom):
    def forward(self, x):
        return (self.bn(self.conv(x)).relu() + x.mean((2, 3), True)[None]).tanh()


class AddsANumber(Custom):
    def forward(self, x):
        return self.bn(self.conv(x)).relu() + 2


class ReadsTwice(Custom):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) * y


class ChangesTheInput(Custom):
    def forward(self, x):
        y = self.conv(x)
        x *= 2
        return self.bn(y) - x


class AddsInto(Custom):
    def forward(self, x):
        alias = x
        alias += self.bn(self.conv(x)).relu()
        return x


class Branches(Custom):
    def forward(self, x):
        return self.bn(self.conv(x if x.sum() > 0 else -x))


class Remembers(Custom):
    def forward(self, x):
        self.last = self.bn(self.conv(x))
        return self.last


class AsksTheType(Custom):
    def forward(self, x):
        return self.bn(self.conv(x if isinstance(x, torch.Tensor) else x[0]))


@pytest.mark.parametrize(
    ("kind", "name", "detail"),
    [
        (InAnotherOrder, "conv", "relu, residual, batch norm, tanh"),
        (Broadcasts, "conv", "batch norm, relu"),
        (AddsANumber, "conv", "batch norm, relu, residual"),
        (ReadsTwice, "conv", ""),
        (ChangesTheInput, "conv", ""),
        (AddsInto, "conv", "batch norm, relu"),
        (
            Branches,
            "",
            "torch.fx cannot trace it: symbolically traced variables cannot be used as inputs to control flow",
        ),
        (Remembers, "", "its forward sets an attribute"),
        (AsksTheType, "", "its forward uses `isinstance`"),
    ],
)
def test_awkward_forwards_keep_their_meaning(kind, name, detail):
    model, exact = fused_and_exact(kind())
    assert details(model)[name] == detail
    assert_same_inference(model, exact)


@pytest.mark.full
def test_an_unbatched_input_is_normalised_along_its_second_axis():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    assert_same_inference(*fused_and_exact(model), torch.randn(4, 4))
