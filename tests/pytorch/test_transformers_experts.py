"""`convert` on tiny random expert models of transformers. `make test-torch-newest` installs that library."""

import copy
import pickle
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ckbuilder.torch as ck

from .test_experts import TOLERANCE, as_fp8, assert_close, by_loop, in_blocks

# Hugging Face's libraries would take the tests' `kernels` for their own package of that name.
with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 16, "num_experts_per_tok": 2, "initializer_range": 0.3}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "Mixtral": {"num_local_experts": 4},
    "GptOss": {"num_local_experts": 4, "swiglu_limit": 1.5},
}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)


def make(family="Qwen3Moe", **changes):
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


TOKENS = torch.arange(18).reshape(2, 9) * 5 % 32


def step(model):
    loss = (result := model(TOKENS, labels=TOKENS)).loss
    return [result.logits.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def statuses(model):
    return [(each.status, each.detail) for each in ck.report(model) if each.name.endswith("experts")]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_every_gradient(family, launches):
    model = make(family)
    expected = step(model)
    ck.convert(model)
    assert_close(step(model), expected, 2e-5)
    assert statuses(model) == [("converted", "")] * 2
    assert sum(getattr(problem, "step", "") == "gate_gradient" for problem in launches) == 2

    launches.clear()
    assert all(map(torch.equal, step(ck.revert(ck.convert(model))), expected))
    assert not launches and model.config._experts_implementation == "eager"


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16(family):
    model = make(family).bfloat16()
    experts, x = model.model.layers[0].mlp.experts, torch.randn(19, 32).bfloat16()
    weights, index = torch.rand(19, 4).bfloat16().topk(2)
    with torch.no_grad():
        expected = copy.deepcopy(experts).double()(x.double(), index, weights.double())
        ck.convert(model)
        assert_close([experts(x, index, weights)], [expected], TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
def test_the_gate_is_read_from_the_models_own_code(activation):
    model = make(hidden_act=activation)
    with torch.no_grad():
        expected = model(TOKENS).logits
        assert_close([ck.convert(model)(TOKENS).logits], [expected], 2e-5)
    assert statuses(model)[0] == ("converted", "")


def test_another_gate_is_left_with_its_reason(launches):
    model = ck.convert(make(hidden_act="mish"))
    model(TOKENS)
    assert statuses(model)[0] == ("left", "its gate cannot be fused: it calls mish") and not launches


def test_generating_stays_on_our_kernels(launches):
    model, options = make().eval(), {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 1}
    expected = model.generate(TOKENS, **options)
    assert torch.equal(ck.convert(model).generate(TOKENS, **options), expected)
    assert sum(getattr(problem, "step", "") == "sort" for problem in launches) == 2 * 3


def test_block_scaled_fp8(launches):
    fp8 = import_module("transformers.integrations.finegrained_fp8")
    model = make(hidden_size=256, moe_intermediate_size=128)
    experts_only = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    fp8.replace_with_fp8_linear(model, experts_only, transformers.FineGrainedFP8Config())
    for layer in model.model.layers:
        experts, plain = layer.mlp.experts.to_empty(device="cpu"), []
        for name in ("gate_up_proj", "down_proj"):
            codes, scale, values = in_blocks(torch.randn(getattr(experts, name).shape))
            getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data = codes, scale
            plain.append(values)
    ck.convert(model)
    x, (weights, index) = torch.randn(19, 256), torch.rand(19, 4).topk(2)
    expected = by_loop(x, *plain, index, weights, cast=lambda rows: as_fp8(rows, torch.float8_e4m3fn))
    assert_close([experts(x, index, weights).detach()], [expected], 2e-3)
    assert model(TOKENS).logits.isfinite().all()
    assert sum(getattr(problem, "block_scales", False) for problem in launches) == 2 * 3


def test_it_compiles_whole(launches):
    model = make("GptOss")
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 32)
    expected = block(x)[0]
    ck.convert(model)
    assert_close([torch.compile(block, backend="aot_eager", fullgraph=True)(x)[0]], [expected], 2e-5)
    assert launches


def test_another_model_with_the_same_config_still_runs(launches):
    model = make().bfloat16()
    other = type(model)(model.config).bfloat16()
    ck.convert(model)
    assert other(TOKENS).logits.isfinite().all() and not launches


def test_what_our_operator_cannot_serve_goes_to_transformers(launches):
    model = make()
    model.set_experts_implementation("grouped_mm")
    experts, x, routing = model.model.layers[0].mlp.experts, torch.randn(19, 32), torch.rand(19, 4).topk(2)[::-1]

    def run():
        with FlopCounterMode(display=False) as counter:
            experts(x, *routing)
        gradient = torch.func.grad(lambda x: experts(x, *routing).sum())(x)
        return counter.get_total_flops(), gradient.tolist()

    expected = run()
    ck.convert(model)
    assert run() == expected
    assert experts.double()(x.double(), *routing).dtype is torch.float64 and not launches


def test_hidden_states_take_the_weights_type_as_in_transformers():
    model = make().bfloat16()
    experts, x, routing = model.model.layers[0].mlp.experts, torch.randn(19, 32), torch.rand(19, 4).topk(2)[::-1]
    ck.convert(model)
    with torch.no_grad():
        assert torch.equal(experts(x, *routing), experts(x.bfloat16(), *routing).float())


def test_a_saved_model_loads_in_a_new_process(tmp_path):
    model = ck.convert(make())
    model.save_pretrained(tmp_path)
    assert "ckbuilder" not in (tmp_path / "config.json").read_text()
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    script = "import pickle, torch; pickle.load(open('model.pickle', 'rb'))(torch.tensor([[1, 2]]))"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['kernels'] = None; {script}"], cwd=tmp_path, check=True
    )
