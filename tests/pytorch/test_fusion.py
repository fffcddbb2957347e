"""`convert(model, fuse=True)`: what it fuses, and that it never changes what a model computes."""

import copy
import gc
import logging
import pickle
import weakref
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune

import ckbuilder.torch as ck
from ckbuilder.runtime.call import Call
from ckbuilder.torch import fusion

from .nets import Block, ResNet18, assert_close, image, in_float64, layout_of, with_statistics


def fused_and_exact(model):
    exact = in_float64(with_statistics(model).eval())
    return ck.convert(model, fuse=True), exact


def assert_same_inference(model, exact, x=None):
    x = image() if x is None else x
    with torch.no_grad():
        got, expected = model(x.clone()), exact(x.double())
    assert_close(got, expected)
    assert layout_of(got)[1:] == layout_of(expected)[1:]


def details(model):
    return {each.name: each.detail for each in ck.report(model)}


def statuses(model):
    return {each.name: each.status for each in ck.report(model)}


def epilogues(launches):
    return [each.epilogue for each in launches if each.op == "conv"]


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


@pytest.mark.full
def test_the_forecast_for_a_resnet_has_every_layer_fused():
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
    assert [each == "acc" for each in epilogues(launches)] == [False] * 2 + [True] * 2 + [False] * 6
    assert model(image()).requires_grad


class Configured(Block):
    def __init__(self):
        super().__init__()
        self.config, self.gains, self.last = SimpleNamespace(gain=1.5), [1.0, 2.0], torch.relu

    def forward(self, x):
        return self.last(super().forward(x) * self.config.gain) * self.gains[-1] + OFFSET


OFFSET = 0.25


def negated(function):
    return lambda *arguments: -function(*arguments)


CHANGES = {
    "a norm's mode": lambda net: net.bn2.train(),
    "a float": lambda net: setattr(net.bn1, "eps", 0.5),
    "a child": lambda net: setattr(net, "act", nn.Tanh()),
    "a new child": lambda net: setattr(net, "downsample", nn.Sigmoid()),
    "a function": lambda net: setattr(net, "last", torch.tanh),
    "a config": lambda net: setattr(net.config, "gain", -1.0),
    "a list": lambda net: net.gains.append(3.0),
    "a hook": lambda net: net.conv1.register_forward_hook(lambda module, inputs, y: -y),
    "a pre-hook": lambda net: net.bn2.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "a forward": lambda net: setattr(net.bn1, "forward", negated(net.bn1.forward)),
    "its own forward": lambda net: setattr(net, "forward", negated(net.forward)),
    "_conv_forward": lambda net: setattr(net.conv1, "_conv_forward", negated(net.conv1._conv_forward)),
    "a padding mode": lambda net: setattr(net.conv1, "padding_mode", "circular"),
    "a dilation": lambda net: vars(net.conv1).update(dilation=(2, 2), padding=(2, 2)),
    "a new bias": lambda net: setattr(net.conv2, "bias", nn.Parameter(torch.ones_like(net.bn1.bias))),
    "a parametrization": lambda net: parametrize.register_parametrization(net.conv1, "weight", nn.Tanh()),
    "pruning": lambda net: prune.l1_unstructured(net.conv1, "weight", 0.5),
    "no statistics": lambda net: net.bn1._buffers.update(running_mean=None, running_var=None),
}
SHARED_CHANGES = {
    "a global": lambda patch: patch.setitem(globals(), "OFFSET", 4.0),
    "Conv2d.forward": lambda patch: patch.setattr(nn.Conv2d, "forward", negated(nn.Conv2d.forward)),
    "Conv2d._conv_forward": lambda patch: patch.setattr(nn.Conv2d, "_conv_forward", negated(nn.Conv2d._conv_forward)),
    "ReLU.forward": lambda patch: patch.setattr(nn.ReLU, "forward", negated(nn.ReLU.forward)),
    "Block.forward": lambda patch: patch.setattr(Block, "forward", negated(Block.forward)),
    "Configured.forward": lambda patch: patch.setattr(Configured, "forward", negated(Configured.forward)),
    "F.relu": lambda patch: patch.setattr(F, "relu", lambda x, inplace: x.tanh()),
    "F.conv2d": lambda patch: patch.setattr(F, "conv2d", negated(F.conv2d)),
}
IN_CI = ("a float", "a function", "a list", "a hook", "_conv_forward", "Conv2d.forward")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.full) for name in CHANGES | SHARED_CHANGES]
)
@pytest.mark.sample(every=2)
def test_later_changes_are_followed(name, monkeypatch):
    (model, exact), x = fused_and_exact(Configured()), image()
    assert_same_inference(model, exact, x)
    assert set(statuses(model).values()) == {"fused"}
    before = exact(x.double())
    if name in CHANGES:
        CHANGES[name](model), CHANGES[name](exact)
    else:
        SHARED_CHANGES[name](monkeypatch)
    assert_same_inference(model, exact, x)
    assert not torch.allclose(exact(x.double()), before)


def test_a_hook_on_all_modules_is_followed():
    nets = fused_and_exact(Block())
    assert_same_inference(*nets)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
        assert_same_inference(*nets)


def test_copies_are_fused_with_their_own_weights(launches):
    model, exact = fused_and_exact(nn.Sequential(Block(), Block()))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with_statistics(model)
    for twin in twins:
        assert_same_inference(twin, exact)
    assert [each.epilogue is not None for each in launches] == [True] * 8


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_code_is_fused_by_inductor(backend, launches):
    model, exact = fused_and_exact(nn.Sequential(Block()))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same_inference(compiled, exact)
    assert [each.epilogue is not None for each in launches] == [backend == "inductor"] * 2
    assert_same_inference(compiled.train(), exact.train())


def users_pass(graph):
    print("the user's pass ran")


@pytest.mark.full
def test_the_users_own_inductor_pass_still_runs(launches, capsys):
    with torch._inductor.config.patch(pre_grad_custom_pass=users_pass):
        model, exact = fused_and_exact(Block())
        assert_same_inference(torch.compile(model), exact)
    assert "the user's pass ran" in capsys.readouterr().out
    assert [each.epilogue is not None for each in launches] == [True] * 2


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
        return torch.permute(self.branch(x), [0, 3, 1, 2]).mul(self.scale.view(self.shape)) + x


class ScalesFirst(Mixer):
    def forward(self, x):
        return (self.scale.view(self.shape) * self.branch(x)).permute(0, 3, 1, 2) + x


class AddsToTheInput(Mixer):
    def forward(self, x):
        return x + self.branch(x).permute(0, 3, 1, 2)


GELU, WHOLE = "gelu(acc + bias)", "(acc + bias) * scale + residual"


@pytest.mark.parametrize(
    ("model", "last"),
    [
        (lambda: Mixer((4, 1, 1)), WHOLE),
        (lambda: Mixer((1, 4, 1, 1)), WHOLE),
        (lambda: ScalesFirst((4,)), WHOLE),
        (lambda: Mixer((4,)), None),  # These run along the width.
        (lambda: ScalesFirst((4, 1)), None),
        (lambda: ScalesFirst((1, 4, 1, 1)), None),  # And this along the height.
        (AddsToTheInput, None),  # The sum has the input's memory format.
    ],
)
@pytest.mark.sample(every=3)
def test_linear_layers_on_pixels_are_pointwise_convolutions(model, last, launches):
    model, exact = fused_and_exact(model().half())
    assert_same_inference(model, exact, image(size=(4, 4)).half())
    fused = {"norm": "layer norm", "mlp.0": "gelu"} | ({"mlp.2": "scale, residual"} if last else {})
    assert details(model) == {"conv": "", **fused}
    assert epilogues(launches) == ["acc + bias", GELU, *filter(None, [last])]


def test_linear_layers_in_fp32_stay_pytorchs(launches):
    model, exact = fused_and_exact(Mixer())
    assert_same_inference(model, exact)
    assert [each.op for each in launches] == ["conv", "normalization"]


def test_a_scale_that_promotes_stays_pytorchs(launches):
    model, exact = fused_and_exact(Mixer())
    x = image()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        y = model(x)
    assert y.dtype == torch.float32
    assert_close(y, exact(x.double()), torch.float16)
    assert epilogues(launches)[1:] == [GELU]


@pytest.mark.full
def test_compiled_linear_layers(launches):
    model, exact = fused_and_exact(Mixer().half())
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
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


class Prints(Custom):
    def forward(self, x):
        print(end="")
        return self.bn(self.conv(x))


class Frozen(Custom):
    """A batch norm as detection models write it."""

    def forward(self, x):
        y = self.conv(x)
        scale = (self.bn.weight * (self.bn.running_var + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
        return (
            y * scale + (self.bn.bias.reshape(1, -1, 1, 1) - self.bn.running_mean.reshape(1, -1, 1, 1) * scale)
        ).relu()


class Halves(Custom):
    def forward(self, x, time=None):
        y = self.conv(x)
        return (x + (y if time is None else y * time)) / 2


class LeavesAutocast(Custom):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16, enabled=False):
            y = self.conv(x)
        return y.relu()


class AsksTheType(Custom):
    def forward(self, x):
        return self.bn(self.conv(x if isinstance(x, torch.Tensor) else x[0]))


@pytest.mark.parametrize(
    ("kind", "name", "detail"),
    [
        (InAnotherOrder, "conv", "relu, residual, batch norm, tanh"),
        (Broadcasts, "conv", "batch norm, relu"),
        (AddsANumber, "conv", "batch norm, relu, shift"),
        (ReadsTwice, "conv", ""),
        (ChangesTheInput, "conv", ""),
        (AddsInto, "conv", "batch norm, relu"),
        (Remembers, "conv", "batch norm"),
        (AsksTheType, "conv", "batch norm"),
        (Frozen, "conv", "scale, shift, relu"),
        (Halves, "conv", "residual, scale"),
        (LeavesAutocast, "conv", ""),
    ],
)
def test_awkward_forwards_keep_their_meaning(kind, name, detail, launches):
    model, exact = fused_and_exact(kind())
    assert_same_inference(model, exact)
    assert details(model)[name] == detail
    assert [*map(bool, epilogues(launches))] == [bool(detail)]


@pytest.mark.parametrize("kind", [Branches, Prints])
def test_what_dynamo_refuses_runs_as_it_is_and_its_parts_are_fused(kind, launches):
    model, exact = fused_and_exact(nn.Sequential(kind(), Block()))
    for _ in range(2):
        assert_same_inference(model, exact)
    assert statuses(model) == {
        "": "not fused",
        "0": "not fused",
        "0.conv": "converted",
        "1.conv1": "fused",
        "1.conv2": "fused",
    }
    assert details(model)["0"].startswith("Dynamo cannot capture it: ")
    assert [bool(each.epilogue) for each in launches] == [False, True, True] * 2


def test_a_mistaken_call_raises_and_leaves_the_model_fused():
    model, exact = fused_and_exact(Block())
    with torch.no_grad(), pytest.raises(RuntimeError, match="expected 4 channels"):
        model(torch.ones(2, 3, 7, 5))
    assert_same_inference(model, exact)
    assert set(statuses(model).values()) == {"fused"}


def test_new_sizes_need_no_new_graph():
    model, exact = fused_and_exact(Block())
    for batch, size in ((4, (4, 4)), (2, (7, 5)), (3, (9, 11))):
        assert_same_inference(model, exact, image(batch, size))
    assert fusion.CAPTURES[model]._graphs == 1


@pytest.mark.full
def test_a_forward_that_never_repeats_itself_ends_up_unfused():
    class Counts(Custom):
        calls = "."

        def forward(self, x):
            self.calls += "."
            return self.bn(self.conv(x))

    model, exact = fused_and_exact(Counts())
    for _ in range(10):
        assert_same_inference(model, exact)
    assert model.calls == exact.calls
    assert details(model)[""] == "its arguments or attributes have called for more than 8 graphs"


@torch.no_grad()
def test_an_error_in_a_graph_is_raised_once(monkeypatch):
    def fail(*_):
        calls.append(1)
        raise torch.OutOfMemoryError

    calls, (model, _) = [], fused_and_exact(Block())
    monkeypatch.setattr(Call, "launch", fail)
    with pytest.raises(torch.OutOfMemoryError):
        model(image())
    assert calls == [1]


@torch.no_grad()
def test_a_replica_or_a_stance_captures_nothing():
    model, exact = fused_and_exact(Block())
    replica = model._replicate_for_data_parallel()
    assert_same_inference(replica, exact)
    assert details(replica)[""] == "DataParallel makes a new copy of it for each call"
    with torch.compiler.set_stance("force_eager"):
        assert_same_inference(model, exact)
    assert statuses(model)[""] == "not fused"
    assert_same_inference(model, exact)
    assert set(statuses(model).values()) == {"fused"}


def test_the_forecast_runs_nothing(launches):
    model = ck.convert(Remembers(), fuse=True)
    assert details(model) == {"conv": "batch norm"}
    assert (hasattr(model, "last"), model.bn.training, launches) == (False, True, [])


def test_a_forecast_with_a_wrong_guess_is_silent_and_goes_on_to_the_parts():
    model, logged = nn.Sequential(Block(), nn.Flatten(), nn.Linear(140, 3)), BufferingHandler(10)
    logging.getLogger("torch._subclasses.fake_tensor").addHandler(logged)
    assert set(statuses(ck.convert(model, fuse=True)).values()) == {"fused"}
    logging.getLogger("torch._subclasses.fake_tensor").removeHandler(logged)
    assert not logged.buffer


def test_the_report_follows_the_last_call():
    model, exact = fused_and_exact(Mixer().half())
    x = image(size=(4, 4)).half()
    assert_same_inference(model, exact, x)
    model(x)
    assert statuses(model) == {"conv": "converted", "norm": "fused"}
    with model.norm.register_forward_hook(lambda *_: None):
        assert_same_inference(model, exact, x)
        assert details(model)[""] == "norm has a hook, or its forward was replaced"
    assert_same_inference(model, exact, x)
    assert statuses(model) == {"conv": "converted", "norm": "fused", "mlp.0": "fused", "mlp.2": "fused"}


def test_a_fused_model_is_freed_without_the_garbage_collector():
    model, exact = fused_and_exact(Block())
    assert_same_inference(model, exact)
    gc.collect()  # Capturing leaves cycles of its own.
    assert_same_inference(model, exact)
    weight = weakref.ref(model.conv1.weight)
    del model
    assert weight() is None


@pytest.mark.full
def test_an_unbatched_input_is_normalised_along_its_second_axis():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    assert_same_inference(*fused_and_exact(model), torch.randn(4, 4))
