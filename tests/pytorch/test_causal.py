"""The functions of the causal-conv1d package, against PyTorch's own operators in float64."""

import inspect

import pytest
import torch
from torch.nn import functional

import ckbuilder.torch as ck
from ckbuilder import ArgumentError
from ckbuilder.torch import calls

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SLOW_DEVICES = [pytest.param("cpu", marks=pytest.mark.full), DEVICES[1]]


def drawn(*shape, device="cpu", channels_last=False, dtype=torch.float32):
    tensor = torch.randn(shape, device=device).to(dtype)
    return (tensor.mT.contiguous().mT if channels_last else tensor).requires_grad_()


def in_float64(x, weight, bias=None, initial=None):
    """The result after SiLU, and the final state."""
    history = weight.shape[1] - 1
    padded = functional.pad(x, (history, 0)) if initial is None else torch.cat([initial, x], 2)
    z = torch.conv1d(
        padded.double(), weight[:, None].double(), None if bias is None else bias.double(), groups=len(weight)
    )
    return functional.silu(z), padded[..., x.shape[2] :].double()


def assert_same_with_gradients(got, expected, inputs):
    incoming = [torch.randn_like(each) for each in got]
    gradients = torch.autograd.grad(got, inputs, incoming)
    right = torch.autograd.grad(expected, inputs, [each.double() for each in incoming])
    for ours, theirs in zip((*got, *gradients), (*expected, *right), strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype))


def test_the_arguments_are_the_packages():
    def defaults(function):
        return " ".join(
            f"{x.name}={x.default}".partition("=<")[0] for x in inspect.signature(function).parameters.values()
        )

    assert defaults(ck.causal_conv1d_fn) == (
        "x weight bias=None seq_idx=None initial_states=None return_final_states=False final_states_out=None "
        "activation=None"
    )
    assert defaults(ck.causal_conv1d_update) == (
        "x conv_state weight bias=None activation=None cache_seqlens=None conv_state_indices=None"
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("channels_last", "length"), [(True, 2), pytest.param(False, 24, marks=pytest.mark.full)])
def test_states_and_all_gradients_take_two_calls(device, channels_last, length, launches):
    x, initial = (drawn(2, 6, each, device=device, channels_last=channels_last) for each in (length, 3))
    weight, bias, into = drawn(6, 4, device=device), drawn(6, device=device), torch.empty(2, 6, 3, device=device)
    got = ck.causal_conv1d_fn(x, weight, bias, None, initial, True, into, "swish")
    assert got[1] is into and got[0].stride() == x.stride()
    assert_same_with_gradients(got, in_float64(x, weight, bias, initial), (x, weight, bias, initial))
    assert [each.direction for each in launches] == ["forward", "backward"]


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_packed_sequences_are_as_if_apart(device, channels_last):
    lengths = [5, 1, 2, 13]
    x, weight = drawn(1, 8, 24, device=device, channels_last=channels_last), drawn(8, 4, device=device)
    seq_idx = torch.tensor([[*(i for i, count in enumerate(lengths) for _ in range(count)), -1, -1, -1]], device=device)
    apart = [in_float64(each, weight)[0] for each in x[..., :21].split(lengths, 2)]
    got = ck.causal_conv1d_fn(x, weight, seq_idx=seq_idx, activation="silu")
    assert_same_with_gradients([got], [functional.pad(torch.cat(apart, 2), (0, 3))], (x, weight))


@pytest.mark.parametrize("device", SLOW_DEVICES)
def test_only_what_is_needed_is_computed(device, launches):
    x, weight = drawn(2, 4, 8, device=device), drawn(4, 3, device=device).detach()
    out, final = ck.causal_conv1d_fn(x, weight, return_final_states=True)
    out.sum().backward(retain_graph=True)
    assert launches[-1].arrays == ()
    torch.testing.assert_close(x.grad[0, :, 0], weight.sum(1))
    (gradient,) = torch.autograd.grad(final.sum(), x)
    assert gradient[0, 0].tolist() == [0] * 6 + [1] * 2


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.parametrize("is_ring", [False, True])
def test_decoding_equals_the_whole_sequence(device, is_ring):
    x, weight, bias = drawn(3, 8, 12, device=device), drawn(8, 4, device=device), drawn(8, device=device)
    state, slots = torch.zeros(5, 8, 5, device=device), torch.tensor([4, -1, 1], dtype=torch.int32, device=device)
    results, done = [], 0
    for piece in x.split([1, 1, 7, 1, 2], 2):
        counts = torch.full_like(slots, done) if is_ring else None
        out = ck.causal_conv1d_update(piece.squeeze(2), state, weight, bias, "silu", counts, slots)
        assert out.shape == piece.squeeze(2).shape and not out.requires_grad
        results.append(out.reshape(piece.shape))
        done += piece.shape[2]
    expected = in_float64(x, weight, bias)[0].float() * (slots >= 0)[:, None, None]
    torch.testing.assert_close(torch.cat(results, 2), expected)
    assert torch.equal(state[[4, 1]], x[::2, :, -5:].roll(12 * is_ring, 2)) and not state[[0, 2, 3]].any()
    assert state._version >= 5


@pytest.mark.parametrize("device", SLOW_DEVICES)
def test_autocast_leaves_the_weights_in_their_own_type(device):
    x, weight, bias = (
        drawn(2, 8, 16, device=device, dtype=torch.bfloat16),
        drawn(8, 4, device=device),
        drawn(8, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        got = ck.causal_conv1d_fn(x, weight, bias, activation="silu")
    assert got.dtype is torch.bfloat16
    assert_same_with_gradients([got], in_float64(x, weight, bias)[:1], (x, weight, bias))


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_operators_pass_opcheck(device, channels_last):
    x, initial = (drawn(2, 4, each, device=device, channels_last=channels_last) for each in (8, 3))
    weight, bias, ops = drawn(4, 4, device=device), drawn(4, device=device), torch.ops.ckbuilder
    torch.library.opcheck(ops.causal_conv.default, (x, weight, bias, None, initial, True, True))
    x, initial, weight = x.detach(), initial.detach(), weight.detach()
    torch.library.opcheck(ops.causal_conv_update.default, (x, initial, weight, None, None, None, True))


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_compiles_whole_with_open_lengths(device):
    weight, bias = drawn(8, 4, device=device), drawn(8, device=device)

    def prefill_then_decode(tokens, step):
        out, state = ck.causal_conv1d_fn(tokens.mT, weight, bias, return_final_states=True, activation="silu")
        state = state.detach().clone()
        return out, ck.causal_conv1d_update(step, state, weight, bias, "silu"), state

    compiled = torch.compile(prefill_then_decode, fullgraph=True, dynamic=True)
    for length in (9, 16):
        tokens, step = drawn(2, length, 8, device=device), drawn(2, 8, device=device).detach()
        out, last, state = compiled(tokens, step)
        expected, final = in_float64(torch.cat([tokens.mT, step[..., None]], 2), weight, bias)
        assert_same_with_gradients([out], [expected[..., :-1]], (tokens, weight, bias))
        torch.testing.assert_close((last, state), (expected[..., -1].float(), final.float()))


@pytest.mark.gpu
def test_training_and_decoding_replay_from_a_graph():
    from .test_gpu import captured

    x, weight = drawn(2, 64, 40, device="cuda", channels_last=True), drawn(64, 4, device="cuda")
    state, dy = torch.zeros(2, 64, 3, device="cuda"), torch.randn_like(x)

    def step():
        out = ck.causal_conv1d_fn(x, weight, activation="silu")
        return out, *torch.autograd.grad(out, (x, weight), dy), ck.causal_conv1d_update(x, state, weight, None, "silu")

    graph, results = captured(step)
    x.detach().normal_()
    state.zero_()
    graph.replay()
    expected, final = in_float64(x, weight)
    right = expected, *torch.autograd.grad(expected, (x, weight), dy.double()), expected, final
    torch.testing.assert_close((*results, state), tuple(each.float() for each in right), rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_a_second_derivative_is_refused():
    x = drawn(1, 2, 4)
    (gradient,) = torch.autograd.grad(
        ck.causal_conv1d_fn(x, torch.ones(2, 2), activation="silu").sum(), x, create_graph=True
    )
    with pytest.raises(ArgumentError, match="no second derivative"):
        gradient.sum().backward()


def test_bad_arguments_are_named():
    x, weight, state = torch.ones(2, 4, 8), torch.ones(4, 4), torch.ones(2, 4, 3)
    ids = torch.zeros(2, 8, dtype=torch.int32)
    for function, arguments, keywords, cause in [
        (ck.causal_conv1d_fn, (x[0], weight), {}, "x: expected a tensor of 3 axes"),
        (ck.causal_conv1d_fn, (x.double(), weight), {}, "x: expected float32"),
        (ck.causal_conv1d_fn, (x, weight[:, None]), {}, "weight: expected a tensor of 2 axes"),
        (ck.causal_conv1d_fn, (x, torch.ones(4, 33)), {}, "weight: .* 1 to 32 taps"),
        (ck.causal_conv1d_fn, (x, weight, torch.ones(3)), {}, r"bias: expected shape \(4,\)"),
        (ck.causal_conv1d_fn, (x, weight), {"seq_idx": ids.float()}, "seq_idx: expected int32 or int64"),
        (ck.causal_conv1d_fn, (x, weight), {"seq_idx": ids, "initial_states": state}, "no initial_states"),
        (ck.causal_conv1d_fn, (x, weight), {"initial_states": x}, r"initial_states: expected shape \(2, 4, 3\)"),
        (ck.causal_conv1d_fn, (x, weight), {"activation": "relu"}, "activation: expected None"),
        (ck.causal_conv1d_update, (x, state[..., :2], weight), {}, "at least 3 positions"),
        (ck.causal_conv1d_update, (x, state[:1], weight), {}, r"conv_state: expected shape \(2, 4, 3\)"),
        (ck.causal_conv1d_update, (x, x, weight), {}, "conv_state: expected memory of its own"),
        (ck.causal_conv1d_update, (x, state, weight), {"conv_state_indices": ids[0]}, "conv_state_indices: expected"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            function(*arguments, **keywords)
    with pytest.raises(NotImplementedError):
        ck.causal_conv1d_update(x, state, weight, activation="gelu")


@pytest.mark.full
def test_precompile_runs_no_kernel_and_leaves_the_state_as_it_was(launches, empty_cache):
    calls.build.cache_clear()
    x, weight, state = torch.randn(2, 8), torch.randn(8, 4), torch.ones(2, 8, 3)
    ck.precompile(lambda: ck.causal_conv1d_update(x, state, weight))
    compiled = set(empty_cache.rglob("*"))
    assert compiled and not launches and (state == 1).all()
    ck.causal_conv1d_update(x, state, weight)
    assert len(launches) == 1 and set(empty_cache.rglob("*")) == compiled
