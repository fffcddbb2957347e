"""Converted models: training, copying, compiling, and learning their problems."""

import copy
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations, parametrize

import ckbuilder.torch as ck
from ckbuilder import load_problems
from ckbuilder.backends import cache_info

from .nets import ResNet18, assert_close, assert_same_function, image, in_float64, small_net


def assert_same_training(model, exact, x, dtype=None):
    for net, input in ((model, x), (exact, x.cpu().double())):
        net.zero_grad()
        net(input).square().sum().backward()
    for got, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(got.grad, expected.grad, dtype)


def test_a_small_net_keeps_its_parameters_and_gets_the_same_gradients(launches):
    model = small_net()
    exact, parameters, keys = in_float64(model), list(model.parameters()), list(model.state_dict())
    assert ck.convert(ck.convert(model)) is model
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert isinstance(model[0], nn.Conv2d)
    assert repr(model[0]).startswith("ckbuilder.Conv2d(4, 4")
    assert_same_training(model, exact, image())
    assert len(launches) == 5


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_padding_modes(mode, padding):
    layer, x = nn.Conv2d(4, 4, 3, padding=padding, padding_mode=mode), image()
    expected = in_float64(layer)(x.double())
    assert_close(ck.convert(layer)(x), expected)


def test_the_other_layers(launches):
    window = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
    model = nn.Sequential(nn.Unfold(**window), nn.Fold((7, 5), **window))
    exact = in_float64(model)
    assert_same_function(ck.convert(model), exact, image())
    layer, x = nn.ConvTranspose1d(4, 2, 3, stride=2), image(size=(5,))
    expected = in_float64(layer)(x.double(), output_size=[12])
    assert_close(ck.convert(layer)(x, output_size=[12]), expected)
    assert len(launches) == 5


def test_weight_norm_can_be_converted_and_removed(launches):
    original, x = parametrizations.weight_norm(nn.Conv2d(4, 4, 3, padding=1)), image()
    layer, expected = ck.convert(copy.deepcopy(original)), in_float64(original)(x.double())
    assert_close(layer(x), expected)
    assert_close(parametrize.remove_parametrizations(layer, "weight")(x), expected)
    assert len(launches) == 2


def test_the_report_says_what_was_left_and_why():
    class Shifted(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) + 1

    layers = {
        "plain": nn.Conv3d(1, 1, 1),
        "wide": nn.Conv2d(1, 1, 1, dtype=torch.float64),
        "own": Shifted(1, 1, 1),
        "lazy": nn.LazyConv2d(1, 1),
        "linear": nn.Linear(1, 1),
    }
    assert str(ck.report(ck.convert(nn.ModuleDict(layers)))).splitlines() == [
        "plain  converted",
        "wide   left       its parameters are torch.float64; the kernels take float32, float16 and bfloat16",
        "own    converted",
        "lazy   left       it is lazy: run the model once, then convert it",
    ]
    assert type(layers["wide"]) is nn.Conv2d


def test_copies_and_pickles_stay_converted(launches):
    model, x, file = ck.convert(small_net()), image(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), torch.fx.symbolic_trace(model)):
        assert torch.equal(twin(x), model(x))
    assert len(launches) == 12


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_one_compiled_graph_trains_at_any_size(backend, launches):
    model, counter = small_net(), CompileCounterWithBackend(backend)
    exact = in_float64(model)
    compiled = torch.compile(ck.convert(model), fullgraph=True, dynamic=True, backend=counter)
    assert_same_training(compiled, exact, image())
    assert_same_training(compiled, exact, image(3, (9, 11)))
    assert (counter.frame_count, len(launches)) == (1, 10)


def test_problems_can_be_saved_and_loaded(tmp_path, empty_cache):
    model = nn.Sequential(nn.Conv2d(4, 6, 3, 2, groups=2), nn.ConvTranspose2d(6, 2, 2, 2, bias=False), nn.Unfold(2))
    before = cache_info()
    with torch.autocast("cpu", torch.bfloat16):
        found = ck.problems(model, image().to(memory_format=torch.channels_last), backward=True)
    assert [(each.op, getattr(each, "direction", None), each.layout, each.input_size) for each in found] == [
        ("conv", "forward", "NHWC", (7, 5)),
        ("conv", "backward_data", "NHWC", (6, 4)),
        ("image_to_column", None, "NCHW", (6, 4)),
        ("column_to_image", None, "NCHW", (6, 4)),
        ("conv", "forward", "NHWC", (6, 4)),
        ("conv", "backward_weight", "NHWC", (6, 4)),
        ("conv", "backward_weight", "NHWC", (7, 5)),
    ]
    assert (found[0].dtype, found[0].batch, found[0].groups, found[0].epilogue) == ("bf16", 2, 2, "acc + bias")
    assert (found[1].in_channels, found[1].out_channels) == (2, 6)
    path = tmp_path / "model.json"
    path.write_text(json.dumps([each.model_dump(mode="json") for each in found]))
    assert [entry.problem for entry in load_problems(path)] == found
    assert type(model[0]) is nn.Conv2d
    assert cache_info() == before


def test_problems_of_experts_share_the_rows_evenly():
    class Experts(nn.Module):
        def forward(self, tokens, ends):
            return ck.grouped_mm(tokens, torch.ones(3, 5, 6).mT, offs=ends)

    (problem,) = ck.problems(Experts(), (torch.ones(8, 6), torch.tensor([3, 3, 8], dtype=torch.int32)))
    assert (problem.layout, problem.sizes) == ("RCR", ((3, 5, 6), (3, 5, 6), (2, 5, 6)))


@pytest.mark.full
@pytest.mark.parametrize("fuse", [False, True])
def test_two_processes_stay_in_step(fuse, tmp_path):
    model, batches = small_net(), torch.randn(3, 2, 2, 4, 7, 5)  # Steps, processes, then an image.
    model.insert(1, nn.GroupNorm(2, 4))
    exact = in_float64(model)
    ck.precompile(ck.convert(model, fuse=fuse), batches[0, 0])
    torch.save((model, batches), tmp_path / "start.pt")
    command = [sys.executable, Path(__file__).with_name("distributed.py"), tmp_path]
    workers = [subprocess.Popen([*command, rank, str(fuse)]) for rank in "01"]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    optimizer = torch.optim.SGD(exact.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        exact(batch.flatten(0, 1).double()).square().mean().backward()
        optimizer.step()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for name, expected in exact.state_dict().items():
        assert torch.equal(first[name], second[name])
        assert_close(first[name], expected)


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_pretrained_resnet_gives_pytorchs_logits(fuse, launches):
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")
    try:
        path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    model, x = ResNet18().eval(), torch.randn(1, 3, 64, 64)
    model.load_state_dict(safetensors.load_file(path))
    with torch.no_grad():
        expected = in_float64(model)(x.double())
        ck.precompile(ck.convert(model, fuse=fuse), x)
        assert_close(model(x), expected)
    assert len(launches) == 20
    assert all(bool(each.epilogue) == fuse for each in launches)
