"""What only a GPU has: graphs, streams, TF32, and the compiler's change of memory format."""

import pytest
import torch

import ckbuilder.torch as ck

from .nets import (
    Block,
    assert_close,
    conv_arguments,
    image,
    in_float64,
    small_net,
    with_statistics,
)

pytestmark = pytest.mark.gpu


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


def test_a_training_step_replays_in_a_graph():
    model, x = ck.convert(small_net().cuda()), image(device="cuda")
    exact = small_net().double()
    exact.load_state_dict(model.state_dict())
    graph, gradients = captured(lambda: torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    x.normal_()
    graph.replay()
    exact(x.cpu().double()).square().sum().backward()
    for got, parameter in zip(gradients, exact.parameters(), strict=True):
        assert_close(got, parameter.grad)


@torch.no_grad()
def test_a_fused_graph_sees_reloaded_weights(launches):
    model = ck.convert(Block(64, 64).eval(), fuse=True).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(4, 14, 14, 64, device="cuda", dtype=torch.bfloat16).movedim(3, 1)
    graph, y = captured(lambda: model(x))
    other = with_statistics(Block(64, 64)).bfloat16().eval()
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_close(y, in_float64(other)(x.cpu().double()))
    assert [bool(each.epilogue) for each in launches] == [True] * 4


@pytest.mark.skipif(torch.version.hip is not None, reason="few AMD GPUs have TF32")
@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_the_setting(allowed):
    x = torch.full((2, 32, 8, 8), 1 + 2**-15, device="cuda")  # TF32 rounds this to 1.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        y = ck.conv2d(x, torch.ones(32, 32, 1, 1, device="cuda"))
    assert y.unique().tolist() == [32 if allowed else 32 + 2**-10]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_code_returns_the_format_that_eager_does(backend):
    compiled = torch.compile(lambda *tensors: ck.conv2d(*tensors).tanh(), fullgraph=True, backend=backend)
    reference = lambda *tensors: torch.conv2d(*tensors).tanh()  # noqa: E731
    tensors = [each.cuda().requires_grad_() for each in conv_arguments()]
    exact = [each.detach().cpu().double().requires_grad_() for each in tensors]
    y, expected = compiled(*tensors), reference(*exact)
    assert y.is_contiguous()
    assert_close(y, expected)
    for got, wanted in zip(
        torch.autograd.grad(y.sum(), tensors), torch.autograd.grad(expected.sum(), exact), strict=True
    ):
        assert_close(got, wanted)
